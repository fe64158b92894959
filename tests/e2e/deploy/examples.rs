//! The README's quick start and the API page's examples, as they are written and on their own ports.

use std::{fs, net::SocketAddr, path::Path};

use sidegate_harness::{
    fleet::{Outcome, shop},
    http,
    process::Process,
    upstream::Upstream,
    wait::eventually,
};

use super::manual::{block, blocks, shell, workplace};
use crate::network::{fetch, in_own_network, shared_redis, status};
use crate::setup::{UNTAGGED_SET, redis_at};

fn local(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

/// Starts a line that keeps running, and waits until it is ready at `ops`.
fn serve(folder: &Path, line: &str, ops: u16) -> Process {
    let log = folder.join(format!("{ops}.log"));
    let process = Process::spawn(&mut shell(folder, &format!("exec {line}")), &log);
    eventually(&format!("`{line}` is ready"), || status(local(ops), "/readyz") == Some(200));
    process
}

/// One for each line that is not empty.
#[track_caller]
fn lines<const N: usize>(block: &str) -> [&str; N] {
    Vec::from_iter(block.lines().filter(|line| !line.is_empty())).try_into().unwrap()
}

#[test]
fn the_readmes_quick_start_works() {
    in_own_network(|| {
        let folder = workplace();
        let run = |line: &str| Outcome::of(&mut shell(folder.path(), line));
        let [first, second] = blocks("README.md", "Sidegate", "sh").try_into().unwrap();

        // The tests' binary stands in for the two builds.
        let ([demo, _tests], [_install, up, ban, why, state]) = (lines(&first), lines(&second));
        let demo = serve(folder.path(), &demo.replace("cargo run --release --", "sidegate"), 7601);
        assert!(http::get(local(8090), "/").text().contains("Sidegate let you through"));
        drop(demo);

        let _app = Upstream::named_at("app", local(8080));
        let _up = serve(folder.path(), up, 7601);
        assert_eq!(http::get(local(8090), "/").text(), "app");
        assert!(http::get(local(7600), "/").text().contains("<title>"));
        run(ban).expect(0, "In force on 1 sidecar");
        run(why).expect(0, "scraping");
        run(state).expect(0, "127.0.0.1:8080");
    });
}

#[test]
fn the_readmes_fleet_works() {
    in_own_network(|| {
        let (folder, _redis) = (workplace(), shared_redis());
        let _apps = [8060, 8070].map(|port| Upstream::named_at("app", local(port)));
        fs::write(folder.path().join("sidegate.toml"), block("README.md", "A fleet", "toml"))
            .unwrap();
        let commands = block("README.md", "A fleet", "sh");
        let [control, proxy, add] = lines(&commands);
        let _servers = [serve(folder.path(), control, 7600), serve(folder.path(), proxy, 7601)];
        assert_eq!(http::get(local(8090), "/").text(), "app");
        Outcome::of(&mut shell(folder.path(), add)).expect(0, "1");
        eventually("the sidecar has the ban", || http::metric(local(7601), "sidegate_bans") == 1.0);
    });
}

/// Runs the API page's example that uses `program`, and expects `client` to be banned by it.
fn push_ban(program: &str, client: &str, refusal: Option<(i32, &str)>) {
    let (folder, _redis, app) = (workplace(), shared_redis(), Upstream::named("app"));
    let more = "[[tokens]]\nname = \"checkout\"\nrole = \"ban-only\"\nfile = \"token\"\n";
    let config = redis_at("redis://127.0.0.1:6379") + UNTAGGED_SET + &shop(&[app.address], more);
    fs::write(folder.path().join("sidegate.toml"), config).unwrap();
    fs::write(folder.path().join("token"), "right").unwrap();
    let _up = serve(folder.path(), "sidegate up --config sidegate.toml", 7601);
    let examples = blocks("docs/api.md", "Pushing a ban", "sh");
    let example = examples.iter().find(|text| text.split(' ').any(|word| word == program)).unwrap();
    let run = |token| Outcome::of(shell(folder.path(), example).env("TOKEN", token));
    let answer = || fetch(local(8090), "/", client).map(|answer| answer.status());

    if let Some((code, words)) = refusal {
        run("wrong").expect(code, words);
    }
    assert_eq!(answer(), Some(200));
    run("right").expect(0, "");
    eventually("the client is banned", || answer() == Some(403));
}

const UNKNOWN: &str = "does not know this token";

#[test]
fn the_curl_example_bans() {
    in_own_network(|| push_ban("curl", "192.0.2.7", Some((22, UNKNOWN))));
}

#[test]
#[ignore = "needs grpcurl, which Debian does not package; tests/run includes it when it can"]
fn the_grpcurl_example_bans() {
    in_own_network(|| push_ban("grpcurl", "192.0.2.8", Some((80, UNKNOWN))));
}

#[test]
fn the_python_example_bans() {
    in_own_network(|| push_ban("python3", "192.0.2.9", Some((1, UNKNOWN))));
}

#[test]
fn the_redis_cli_example_bans() {
    in_own_network(|| push_ban("redis-cli", "192.0.2.10", None));
}
