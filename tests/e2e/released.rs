//! What release 0.1.0 stored opens whole.

use std::{fs, process::Command};

use serde_json::Value;
use sidegate_harness::{
    fleet::{Node, Outcome, cli},
    process::free_address,
    redis::Redis,
    upstream::Upstream,
    wait::eventually,
};

use crate::setup::redis_at;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/0.1.0");
const BANNED: [&str; 10] = [
    "192.0.2.1",
    "192.0.2.4",
    "192.0.2.5",
    "192.0.2.21",
    "2001:db8::1",
    "198.51.100.3",
    "198.51.100.40",
    "2001:db8:40::1",
    "198.51.100.50",
    "198.51.100.60",
];
const SERVED: [&str; 3] = ["192.0.2.3", "192.0.2.25", "198.51.100.1"];

fn fixture(name: &str) -> String {
    fs::read_to_string(format!("{FIXTURES}/{name}")).unwrap()
}

fn entries(listing: &Value) -> Vec<String> {
    let mut entries: Vec<_> =
        listing["entries"].as_array().unwrap().iter().map(Value::to_string).collect();
    entries.sort();
    entries
}

/// A control plane with the fixtures' config, and with their embedded store if asked.
fn control(redis: &Redis, app: &Upstream, with_store: bool) -> Node {
    let mut node = Node::control("[services.shop]\nupstreams = ['a:1']", free_address(), &[]);
    node.stop();
    let store = Command::new("gzip").arg("-dc").arg(format!("{FIXTURES}/store.redb.gz")).output();
    fs::remove_file(node.path("control/store.redb")).unwrap();
    if with_store {
        fs::write(node.path("control/store.redb"), store.unwrap().stdout).unwrap();
    }
    fs::write(node.path("jail"), "jail").unwrap();
    let config = fixture("sidegate.toml")
        .replace("unix:/run/sidegate-test/app.sock", &app.address.to_string());
    node.write_config(&(config + &redis_at(&redis.url())));
    node.restart();
    node.ready()
}

fn stored_sidecar(control_url: &str) -> Node {
    let node = Node::sidecar(control_url, |mut command, folder| {
        fs::create_dir(folder.join("proxy-old")).unwrap();
        fs::copy(format!("{FIXTURES}/snapshot"), folder.join("proxy-old/snapshot")).unwrap();
        command.args(["--name", "old"]);
        command
    });
    node.ready()
}

fn assert_enforces(sidecar: &Node) {
    assert_eq!(BANNED.map(|client| sidecar.status_for(client)), [403; 10]);
    assert_eq!(SERVED.map(|client| sidecar.status_for(client)), [401; 3]);
}

fn assert_whole(control: &Node) {
    for (command, file) in
        [("ban list", "bans.json"), ("allow list", "allows.json"), ("audit", "audit.json")]
    {
        let mut before: Value = serde_json::from_str(&fixture(file)).unwrap();
        for entry in before["entries"].as_array_mut().unwrap() {
            if entry["target"] == "64:ff9b::cb00:7107" {
                entry["target"] = "203.0.113.7".into();
            }
        }
        let without_notes = |mut listing: Value| {
            // They say how a source stands now, which is not stored.
            for entry in listing["entries"].as_array_mut().unwrap() {
                entry["note"].take();
                entry["removal_commands"].take();
            }
            entries(&listing)
        };
        assert_eq!(without_notes(control.json(command)), without_notes(before), "{command}");
    }
}

#[test]
fn a_sidecars_snapshot_is_served_with_no_control_plane() {
    let sidecar = stored_sidecar(&format!("http://{}", free_address()));
    assert_enforces(&sidecar);
}

#[test]
fn the_embedded_store_opens_whole_and_each_ban_goes_to_its_author() {
    let (redis, app) = (Redis::start(), Upstream::named("app"));
    let mut control = control(&redis, &app, true);
    assert_whole(&control);
    let sidecar = stored_sidecar(&control.url());
    let mut as_jail = cli(&control.url());
    as_jail.env("SIDEGATE_ADMIN_TOKEN", "jail").args([
        "ban",
        "remove",
        "192.0.2.1",
        "192.0.2.2",
        "198.51.100.2",
    ]);
    Outcome::of(&mut as_jail).expect(0, "Removed 1 ban");
    control.restart();
    control.await_status("spare.sock");
    control.ok("ban remove 192.0.2.2");
    assert_enforces(&sidecar);
    assert_eq!(
        ["198.51.100.2", "192.0.2.2", "64:ff9b::203.0.113.7"]
            .map(|client| sidecar.status_for(client)),
        [401, 401, 403]
    );
    assert_eq!(control.json("status")["upstreams"][1]["drained"], true);
}

#[test]
fn the_keys_in_redis_open_whole() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(format!("{FIXTURES}/dump.rdb"), folder.path().join("dump.rdb")).unwrap();
    let redis = Redis::with(&format!("dir {}", folder.path().display()));
    let app = Upstream::named("app");
    let control = control(&redis, &app, false);
    assert_whole(&control);
    let sidecar = stored_sidecar(&control.url());
    assert_enforces(&sidecar);

    redis.call("HSET session:revoked user revoked");
    let visit = |id: &str| sidecar.connect().get("/", &[&format!("Cookie: JSESSIONID={id}")]);
    eventually("sessions are served", || visit("live").status() == 200);
    assert_eq!(visit("revoked").status(), 401);
    assert!(visit("moved").all("set-cookie").contains(&"JSESSIONID=new"));
}
