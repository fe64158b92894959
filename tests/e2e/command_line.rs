//! The first minutes of a new user, and the config file.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use sidegate_harness::{
    fleet::{Node, Outcome, run, shop, sidegate},
    http,
    process::{Process, Signal, free_address, slow_disk},
    redis::Redis,
    upstream::Upstream,
    wait::eventually,
};

use crate::setup::{Site, redis_at};

fn up(
    mut command: Command,
    folder: &std::path::Path,
    flags: &[&str],
) -> (Process, std::net::SocketAddr) {
    let address = free_address();
    command
        .args(["up", "--listen", &address.to_string(), "--ops-listen", &free_address().to_string()])
        .args(flags);
    command
        .args(["--control", &format!("http://{}", free_address()), "--state-dir"])
        .arg(folder.join("my state"));
    let _ = fs::remove_file(folder.join("log"));
    let process = Process::spawn(&mut command, &folder.join("log"));
    eventually("it is up", || {
        process.log().contains(if flags.is_empty() {
            "--upstream HOST:PORT"
        } else {
            "Sidegate is up"
        })
    });
    (process, address)
}

#[test]
fn the_commands_that_up_prints_paste_as_they_are() {
    let folder = tempfile::tempdir().unwrap();
    let (mut process, _) = up(sidegate(), folder.path(), &[]);
    let log = process.log();
    let pasted = log.lines().filter(|line| line.starts_with("  ")).map(|line| {
        Outcome::of(Command::new("sh").args(["-c", line]).env("no_proxy", "*").current_dir("/"))
    });
    let expected = [
        "Your address is 127.0.0.1",
        "In force on 1 sidecar",
        "403 Forbidden",
        "is refused",
        "Removed 1 ban",
        "200 OK",
    ];
    let outcomes: Vec<_> = pasted.collect();
    assert_eq!(outcomes.len(), expected.len());
    outcomes.into_iter().zip(expected).for_each(|(outcome, words)| drop(outcome.expect(0, words)));
    assert_eq!(
        fs::metadata(folder.path().join("my state/admin-token")).unwrap().permissions().mode()
            & 0o777,
        0o600
    );
    process.signal(Signal::INT);
    assert!(process.exit_status().success());

    let app = Upstream::named("app");
    // It says that it is up only once it is, however slowly its control plane becomes active.
    let mut slow = sidegate();
    slow_disk(&mut slow, folder.path(), 1500);
    let (_process, address) = up(slow, folder.path(), &["--upstream", &app.address.to_string()]);
    assert_eq!(http::get(address, "/").text(), "app");
}

#[test]
fn a_bad_config_is_refused_with_its_place_and_the_last_good_one_stays() {
    let site = Site::new("");
    let check = || Outcome::of(sidegate().arg("check").arg(site.control.path("sidegate.toml")));
    check().expect(0, "is valid");
    for (config, message) in [
        (shop(&[free_address()], "balanse = 1"), "sidegate.toml:4:1: unknown field `balanse`"),
        (String::new(), "there is no service"),
    ] {
        site.control.write_config(&config);
        site.control.await_status(message);
        check().expect(1, message);
        assert_eq!(http::get(site.sidecar.address, "/").text(), "app");
    }

    let other = Upstream::named("other");
    fs::write(site.control.path("sidegate.toml"), shop(&[other.address], "")).unwrap();
    site.control.process.signal(Signal::HUP);
    eventually("the new upstream is used", || {
        http::get(site.sidecar.address, "/").text() == "other"
    });
    eventually("the problem is gone", || !site.control.ok("status").contains("PROBLEMS"));
}

#[test]
fn each_sidecar_gets_its_own_service_and_all_get_the_bans() {
    let (site, blog) = (Site::new(""), Upstream::named("blog"));
    site.reconfigure(&format!("[services.blog]\nupstreams = [\"{}\"]", blog.address));
    let sidecar = Node::sidecar_with(&site.control.url(), &["--service", "blog"]).ready();
    assert_eq!(
        [&site.sidecar, &sidecar].map(|sidecar| http::get(sidecar.address, "/").text()),
        ["app", "blog"]
    );
    for flags in [&["--service", "blgo"][..], &[]] {
        let lost = Node::sidecar_with(&site.control.url(), flags);
        eventually("it says what to do", || {
            lost.process.log().contains("give --service one of blog, shop")
        });
    }

    site.reconfigure("");
    site.control.await_status("\"blog\" is not in the config");
    site.control.run("ban add 127.0.0.9").expect(0, "In force on 2 sidecars");
    assert_eq!(http::Connection::from("127.0.0.9", sidecar.address).get("/", &[]).status(), 403);
}

