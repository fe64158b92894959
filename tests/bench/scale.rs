//! Latency at a fixed rate, also during updates, and what the size of the list and a second worker cost.

use std::{
    collections::HashSet,
    fs,
    net::{Ipv4Addr, SocketAddr},
    process::Command,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use sidegate_harness::{
    fleet::{Node, cli, control, shop},
    grpc::{self, RUNTIME},
    http::{Connection, request},
    process::{output, wrapped},
};
use sidegate_proto as pb;

use crate::{
    bans::fresh_client,
    cost::{FORWARDED, Load, write_clients, wrk},
    median,
    peers::{Bench, LIMIT, LOAD_CORE, NAMES, PROXY_CORE, Peer},
    setting, table,
};

const ONE_WORKER: [&str; 2] = ["--workers", "1"];

/// The 99th percentile in milliseconds. Each millisecond's requests go out together, and are timed from when they were due.
fn p99(proxy: SocketAddr, each_ms: usize) -> f64 {
    let measure = || {
        let thread = fs::read_link("/proc/thread-self").unwrap();
        output(
            Command::new("taskset").args(["-pc", LOAD_CORE[2]]).arg(thread.file_name().unwrap()),
        );
        let requests: Vec<_> = grpc::addresses(1 << 28..(1 << 28) + 5000)
            .iter()
            .map(|client| request("GET", "/", &[&format!("X-Forwarded-For: {client}")], ""))
            .collect();
        let (mut connections, mut requests, mut millis) = (
            (0..each_ms).map(|_| Connection::open(proxy)).collect::<Vec<_>>(),
            requests.iter().cycle(),
            Vec::new(),
        );
        let started = Instant::now();
        for due in (0..2000).map(|tick| started + Duration::from_millis(tick)) {
            sleep(due.saturating_duration_since(Instant::now()));
            connections
                .iter_mut()
                .zip(&mut requests)
                .for_each(|(connection, request)| _ = connection.write(request));
            for connection in &mut connections {
                assert_eq!(connection.send("").status(), 200);
                millis.push(due.elapsed().as_secs_f64() * 1000.0);
            }
        }
        millis.sort_by(f64::total_cmp);
        millis[millis.len() * 99 / 100]
    };
    thread::scope(|scope| scope.spawn(measure).join().unwrap())
}

fn during(
    updaters: usize,
    update: impl Fn(u32) + Sync,
    measure: impl FnOnce() -> String,
) -> (String, f64) {
    let (done, count, started) = (AtomicBool::new(false), AtomicU32::new(0), Instant::now());
    thread::scope(|scope| {
        for _ in 0..updaters {
            scope.spawn(|| {
                while !done.load(SeqCst) {
                    update(count.fetch_add(1, SeqCst));
                }
            });
        }
        let measured = measure();
        done.store(true, SeqCst);
        (measured, f64::from(count.load(SeqCst)) / started.elapsed().as_secs_f64())
    })
}

/// A control plane with a list, and a sidecar.
fn site(bench: &Bench, list: &[String], flags: &[&str], cores: &str) -> (Node, Node) {
    let control = control(&shop(&bench.upstreams, LIMIT));
    grpc::replace_list(&mut control.admin(), "feed", list).unwrap();
    let sidecar = Node::sidecar(&control.url(), |mut command, _| {
        wrapped(&["taskset", "-c", cores], command.args(flags))
    });
    (control, sidecar.ready())
}

pub fn latency(bench: &Bench) {
    write_clients(bench);
    let (peers, rounds) = (bench.peers(), setting("BENCH_ROUNDS", 9));
    let each_ms = (peers.iter().map(|peer| wrk(bench, peer, FORWARDED)).fold(f64::MAX, f64::min)
        / 2000.0) as usize;
    table(
        &format!("The 99th percentile in ms, at {each_ms},000 requests a second"),
        &[&[""], &NAMES[..]].concat(),
    );

    let (control, sidecar) = site(bench, &bench.banned, &ONE_WORKER, PROXY_CORE[2]);
    // In a fleet the control plane and its callers have hosts of their own. Here they get the time that is left over.
    output(Command::new("chrt").args(["-aip", "0", &control.process.id().to_string()]));
    let (admin, memory) = (control.admin(), sidecar.process.memory("VmRSS"));
    // Only Sidegate gets the updates. The peers show what sharing two cores with that work costs.
    let proxies: Vec<_> =
        [sidecar.address].into_iter().chain(peers[1..].iter().map(|peer| peer.plain)).collect();
    let measure = || {
        let all: Vec<Vec<_>> = (0..rounds)
            .map(|_| proxies.iter().map(|&proxy| p99(proxy, each_ms)).collect())
            .collect();
        let cell = |index: usize| format!("{:.2}", median(all.iter().map(|round| round[index])));
        (0..proxies.len()).map(cell).collect::<Vec<_>>().join(" | ")
    };
    println!("| No updates | {} |", measure());
    let started = Instant::now();
    let ban = |number: u32| {
        sleep(
            (started + Duration::from_millis(number.into()))
                .saturating_duration_since(Instant::now()),
        );
        let request = pb::AddRequest {
            wait: Some(pb::Wait { skip: true, ..Default::default() }),
            ..grpc::ban_request(&fresh_client())
        };
        RUNTIME.block_on(admin.clone().add_bans(request)).unwrap();
    };
    let (millis, rate) = during(4, ban, measure);
    println!("| During {rate:.0} bans a second | {millis} |");
    let lists = [1 << 27, 0].map(|first| {
        let file = bench.folder.path().join(format!("list-{first}"));
        fs::write(&file, grpc::addresses(first..first + bench.banned.len() as u32).join("\n"))
            .unwrap();
        file
    });
    let swap = |number: u32| {
        let mut import = cli(&control.url());
        import.args(["ban", "import", "--replace", "feed"]).arg(&lists[number as usize % 2]);
        output(&mut wrapped(&["chrt", "-i", "0"], &import));
    };
    let (millis, rate) = during(1, swap, measure);
    println!("| While the whole list is swapped every {:.1} s | {millis} |", 1.0 / rate);
    sleep(Duration::from_secs(5));
    let cpu = sidecar.process.cpu();
    sleep(Duration::from_secs(20));
    let idle = (sidecar.process.cpu() - cpu).as_secs_f64() * 5.0;
    println!(
        "\nThat sidecar had {memory:.1} MB before the updates and {:.1} MB after them. Idle, it uses {idle:.2}% of a core.",
        sidecar.process.memory("VmRSS")
    );
}

fn cost_table(bench: &Bench, title: &str, sides: &[(&str, &Node, Load)]) {
    let cost = |&(_, sidecar, load): &(&str, &Node, Load)| {
        let (peer, before) = (
            Peer { plain: sidecar.address, tls: sidecar.address, process: &sidecar.process },
            sidecar.process.cpu(),
        );
        let requests = wrk(bench, &peer, load);
        (sidecar.process.cpu() - before).as_secs_f64() * 1e6 / requests
    };
    let rounds: Vec<Vec<_>> =
        (0..setting("BENCH_ROUNDS", 9)).map(|_| sides.iter().map(cost).collect()).collect();
    table(title, &["", "CPU µs for each request", "Relative to the first"]);
    for (index, (name, ..)) in sides.iter().enumerate() {
        println!(
            "| {name} | {:.1} | {:.2}× |",
            median(rounds.iter().map(|round| round[index])),
            median(rounds.iter().map(|round| round[index] / round[0]))
        );
    }
}

/// The networks from /24 to /31 around banned addresses, wherever they hold no client that is to be served.
fn nested_networks(bench: &Bench) -> Vec<String> {
    let bits = |address: &str| address.parse::<Ipv4Addr>().unwrap().to_bits();
    let served = fs::read_to_string(bench.folder.path().join("served")).unwrap();
    let spared: HashSet<_> = served.lines().map(|client| bits(client) >> 8).collect();
    let centres = bench
        .banned
        .iter()
        .map(|address| bits(address))
        .filter(|centre| !spared.contains(&(centre >> 8)));
    let around = |centre: u32| {
        (1..=8).map(move |free| format!("{}/{}", Ipv4Addr::from(centre >> free << free), 32 - free))
    };
    centres.flat_map(around).take(bench.banned.len()).collect()
}

pub fn run(bench: &Bench) {
    write_clients(bench);
    let mut mixed = bench.banned.clone();
    mixed.extend(
        (0..500_000u32).map(|number| format!("2001:db8:{:x}:{:x}::/64", number >> 8, number & 255)),
    );
    mixed.extend(
        (0..500_000u32).map(|number| format!("{}/28", Ipv4Addr::from((80 << 24) + number * 512))),
    );
    let nested = nested_networks(bench);
    let lists = [
        &bench.banned[..1000],
        &bench.banned,
        &grpc::addresses(1 << 26..(1 << 26) + 10_000_000),
        &mixed,
        &nested,
    ];
    let sites = lists.map(|list| site(bench, list, &ONE_WORKER, PROXY_CORE[2]));
    let names = [
        "1,000 bans",
        "1 million",
        "10 million",
        "2 million, with IPv6 and networks",
        "1 million networks, nested 8 deep",
    ];
    let sides = std::array::from_fn::<_, 5, _>(|index| (names[index], &sites[index].1, FORWARDED));
    cost_table(bench, "The size of the list", &sides);

    let log = bench.folder.path().join("access.log");
    let logging = ["combined", "json"].map(|format| {
        let flags = ["--access-log", log.to_str().unwrap(), "--access-log-format", format];
        site(bench, &bench.banned, &[&ONE_WORKER[..], &flags].concat(), PROXY_CORE[2])
    });
    cost_table(
        bench,
        "The access log",
        &[
            ("Off", &sites[1].1, FORWARDED),
            ("Combined", &logging[0].1, FORWARDED),
            ("JSON", &logging[1].1, FORWARDED),
        ],
    );

    fs::write(bench.folder.path().join("one"), "192.0.2.1").unwrap();
    let ([one, two], hot) = (
        ["1", "2"].map(|workers| site(bench, &bench.banned, &["--workers", workers], "0,1")),
        Load { clients: "one", ..FORWARDED },
    );
    cost_table(
        bench,
        "Workers, free to run on both cores",
        &[
            ("One", &one.1, FORWARDED),
            ("Two", &two.1, FORWARDED),
            ("Two, with one client on one limit", &two.1, hot),
        ],
    );
}
