//! A thousand sidecars, and a limit that ten of them share.

use std::{
    sync::atomic::Ordering::SeqCst,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use sidegate_harness::{
    fleet::{Node, control, shop},
    grpc::{self, RUNTIME, StreamClients},
};

use crate::{
    bans::{Trials, fresh_client},
    median,
    peers::Bench,
    setting, table,
};

const PROCESSES: usize = 10;
const STREAM_CLIENTS: usize = 990;

pub fn run(bench: &Bench) {
    let policy = format!(
        "[[services.shop.limits]]\nname = \"shared\"\nrate = \"100/s\"\nburst = 20\nscope = \"fleet\"\n[redis]\nurl = \"{}\"\nprefix = \"fleet\"",
        bench.redis.url()
    );
    let control = control(&shop(&bench.upstreams, &policy));
    let sidecars: Vec<_> = (0..PROCESSES)
        .map(|_| Node::sidecar_with(&control.url(), &["--workers", "1"]).ready())
        .collect();
    table(
        "1,000 requests a second for 10 s against a fleet limit of 100/s with a burst of 20",
        &["", "Served", "Of the allowance of 1,020"],
    );
    for (name, used) in
        [("Evenly across 10 sidecars", &sidecars[..]), ("All to one", &sidecars[..1])]
    {
        let served = flood(used);
        println!("| {name} | {served} | {:.1}% |", served as f64 / 10.2);
    }

    let title = format!("One ban on {PROCESSES} real sidecars and {STREAM_CLIENTS} stream clients");
    table(
        &title,
        &[
            "Bans",
            "Until all acknowledge, median ms",
            "Lua on one nginx, ms",
            "Sooner",
            "Bytes to each",
            "Snapshots to all, s",
            "Control plane's peak, MB",
        ],
    );
    let mut admin = control.admin();
    let mut clients = None;
    for list in [&bench.banned[..1000], &bench.banned] {
        // Stream clients that leave stay on the roster, so they reconnect only after the list is in.
        grpc::replace_list(&mut admin, "feed", list).unwrap();
        drop(clients.take());
        let (started, joined) =
            (Instant::now(), clients.insert(StreamClients::start(&control.url(), STREAM_CLIENTS)));
        while joined.synced.load(SeqCst) < STREAM_CLIENTS {
            assert!(
                started.elapsed().as_secs() < 300,
                "the stream clients did not all get the snapshot"
            );
            sleep(Duration::from_millis(20));
        }
        let (synced, bytes_before) = (
            started.elapsed().as_secs_f64(),
            control.metric("sidegate_control_update_bytes_sent_total"),
        );
        let (mut lua, mut millis) = (Trials::default(), Vec::new());
        for _ in 0..setting("BENCH_ROUNDS", 9) {
            lua.time_lua(bench);
            sleep(Duration::from_secs(1));
            let started = Instant::now();
            let done = RUNTIME
                .block_on(admin.add_bans(grpc::ban_request(&fresh_client())))
                .unwrap()
                .into_inner()
                .enforcement
                .unwrap();
            millis.push(started.elapsed().as_secs_f64() * 1000.0);
            assert_eq!(done.enforced as usize, PROCESSES + STREAM_CLIENTS);
        }
        let bytes = (control.metric("sidegate_control_update_bytes_sent_total") - bytes_before)
            / (millis.len() * (PROCESSES + STREAM_CLIENTS)) as f64;
        let ratio = median(lua.millis.iter().zip(&millis).map(|(lua, own)| lua / own));
        let (own, lua, peak) =
            (median(millis), median(lua.millis), control.process.memory("VmHWM"));
        println!(
            "| {} | {own:.1} | {lua:.0} | {ratio:.0}× | {bytes:.0} | {synced:.1} | {peak:.0} |",
            list.len()
        );
    }
}

/// One client sends 10,000 requests on a fixed schedule, taking the sidecars in turn.
fn flood(sidecars: &[Node]) -> usize {
    let (client, mut connections) =
        (fresh_client(), sidecars.iter().map(Node::connect).collect::<Vec<_>>());
    let started = Instant::now();
    let statuses = (0..10_000).map(|turn| {
        thread::sleep(Duration::from_millis(turn as u64).saturating_sub(started.elapsed()));
        connections[turn % sidecars.len()].get_for(&client, "/").status()
    });
    statuses.filter(|&status| status == 200).count()
}
