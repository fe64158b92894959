//! How soon a plain `SADD` bites when there is one every second, and 50,000 clients are active.

use std::{
    thread::{self, sleep},
    time::{Duration, Instant},
};

use sidegate_harness::{grpc::RUNTIME, http::Connection};
use sidegate_proto as pb;

use crate::{
    bans::{Trials, fresh_client},
    cost::{FORWARDED, Load, write_clients, wrk},
    median,
    peers::Bench,
    percentile, setting, table,
};

#[derive(Clone, Copy, PartialEq)]
enum Client {
    /// Sends a hundred requests a second.
    Busy,
    /// Sent one request two seconds before, and sends one more afterwards.
    Quiet,
    /// Sends its first and only request afterwards.
    New,
}

const CLIENTS: [Client; 3] = [Client::Busy, Client::Quiet, Client::New];

/// In milliseconds: for a busy client from the `SADD`, and for the others from their next request.
fn time(bench: &Bench, kind: Client) -> f64 {
    let client = fresh_client();
    let mut connection = Connection::open(bench.peers()[0].plain);
    let mut status = || connection.get_for(&client, "/").status();
    let mut admin = bench.control.admin();
    let mut owner = bench.redis.connection();
    let began = Instant::now();
    if kind != Client::New {
        assert_eq!(status(), 200);
    }
    // A random point in the sidecar's and the watcher's rounds.
    let lead = Duration::from_millis(fastrand::u64(2000..2500));
    while began.elapsed() < lead {
        sleep(Duration::from_millis(10));
        assert!(kind != Client::Busy || status() == 200);
    }
    let mut started = Instant::now();
    redis::cmd("SADD").arg("deny:ips").arg(&client).exec(&mut owner).unwrap();
    if kind != Client::Busy {
        sleep(Duration::from_millis(fastrand::u64(..300)));
        started = Instant::now();
        status();
        // More requests would make it a busy one, so the control plane is asked until it has the ban.
        let question = pb::ExplainRequest { address: client.clone() };
        while RUNTIME.block_on(admin.explain(question.clone())).unwrap().get_ref().bans.is_empty() {
            assert!(started.elapsed().as_secs() < 60);
            sleep(Duration::from_millis(10));
        }
    }
    let mut connection = Connection::open(bench.peers()[0].plain);
    let probe =
        sidegate_harness::http::request("GET", "/", &[&format!("X-Forwarded-For: {client}")], "");
    // A ban also ends a request that is in flight.
    while connection.try_send(&probe).is_ok_and(|answer| answer.status() == 200) {
        assert!(started.elapsed().as_secs() < 60);
        sleep(Duration::from_millis(1));
    }
    started.elapsed().as_secs_f64() * 1000.0
}

/// The times of each kind of client, and the percentage of its time that Redis was busy.
fn series(bench: &Bench, seconds: u32) -> ([Vec<f64>; 3], f64) {
    thread::scope(|scope| {
        let load = Load { connections: 4, seconds: seconds + 8, ..FORWARDED };
        scope.spawn(move || wrk(bench, &bench.peers()[0], load));
        sleep(Duration::from_secs(3));
        let began = Instant::now();
        let cpu_before = bench.redis.process.cpu();
        let mut trials = Vec::new();
        for kind in CLIENTS.into_iter().cycle().take(seconds as usize) {
            trials.push((kind, scope.spawn(move || time(bench, kind))));
            sleep(Duration::from_secs(1));
        }
        let mut millis = <[Vec<f64>; 3]>::default();
        for (kind, trial) in trials {
            millis[kind as usize].push(trial.join().unwrap());
        }
        let share = (bench.redis.process.cpu() - cpu_before).div_duration_f64(began.elapsed());
        (millis, share * 100.0)
    })
}

pub fn run(bench: &Bench) {
    write_clients(bench);
    table(
        "One `SADD` a second: ms until the client is refused, as median / worst",
        &[
            "",
            "A busy client",
            "Sooner than Lua",
            "A quiet one",
            "A new one",
            "Redis's time",
            "Lua, median ms",
        ],
    );
    for (mode, rule) in [("polling", "-client|tracking"), ("tracking", "+client|tracking")] {
        bench.redis.call(&format!("ACL SETUSER default {rule}"));
        bench.redis.call("CLIENT KILL TYPE normal");
        bench.control.await_status(&format!("Watch:   {mode}"));
        let mut lua = Trials::default();
        let mut time_lua = || (0..3).for_each(|_| lua.time_lua(bench));
        time_lua();
        let (millis, share) = series(bench, setting("BENCH_ROUNDS", 9) * 7);
        time_lua();
        let lua = median(lua.millis);
        let sooner = lua / median(millis[0].clone());
        let [busy, quiet, new] = millis.map(|millis| {
            format!("{:.0} / {:.0}", median(millis.clone()), percentile(&millis, 100))
        });
        println!("| {mode} | {busy} | {sooner:.0}× | {quiet} | {new} | {share:.1}% | {lua:.0} |");
    }
}
