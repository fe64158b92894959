//! The cost of the session gate, beside nginx + Lua reading each request's session from Redis.

use std::{fs, ops::Range, thread::sleep, time::Duration};

use sidegate_harness::{
    fleet::{Node, control, shop},
    nginx,
    process::{Process, free_address, wrapped},
    redis::Redis,
};

use crate::{
    cost::{FORWARDED, Load, wrk},
    median,
    peers::{Bench, LOAD_CORE, LUA_MODULES, PROXY_CORE, Peer},
    setting, table,
};

pub const GATE: &str = "[services.shop.sessions]\nkey = 'session:{id}'\nuser_field = 'user'\npermissions_field = 'permissions'\nidle_timeout = '30m'\nrules = [{ path = '/catalogue', require = 'shop' }]";
const ACTIVE: u32 = 100_000;

pub fn id(number: u32) -> String {
    format!("{:032X}", u128::from(number).wrapping_mul(0x9E37_79B9_7F4A_7C15_F39C_C060_5CED_C835))
}

pub fn log_in(redis: &Redis, numbers: Range<u32>) {
    let mut connection = redis.connection();
    for start in numbers.step_by(1000) {
        let mut batch = redis::pipe();
        for number in start..start + 1000 {
            let key = format!("session:{}", id(number));
            batch
                .hset_multiple(
                    &key,
                    &[
                        ("user", format!("user{number}@shop.example")),
                        ("permissions", "shop".to_owned()),
                    ],
                )
                .expire(&key, 1800);
        }
        batch.exec(&mut connection).unwrap();
    }
}

/// The scan is paced, so a million take longer than one wait may.
pub fn await_sessions(sidecar: &Node, count: u32) {
    for tenths in 1..=10 {
        sidegate_harness::wait::eventually("more sessions have arrived", || {
            sidecar.metric("sidegate_sessions") >= (count * tenths / 10).into()
        });
    }
}

pub fn run(bench: &Bench) {
    let redis = Redis::start();
    sidegate_harness::process::output(std::process::Command::new("taskset").args([
        "-apc",
        LOAD_CORE[2],
        &redis.process.id().to_string(),
    ]));
    log_in(&redis, 0..ACTIVE);
    let clients = sidegate_harness::grpc::addresses(0..ACTIVE);
    fs::write(
        bench.folder.path().join("logged-in"),
        (0..)
            .zip(clients)
            .map(|(number, client)| format!("{client} {}\n", id(number)))
            .collect::<String>(),
    )
    .unwrap();

    let config = format!(
        "{}{}[redis]\nurl = '{}'",
        shop(&bench.upstreams, GATE),
        shop(&bench.upstreams, "").replace("shop]", "open]"),
        redis.url()
    );
    let control = control(&config);
    let [gated, open] = ["shop", "open"].map(|service| {
        Node::sidecar(&control.url(), |mut command, _| {
            wrapped(&PROXY_CORE, command.args(["--workers", "1", "--service", service]))
        })
        .ready()
    });
    await_sessions(&gated, ACTIVE);

    let (address, servers) =
        (free_address(), bench.upstreams.map(|address| format!("server {address};")).concat());
    let lua = format!(
        "upstream apps {{ ip_hash; {servers} keepalive 256; keepalive_requests 100000000; }}
         server {{ listen {address} backlog=4096; keepalive_requests 100000000; set_real_ip_from 127.0.0.1; real_ip_header X-Forwarded-For;
           location / {{
             access_by_lua_block {{
               local redis, key = require('nginx.redis'):new(), 'session:' .. (ngx.var.cookie_JSESSIONID or '')
               redis:connect('127.0.0.1', {})
               redis:init_pipeline()
               redis:hmget(key, 'user', 'permissions')
               redis:expire(key, 1800)
               local entry = redis:commit_pipeline()[1]
               redis:set_keepalive(60000, 256)
               if entry[1] == ngx.null or not entry[2]:find('shop', 1, true) then return ngx.exit(401) end
               ngx.req.set_header('X-User', entry[1])
             }}
             proxy_pass http://apps; proxy_http_version 1.1; proxy_set_header Connection ''; proxy_set_header Host $host;
           }} }}",
        redis.address.port()
    );
    let lua = Process::listening(
        &mut wrapped(&PROXY_CORE, &nginx::command(bench.folder.path(), LUA_MODULES, &lua)),
        &bench.folder.path().join("sessions.log"),
        address,
    );

    // Each side is charged with all that its load causes, and reports of use take a second to be worked off.
    let sides: [(_, &[&Process]); 3] = [
        (gated.address, &[&gated.process, &control.process, &redis.process]),
        (open.address, &[&open.process, &control.process]),
        (address, &[&lua, &redis.process]),
    ];
    let measure = |(address, processes): &(_, &[&Process])| {
        let cpu = || {
            processes.iter().map(|process| process.cpu().as_secs_f64() * 1e6).collect::<Vec<_>>()
        };
        let before = cpu();
        let requests = wrk(
            bench,
            &Peer { plain: *address, tls: *address, process: processes[0] },
            Load { clients: "logged-in", seconds: 2, ..FORWARDED },
        );
        sleep(Duration::from_secs(1));
        let spent: Vec<_> =
            cpu().iter().zip(before).map(|(after, before)| (after - before) / requests).collect();
        [spent[0], spent.iter().sum()]
    };
    let rounds: Vec<_> =
        (0..setting("BENCH_ROUNDS", 9)).map(|_| sides.each_ref().map(measure)).collect();
    table(
        "With 100,000 live sessions: CPU µs for each request, and in brackets the gate's cost relative to that",
        &["", "The proxy", "With the control plane and Redis"],
    );
    for (index, name) in ["Sidegate, gated", "Sidegate, ungated", "nginx + Lua, reading Redis"]
        .into_iter()
        .enumerate()
    {
        let cell = |part: usize| {
            format!(
                "{:.1} ({:.2}×)",
                median(rounds.iter().map(|round| round[index][part])),
                median(rounds.iter().map(|round| round[0][part] / round[index][part]))
            )
        };
        println!("| {name} | {} | {} |", cell(0), cell(1));
    }

    log_in(&redis, ACTIVE..1_000_000);
    await_sessions(&gated, 1_000_000);
    sleep(Duration::from_secs(3));
    let added = gated.process.memory("VmRSS") - open.process.memory("VmRSS");
    println!(
        "\nA million sessions add {added:.0} MB to a sidecar. The control plane then has {:.0} MB.",
        control.process.memory("VmRSS")
    );
}
