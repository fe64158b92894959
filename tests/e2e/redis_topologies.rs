//! Redis as people run it: Cluster, Sentinel, Valkey, TLS, and users with few rights.

use std::{collections::BTreeSet, process::Command, sync::mpsc};

use sidegate_harness::{
    certificates::Authority,
    fleet::{control, shop},
    grpc,
    process::{Signal, free_address, output},
    redis::Redis,
    wait::{eventually, throughout},
};

use crate::setup::{Site, TAGGED_SET, meanwhile, redis_at, steady_client};

/// Bans by hand and through the set, and lifts both.
fn exercise(site: &Site, owner: impl Fn(&str)) {
    site.control.run("ban add 198.51.100.1").expect(0, "In force on 1 sidecar");
    owner("SADD deny:ips 198.51.100.2 198.51.100.3");
    eventually("the additions are in force", || {
        site.statuses(["198.51.100.1", "198.51.100.2"]) == [403, 403]
    });
    site.control.ok("ban remove 198.51.100.1");
    owner("SREM deny:ips 198.51.100.2");
    owner("INCR deny:tag");
    eventually("the removals are in force", || {
        site.statuses(["198.51.100.1", "198.51.100.2", "198.51.100.3"]) == [200, 200, 403]
    });
    eventually("nothing is wrong", || {
        site.control.json("status")["problems"] == serde_json::json!([])
    });
}

#[test]
fn on_a_cluster_nothing_is_missed_or_dropped_while_slots_move() {
    let nodes = Redis::cluster();
    let holder = |key: &str| Redis::holder(&nodes, key);
    let owner = |line: &str| {
        drop(output(
            Command::new("redis-cli")
                .args(["-c", "-e", "-p", &nodes[0].address.port().to_string()])
                .args(line.split(' ')),
        ))
    };
    let set = (0..)
        .map(|n| format!("set{n}"))
        .find(|key| holder(key) != holder("deny:tag") && holder(key) != holder("{bans}"))
        .unwrap();
    nodes[holder(&set)]
        .add_all(&set, &[grpc::addresses(0..10_000), vec!["192.0.2.1".to_owned()]].concat());
    let mut site = Site::new(&(redis_at(&nodes[0].url()) + &TAGGED_SET.replace("deny:ips", &set)));
    site.control.await_status("Watch:   tracking");

    let move_slot = |key: &str| {
        Redis::move_slot(&nodes, key, |slot, from, to| {
            while let Some(key) =
                from.query::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 1")).pop()
            {
                from.call(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000 REPLACE", to.address.port()));
                throughout(0.3, "the set holds in mid-move", || {
                    site.statuses(["192.0.2.1"]) == [403]
                });
            }
        });
    };
    meanwhile(
        1,
        || steady_client(site.sidecar.address, "192.0.2.1", 403),
        || {
            owner("INCR deny:tag");
            [&set, "deny:tag", "{bans}"].into_iter().for_each(move_slot);
            exercise(&site, |line| owner(&line.replace("deny:ips", &set)));
        },
    );
    let status = site.control.json("status");
    assert!(
        status["store"].as_str().unwrap().starts_with("Redis Cluster") && status["bans"] == 10_002,
        "{status}"
    );

    // One shard alone loses its data: the marker shares the set's slot, so that shows.
    nodes[holder(&set)].call("FLUSHALL");
    site.control.await_status("on hold");
    site.control.restart();
    site.control.await_ready();
    assert_eq!(site.control.json("status")["bans"], 10_002);
}

#[test]
fn a_failover_that_loses_writes_loses_no_ban() {
    let primary = Redis::start();
    primary.call("SADD deny:ips 192.0.2.1");
    primary.call("SET deny:tag 1");
    let replica = primary.replica();
    let sentinel = primary.sentinel();
    let redis = format!(
        "[redis]\nurl = \"redis://main\"\nsentinels = [\"redis://{}\", \"{}\"]\n{TAGGED_SET}",
        free_address(),
        sentinel.url()
    );
    let mut site = Site::new(&redis);
    site.control.ok("ban add 192.0.2.4");
    eventually("Sentinel knows the replica", || {
        format!("{:?}", sentinel.query::<redis::Value>("SENTINEL REPLICAS main")).contains("\"ok\"")
    });

    // The replica misses the last writes, then takes over while the old primary keeps its clients.
    replica.call("CONFIG SET masterauth wrong");
    replica.call("CONFIG SET masteruser nobody");
    primary.call("CLIENT KILL TYPE replica");
    site.control.ok("ban add 192.0.2.2");
    site.control.ok("ban remove 192.0.2.4");
    primary.call("SADD deny:ips 192.0.2.3");
    primary.call("INCR deny:tag");
    let is_intact = || {
        site.statuses(["192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4"]) == [403, 403, 403, 200]
    };
    eventually("all is in force", is_intact);
    meanwhile(
        1,
        || || assert!(is_intact()),
        || {
            eventually("Sentinel fails over", || {
                sentinel.try_query::<()>("SENTINEL FAILOVER main").is_ok()
            });
            site.control.await_status(&format!("Redis at {}", replica.address));
            site.control.await_status("on hold");
            assert_eq!(replica.query::<u8>("GET deny:tag"), 1);
            replica.call("SADD deny:ips 192.0.2.5");
            eventually("the new primary is followed", || site.statuses(["192.0.2.5"]) == [403]);
            site.control.run("ban add 192.0.2.6").expect(0, "In force on 1 sidecar");
            throughout(2.0, "the older tag lifts nothing", is_intact);
        },
    );
    site.control.stop();
    primary.process.signal(Signal::STOP);
    assert_eq!(
        control(&shop(&[site.app.address], &redis)).ok("ban export"),
        "192.0.2.1\n192.0.2.2\n192.0.2.3\n192.0.2.5\n192.0.2.6\n"
    );
}

fn documented_acl() -> &'static str {
    include_str!("../../docs/redis.md")
        .lines()
        .find(|line| line.starts_with("ACL SETUSER"))
        .unwrap()
}

