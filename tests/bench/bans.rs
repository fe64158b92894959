//! How soon a ban is in force, and whether banned clients get through meanwhile.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use sidegate_harness::{
    grpc::{self, RUNTIME},
    http::Connection,
};

use crate::{median, peers::Bench, setting, table};

/// Long enough to pay off any earlier scan.
const QUIET: Duration = Duration::from_secs(12);

/// An address that is on no list yet.
pub fn fresh_client() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(1 << 29);
    let number = NEXT.fetch_add(1, SeqCst);
    grpc::addresses(number..number + 1).remove(0)
}

#[derive(Default)]
pub struct Trials {
    pub millis: Vec<f64>,
    /// Requests of clients that were banned all along, and how many of them were served.
    asked: u32,
    leaked: u32,
}

impl Trials {
    /// Times `ban` from its start until the proxy refuses the client. Clients that are banned already keep asking meanwhile.
    fn time(&mut self, bench: &Bench, proxy: SocketAddr, ban: impl FnOnce(&str) + Send) {
        let (client, done) = (fresh_client(), AtomicBool::new(false));
        let (mut newcomer, mut veteran) = (Connection::open(proxy), Connection::open(proxy));
        assert_eq!(newcomer.get_for(&client, "/").status(), 200);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(SeqCst) {
                    self.asked += 1;
                    self.leaked += u32::from(
                        veteran
                            .get_for(&bench.banned[fastrand::usize(..bench.banned.len())], "/")
                            .status()
                            != 403,
                    );
                    sleep(Duration::from_millis(1));
                }
            });
            let started = Instant::now();
            scope.spawn(|| ban(&client));
            while newcomer.get_for(&client, "/").status() != 403 && started.elapsed().as_secs() < 60
            {
                sleep(Duration::from_micros(200).max(started.elapsed() / 200));
            }
            self.millis.push(started.elapsed().as_secs_f64() * 1000.0);
            done.store(true, SeqCst);
        });
    }

    pub fn time_lua(&mut self, bench: &Bench) {
        // A random point in the recipe's one-second poll.
        sleep(Duration::from_millis(fastrand::u64(1000..2000)));
        self.time(bench, bench.peers()[2].plain, |client| {
            bench.redis.call(&format!("SADD lua:ips {client}"));
            bench.redis.call("INCR lua:tag");
        });
    }

    fn print(&self, name: &str, lua: &Self) {
        let (typical, worst) =
            (median(self.millis.clone()), self.millis.iter().copied().fold(0.0, f64::max));
        let ratio =
            median(self.millis.iter().zip(lua.millis.iter().cycle()).map(|(own, lua)| lua / own));
        println!(
            "| {name} | {typical:.1} | {worst:.1} | {ratio:.1}× | {} of {} |",
            self.leaked, self.asked
        );
    }
}

pub fn run(bench: &Bench) {
    let (proxy, mut admin) = (bench.peers()[0].plain, bench.control.admin());
    let [mut lua, mut command, mut call, mut quiet] = std::array::from_fn(|_| Trials::default());
    let add_to_set = |client: &str| bench.redis.call(&format!("SADD deny:ips {client}"));
    for _ in 0..setting("BENCH_ROUNDS", 9) {
        let began = Instant::now();
        lua.time_lua(bench);
        sleep(QUIET.saturating_sub(began.elapsed()));
        command.time(bench, proxy, |client| drop(bench.control.ok(&format!("ban add {client}"))));
        call.time(bench, proxy, |client| {
            drop(RUNTIME.block_on(admin.add_bans(grpc::ban_request(client))).unwrap())
        });
        quiet.time(bench, proxy, add_to_set);
    }

    table(
        "From the start of a ban until the proxy refuses",
        &["", "Median, ms", "Worst, ms", "Sooner than Lua", "Banned requests served"],
    );
    lua.print("nginx + Lua: `SADD` and a new tag", &lua);
    command.print("`sidegate ban add`", &lua);
    call.print("`AddBans` over gRPC", &lua);
    quiet.print("One `SADD`, of a client that first came just before it", &lua);
}
