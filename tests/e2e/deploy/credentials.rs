//! `deploy/credentials`.

use std::{fs, os::unix::fs::PermissionsExt};

use sidegate_harness::fleet::Outcome;

use super::manual::{shell, workplace};

#[test]
fn renewing_changes_the_certificate_and_keeps_the_tokens_and_the_authority() {
    let folder = workplace();
    let run = |script: &str| Outcome::of(&mut shell(folder.path(), script));
    let verify = |name: &str| {
        run(&format!("cd 'my keys'; openssl verify -x509_strict -CAfile ca.crt {name} control.crt"))
    };
    let lasting = || run("cd 'my keys'; cat admin-token proxy-token ca.crt ca.key").expect(0, "");

    run("deploy/credentials 'my keys' old.example").expect(0, "");
    let before = lasting();
    run("deploy/credentials 'my keys' '*.new.example' 127.0.0.1 ::1").expect(0, "");
    assert_eq!(lasting(), before);
    verify("-purpose sslserver -verify_hostname a.new.example").expect(0, "OK");
    verify("-purpose sslclient -verify_ip ::1").expect(0, "OK");
    verify("-verify_hostname old.example").expect(2, "mismatch");
    assert_eq!(run("git init -q .; git status -s -uall").expect(0, ""), "?? deploy\n");
    let mode = fs::metadata(folder.path().join("my keys")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o700);
}

#[test]
fn credentials_are_not_made_for_a_url_or_in_an_open_folder() {
    let folder = workplace();
    let run = |script: &str| Outcome::of(&mut shell(folder.path(), script));
    run("deploy/credentials keys").expect(2, "usage");
    run("deploy/credentials keys https://a.example:7600").expect(2, "leave out the scheme");
    run("mkdir -m 755 open; deploy/credentials open a.example").expect(1, "others can enter");
    assert_eq!(run("ls -A . open").expect(0, ""), ".:\ndeploy\nopen\n\nopen:\n");
}
