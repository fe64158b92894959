//! An active control plane and a standby on one Redis.

use sidegate_harness::{
    fleet::{Node, Outcome, cli, control, run, shop},
    grpc::{self, RUNTIME},
    process::{Signal, free_address, with_hosts},
    redis::Redis,
    relay::Relay,
    upstream::Upstream,
    wait::{eventually, throughout},
};

use crate::setup::{TAGGED_SET, meanwhile, redis_at, steady_client};

struct Pair {
    redis: Redis,
    /// The first control plane's way to Redis.
    link: Relay,
    first: Node,
    second: Node,
    sidecar: Node,
    urls: String,
    app: Upstream,
}

impl Pair {
    fn new() -> Self {
        let (redis, app) = (Redis::start(), Upstream::named("app"));
        redis.call("SADD deny:ips 192.0.2.9");
        let link = Relay::to(redis.address);
        let config = |url: &str| shop(&[app.address], &(redis_at(url) + TAGGED_SET));
        let first = control(&config(&format!("redis://{}", link.address)));
        let second = Node::control(&config(&redis.url()), free_address(), &[]);
        let urls = format!("{},{}", first.url(), second.url());
        let sidecar = Node::sidecar_with(&urls, &[]).ready();
        first.ok("ban add 192.0.2.1 192.0.2.2");
        eventually("the standby is warm", || second.metric("sidegate_control_bans") == 3.0);
        Self { redis, link, first, second, sidecar, urls, app }
    }

    /// The standby takes over after `fault`, and what it changes holds after `recovery`.
    fn survives(&self, fault: impl FnOnce(), recovery: impl FnOnce()) {
        meanwhile(
            1,
            || steady_client(self.sidecar.address, "192.0.2.9", 403),
            || {
                fault();
                self.second.await_ready();
                run(&self.urls, "ban add 192.0.2.3 --timeout 30s")
                    .expect(0, "In force on 1 sidecar");
                run(&self.urls, "ban remove 192.0.2.2").expect(0, "In force on 1 sidecar");
                recovery();
                let statuses = || {
                    ["192.0.2.1", "192.0.2.2", "192.0.2.3"]
                        .map(|client| self.sidecar.status_for(client))
                };
                throughout(3.0, "the sidecar does not step back", || statuses() == [403, 200, 403]);
                eventually("the first stands by", || {
                    self.second.json("status")["control_planes"][1]["url"] == self.first.url()
                });
                assert!(!self.first.is_ready());
            },
        );
    }
}

#[test]
fn sidecars_move_on_from_a_control_plane_that_is_cut_off_from_redis() {
    let pair = Pair::new();
    let cut = || {
        pair.link.set_silent(true);
        pair.first.run("ban add 192.0.2.4").expect(1, "Redis");
    };
    pair.survives(cut, || pair.link.set_silent(false));
}

#[test]
fn sidecars_move_on_from_a_control_plane_that_was_frozen() {
    let pair = Pair::new();
    pair.survives(
        || pair.first.process.signal(Signal::STOP),
        || pair.first.process.signal(Signal::CONT),
    );
}

#[test]
fn one_name_leads_past_whichever_of_its_control_planes_is_frozen() {
    let (redis, port, folder) =
        (Redis::start(), free_address().port(), tempfile::tempdir().unwrap());
    let config = shop(&[free_address()], &redis_at(&redis.url()));
    let planes = [2, 3].map(|host| Node::control(&config, ([127, 0, 0, host], port).into(), &[]));
    let (hosts, url) =
        ("127.0.0.2 control.test\n127.0.0.3 control.test\n", format!("http://control.test:{port}"));
    let sidecar =
        Node::sidecar(&url, |command, folder| with_hosts(hosts, folder, &command)).ready();
    for (frozen, other, client) in [(0, 1, "192.0.2.1"), (1, 0, "192.0.2.2")] {
        planes[frozen].process.signal(Signal::STOP);
        planes[other].await_ready();
        let mut ban = with_hosts(hosts, folder.path(), &cli(&url));
        Outcome::of(ban.args(["ban", "add", client, "--no-wait"])).expect(0, "");
        eventually("the sidecar has the ban", || sidecar.status_for(client) == 403);
        planes[frozen].process.signal(Signal::CONT);
    }
}

