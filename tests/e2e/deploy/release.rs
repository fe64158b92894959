//! `deploy/release`, with the tests' binary in the place of a release build.

use std::{fs, path::Path};

use sidegate_harness::fleet::Outcome;

use super::{
    manual::{binary, shell, workplace},
    read,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Leaves the archive and its checksum in `dist`, and returns the archive's path.
pub fn pack(workplace: &Path) -> String {
    let mut release = shell(workplace, "deploy/release dist");
    Outcome::of(release.env("SIDEGATE", binary())).expect(0, ".tar.gz").trim().to_owned()
}

#[test]
fn a_release_archive_is_whole_and_the_same_each_time() {
    let (folder, other) = (workplace(), workplace());
    let run = |script: &str| Outcome::of(&mut shell(&folder.path().join("dist"), script));
    assert!(fs::read(pack(folder.path())).unwrap() == fs::read(pack(other.path())).unwrap());
    run("sha256sum -c *.sha256 && tar -xf *.tar.gz").expect(0, "OK");
    run(&format!("sidegate-{VERSION}-linux-*/sidegate --version")).expect(0, VERSION);
    run("cd */; ls LICENSE README.md docs/api.md deploy/systemd/sidegate-{control,proxy}.service")
        .expect(0, "");
    run("cd */; test -x deploy/credentials; grep -l accept-store completions/*")
        .expect(0, "completions/_sidegate\ncompletions/sidegate.bash\ncompletions/sidegate.fish");
    run("source */completions/sidegate.bash; complete -p sidegate").expect(0, "-F");
    let listing = run("tar -tvf *.tar.gz").expect(0, "");
    assert!(listing.lines().all(|line| line.contains(" 0/0 ") && &line[7..9] == "r-"), "{listing}");
}

#[test]
fn a_binary_of_another_version_is_not_packed() {
    let folder = workplace();
    let script = "printf '#!/bin/sh\\necho sidegate 0.0.1' >old; chmod +x old; SIDEGATE=./old deploy/release dist";
    Outcome::of(&mut shell(folder.path(), script)).expect(1, "but these sources are");
    assert!(!folder.path().join("dist").exists());
}

#[test]
fn the_chart_and_the_example_name_this_version() {
    assert!(read("deploy/helm/sidegate/Chart.yaml").contains(&format!("appVersion: {VERSION}\n")));
    for file in ["deploy/kubernetes/shop.yaml", "docs/deploy-kubernetes.md"] {
        let tags = read(file);
        let mut tags = tags.split("registry.example/sidegate:").skip(1).peekable();
        assert!(tags.peek().is_some() && tags.all(|tag| tag.starts_with(VERSION)), "{file}");
    }
}
