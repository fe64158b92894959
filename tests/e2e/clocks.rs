//! A clock that jumps ends no ban.

use sidegate_harness::{
    fleet::{Node, sidecar},
    process::{FakeClock, Signal, free_address},
    redis::Redis,
    wait::{eventually, throughout},
};

use crate::setup::{Site, redis_at};

fn restart_with_clock(node: &mut Node, offset: &str) -> FakeClock {
    let clock = FakeClock::new(&mut node.command, node.folder.path());
    clock.shift(offset);
    node.restart();
    clock
}

#[test]
fn a_sidecar_whose_clock_is_a_day_ahead_keeps_its_bans_and_is_named() {
    let mut site = Site::new("");
    let clock = restart_with_clock(&mut site.sidecar, "+1d");
    site.sidecar.await_ready();
    site.control.ok("ban add 192.0.2.1 --for 1h");
    site.control.await_status("its clock is 1day ahead of the control plane's");
    assert_eq!(site.statuses(["192.0.2.1"]), [403]);
    clock.shift("+0");
    eventually("it is no longer named", || !site.control.ok("status").contains("clock"));

    site.control.ok("ban add 192.0.2.2 --for 3s");
    site.control.process.kill();
    clock.shift("+1d");
    eventually("the short ban ends", || site.statuses(["192.0.2.2"]) == [200]);
    assert_eq!(site.statuses(["192.0.2.1"]), [403]);
}

#[test]
fn a_jump_on_a_control_plane_or_a_standby_lifts_nothing() {
    let redis = Redis::start();
    let mut site = Site::new(&redis_at(&redis.url()));
    let config = std::fs::read_to_string(site.control.path("sidegate.toml")).unwrap();
    let active_clock = restart_with_clock(&mut site.control, "+0");
    site.control.await_ready();
    let mut standby = Node::control(&config, free_address(), &[]);
    let standby_clock = restart_with_clock(&mut standby, "+0");
    site.control.ok("ban add 192.0.2.1 --for 1h");
    eventually("the standby has it", || standby.metric("sidegate_control_bans") == 1.0);

    for (node, clock) in [(&site.control, &active_clock), (&standby, &standby_clock)] {
        clock.shift("+1d");
        // This makes it look for bans that have ended.
        node.process.signal(Signal::HUP);
        throughout(1.0, "it keeps the ban", || node.metric("sidegate_control_bans") == 1.0);
    }
    site.control.await_status("clock has jumped, and is 1day ahead");
    active_clock.shift("-1d");
    site.control.ok("ban add 192.0.2.2 --for 1h");
    active_clock.shift("+0");
    standby_clock.shift("+0");
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.2"]), [403, 403]);
    site.control.stop();
    standby.await_ready();
    assert_eq!(sidecar(&standby).status_for("192.0.2.1"), 403);
}

#[test]
fn a_control_plane_that_started_with_its_clock_ahead_takes_its_bans_back() {
    let mut site = Site::new("");
    site.control.ok("ban add 192.0.2.1 --for 1h");
    let clock = restart_with_clock(&mut site.control, "+1d");
    site.control.await_ready();
    clock.shift("+0");
    eventually("it is in force", || site.control.metric("sidegate_control_bans") == 1.0);
    eventually("on the sidecar too", || site.statuses(["192.0.2.1"]) == [403]);
}
