//! How many bans the API takes, and how long one waits while the control plane is busy with something else.
//!
//! `BENCH_BASELINE` may name another build of `sidegate`, which then takes turns with this one.

use std::{
    fs,
    path::PathBuf,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use sidegate_harness::{
    fleet::{Node, pair, shop, with_binary},
    grpc::{self, Admin, RUNTIME},
    redis::Redis,
};
use tokio::task::JoinSet;

use crate::{
    bans::fresh_client,
    median,
    peers::{Bench, LIMIT},
    percentile, setting, table,
};

const CALLERS: usize = 64;
const LISTS: usize = 100;

/// A control plane with a million bans in a hundred lists, and a sidecar.
struct Fleet {
    control: Node,
    config: String,
    _sidecar: Node,
    _redis: Option<Redis>,
}

impl Fleet {
    fn start(bench: &Bench, binary: Option<PathBuf>, with_redis: bool) -> Self {
        let redis = with_redis.then(Redis::start);
        let store =
            redis.as_ref().map_or_default(|redis| format!("[redis]\nurl = '{}'\n", redis.url()));
        let config = shop(&bench.upstreams, &format!("{LIMIT}{store}"));
        let (control, sidecar) = with_binary(binary, || pair(&config));
        for (number, list) in bench.banned.chunks(bench.banned.len().div_ceil(LISTS)).enumerate() {
            grpc::replace_list(&mut control.admin(), &format!("list{number}"), list).unwrap();
        }
        Self { control, config, _sidecar: sidecar, _redis: redis }
    }

    /// Bans a second, each with a call of its own.
    fn load(&self, time: Duration) -> f64 {
        let started = Instant::now();
        let mut callers = JoinSet::new();
        for _ in 0..CALLERS {
            let mut admin = self.control.admin();
            let calling = async move {
                let mut count = 0;
                while started.elapsed() < time {
                    ban(&mut admin).await;
                    count += 1;
                }
                count
            };
            callers.spawn_on(calling, RUNTIME.handle());
        }
        let count: u32 = RUNTIME.block_on(callers.join_all()).into_iter().sum();
        f64::from(count) / started.elapsed().as_secs_f64()
    }

    /// Starts a ban every 20 ms while `work` runs, and for a while after. Each is timed from when it was due.
    fn bans_during(&self, work: impl FnOnce() + Send) -> String {
        let admin = self.control.admin();
        let mut calls = JoinSet::new();
        thread::scope(|scope| {
            let working = scope.spawn(|| {
                work();
                sleep(Duration::from_secs(1));
            });
            let mut due = Instant::now();
            while !working.is_finished() {
                let mut admin = admin.clone();
                let timed = async move {
                    ban(&mut admin).await;
                    due.elapsed().as_secs_f64() * 1000.0
                };
                calls.spawn_on(timed, RUNTIME.handle());
                due += Duration::from_millis(20);
                sleep(due.saturating_duration_since(Instant::now()));
            }
        });
        let millis = RUNTIME.block_on(calls.join_all());
        [50, 99, 100].map(|percent| format!("{:.0}", percentile(&millis, percent))).join(" / ")
    }

    /// Each edit changes the policy, and puts a tenth of the bans into dry run or back.
    fn reload(&self) {
        let lists: Vec<_> = (0..LISTS / 10).map(|number| format!("list{number}")).collect();
        let edited = format!(
            "{}[blacklist]\ndry_run_lists = {lists:?}",
            self.config.replace("1000000/s", "2000000/s")
        );
        for config in [&edited, &self.config, &edited, &self.config] {
            let before = self.control.process.log().matches("config reloaded").count();
            self.control.write_config(config);
            sidegate_harness::wait::eventually("it is reloaded", || {
                self.control.process.log().matches("config reloaded").count() > before
            });
        }
    }
}

/// Returns once it is stored and enforced.
async fn ban(admin: &mut Admin) {
    let wait = Some(sidegate_proto::Wait { skip: false, timeout: "2m".to_owned() });
    let request = sidegate_proto::AddRequest { wait, ..grpc::ban_request(&fresh_client()) };
    let answer = admin.add_bans(request).await.unwrap().into_inner();
    assert_eq!((answer.added, answer.enforcement.unwrap().enforced), (1, 1));
}

pub fn run(bench: &Bench) {
    let baseline = std::env::var_os("BENCH_BASELINE").map(PathBuf::from);
    let file = bench.folder.path().join("import.txt");
    fs::write(&file, grpc::addresses(1 << 24..(1 << 24) + 10_000_000).join("\n")).unwrap();
    table(
        "Bans a second from 64 callers, and the ms that one more ban takes, as median / 99th percentile / worst",
        &[
            "",
            "Bans a second",
            "To the baseline",
            "During that load",
            "During reloads",
            "During an import of 10 million",
        ],
    );
    for (store, with_redis) in [("embedded", false), ("Redis", true)] {
        let builds = [None].into_iter().chain(baseline.clone().map(Some));
        let fleets: Vec<_> = builds.map(|binary| Fleet::start(bench, binary, with_redis)).collect();
        let round = |_| fleets.iter().map(|fleet| fleet.load(Duration::from_secs(2))).collect();
        let rounds: Vec<Vec<_>> = (0..setting("BENCH_ROUNDS", 9)).map(round).collect();
        for (index, fleet) in fleets.into_iter().enumerate() {
            let rate = median(rounds.iter().map(|round| round[index]));
            let ratio = median(rounds.iter().map(|round| round[index] / round[round.len() - 1]));
            let loaded = fleet.bans_during(|| _ = fleet.load(Duration::from_secs(10)));
            let reloading = fleet.bans_during(|| fleet.reload());
            let import = format!("ban import {} --timeout 2m", file.display());
            let importing = fleet.bans_during(|| {
                drop(fleet.control.run(&import).expect(0, "In force on 1 sidecar"))
            });
            let build = ["This build", "The baseline"][index];
            println!(
                "| {build}, {store} | {rate:.0} | {ratio:.1}× | {loaded} | {reloading} | {importing} |"
            );
        }
    }
}
