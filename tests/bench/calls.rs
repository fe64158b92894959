//! Every command, call and console page, on a small state and on a large one.

use std::{fs, time::Instant};

use serde_json::{Value, json};
use sidegate_harness::{
    chromium::{Chromium, ENTER},
    fleet::{ADMIN_TOKEN, Node, pair, shop},
    grpc::{self, Admin, RUNTIME},
    http::{Connection, request},
    redis::Redis,
};
use sidegate_proto as pb;

use crate::{
    median,
    peers::Bench,
    sessions::{GATE, await_sessions, id, log_in},
    table,
};

const TURNS: u32 = 5;

struct State {
    control: Node,
    _sidecar: Node,
    _redis: Redis,
}

/// This many bans and sessions, a twentieth as many clients, and a thousandth as many scenes and audited changes.
fn state(bench: &Bench, size: u32) -> State {
    let (redis, token) = (Redis::start(), bench.folder.path().join("cache-token"));
    log_in(&redis, 0..size);
    fs::write(&token, "cache").unwrap();
    let more = format!(
        "{GATE}\n[redis]\nurl = '{}'\n[[blacklist.redis_sets]]\nkey = 'deny'\n[[tokens]]\nname = 'app'\nrole = 'cache'\nfile = {token:?}\n[stats]\nkey_prefixes = ['item:']",
        redis.url()
    );
    let (control, sidecar) = pair(&shop(&bench.upstreams, &more));
    let (mut admin, mut visitor) = (control.admin(), sidecar.connect());
    grpc::replace_list(&mut admin, "feed", &grpc::addresses(0..size)).unwrap();
    for (number, client) in grpc::addresses(size..size + size / 20).iter().enumerate() {
        visitor.get_for(client, &format!("/{number}"));
        if number % 50 == 0 {
            RUNTIME.block_on(admin.add_bans(grpc::ban_request(client))).unwrap();
        }
    }
    let counts = (1..size / 1000).map(|scene| pb::SceneCount {
        scene: format!("s{scene}"),
        hits: 9,
        misses: 1,
    });
    let counts = pb::CacheCountRequest { counts: counts.collect() };
    RUNTIME.block_on(grpc::cache(&control.url(), "cache").count(counts)).unwrap();
    await_sessions(&sidecar, size);
    State { control, _sidecar: sidecar, _redis: redis }
}

/// Makes the gRPC call with this message.
type Call = fn(&mut Admin, Value);

macro_rules! call {
    ($method:ident, $message:ident) => {
        |admin, message| {
            let message: pb::$message = serde_json::from_value(message).unwrap();
            RUNTIME.block_on(admin.$method(message)).unwrap();
        }
    };
}

/// A command if there is one, the same as a JSON route with its message, and as a gRPC call. `NEW` and `ID` stand for a target and a session of each turn's own.
fn operations(upstream: &str) -> Vec<(String, &'static str, Value, Call)> {
    let (new, none) = (json!({ "targets": ["NEW"] }), json!({}));
    let (drain, resume) =
        (format!("upstream drain {upstream}"), format!("upstream resume {upstream}"));
    let rows: [(&str, _, _, Call); 22] = [
        ("ban add NEW", "POST bans", new.clone(), call!(add_bans, AddRequest)),
        ("ban remove NEW", "DELETE bans", new.clone(), call!(remove_bans, RemoveRequest)),
        ("ban list", "GET bans", none.clone(), call!(list_bans, ListRequest)),
        (
            "ban list 40.0.0.0/12",
            "GET bans",
            json!({ "target": "40.0.0.0/12" }),
            call!(list_bans, ListRequest),
        ),
        (
            "ban list --search none",
            "GET bans",
            json!({ "reason": "none" }),
            call!(list_bans, ListRequest),
        ),
        (
            "ban release deny",
            "POST release",
            json!({ "key": "deny" }),
            call!(release_set, ReleaseRequest),
        ),
        ("allow add NEW", "POST allows", new.clone(), call!(add_allows, AddRequest)),
        ("allow list", "GET allows", none.clone(), call!(list_allows, ListRequest)),
        ("allow remove NEW", "DELETE allows", new, call!(remove_allows, RemoveRequest)),
        (
            "why 11.0.0.0",
            "GET why",
            json!({ "address": "11.0.0.0" }),
            call!(explain, ExplainRequest),
        ),
        ("status", "GET status", none.clone(), call!(get_status, StatusRequest)),
        ("top --once", "GET traffic", none.clone(), call!(get_traffic, TrafficRequest)),
        ("audit", "GET audit", none.clone(), call!(list_audit, AuditRequest)),
        ("stats cache", "GET cache-stats", none.clone(), call!(get_cache_stats, CacheStatsRequest)),
        (
            &drain,
            "POST drains",
            json!({ "upstream": upstream }),
            call!(drain_upstream, UpstreamRequest),
        ),
        (
            &resume,
            "DELETE drains",
            json!({ "upstream": upstream }),
            call!(resume_upstream, UpstreamRequest),
        ),
        (
            "accept-store 0123456789abcdef",
            "POST accept-store",
            json!({ "store": "0123456789abcdef" }),
            call!(accept_store, AcceptRequest),
        ),
        ("", "POST await", none.clone(), call!(await_version, AwaitRequest)),
        ("session list", "GET sessions", none, call!(list_sessions, ListSessionsRequest)),
        (
            "session list --user nobody",
            "GET sessions",
            json!({ "user": "nobody" }),
            call!(list_sessions, ListSessionsRequest),
        ),
        (
            "session revoke ID",
            "DELETE sessions",
            json!({ "id": "ID" }),
            call!(revoke_sessions, RevokeRequest),
        ),
        (
            "session revoke --user nobody",
            "DELETE sessions",
            json!({ "user": "nobody" }),
            call!(revoke_sessions, RevokeRequest),
        ),
    ];
    rows.map(|(line, route, message, call)| (line.to_owned(), route, message, call)).into()
}

