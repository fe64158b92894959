//! Bans and allow entries. What touches the store runs on both stores.

use sidegate_harness::{
    fleet::{Node, Outcome, cli, control, shop},
    grpc,
    http::Connection,
    process::free_address,
    redis::Redis,
    upstream::Upstream,
    wait::{eventually, throughout},
};

use crate::setup::{Site, meanwhile, redis_at, steady_client};

macro_rules! on_both_stores {
    ($($test:ident),*) => {$(
        mod $test {
            use super::*;

            #[test]
            fn embedded() {
                $test(Site::new(""));
            }

            #[test]
            fn redis() {
                let redis = Redis::start();
                $test(Site::new(&redis_at(&redis.url())));
            }
        }
    )*};
}

on_both_stores!(
    an_address_is_refused_until_its_last_ban_ends,
    an_allowed_address_inside_a_banned_network_is_served,
    bans_and_removals_survive_killing_everything,
    a_named_list_is_replaced_at_once,
    a_long_history_is_compacted_and_reads_back_whole
);

fn an_address_is_refused_until_its_last_ban_ends(site: Site) {
    site.control.run("ban add 192.0.2.1 --for 1h").expect(0, "In force on 1 sidecar");
    site.control.run("ban add 192.0.2.1 192.0.2.2 --for 1s").expect(0, "1 already there");
    eventually("the short ban ends", || site.sidecar.status_for("192.0.2.2") == 200);
    assert_eq!(site.statuses(["192.0.2.1"]), [403]);

    site.control.ok("ban add 198.51.100.0/24 198.51.100.5-198.51.100.9 2001:db8::/32");
    site.control.run("ban remove 198.51.100.0/24").expect(0, "198.51.100.5-198.51.100.9");
    assert_eq!(
        site.statuses(["198.51.100.4", "198.51.100.5", "198.51.100.9", "198.51.100.10"]),
        [200, 403, 403, 200]
    );
    assert_eq!(site.statuses(["2001:db8:ffff::1", "2001:db9::1"]), [403, 200]);
}

fn an_allowed_address_inside_a_banned_network_is_served(site: Site) {
    site.control.ok("allow add 192.0.2.7 --reason office");
    site.control.run("ban add 192.0.2.0/24").expect(0, "outrank");
    assert_eq!(site.statuses(["192.0.2.7", "192.0.2.8"]), [200, 403]);
    let why = site.control.json("why 192.0.2.7");
    assert_eq!(
        [&why["verdict"], &why["allows"][0]["reason"], &why["bans"][0]["target"]],
        ["allowed", "office", "192.0.2.0/24"]
    );
    site.control.run("allow list").expect(0, "192.0.2.7");
    site.control.ok("allow remove 192.0.2.7");
    assert_eq!(site.statuses(["192.0.2.7"]), [403]);
}

fn bans_and_removals_survive_killing_everything(mut site: Site) {
    site.control.ok("ban add 192.0.2.1 192.0.2.2 --reason scraping");
    site.control.ok("ban remove 192.0.2.2");
    site.control.process.kill();
    site.sidecar.restart();
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.2"]), [403, 200]);
    site.control.restart();
    site.control.await_ready();
    site.control.run("ban add 192.0.2.3").expect(0, "In force on 1 sidecar");
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.2", "192.0.2.3"]), [403, 200, 403]);
    assert_eq!(site.control.json("why 192.0.2.1")["bans"][0]["reason"], "scraping");
}

fn a_named_list_is_replaced_at_once(site: Site) {
    let list = |numbers| [grpc::addresses(numbers), vec!["192.0.2.1".to_owned()]].concat();
    let mut admin = site.control.admin();
    grpc::replace_list(&mut admin, "feed", &list(0..20_000)).unwrap();
    meanwhile(
        1,
        || steady_client(site.sidecar.address, "192.0.2.1", 403),
        || {
            let done = grpc::replace_list(&mut admin, "feed", &list(15_000..30_000)).unwrap();
            assert_eq!(
                (done.added, done.unchanged, done.removed, done.enforcement.unwrap().enforced),
                (10_000, 5001, 15_000, 1)
            );
        },
    );
    assert_eq!(site.statuses([&list(0..1)[0], &list(29_999..30_000)[0]]), [200, 403]);
    assert_eq!(site.control.ok("ban export").lines().count(), 15_001);
}

fn a_long_history_is_compacted_and_reads_back_whole(mut site: Site) {
    site.control.ok("ban add 192.0.2.1 192.0.2.2");
    site.control.ok("ban remove 192.0.2.2");
    for round in 0..16 {
        grpc::replace_list(
            &mut site.control.admin(),
            "feed",
            &grpc::addresses(round * 1000..round * 1000 + 40_000),
        )
        .unwrap();
    }
    throughout(2.5, "a round of compaction passes without a problem", || {
        site.control.metric("sidegate_control_problems") == 0.0
    });
    let before = site.control.ok("ban export");
    site.control.restart();
    site.control.await_ready();
    assert_eq!((site.control.ok("ban export"), before.lines().count()), (before, 40_001));
}

#[test]
fn the_next_request_on_an_open_connection_is_refused() {
    let site = Site::new("");
    let mut connection = Connection::from("127.0.0.9", site.sidecar.address);
    assert_eq!(connection.get("/", &[]).status(), 200);
    site.control.ok("ban add 127.0.0.9");
    assert_eq!(connection.get("/", &[]).status(), 403);
    assert_eq!(site.app.seen().len(), 1);
}