#[test]
fn the_usual_mistakes_say_what_to_do() {
    let site = Site::new("");
    let again = |node: &Node, flags: &[&str]| {
        Outcome::of(
            sidegate_harness::process::wrapped(&["timeout", "20"], &node.command).args(flags),
        )
    };
    again(&site.sidecar, &[]).expect(1, "choose another address with --listen");
    again(
        &site.sidecar,
        &["--listen", &free_address().to_string(), "--ops-listen", &free_address().to_string()],
    )
    .expect(1, "its own --state-dir");
    run(&format!("http://{}", free_address()), "status").expect(1, "start one with `sidegate up`");
    run(&site.control.address.to_string(), "status").expect(1, "must start with http://");
    run(&format!("https://{}", site.control.address), "status").expect(1, "so write http://");
    for other in [site.sidecar.address, site.sidecar.ops] {
        run(&format!("http://{other}"), "status").expect(1, "the scheme or the port may be wrong");
    }
    Outcome::of(sidegate().args(["status", "--control", ""])).expect(1, "must start with http://");
    site.control.run("up --upstream localhost:8090").expect(1, "would forward to itself");
    let config = site.control.path("sidegate.toml");
    let up = |flags: &str| site.control.run(&format!("up --config {} {flags}", config.display()));
    up(&format!("--listen {}", site.app.address)).expect(1, "would forward to itself");
    up("--service shpo").expect(1, "there is no service \"shpo\": give --service one of shop");
    let secure = format!("https://{}", site.control.address);
    run(&secure, "status --control-ca /nonexistent.crt").expect(1, "cannot read /nonexistent.crt");
    site.control.run("why 192.0.2.0/24").expect(1, "ban list NETWORK");
    site.control.run("ban release deny").expect(1, "is not watched");
    Outcome::of(sidegate().args(["check", "/nonexistent.toml"]))
        .expect(1, "cannot read the config /nonexistent.toml");
    site.control.run("top --service shpo").expect(1, "there are: shop");
    site.control.run("ban list --source set:nope").expect(1, "there is no source");
    site.control.run("ban add 192.0.2.1:80").expect(1, "no port");
    site.control.run("proxy --listen 8090").expect(2, "as in 127.0.0.1:8090");
    site.control.run("status --admin-token wrong").expect(1, "from --admin-token");
    let (config, folder) = (site.control.path("other.toml"), site.control.path("sidegate.toml"));
    fs::write(
        &config,
        shop(&[site.app.address], "[[tokens]]\nname = 'a'\nrole = 'admin'\nfile = 'nope'"),
    )
    .unwrap();
    Outcome::of(sidegate().arg("check").arg(config)).expect(0, "nope cannot be read");
    Outcome::of(
        sidegate()
            .args(["up", "--state-dir"])
            .arg(folder)
            .args(["--control", &format!("http://{}", free_address())]),
    )
    .expect(1, "another --state-dir");

    let says = |node: Node, words: &str| eventually(words, || node.process.log().contains(words));
    says(
        Node::sidecar_with(&site.control.url(), &["--proxy-token", "wrong"]),
        "--proxy-token-file",
    );
    says(Node::sidecar_with(&format!("http://{}", free_address()), &[]), "every client gets 503");
    let locked = Redis::with("requirepass secret");
    for (redis, words) in [
        (free_address(), "check that it runs"),
        (locked.address, "redis.password_file"),
        (site.sidecar.ops, "is not Redis"),
    ] {
        let config = shop(&[site.app.address], &redis_at(&format!("redis://{redis}")));
        says(Node::control(&config, free_address(), &[]), words);
    }
    Outcome::of(sidegate().args(["completions", "bash"])).expect(0, "accept-store");
}

#[test]
fn up_on_a_port_in_use_says_so_and_nothing_else_goes_wrong() {
    let (taken, folder) = (Upstream::named("app"), tempfile::tempdir().unwrap());
    let mut up = sidegate();
    up.args(["up", "--log", "warn", "--listen", &taken.address.to_string()]);
    up.args(["--control", &format!("http://{}", free_address()), "--state-dir"]).arg(folder.path());
    for _ in 0..30 {
        let said = Outcome::of(&mut up).expect(1, "choose another address with --listen");
        assert_eq!(said.lines().count(), 1, "{said}");
    }
}

#[test]
fn every_config_in_the_docs_is_valid() {
    let (root, file) =
        (std::path::Path::new(env!("CARGO_MANIFEST_DIR")), tempfile::NamedTempFile::new().unwrap());
    let pages = fs::read_dir(root.join("docs"))
        .unwrap()
        .map(|page| page.unwrap().path())
        .filter(|page| page.extension().is_some_and(|extension| extension == "md"))
        .chain([root.join("README.md")]);
    let text: String = pages.map(|page| fs::read_to_string(page).unwrap()).collect();
    let examples: Vec<_> =
        text.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
    assert!(examples.len() > 5);
    for example in examples {
        let service = if example.contains("[services.shop]") {
            String::new()
        } else {
            shop(&[free_address()], "")
        };
        fs::write(&file, service + example).unwrap();
        Outcome::of(sidegate().args(["check", "--redis", "rediss://localhost"]).arg(file.path()))
            .expect(0, "is valid");
    }
}