/// The median, in milliseconds. Each interface has its own run of turns, so that a change is never a repeat.
fn time(interface: u32, text: &str, mut work: impl FnMut(String)) -> String {
    let millis = (interface * TURNS..(interface + 1) * TURNS).map(|turn| {
        let text = text.replace("NEW", &format!("192.0.2.{turn}")).replace("ID", &id(turn));
        let started = Instant::now();
        work(text);
        started.elapsed().as_secs_f64() * 1000.0
    });
    format!("{:.1}", median(millis))
}

fn over_json(connection: &mut Connection, route: &str, message: &str) {
    let (method, path) = route.split_once(' ').unwrap();
    let (query, body) = match method {
        "GET" => ("?".to_owned() + &message.replace(['{', '}', '"'], "").replacen(':', "=", 1), ""),
        _ => (String::new(), message),
    };
    let bearer = format!("Authorization: Bearer {ADMIN_TOKEN}");
    let answer =
        connection.send(request(method, &format!("/api/v1/{path}{query}"), &[&bearer], body));
    assert_eq!(answer.status(), 200, "{route}: {}", answer.text());
}

/// From a click on a page's tab until its table is filled.
fn console(control: &Node) -> [(&'static str, String); 4] {
    let browser = Chromium::start();
    browser.call("POST", "/url", json!({ "url": control.url() }));
    browser.await_text("Token");
    browser.type_keys(&format!("{ADMIN_TOKEN}{ENTER}"));
    browser.await_text("1 of 1 sidecars");
    let script = "const [page, table, done] = arguments, started = performance.now();
        new MutationObserver(() => requestAnimationFrame(() => done(performance.now() - started)))
            .observe(document.getElementById(table), { childList: true });
        location.hash = page;";
    let pages =
        [("bans", "ban-list"), ("cache", "rates"), ("audit", "trail"), ("fleet", "clients")];
    let open = |(page, table)| {
        browser
            .call("POST", "/execute/async", json!({ "script": script, "args": [page, table] }))
            .as_f64()
            .unwrap()
    };
    let turns: Vec<_> = (0..TURNS).map(|_| pages.map(open)).collect();
    std::array::from_fn(|page| {
        (pages[page].0, format!("{:.0}", median(turns.iter().map(|turn| turn[page]))))
    })
}

pub fn run(bench: &Bench) {
    let states = [1000, bench.banned.len() as u32].map(|size| state(bench, size));
    table("Median ms, on the small state / on the large one", &["", "Command", "JSON", "gRPC"]);
    for (line, route, message, call) in operations(&bench.upstreams[0].to_string()) {
        let [small, large] = states.each_ref().map(|State { control, .. }| {
            let (mut connection, mut admin) = (control.connect(), control.admin());
            let message = message.to_string();
            [
                if line.is_empty() {
                    "-".to_owned()
                } else {
                    time(0, &line, |line| drop(control.ok(&line)))
                },
                time(1, &message, |message| over_json(&mut connection, route, &message)),
                time(2, &message, |message| call(&mut admin, message.parse().unwrap())),
            ]
        });
        let cells: Vec<_> =
            small.iter().zip(large).map(|(small, large)| format!("{small} / {large}")).collect();
        println!("| `{}` | {} |", if line.is_empty() { route } else { &line }, cells.join(" | "));
    }
    let [small, large] =
        states.each_ref().map(|state| time(0, "ban export", |line| drop(state.control.ok(&line))));
    println!("| `ban export` | {small} / {large} | | |");
    let [small, large] = states.each_ref().map(|state| {
        let (mut cache, scene) = (grpc::cache(&state.control.url(), "cache"), "shop".to_owned());
        let counts = vec![pb::SceneCount { scene: scene.clone(), hits: 1, misses: 0 }];
        [
            time(0, "item:1", |key| {
                drop(
                    RUNTIME
                        .block_on(cache.get(pb::CacheGetRequest { scene: scene.clone(), key }))
                        .unwrap(),
                )
            }),
            time(0, "", |_| {
                _ = RUNTIME
                    .block_on(cache.count(pb::CacheCountRequest { counts: counts.clone() }))
                    .unwrap()
            }),
        ]
    });
    for (name, (small, large)) in ["Get", "Count"].iter().zip(small.iter().zip(large)) {
        println!("| `Cache/{name}` | | | {small} / {large} |");
    }
    let [small, large] = states.each_ref().map(|state| console(&state.control));
    for ((page, small), (_, large)) in small.iter().zip(large) {
        println!("| The console's {page} page, in Chromium | | {small} / {large} | |");
    }
}