#[test]
fn an_ipv4_ban_holds_on_an_ipv6_socket() {
    let app = Upstream::named("app");
    let (control, address) = (control(&shop(&[app.address], "")), free_address());
    let _sidecar = Node::sidecar_with(
        &control.url(),
        &["--listen", &format!("[::ffff:127.0.0.1]:{}", address.port())],
    )
    .ready();
    control.ok("ban add 127.0.0.9");
    let status = |source| Connection::from(source, address).get("/", &[]).status();
    assert_eq!([status("127.0.0.9"), status("127.0.0.8")], [403, 200]);
    assert_eq!(app.last().header("x-forwarded-for"), Some("127.0.0.8"));
}

#[test]
fn a_timed_ban_ends_without_the_control_plane() {
    let mut site = Site::new("");
    site.control.ok("ban add 192.0.2.1 --for 4s");
    site.control.ok("ban add 192.0.2.2 --for 1h");
    site.control.process.kill();
    assert_eq!(site.statuses(["192.0.2.1"]), [403]);
    eventually("it is served again", || site.sidecar.status_for("192.0.2.1") == 200);
    assert_eq!(site.statuses(["192.0.2.2"]), [403]);
}

#[test]
fn a_bad_or_hazardous_target_changes_nothing() {
    let site = Site::new("");
    site.control.run("ban add 192.0.2.1 192.0.2.300").expect(1, "target 2: \"192.0.2.300\"");
    site.control.run("ban add 192.0.2.1 0.0.0.0/0").expect(1, "--force");
    site.control.run("ban add 127.0.0.0/24").expect(1, "covers the trusted proxy 127.0.0.1");
    site.control.run("ban add 192.0.2.1 --for 5").expect(2, "a number and a unit");
    site.control.run("ban add 192.0.2.1 --for=").expect(2, "a number and a unit");
    site.control.run("ban add 192.0.2.1 --timeout soon").expect(2, "duration \"soon\"");
    assert_eq!(site.control.ok("ban export"), "");
    site.control.ok("ban add 192.0.0.0/7 --force");
    assert_eq!(site.statuses(["192.0.2.1"]), [403]);
}

#[test]
fn export_prints_ranges_as_networks() {
    let site = Site::new("");
    site.control.ok("ban add 2001:db8::1 192.0.2.3-192.0.2.8");
    assert_eq!(site.control.ok("ban export"), "192.0.2.3\n192.0.2.4/30\n192.0.2.8\n2001:db8::1\n");
    assert_eq!(site.control.json("ban export")[0]["target"], "192.0.2.3-192.0.2.8");
}

#[test]
fn a_reason_cannot_drive_the_terminal() {
    let site = Site::new("");
    let reason = "恶意\n\u{1b}[2J";
    Outcome::of(cli(&site.control.url()).args(["ban", "add", "192.0.2.1", "--reason", reason]))
        .expect(0, "");
    for command in ["ban list", "why 192.0.2.1", "audit"] {
        site.control.run(command).expect(0, r"恶意\n\u{1b}[2J");
    }
    assert_eq!(site.control.json("ban list")["entries"][0]["reason"], reason);
}

#[test]
fn a_refusal_can_have_its_own_answer_or_none() {
    let site =
        Site::new("refusal = { status = 451, body = \"<p>No</p>\", content_type = \"text/html\" }");
    site.control.ok("ban add 127.0.0.9");
    let ask = || {
        Connection::from("127.0.0.9", site.sidecar.address)
            .try_send("GET / HTTP/1.1\r\nHost: a\r\n\r\n")
    };
    let answer = ask().unwrap();
    assert_eq!(
        (answer.status(), answer.header("content-type"), &*answer.text()),
        (451, Some("text/html"), "<p>No</p>")
    );
    site.reconfigure("refusal = { close = true }");
    assert!(ask().is_err());
    assert!(
        site.sidecar
            .connect()
            .try_send("GET / HTTP/1.1\r\nHost: a\r\nX-Forwarded-For: 127.0.0.9\r\n\r\n")
            .is_err()
    );
    assert!(site.app.seen().is_empty());
}

#[test]
fn a_list_in_dry_run_is_counted_and_served() {
    let site = Site::new("[blacklist]\ndry_run_lists = [\"trial\"]");
    grpc::replace_list(&mut site.control.admin(), "trial", &["192.0.2.1".to_owned()]).unwrap();
    assert_eq!(site.statuses(["192.0.2.1"]), [200]);
    assert_eq!(site.sidecar.metric("sidegate_requests_total{decision=\"would_refuse\"}"), 1.0);
    assert_eq!(site.control.json("why 192.0.2.1")["verdict"], "would refuse");
    site.reconfigure("");
    assert_eq!(site.statuses(["192.0.2.1"]), [403]);
}

#[test]
fn adding_redis_brings_the_embedded_bans_along() {
    let (mut site, redis) = (Site::new(""), Redis::start());
    site.control.ok("ban add 192.0.2.1");
    let config = shop(&[site.app.address], &redis_at(&redis.url()));
    site.control.write_config(&config);
    site.control.await_status("Redis at");
    site.control.run("ban add 192.0.2.2").expect(0, "In force on 1 sidecar");
    site.control.stop();
    assert_eq!(control(&config).ok("ban export"), "192.0.2.1\n192.0.2.2\n");
}

#[test]
fn a_longer_ban_keeps_the_reason_unless_it_has_its_own() {
    let site = Site::new("");
    site.control
        .run("ban add 192.0.2.7/24 --for 1h --reason fraud")
        .expect(0, "is the whole network 192.0.2.0/24");
    for (flags, reason) in [("--for 2h", "fraud"), ("--for 3h --reason spam", "spam")] {
        site.control.run(&format!("ban add 192.0.2.0/24 {flags}")).expect(0, "Added 1 ban");
        assert_eq!(site.control.json("why 192.0.2.1")["bans"][0]["reason"], reason);
    }
}
