//! CPU time for each request, and memory.

use std::{fs, process::Command, thread::sleep, time::Duration};

use sidegate_harness::{
    grpc,
    http::Connection,
    process::{output, wrapped},
};

use crate::{
    median,
    peers::{Bench, LOAD_CORE, NAMES, Peer},
    setting, table,
};

const CLIENTS: u32 = 50_000;
const IDLE_CONNECTIONS: usize = 9000;

#[derive(Clone, Copy)]
pub struct Load {
    pub scheme: &'static str,
    pub path: &'static str,
    pub connection: &'static str,
    pub connections: u32,
    /// Of the requests, as `load.lua` names them.
    pub shape: &'static str,
    /// The file that lists them.
    pub clients: &'static str,
    pub seconds: u32,
}

pub const FORWARDED: Load = Load {
    scheme: "http",
    path: "/catalogue/item?id=42",
    connection: "keep-alive",
    connections: 128,
    shape: "usual",
    clients: "served",
    seconds: 1,
};

/// Returns the number of requests, all of which got the expected kind of answer.
pub fn wrk(bench: &Bench, peer: &Peer<'_>, load: Load) -> f64 {
    let url = format!(
        "{}://{}{}",
        load.scheme,
        if load.scheme == "https" { peer.tls } else { peer.plain },
        load.path
    );
    let mut wrk = Command::new("wrk");
    wrk.args([
        "-t1",
        &format!("-d{}s", load.seconds),
        "-c",
        &load.connections.to_string(),
        "-s",
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/bench/load.lua"),
        &url,
        "--",
    ]);
    wrk.arg(bench.folder.path().join(load.clients)).args([load.connection, load.shape]);
    let report = output(&mut wrapped(&LOAD_CORE, &wrk));
    let totals: Vec<f64> = report
        .split("totals ")
        .nth(1)
        .unwrap()
        .split_whitespace()
        .map(|number| number.parse().unwrap())
        .collect();
    assert!(
        totals[1] == if load.clients == "refused" { totals[0] } else { 0.0 }
            && totals[2] <= totals[0] / 1000.0,
        "{url}: {report}"
    );
    totals[0]
}

/// h2load cannot vary a header, so all requests are from one client. It offers the curve that browsers do.
fn h2load(peer: &Peer<'_>, requests: u32, flags: &[&str], protocol: &str) -> f64 {
    let mut h2load = Command::new("h2load");
    h2load.args(["-n", &requests.to_string(), "-c", "16", "--groups", "X25519"]).args(flags);
    h2load.args(["-H", "x-forwarded-for: 192.0.2.1", "-H", "accept-language: en-US,en;q=0.9"]);
    let report = output(&mut wrapped(
        &LOAD_CORE,
        h2load.arg(format!("https://{}{}", peer.tls, FORWARDED.path)),
    ));
    let expected = [&format!("{requests} 2xx"), &format!("protocol: {protocol}"), "Key: X25519"];
    assert!(expected.iter().all(|words| report.contains(words)), "{report}");
    requests.into()
}

pub fn write_clients(bench: &Bench) {
    let count = bench.banned.len() as u32;
    fs::write(
        bench.folder.path().join("served"),
        grpc::addresses(count..count + CLIENTS).join("\n"),
    )
    .unwrap();
    fs::write(
        bench.folder.path().join("refused"),
        bench.banned[..CLIENTS.min(count) as usize].join("\n"),
    )
    .unwrap();
}

fn begin(bench: &Bench, title: &str) {
    write_clients(bench);
    table(
        &format!(
            "{title}: CPU µs for each request, and in brackets Sidegate's requests for each CPU-second relative to that peer"
        ),
        &[&[""], &NAMES[..]].concat(),
    );
}