#[test]
#[ignore = "needs Redis 6.2, which Debian 12 does not package; tests/run includes it when it can"]
fn the_oldest_redis_works_with_its_acl() {
    let redis = Redis::run(
        concat!(env!("CARGO_MANIFEST_DIR"), "/target/oldest-redis/bin/redis-server"),
        "",
        &[],
    );
    assert!(redis.query::<String>("INFO server").contains("redis_version:6.2."));
    redis.call(&(documented_acl().replace("%R~", "~") + " +client|tracking +ping"));
    let site = Site::new(
        &(redis_at(&format!("redis://sidegate:PASSWORD@{}", redis.address)) + TAGGED_SET),
    );
    exercise(&site, |line| redis.call(line));
    site.control.await_status("Watch:   tracking");
}

#[test]
fn the_documented_acl_is_enough_and_only_commands_that_managed_services_take_are_sent() {
    let redis = Redis::start();
    redis.call(documented_acl());
    let mut monitor = redis.monitor();
    let (lines, monitored) = mpsc::channel();
    std::thread::spawn(move || monitor.try_for_each(|line| lines.send(line)));

    let mut site = Site::new(
        &(redis_at(&format!("redis://sidegate:PASSWORD@{}", redis.address)) + TAGGED_SET),
    );
    exercise(&site, |line| redis.call(line));
    for round in 0..8 {
        grpc::replace_list(
            &mut site.control.admin(),
            "feed",
            &grpc::addresses(round..round + 40_000),
        )
        .unwrap();
    }
    eventually("the journal is rewritten", || {
        redis.query::<String>("INFO commandstats").contains("cmdstat_ltrim")
    });
    assert_eq!(site.control.json("status")["watch_mode"], "polling");
    site.control.stop();

    let (mut commands, mut declared) = (BTreeSet::new(), Vec::new());
    for line in monitored.try_iter().filter(|line| line.contains("] \"")) {
        let (origin, rest) = line.split_once("] \"").unwrap();
        let words: Vec<_> = rest.trim_end_matches('"').split("\" \"").collect();
        commands.insert(words[0].to_uppercase());
        if words[0] == "EVAL" {
            declared = words[3..3 + words[2].parse::<usize>().unwrap()]
                .iter()
                .map(|key| key.to_string())
                .collect();
            assert!(
                declared.iter().all(|key| key.starts_with("sidegate:{bans}:"))
                    || declared.len() == 1,
                "{declared:?}"
            );
            assert!(
                words[1].split("redis.call(").skip(1).all(|call| call
                    .split(", ")
                    .nth(1)
                    .unwrap()
                    .starts_with("KEYS[")),
                "{}",
                words[1]
            );
        } else if origin.ends_with("lua") {
            assert!(declared.iter().any(|key| key == words[1]), "{line}");
        }
    }
    let ours = [
        "AUTH",
        "HELLO",
        "EVAL",
        "GET",
        "SET",
        "PEXPIRE",
        "LINDEX",
        "LLEN",
        "LTRIM",
        "RPUSH",
        "HSET",
        "HGETALL",
        "HDEL",
        "SCARD",
        "SSCAN",
        "SMISMEMBER",
    ];
    let the_tests = ["CLIENT", "SADD", "SREM", "INCR", "INFO"];
    commands.retain(|command| {
        !ours.contains(&command.as_str()) && !the_tests.contains(&command.as_str())
    });
    assert!(commands.is_empty() && !declared.is_empty(), "{commands:?}");

    // What was denied can only be the optional probes.
    let denied = format!("{:?}", redis.query::<redis::Value>("ACL LOG 100"));
    for object in denied.split("\"object\"").skip(1).map(|rest| rest.split('"').nth(1).unwrap()) {
        assert!(["client|tracking", "config|get", "info"].contains(&object), "{object}");
    }
}

