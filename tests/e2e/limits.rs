//! Rate limits, on one sidecar and across the fleet, and the bans that they lead to.

use std::thread;

use sidegate_harness::{
    fleet::{Node, sidecar},
    grpc::{self, RUNTIME},
    http::Connection,
    wait::{eventually, throughout},
};

use sidegate_proto as pb;

use crate::setup::{Site, limit};

#[test]
fn a_minimum_interval_holds_for_each_visitor_and_page_however_it_is_spelled() {
    let site = Site::new(&limit("key = [\"ip\", \"path\"]\nrate = \"1/h\"\nburst = 1"));
    let mut connection = site.sidecar.connect();
    let statuses = ["/a", "//a", "/%61", "/a;x=1", "/a?n=2", "/A/", "/b"]
        .map(|path| connection.get_for("192.0.2.1", path).status());
    assert_eq!(statuses, [200, 429, 429, 429, 429, 429, 200]);
    assert_eq!(connection.get_for("192.0.2.2", "/a").status(), 200);
    let wait: u32 =
        connection.get_for("192.0.2.2", "/a").header("retry-after").unwrap().parse().unwrap();
    assert!((3500..=3600).contains(&wait), "{wait}");
}

#[test]
fn a_client_is_served_again_after_the_interval_and_the_status_can_be_set() {
    let site = Site::new(&limit("rate = \"1/3s\"\nrefusal = { status = 503 }"));
    assert_eq!(site.statuses(["192.0.2.1"; 2]), [200, 503]);
    eventually("it is served again", || site.statuses(["192.0.2.1"]) == [200]);
}

#[test]
fn an_ipv6_network_is_one_client_and_an_allowed_one_has_no_limit() {
    let site = Site::new(&limit("rate = \"2/h\""));
    assert_eq!(
        site.statuses(["2001:db8::1", "2001:db8::2", "2001:db8::ffff:0:0:3", "2001:db8:0:1::1"]),
        [200, 200, 429, 200]
    );
    site.control.ok("allow add 2001:db8::9");
    assert_eq!(site.statuses(["2001:db8::9"; 3]), [200; 3]);
}

#[test]
fn a_flood_of_keys_neither_frees_an_offender_nor_shuts_out_newcomers() {
    let site = Site::new(&limit("rate = \"1/h\""));
    let small = Node::sidecar_with(&site.control.url(), &["--limit-keys", "2048"]).ready();
    assert_eq!([small.status_for("192.0.2.1"), small.status_for("192.0.2.1")], [200, 429]);
    let mut connection = small.connect();
    assert!(
        grpc::addresses(0..20_000)
            .iter()
            .all(|client| connection.get_for(client, "/").status() == 200)
    );
    assert_eq!(small.status_for("192.0.2.1"), 429);
    assert!(
        small.metric("sidegate_bound_reached_total{bound=\"limit_keys\"}") >= 20_000.0 - 2048.0
    );
}

#[test]
fn counts_survive_changes_of_policy_and_blacklist() {
    let rule = limit("rate = \"1/h\"");
    let site = Site::new(&rule);
    assert_eq!(site.statuses(["192.0.2.1"; 2]), [200, 429]);
    site.control.ok("ban add 192.0.2.9");
    site.reconfigure(&format!("balance = \"round_robin\"\n[[services.shop.limits]]\nname = \"first\"\nrate = \"100/s\"\n{rule}"));
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.2"]), [429, 200]);
}

#[test]
fn a_missing_header_falls_back_to_the_address() {
    let site = Site::new(&limit("key = [\"header:X-Api-Key\"]\nrate = \"1/h\""));
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.2", "192.0.2.1"]), [200, 200, 429]);
    let with_key = |client: &str, key: &str| {
        site.sidecar
            .connect()
            .get("/", &[&format!("X-Forwarded-For: {client}"), &format!("x-api-key: {key}")])
            .status()
    };
    assert_eq!(
        [
            with_key("192.0.2.1", "a"),
            with_key("192.0.2.3", "a"),
            with_key("192.0.2.3", "b"),
            with_key("192.0.2.1", "")
        ],
        [200, 429, 200, 429]
    );
}

#[test]
fn a_limit_holds_across_workers() {
    let site = Site::new(&limit("rate = \"10/d\""));
    let wide = Node::sidecar_with(&site.control.url(), &["--workers", "4"]).ready();
    let connections: Vec<_> = (0..16).map(|_| wide.connect()).collect();
    thread::scope(|scope| {
        for mut connection in connections {
            scope.spawn(move || (0..20).for_each(|_| drop(connection.get_for("192.0.2.1", "/"))));
        }
    });
    assert_eq!(site.app.seen().len(), 10);
}