/// Gives each peer the same load in turn, starting each round with a different one. The first round only warms up.
fn compare(bench: &Bench, name: &str, load: impl Fn(&Peer<'_>) -> f64) {
    let peers = bench.peers();
    let rounds = (0..=setting("BENCH_ROUNDS", 9) as usize).map(|round| {
        let mut micros = [0.0; NAMES.len()];
        for index in (0..peers.len()).map(|turn| (turn + round) % peers.len()) {
            let before = peers[index].process.cpu();
            let requests = load(&peers[index]);
            micros[index] = (peers[index].process.cpu() - before).as_secs_f64() * 1e6 / requests;
        }
        micros
    });
    let rounds = &rounds.collect::<Vec<_>>()[1..];
    let cell = |index: usize| {
        let (cost, ratio) = (
            median(rounds.iter().map(|round| round[index])),
            median(rounds.iter().map(|round| round[index] / round[0])),
        );
        if index == 0 { format!("{cost:.1}") } else { format!("{cost:.1} ({ratio:.2}×)") }
    };
    println!("| {name} | {} |", (0..peers.len()).map(cell).collect::<Vec<_>>().join(" | "));
}

pub fn requests(bench: &Bench) {
    begin(bench, "Requests");
    compare(bench, "Forwarded", |peer| wrk(bench, peer, FORWARDED));
    compare(bench, "Refused", |peer| wrk(bench, peer, Load { clients: "refused", ..FORWARDED }));

    table("Memory", &[&[""], &NAMES[..]].concat());
    let row = |name, cell: &dyn Fn(&Peer<'_>) -> f64| {
        println!(
            "| {name} | {} |",
            bench
                .peers()
                .iter()
                .map(|peer| format!("{:.2}", cell(peer)))
                .collect::<Vec<_>>()
                .join(" | ")
        )
    };
    row("Resident after that load, MB", &|peer| peer.process.memory("VmRSS"));
    row("Growth for each idle connection, KB", &|peer| {
        let before = peer.process.memory("VmRSS");
        let open = |number| {
            let mut connection = Connection::open(peer.plain);
            assert_eq!(connection.get("/", &[]).status(), 200);
            sleep(Duration::from_millis(if number % 2 == 0 { 1 } else { 0 }));
            connection
        };
        let _idle: Vec<_> = (0..IDLE_CONNECTIONS).map(open).collect();
        sleep(Duration::from_secs(3));
        (peer.process.memory("VmRSS") - before) * 1000.0 / IDLE_CONNECTIONS as f64
    });
    let control = &bench.control.process;
    println!(
        "\nThe control plane has {:.1} MB resident, and had {:.1} MB at its peak.",
        control.memory("VmRSS"),
        control.memory("VmHWM")
    );
}

/// Requests of other shapes than the usual one.
pub fn shapes(bench: &Bench) {
    begin(bench, "Other requests");
    for (name, load) in [
        ("Forty headers", Load { shape: "headers", ..FORWARDED }),
        ("A 4 KB cookie", Load { shape: "cookie", ..FORWARDED }),
        ("Small POSTs", Load { shape: "post", ..FORWARDED }),
        ("Chunked answers", Load { path: "/chunked", ..FORWARDED }),
    ] {
        compare(bench, name, |peer| wrk(bench, peer, load));
    }
}

pub fn protocols(bench: &Bench) {
    begin(bench, "Protocols");
    compare(bench, "HTTP/1.1 over TLS", |peer| {
        wrk(bench, peer, Load { scheme: "https", ..FORWARDED })
    });
    compare(bench, "HTTP/2 over TLS", |peer| h2load(peer, 50_000, &["-m", "8"], "h2"));
    compare(bench, "A new connection each", |peer| {
        wrk(bench, peer, Load { connection: "close", ..FORWARDED })
    });
    compare(bench, "A new TLS connection each", |peer| {
        h2load(peer, 3000, &["--h1", "-H", "connection: close"], "http/1.1")
    });
    compare(bench, "1 MiB bodies", |peer| {
        wrk(bench, peer, Load { path: "/large", connections: 8, ..FORWARDED })
    });
}