#[test]
fn redis_over_mutual_tls_with_a_password_file() {
    let (authority, port) = (Authority::default(), free_address().port());
    let (server, client) = (authority.issue("redis"), authority.issue("control"));
    let tls = format!(
        "tls-port {port}\ntls-cert-file {}\ntls-key-file {}\ntls-ca-cert-file {}",
        server.cert, server.key, authority.cert
    );
    let redis = Redis::with(&format!("{tls}\nuser app on >hunter2 ~* &* +@all"));
    let password = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&password, "hunter2\r\n").unwrap();
    let files = format!(
        "ca_file = {:?}\ncert_file = {:?}\nkey_file = {:?}\npassword_file = {:?}\n",
        authority.cert,
        client.cert,
        client.key,
        password.path()
    );
    let site =
        Site::new(&(redis_at(&format!("rediss://app@127.0.0.1:{port}/0")) + &files + TAGGED_SET));
    exercise(&site, |line| redis.call(line));
    site.control.await_status("Watch:   tracking");
}

#[test]
#[ignore = "needs valkey-server, which Debian 12 does not package; tests/run includes it when it can"]
fn valkey_works_like_redis() {
    let valkey = Redis::run("valkey-server", "", &[]);
    let site = Site::new(&(redis_at(&valkey.url()) + TAGGED_SET));
    exercise(&site, |line| valkey.call(line));
    site.control.await_status("Watch:   tracking");
}

#[test]
fn one_sentinel_that_names_another_server_is_outvoted() {
    let (primary, other) = (Redis::start(), Redis::start());
    let sentinels = [other.sentinel(), primary.sentinel(), primary.sentinel()];
    let urls = sentinels.each_ref().map(Redis::url);
    let site = Site::new(&format!("{}sentinels = {urls:?}", redis_at("redis://main")));
    site.control.ok("ban add 192.0.2.1");
    throughout(2.0, "the other server is left alone", || other.query::<usize>("DBSIZE") == 0);
}

#[test]
fn when_the_sentinels_are_split_a_replica_is_not_taken_for_the_primary() {
    let mut servers = [Redis::start(), Redis::start()];
    // A tie goes to the highest address at first.
    servers.sort_by_key(|server| server.address);
    let sentinels = servers.each_ref().map(Redis::sentinel);
    servers[1].follow(&servers[0]);
    let urls = sentinels.each_ref().map(Redis::url);
    let site = Site::new(&format!("{}sentinels = {urls:?}", redis_at("redis://main")));
    site.control.run("ban add 192.0.2.1").expect(0, "In force on 1 sidecar");
}