#[test]
fn paths_choose_limits_and_a_refused_request_uses_up_no_other_limit() {
    let site = Site::new(&format!(
        "[[services.shop.limits]]\nname = \"all\"\nrate = \"4/h\"\n{}",
        limit("rate = \"1/h\"\npaths = [\"/login\"]")
    ));
    let mut connection = site.sidecar.connect();
    let paths = [
        "/login",
        "/LOGIN/x",
        "/login;a=b",
        "/x/..;/login",
        "/login%2fx",
        "/loginx",
        "/group%2fproject",
        "/",
        "/",
    ];
    assert_eq!(
        paths.map(|path| connection.get(path, &[]).status()),
        [200, 429, 429, 400, 400, 200, 200, 200, 429]
    );
}

#[test]
fn a_limit_in_dry_run_is_counted_and_served() {
    let site = Site::new(&limit(
        "rate = \"1/h\"\ndry_run = true\nban = { after = 1, within = \"1m\", for = \"1h\" }",
    ));
    assert_eq!(site.statuses(["192.0.2.1"; 3]), [200; 3]);
    assert_eq!(site.sidecar.metric("sidegate_limit_exceeded_total{limit=\"test\"}"), 2.0);
    throughout(0.5, "nobody is banned", || site.control.ok("ban export").is_empty());
}

#[test]
fn a_fleet_limit_is_shared_and_is_split_evenly_without_the_control_plane() {
    let mut site = Site::new(&limit("rate = \"20/d\"\nscope = \"fleet\""));
    let other = sidecar(&site.control);
    assert_eq!(site.statuses(["192.0.2.1"; 20]), [200; 20]);
    throughout(1.5, "the first sidecar refuses", || site.statuses(["192.0.2.1"]) == [429]);
    // The other sidecar hears of the fleet's debt in answer to its own first report.
    assert_eq!(other.status_for("192.0.2.1"), 200);
    let mut newcomers = grpc::addresses(0..1000).into_iter();
    throughout(1.5, "other clients are served", || {
        other.status_for(&newcomers.next().unwrap()) == 200
    });
    assert_eq!(other.status_for("192.0.2.1"), 429);

    site.control.process.kill();
    eventually("the sidecar notices", || site.sidecar.metric("sidegate_control_connected") == 0.0);
    assert_eq!(
        site.statuses(["192.0.2.2"; 20]).iter().filter(|&&status| status == 200).count(),
        10
    );
}

#[test]
fn a_client_that_keeps_breaking_a_limit_is_banned_everywhere_for_a_time() {
    let site =
        Site::new(&limit("rate = \"1/h\"\nban = { after = 4, within = \"1m\", for = \"5s\" }"));
    let other = sidecar(&site.control);
    assert_eq!(site.statuses(["192.0.2.1"; 3]), [200, 429, 429]);
    assert_eq!([other.status_for("192.0.2.1"), other.status_for("192.0.2.1")], [200, 429]);
    throughout(0.5, "three refusals are not enough", || site.control.ok("ban export").is_empty());
    assert_eq!(other.status_for("192.0.2.1"), 429);
    eventually("it is banned", || {
        site.control.json("why 192.0.2.1")["bans"][0]["reason"] == "limit test of service shop"
    });
    eventually("both refuse it", || {
        [site.sidecar.status_for("192.0.2.1"), other.status_for("192.0.2.1")] == [403, 403]
    });
    eventually("the ban ends", || site.sidecar.status_for("192.0.2.1") == 429);
}

#[test]
fn proxies_are_never_banned_automatically_and_such_bans_are_bounded() {
    let site = Site::new(
        &(limit("rate = \"1/h\"\nban = { after = 1, within = \"1m\", for = \"1h\" }")
            + "[blacklist]\nmax_auto_bans = 2"),
    );
    site.control.ok("allow add 192.0.2.7");
    assert_eq!(site.statuses(["192.0.2.7"; 3]), [200; 3]);
    for source in ["127.0.0.1", "127.0.0.9"] {
        let mut connection = Connection::from(source, site.sidecar.address);
        assert_eq!([(); 3].map(|()| connection.get("/", &[]).status()), [200, 429, 429]);
    }
    for (client, banned) in
        [("192.0.2.1", "192.0.2.1\n"), ("2001:db8::1", "192.0.2.1\n2001:db8::/64\n")]
    {
        site.statuses([client; 2]);
        eventually("it is banned", || site.control.ok("ban export") == banned);
    }
    site.control.run("status").expect(0, "max_auto_bans");
    site.statuses(["192.0.2.2"; 2]);
    eventually("the ban that has no room is counted", || {
        site.control.metric("sidegate_control_bound_reached_total{bound=\"auto_bans\"}") == 1.0
    });
    site.control.run("ban remove 192.0.2.1").expect(0, "Removed 1 ban");
    assert_eq!(site.control.ok("ban export"), "2001:db8::/64\n");
    assert!(!site.control.ok("status").contains("max_auto_bans"));
}

