//! Many changes at once, large ones, and a store that cannot take them.

use std::{fs, thread};

use sidegate_harness::{
    fleet::{Node, control, shop, sidecar},
    grpc::{self, RUNTIME, ipv6_addresses},
    process::{free_address, slow_disk, wrapped},
    wait::{eventually, throughout},
};
use sidegate_proto as pb;
use tokio::task::JoinSet;
use tonic::Code;

use crate::setup::Site;

/// With a ban-only token `jail`.
fn with_slow_disk(delay_ms: u32) -> Node {
    let mut control = control(&shop(&[free_address()], ""));
    fs::write(control.path("jail"), "jail").unwrap();
    control.write_config(&shop(
        &[free_address()],
        "[[tokens]]\nname = 'jail'\nrole = 'ban-only'\nfile = 'jail'",
    ));
    slow_disk(&mut control.command, control.folder.path(), delay_ms);
    control.restart();
    control.ready()
}

fn sequence(control: &Node) -> u64 {
    control.json("status")["version"]["sequence"].as_u64().unwrap()
}

#[test]
fn changes_that_wait_together_share_a_commit_and_each_gets_its_own_answer() {
    let mut control = with_slow_disk(300);
    let mut calls = JoinSet::new();
    let targets = grpc::addresses(0..60).into_iter().map(|target| (target, ""));
    let one_target = ["1d", "1h", "2h", "3h"].map(|duration| ("192.0.2.1".to_owned(), duration));
    for (target, duration) in targets.chain(one_target) {
        let mut admin = control.admin();
        let request = pb::AddRequest {
            duration: duration.to_owned(),
            reason: duration.to_owned(),
            ..grpc::ban_request(&target)
        };
        calls.spawn_on(
            async move { admin.add_bans(request).await.unwrap().into_inner() },
            RUNTIME.handle(),
        );
    }
    let answers = RUNTIME.block_on(calls.join_all());
    assert!(answers.iter().all(|answer| answer.added + answer.unchanged == 1));
    assert!(sequence(&control) < 16, "{}", sequence(&control));

    control.restart();
    control.await_ready();
    assert_eq!(control.ok("ban export").lines().count(), 61);
    assert_eq!(control.json("why 192.0.2.1")["bans"][0]["reason"], "1d");
    assert_eq!(control.json("audit --limit 100")["entries"].as_array().unwrap().len(), 64);
}

#[test]
fn a_tokens_backlog_is_bounded_delays_no_other_token_and_goes_when_its_callers_hang_up() {
    let control = with_slow_disk(200);
    let mut calls = JoinSet::new();
    // Changes to one target cannot share a commit.
    for jail in [(); 4].map(|()| grpc::admin(&control.url(), "jail")) {
        for mut jail in vec![jail; 400] {
            let call = async move { jail.add_bans(grpc::ban_request("192.0.2.1")).await };
            calls.spawn_on(call, RUNTIME.handle());
        }
    }
    let refusal = loop {
        if let Err(refusal) = RUNTIME.block_on(calls.join_next()).unwrap().unwrap() {
            break refusal;
        }
    };
    assert!(
        refusal.code() == Code::Unavailable && refusal.message().contains("try again"),
        "{refusal}"
    );
    control.run("ban add 192.0.2.2").expect(0, "Added 1 ban");
    RUNTIME.block_on(calls.shutdown());

    let mut jail = grpc::admin(&control.url(), "jail");
    eventually("the token is served again", || {
        RUNTIME.block_on(jail.add_bans(grpc::ban_request("192.0.2.3"))).is_ok()
    });
    let audit = control.json("audit --limit 1000");
    let made = audit["entries"].as_array().unwrap().len();
    assert!(made < 300, "{made} changes were made");
}

#[test]
fn a_ban_does_not_wait_for_an_import_and_both_are_stored() {
    let mut control = with_slow_disk(500);
    let written = || fs::metadata(control.path("control/store.redb")).unwrap().modified().unwrap();
    let before = written();
    thread::scope(|scope| {
        scope.spawn(|| {
            grpc::replace_list(&mut control.admin(), "big", &ipv6_addresses(600_000)).unwrap()
        });
        eventually("the import is being stored", || written() > before);
        control.ok("ban add 192.0.2.1");
        assert_eq!(control.metric("sidegate_control_bans"), 1.0);
    });
    assert_eq!(control.metric("sidegate_control_bans"), 600_001.0);
    control.restart();
    assert_eq!(control.ready().metric("sidegate_control_bans"), 600_001.0);
}

