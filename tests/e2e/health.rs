//! Upstreams that fail, recover, or are drained.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use sidegate_harness::{
    fleet::{Node, pair, shop, sidecar},
    http::{get, request},
    process::free_address,
    upstream::Upstream,
    wait::eventually,
};

use crate::setup::{Site, meanwhile, steady_client};

/// The upstreams that answer a few requests, in alphabetical order.
fn answering(sidecar: &Node) -> String {
    (0..6)
        .map(|_| get(sidecar.address, "/").text())
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .collect()
}

fn checked(name: &'static str) -> (Upstream, Arc<AtomicBool>) {
    let healthy = Arc::new(AtomicBool::new(true));
    let flag = healthy.clone();
    (
        Upstream::new(move |call| {
            call.answer(
                if call.request.target() == "/healthz" && !flag.load(SeqCst) { 500 } else { 200 },
                name,
            )
        }),
        healthy,
    )
}

#[test]
fn checks_take_upstreams_out_and_back_and_readiness_can_follow_them() {
    let ((a, a_healthy), (b, b_healthy)) = (checked("a"), checked("b"));
    let settings = "balance = \"round_robin\"\nready_follows_upstreams = true\nhealth = { path = \"/healthz\", every = \"50ms\" }";
    let (control, sidecar) = pair(&shop(&[a.address, b.address], settings));
    a_healthy.store(false, SeqCst);
    eventually("only b gets requests", || answering(&sidecar) == "b");
    assert!(control.await_status("0 of 1").contains("fails its health check: it answered 500"));
    assert!(sidecar.is_ready());

    b_healthy.store(false, SeqCst);
    eventually("the sidecar is not ready", || !sidecar.is_ready());
    assert_eq!(answering(&sidecar), "ab", "when all look down, all are tried");
    a_healthy.store(true, SeqCst);
    eventually("only a gets requests", || answering(&sidecar) == "a");
    assert_eq!(
        (
            sidecar.is_ready(),
            sidecar.metric(&format!("sidegate_upstream_up{{upstream=\"{}\"}}", b.address))
        ),
        (true, 0.0)
    );
}

#[test]
fn a_dead_upstream_is_passed_over_for_the_backup_and_comes_back() {
    let (address, backup) = (free_address(), Upstream::named("backup"));
    let (control, sidecar) = pair(&format!(
        "[services.shop]\nupstreams = [\"{address}\", {{ address = \"{}\", backup = true }}]",
        backup.address
    ));
    assert_eq!(
        (answering(&sidecar).as_str(), sidecar.metric("sidegate_upstream_failures_total")),
        ("backup", 1.0)
    );
    eventually("status says why", || {
        answering(&sidecar) == "backup" && control.ok("status").contains("Connection refused")
    });
    let _primary = Upstream::named_at("primary", address);
    eventually("the primary is back", || answering(&sidecar) == "primary");
    eventually("status forgets it", || !control.ok("status").contains("Connection refused"));
}

#[test]
fn an_upstream_that_keeps_failing_requests_is_ejected() {
    let (broken, sound) = (Upstream::new(|call| call.hang_up()), Upstream::named("sound"));
    let (_control, sidecar) =
        pair(&shop(&[broken.address, sound.address], "balance = \"round_robin\""));
    assert_eq!([answering(&sidecar), answering(&sidecar), answering(&sidecar)], ["sound"; 3]);
    assert_eq!(broken.seen().len(), 3);
}

#[test]
fn passing_checks_do_not_end_an_ejection() {
    let broken = Upstream::new(|call| match call.request.target() {
        "/healthz" => call.answer(200, ""),
        _ => call.hang_up(),
    });
    let sound = Upstream::named("sound");
    let settings = "balance = 'round_robin'\nhealth = { path = '/healthz', every = '20ms' }";
    let (_control, sidecar) = pair(&shop(&[broken.address, sound.address], settings));
    let seen = |target| broken.seen().iter().filter(|request| request.target() == target).count();
    eventually("it is ejected", || answering(&sidecar) == "sound" && seen("/") >= 3);
    let (failed, checks) = (seen("/"), seen("/healthz"));
    eventually("more checks have passed", || seen("/healthz") > checks + 5);
    assert_eq!((answering(&sidecar).as_str(), seen("/")), ("sound", failed));
}