#[test]
fn refusals_that_are_reported_after_the_ban_was_lifted_count_for_nothing() {
    let site = Site::new(&limit("rate = '1/d'\nban = { after = 1, within = '1h', for = '1h' }"));
    site.control.ok("ban add 192.0.2.1");
    let version = serde_json::from_value(site.control.json("status")["version"].clone()).unwrap();
    site.control.ok("ban remove 192.0.2.1");

    let hello = pb::Hello { name: "late".to_owned(), ..Default::default() };
    let (reports, _notices) = RUNTIME.block_on(grpc::greet(&site.control.url(), hello)).unwrap();
    let send = |kind| RUNTIME.block_on(reports.send(pb::Report { kind: Some(kind) })).unwrap();

    send(pb::report::Kind::Ack(pb::Ack { version, ..Default::default() }));
    let offence = |target: &str| pb::Offence {
        limit: "test".to_owned(),
        target: target.to_owned(),
        count: 1,
    };
    let offences = ["192.0.2.1", "192.0.2.2"].map(offence).into();
    send(pb::report::Kind::Usage(pb::Usage { offences, spent: Vec::new() }));
    eventually("the report is taken", || site.statuses(["192.0.2.2"]) == [403]);
    assert_eq!(site.control.ok("ban export"), "192.0.2.2\n");
}

#[test]
fn a_changed_rate_applies_at_once() {
    for scope in ["local", "fleet"] {
        let rule = |rate: &str| {
            limit(&format!(
                "rate = '{rate}'\nscope = '{scope}'\nban = {{ after = 3, within = '1h', for = '1h' }}"
            ))
        };
        let site = Site::new(&rule("1/d"));
        assert_eq!(site.statuses(["192.0.2.1"; 3]), [200, 429, 429]);
        site.reconfigure(&rule("1000/s"));
        throughout(0.5, "it is served", || site.statuses(["192.0.2.1"]) == [200]);
        site.reconfigure(&rule("2/d"));
        assert_eq!(site.statuses(["192.0.2.1"; 3]), [200, 200, 429]);
        throughout(0.5, "refusals under the old rate do not count", || {
            site.control.ok("ban export").is_empty()
        });
    }
}

#[test]
fn lifting_a_ban_clears_that_clients_counts_and_offences() {
    for (settings, client) in
        [("key = ['ip', 'path']", "192.0.2.1"), ("scope = 'fleet'", "2001:db8::1")]
    {
        let site = Site::new(&limit(&format!(
            "{settings}\nrate = '3/d'\nban = {{ after = 3, within = '1h', for = '1h' }}"
        )));
        assert_eq!(site.statuses(["192.0.2.2"; 3]), [200; 3]);
        // The refusals after the third would count towards a next ban.
        let mut connection = site.sidecar.connect();
        let burst = sidegate_harness::http::request(
            "GET",
            "/",
            &[&format!("X-Forwarded-For: {client}")],
            "",
        );
        connection.write(burst.repeat(8));
        eventually("it is banned", || site.statuses([client]) == [403]);
        site.control.ok(&format!("ban remove {}", site.control.ok("ban export").trim()));

        assert_eq!(site.statuses([client]), [200]);
        throughout(0.3, "it stays lifted", || site.control.ok("ban export").is_empty());
        assert_eq!(
            site.statuses([client, client, client, client, "192.0.2.2"]),
            [200, 200, 429, 429, 429]
        );
        throughout(0.5, "two refusals are not enough", || site.control.ok("ban export").is_empty());
    }
}

#[test]
fn a_dry_run_refuses_no_ambiguous_path() {
    let site = Site::new(&limit("rate = '1/h'\npaths = ['/login']\ndry_run = true"));
    assert_eq!(site.sidecar.connect().get("/x/..;/login", &[]).status(), 200);
    assert_eq!(site.sidecar.metric("sidegate_requests_total{decision=\"would_refuse\"}"), 1.0);
}

#[test]
fn clients_behind_nat64_are_their_ipv4_addresses() {
    let site = Site::new(&limit("rate = '1/h'"));
    site.control.ok("ban add 198.51.100.0/24");
    assert_eq!(
        site.statuses([
            "64:ff9b::192.0.2.1",
            "64:ff9b::c000:202",
            "192.0.2.1",
            "64:ff9b::198.51.100.7"
        ]),
        [200, 200, 429, 403]
    );
    assert_eq!(site.app.last().header("x-real-ip"), Some("192.0.2.2"));
    site.control.run("why 64:ff9b::198.51.100.7").expect(0, "198.51.100.7 is refused");
    // The prefix makes nobody a trusted proxy.
    assert_eq!(site.statuses(["198.51.100.7, 64:ff9b::127.0.0.1"]), [200]);
}
