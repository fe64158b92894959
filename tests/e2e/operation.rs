//! Stopping, replacing and observing a sidecar.

use std::{
    fs,
    process::{Command, Stdio},
    sync::{Arc, Barrier},
};

use sidegate_harness::{
    fleet::Node,
    http::{Connection, get, request},
    process::{Process, Signal, output, wrapped},
    upstream::Upstream,
    wait::eventually,
};

use crate::setup::{Site, limit, meanwhile, steady_client};

#[test]
fn sigterm_turns_readiness_off_keeps_accepting_and_finishes_requests() {
    let gate = Arc::new(Barrier::new(2));
    let held = gate.clone();
    let app = Upstream::new(move |call| {
        if call.request.target() == "/slow" {
            held.wait();
        }
        call.answer(200, "done")
    });
    let site = Site::before(app, "");
    let mut sidecar =
        Node::sidecar_with(&site.control.url(), &["--drain-delay", "3s", "--drain-timeout", "10m"])
            .ready();
    let (mut slow, mut idle) = (sidecar.connect(), sidecar.connect());
    slow.write(request("POST", "/slow", &[], "x"));
    idle.get("/", &[]);
    sidecar.process.signal(Signal::TERM);
    eventually("it is not ready", || !sidecar.is_ready());
    let late = get(sidecar.address, "/");
    assert_eq!(
        (late.status(), late.header("connection"), get(sidecar.ops, "/healthz").status()),
        (200, Some("close"), 200)
    );

    eventually("it stops accepting", || Connection::try_open(sidecar.address, None).is_err());
    assert!(idle.is_closed() && !sidecar.process.has_exited());
    gate.wait();
    assert_eq!(slow.send("").text(), "done");
    assert!(sidecar.process.exit_status().success());
}

#[test]
fn a_request_that_never_ends_is_cut_at_the_deadline() {
    let site = Site::before(Upstream::new(|call| call.hang()), "timeouts = { read = \"10m\" }");
    let mut sidecar = Node::sidecar_with(&site.control.url(), &["--drain-timeout", "1s"]).ready();
    let mut stuck = sidecar.connect();
    stuck.write(request("GET", "/", &[], ""));
    eventually("it is in flight", || !site.app.seen().is_empty());
    sidecar.stop();
    assert!(stuck.is_closed());
}

#[test]
fn a_new_process_takes_over_the_port_and_no_request_fails() {
    let mut site = Site::new("");
    site.control.ok("ban add 192.0.2.1");
    let address = site.sidecar.address;
    let new_connection_each_time = || move || assert_eq!(get(address, "/").status(), 200);
    meanwhile(2, new_connection_each_time, || {
        meanwhile(
            4,
            || steady_client(address, "192.0.2.2", 200),
            || {
                for _ in 0..2 {
                    let mut successor = wrapped(&["env"], &site.sidecar.command);
                    let successor =
                        Process::spawn(successor.arg("--take-over"), &site.sidecar.path("log"));
                    assert!(site.sidecar.process.exit_status().success());
                    site.sidecar.process = successor;
                    site.control.run("ban add 192.0.2.3").expect(0, "In force on 1 sidecar");
                }
            },
        );
    });
    site.control.ok("ban add 192.0.2.4");
    site.control.process.kill();
    site.sidecar.restart();
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.4"]), [403, 403]);
}