#[test]
fn with_its_disk_full_the_control_plane_serves_what_is_stored_and_says_to_make_room() {
    let mut control = control(&shop(&[free_address()], ""));
    control.ok("ban add 192.0.2.1");
    control.process.kill();
    let folder = control.path("control").display().to_string();
    // The copy has holes, so that redb finds no room inside the file either.
    let fill = format!(
        "cp {folder}/store.redb {folder}.redb && mount -t tmpfs -o size=8m none {folder} && \
         cp --sparse=always {folder}.redb {folder}/store.redb && ! cat /dev/zero >{folder}/filler && exec \"$@\""
    );
    control.command = wrapped(
        &["unshare", "--map-root-user", "--mount", "sh", "-c", &fill, "sh"],
        &control.command,
    );
    control.restart();
    control.await_ready();
    let sidecar = sidecar(&control);
    assert_eq!(sidecar.status_for("192.0.2.1"), 403);
    let refusal =
        grpc::replace_list(&mut control.admin(), "feed", &grpc::addresses(0..100_000)).unwrap_err();
    assert!(refusal.message().contains("make room"), "{refusal}");

    control.await_status("make room");

    fs::remove_file(format!("/proc/{}/root{folder}/filler", control.process.id())).unwrap();
    control.run("ban add 192.0.2.3").expect(0, "In force on 1 sidecar");
    assert_eq!(control.ok("ban export"), "192.0.2.1\n192.0.2.3\n");
    eventually("nothing is wrong", || control.metric("sidegate_control_problems") == 0.0);
}

#[test]
fn exports_that_nobody_reads_hold_no_thread_and_end_with_an_error() {
    const EXPORTS: usize = 24;
    let control = control(&shop(&[free_address()], ""));
    grpc::replace_list(&mut control.admin(), "big", &ipv6_addresses(200_000)).unwrap();
    let start = |_| {
        RUNTIME.block_on(control.admin().export_bans(pb::ExportRequest {})).unwrap().into_inner()
    };
    let mut exports: Vec<_> = (0..EXPORTS).map(start).collect();
    let timed_out =
        || control.metric("sidegate_control_bound_reached_total{bound=\"export_timeout\"}");
    let threads = || fs::read_dir(format!("/proc/{}/task", control.process.id())).unwrap().count();
    eventually("those that wait have no thread each", || {
        threads() + (timed_out() as usize) < EXPORTS
    });
    eventually("they time out", || timed_out() > 0.0);
    eventually("all time out", || timed_out() == EXPORTS as f64);
    let end = loop {
        match RUNTIME.block_on(exports[0].message()) {
            Ok(Some(_)) => {}
            end => break end,
        }
    };
    assert_eq!(end.unwrap_err().code(), Code::DeadlineExceeded);
}

#[test]
fn banning_a_target_again_keeps_the_time_of_the_first_ban() {
    let mut site = Site::new("");
    let replace = |site: &Site| {
        grpc::replace_list(&mut site.control.admin(), "feed", &["192.0.2.1".to_owned()]).unwrap()
    };
    let since = |site: &Site| {
        [0, 1].map(|ban| site.control.json("why 192.0.2.1")["bans"][ban]["created_at"].to_string())
    };
    site.control.ok("ban add 192.0.2.1 --for 1h");
    replace(&site);
    let first = since(&site);
    throughout(1.1, "it is refused", || site.statuses(["192.0.2.1"]) == [403]);
    site.control.ok("ban add 192.0.2.1 --for 1m");
    site.control.ok("ban add 192.0.2.1 --for 1d");
    replace(&site);
    site.control.restart();
    site.control.await_ready();
    assert_eq!(since(&site), first);

    site.control.ok("ban remove 192.0.2.1 --no-wait");
    site.control.ok("ban add 192.0.2.1 --no-wait");
    assert!(since(&site)[0] > first[0]);
}