#[test]
fn a_standby_takes_over_after_a_clean_stop_and_after_a_crash() {
    let mut pair = Pair::new();
    pair.first.stop();
    assert!(!pair.redis.query::<String>("GET sidegate:{bans}:lease").contains(&pair.first.url()));
    run(&pair.urls, "ban add 192.0.2.3 --timeout 30s").expect(0, "In force on 1 sidecar");
    pair.first.restart();
    pair.second.process.kill();
    pair.first.await_ready();
    pair.first.await_status("current");
    assert_eq!(pair.first.metric("sidegate_control_snapshots_sent_total"), 0.0);
    pair.redis.call("SADD deny:ips 192.0.2.4");
    eventually("the set is watched again", || pair.sidecar.status_for("192.0.2.4") == 403);
    assert_eq!(pair.first.ok("ban export").lines().count(), 5);
}

#[test]
fn a_standby_restores_a_redis_that_died_with_the_active_control_plane() {
    let mut pair = Pair::new();
    pair.first.process.kill();
    pair.redis.restart();
    pair.second.await_ready();
    pair.second.run("ban add 192.0.2.3 --timeout 30s").expect(0, "In force on 1 sidecar");
    assert_eq!(
        ["192.0.2.1", "192.0.2.9"].map(|client| pair.sidecar.status_for(client)),
        [403, 403]
    );
}

#[test]
fn any_client_can_use_a_standby_as_if_it_were_active() {
    let pair = Pair::new();
    let lone = Node::sidecar_with(&pair.second.url(), &[]).ready();
    let done = RUNTIME
        .block_on(pair.second.admin().add_bans(grpc::ban_request("192.0.2.3")))
        .unwrap()
        .into_inner();
    assert_eq!((done.enforcement.unwrap().enforced, lone.status_for("192.0.2.3")), (2, 403));
    assert!(
        RUNTIME
            .block_on(
                grpc::admin(&pair.second.url(), "wrong").add_bans(grpc::ban_request("192.0.2.4"))
            )
            .is_err()
    );

    assert!(!pair.second.await_status("standby").contains("differs"));
    pair.second.write_config(&shop(
        &[pair.app.address],
        &format!("balance = \"round_robin\"\n{}{TAGGED_SET}", redis_at(&pair.redis.url())),
    ));
    pair.first.await_status(&format!("{} has a different config", pair.second.url()));
}

#[test]
fn a_control_plane_that_is_no_longer_active_drops_the_problems_of_that_time() {
    let redis = Redis::start();
    let more = "[services.shop.sessions]\nkey = 'session:{id}'\nuser_field = 'user'\n\
        [[blacklist.feeds]]\nname = 'gone'\nurl = '/nonexistent'\n";
    let control =
        control(&shop(&[free_address()], &format!("{more}{}{TAGGED_SET}", redis_at(&redis.url()))));
    redis.call("ACL SETUSER default -smismember -scard -scan");
    redis.call("FLUSHDB");
    for problem in ["the feed gone failed", "cannot be read", "cannot scan the sessions"] {
        control.await_status(problem);
    }
    redis.call("SET sidegate:{bans}:lease another");
    eventually("none is left", || control.metric("sidegate_control_problems") == 0.0);
}

#[test]
fn bans_are_served_before_the_dead_session_ids_are_read() {
    let redis = Redis::start();
    let fill = "for n = 1, 200000 do redis.call('ZADD', KEYS[1], 9e12, string.sub(redis.sha1hex(n), 1, 32) .. ':dead') end";
    redis::cmd("EVAL")
        .arg((fill, 1, "sidegate:{bans}:dead:v1:shop"))
        .exec(&mut redis.connection())
        .unwrap();
    // It holds the lease at once, as after a clean stop of another.
    redis.call("SET sidegate:{bans}:lease released");
    let sessions = "[services.shop.sessions]\nkey = 'session:{id}'\nuser_field = 'user'\n";
    let commands = redis.monitor();
    let _control =
        control(&shop(&[free_address()], &format!("{sessions}{}", redis_at(&redis.url()))));
    // The first thing that it stores is its epoch. Reading the ids takes fifty calls.
    let before = commands.take_while(|line| !line.contains("lua] \"RPUSH"));
    let reads = before.filter(|line| line.contains("ZSCAN")).count();
    assert!(reads < 40, "{reads}");
}