#[test]
fn drains_and_policy_changes_hold_across_the_fleet_and_fail_no_request() {
    let (a, b) = (Upstream::named("a"), Upstream::named("b"));
    let config =
        |more: &str| shop(&[a.address, b.address], &format!("balance = \"round_robin\"\n{more}"));
    let (mut control, first) = pair(&config(""));
    let second = sidecar(&control);
    meanwhile(
        8,
        || steady_client(first.address, "192.0.2.1", 200),
        || {
            for seconds in 5..8 {
                control.reconfigure(&config(&format!("timeouts = {{ read = \"{seconds}0s\" }}")));
            }
            control
                .run(&format!("upstream drain {} --reason upgrade", a.address))
                .expect(0, "In force on 2 sidecars");
            control.run(&format!("upstream drain {}", b.address)).expect(1, "last upstream");
            control
                .run("upstream drain 127.0.0.1:1")
                .expect(1, &format!("there are {}", a.address));
            control.restart();
            eventually("both are back", || {
                control.run("status").text.matches("current").count() == 2
            });
            control.await_status("drained");
            assert_eq!(
                [answering(&first), answering(&second), answering(&sidecar(&control))],
                ["b"; 3]
            );
            control.run(&format!("upstream resume {}", a.address)).expect(3, "2 of 3");
            assert_eq!(answering(&second), "ab");
        },
    );
}

#[test]
fn a_slow_page_is_not_tried_elsewhere_and_ejects_no_server() {
    for closes_on_probes in [false, true] {
        let apps = [(); 3].map(|()| {
            Upstream::new(move |call| match call.request.first_line.as_str() {
                "GET / HTTP/1.1" => call.answer(200, "app"),
                "OPTIONS / HTTP/1.1" if closes_on_probes => call.hang_up(),
                "OPTIONS / HTTP/1.1" => call.answer(405, ""),
                _ => call.hang(),
            })
        });
        let ([a, b, c], backup) =
            (apps.each_ref().map(|app| app.address), Upstream::named("backup"));
        let (_control, sidecar) = pair(&format!(
            "[services.shop]\nupstreams = ['{a}', '{b}', '{c}', {{ address = '{}', backup = true }}]\ntimeouts = {{ read = '2s' }}",
            backup.address
        ));
        let mut waiting = [(); 12].map(|()| sidecar.connect());
        for (number, connection) in waiting.iter_mut().enumerate() {
            connection.write(request(["GET", "POST"][number % 2], "/slow", &[], ""));
        }
        assert_eq!(waiting.map(|mut connection| connection.head().status()), [504; 12]);
        let deliveries =
            apps.iter().flat_map(Upstream::seen).filter(|seen| seen.target() == "/slow");
        assert_eq!((deliveries.count(), answering(&sidecar).as_str()), (12, "app"));
        assert!(backup.seen().is_empty() && !sidecar.process.log().contains("passed over"));
    }
}

#[test]
fn uploads_that_a_server_tires_of_do_not_eject_it() {
    let site = Site::before(Upstream::new(|call| call.hang_up()), "");
    for _ in 0..5 {
        let stalled = request("POST", "/raw", &["Content-Length: 10"], "") + "half";
        assert_eq!(site.sidecar.connect().send(stalled).status(), 502);
    }
    assert!(!site.sidecar.process.log().contains("passed over"));
}

#[test]
fn a_client_that_spoils_each_trial_does_not_keep_a_server_out() {
    let (address, backup) = (free_address(), Upstream::named("backup"));
    let (_control, sidecar) = pair(&format!(
        "[services.shop]\nupstreams = ['{address}', {{ address = '{}', backup = true }}]\nbounds = {{ client_timeout = '50ms' }}",
        backup.address
    ));
    assert_eq!(answering(&sidecar), "backup");
    let primary = Upstream::named_at("primary", address);
    eventually("a stalled upload was its trial", || {
        let stalled = request("POST", "/", &["Content-Length: 1"], "");
        assert_eq!(sidecar.connect().send(stalled).status(), 408);
        primary.server.accepted() > 0
    });
    assert_eq!(answering(&sidecar), "primary");
}