#[test]
fn the_access_log_gives_the_decision_and_holds_no_session_id() {
    let (site, folder) = (Site::new(&limit("rate = \"1/h\"")), tempfile::tempdir().unwrap());
    site.control.ok("ban add 192.0.2.9");
    let [combined, json] = ["combined", "json"].map(|format| {
        let path = folder.path().join(format);
        let mut sidecar = Node::sidecar_with(
            &site.control.url(),
            &["--access-log", path.to_str().unwrap(), "--access-log-format", format],
        )
        .ready();
        for client in ["192.0.2.1", "192.0.2.1", "192.0.2.9"] {
            let headers = [
                &format!("X-Forwarded-For: {client}"),
                "Cookie: JSESSIONID=SECRET",
                "Referer: http://a/?PHPSESSID=SECRET",
                "User-Agent: say \"hi\"",
                "X-Request-Id: r1",
            ];
            sidecar.connect().get("/a;jsessionid=SECRET?x=1", &headers);
        }
        eventually("all is logged", || fs::read_to_string(&path).unwrap().lines().count() == 3);
        let text = fs::read_to_string(&path).unwrap();
        fs::remove_file(&path).unwrap();
        sidecar.process.signal(Signal::HUP);
        eventually("the log is reopened", || path.exists());
        get(sidecar.address, "/last");
        sidecar.stop();
        assert!(
            fs::read_to_string(&path).unwrap().contains("/last") && !text.contains("SECRET"),
            "{text}"
        );
        text
    });
    let served = combined.lines().find(|line| line.contains(" 200 ")).unwrap();
    assert!(served.starts_with("192.0.2.1 - - ["), "{served}");
    assert!(served.ends_with(r#"+0000] "GET /a;jsessionid=-?x=1 HTTP/1.1" 200 3 "http://a/?PHPSESSID=-" "say \x22hi\x22" forwarded "-" "r1""#), "{served}");
    let lines = json.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let mut decisions: Vec<_> = lines
        .map(|line| format!("{} {} {}", line["status"], line["decision"], line["reason"]))
        .collect();
    decisions.sort();
    assert_eq!(
        decisions,
        [r#"200 "forwarded" """#, r#"403 "banned" "blacklist""#, r#"429 "limited" "test""#]
    );
}

#[test]
fn an_access_log_that_nobody_reads_blocks_no_request() {
    let (site, folder) = (Site::new(""), tempfile::tempdir().unwrap());
    site.control.ok("ban add 192.0.2.9");
    let pipe = folder.path().join("pipe");
    output(Command::new("mkfifo").arg(&pipe));
    let _unread = fs::File::options().read(true).write(true).open(&pipe).unwrap();
    let sidecar =
        Node::sidecar_with(&site.control.url(), &["--access-log", pipe.to_str().unwrap()]).ready();
    let mut connection = sidecar.connect();
    assert!((0..12_000).all(|_| connection.get_for("192.0.2.9", "/").status() == 403));
    assert!(sidecar.metric("sidegate_bound_reached_total{bound=\"access_log\"}") > 0.0);
}

#[test]
fn metrics_count_decisions_and_parse_in_prometheus_own_tool() {
    let site = Site::new(&limit("rate = \"1/h\""));
    site.control.ok("ban add 192.0.2.9");
    assert_eq!(
        site.statuses(["192.0.2.1", "192.0.2.1", "192.0.2.9", "192.0.2.9"]),
        [200, 429, 403, 403]
    );
    let counts = ["forwarded", "limited", "banned"].map(|decision| {
        site.sidecar.metric(&format!("sidegate_requests_total{{decision=\"{decision}\"}}"))
    });
    assert_eq!(
        (counts, site.sidecar.metric("sidegate_upstream_latency_seconds_bucket{le=\"+Inf\"}")),
        ([1.0, 1.0, 2.0], 1.0)
    );
    assert_eq!(
        site.control.json("status")["version"]["sequence"].as_f64(),
        Some(site.sidecar.metric("sidegate_snapshot_sequence"))
    );
    assert_eq!(site.sidecar.connect().get_for("192.0.2.2", "/metrics").text(), "app");

    for node in [&site.sidecar, &site.control] {
        // promtool reads OpenMetrics only when it imports samples, and those need a time.
        let text = get(node.ops, "/metrics").text();
        let stamped: String = text
            .lines()
            .map(|line| format!("{line}{}\n", if line.starts_with('#') { "" } else { " 1000" }))
            .collect();
        fs::write(node.path("metrics"), stamped).unwrap();
        let mut import = Command::new("promtool");
        output(
            import
                .args(["tsdb", "create-blocks-from", "openmetrics"])
                .args([node.path("metrics"), node.path("blocks")])
                .stdin(Stdio::null()),
        );
    }
}
