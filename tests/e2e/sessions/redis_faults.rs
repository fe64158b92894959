//! Sessions while Redis loses data, fills up, or says too little.

use std::time::Duration;

use sidegate_harness::{
    redis::Redis,
    relay::Relay,
    wait::{eventually, throughout},
};

use crate::setup::{NO_PUSHES, Site, redis_at};

pub fn gated_with(url: &str, settings: &str) -> Site {
    let sessions = "[services.shop.sessions]\nkey = 'session:{id}'\nuser_field = 'user'";
    Site::new(&format!("{sessions}\n{settings}\n{}", redis_at(url)))
}

fn gated(url: &str) -> Site {
    gated_with(url, "")
}

pub fn status(site: &Site, id: &str) -> u16 {
    site.sidecar.connect().get("/", &[&format!("Cookie: JSESSIONID={id}")]).status()
}

fn with_alice(settings: &str) -> (Redis, Site) {
    let redis = Redis::with(settings);
    redis.call("HSET session:a user alice");
    let site = gated(&redis.url());
    eventually("she is let in", || status(&site, "a") == 200);
    (redis, site)
}

fn is_stored_as_dead(redis: &Redis) -> bool {
    redis.query::<usize>("ZCARD sidegate:{bans}:dead:v1:shop") == 1
}

#[test]
fn a_logout_outlasts_a_redis_that_comes_back_late_without_it() {
    let (mut redis, site) = with_alice("");
    redis.call("HSET session:b user bob");
    redis.call("SAVE");
    site.control.ok("session revoke a");
    redis.process.kill();
    eventually("the lease has run out", || site.control.process.log().contains("no longer active"));
    redis.restart();
    eventually("it is stored again", || is_stored_as_dead(&redis));
    eventually("only she stays out", || [status(&site, "a"), status(&site, "b")] == [401, 200]);
    let refusal = site.sidecar.connect().get("/", &[]);
    assert_eq!(refusal.header("www-authenticate"), Some("Cookie"));
}

#[test]
fn a_logout_that_redis_loses_in_a_quick_restart_is_written_back() {
    for settings in ["", NO_PUSHES] {
        let (mut redis, site) = with_alice(settings);
        redis.call("SAVE");
        site.control.ok("session revoke --user alice");
        redis.restart();
        eventually("it is stored again", || {
            is_stored_as_dead(&redis) && !redis.query::<bool>("EXISTS session:a")
        });
    }
}

#[test]
fn a_logout_is_written_back_although_no_scan_has_finished_yet() {
    let (mut redis, site) = with_alice("user default on nopass ~* &* +@all -scan");
    redis.call("SAVE");
    site.control.ok("session revoke a");
    redis.restart();
    eventually("it is stored again", || is_stored_as_dead(&redis));
}

#[test]
fn a_session_can_be_ended_while_redis_is_out_of_memory() {
    let (redis, site) = with_alice("");
    redis.call("CONFIG SET maxmemory 1");
    site.control.run("session revoke a").expect(0, "Revoked 1 session");
    assert_eq!(status(&site, "a"), 401);
    redis.call("CONFIG SET maxmemory 0");
    eventually("it is stored", || is_stored_as_dead(&redis));
}

#[test]
fn sessions_are_read_again_where_a_flush_could_go_unseen() {
    let keyspace = "notify-keyspace-events KA\nuser default on nopass ~* &* +@all -client";
    let (redis, site) = with_alice(keyspace);
    site.control.await_status("keyspace notifications");
    let reads = || {
        redis
            .query::<String>("INFO commandstats")
            .lines()
            .find(|line| line.contains("hmget"))
            .map(str::to_owned)
    };
    for _ in 0..3 {
        let before = reads();
        assert_eq!(status(&site, "a"), 200);
        eventually("each use has it read again", || reads() != before);
    }

    let (redis, site) = with_alice("");
    site.control.await_status("tracking");
    redis.call("FLUSHALL");
    eventually("it is no longer listed", || {
        site.control.run("status --json").text.contains("\"sessions\": 0")
    });
}

#[test]
fn without_pushes_a_revoke_finds_a_session_whose_user_has_changed() {
    let (redis, site) = with_alice(NO_PUSHES);
    redis.call("HSET session:idle user alice");
    site.control.ok("session list");
    redis.call("HSET session:idle user erin");
    site.control.run("session revoke --user erin").expect(0, "Revoked 1 session");
}

#[test]
fn a_revoke_finds_a_login_whose_push_is_still_on_its_way() {
    let redis = Redis::start();
    let link = Relay::to(redis.address);
    let site = gated(&format!("redis://{}", link.address));
    // The second round has pushes, and a scan that began after they did.
    for user in ["erin", "frank"] {
        throughout(1.5, "nobody is logged in", || !site.control.ok("session list").contains(user));
        link.before("invalidate", || std::thread::sleep(Duration::from_millis(500)));
        redis.call(&format!("HSET session:{user} user {user}"));
        site.control.run(&format!("session revoke --user {user}")).expect(0, "Revoked 1 session");
    }
}

#[test]
fn status_says_where_logins_are_looked_for_until_one_is_found() {
    let redis = Redis::start();
    redis.call("HSET sess:a user alice");
    let site = gated(&redis.url());
    assert_eq!(status(&site, "a"), 401);
    site.control.await_status("writes session:ID with a field \"user\"");
    redis.call("HSET session:a user alice");
    assert_eq!([status(&site, "a"), status(&site, "b")], [200, 401]);
    assert!(!site.control.ok("status").contains("session:ID"));
}

#[test]
fn a_cluster_whose_nodes_do_not_know_their_addresses_is_scanned() {
    let nodes = Redis::cluster();
    nodes
        .iter()
        .for_each(|node| node.call("CONFIG SET cluster-preferred-endpoint-type unknown-endpoint"));
    assert!(nodes.iter().any(|node| node.try_query::<()>("HSET session:a user alice").is_ok()));
    let site = gated(&nodes[0].url());
    eventually("she is listed", || site.control.run("session list").text.contains("alice"));
}

#[test]
fn a_statistics_key_of_the_wrong_type_is_named_and_holds_up_no_other() {
    let (redis, site) = with_alice("");
    redis.call("SET stat:{shop}:hit x");
    assert_eq!([status(&site, "a"), status(&site, "b")], [200, 401]);
    site.control.await_status("the key stat:{shop}:hit");
    eventually("the miss is counted", || redis.query("EXISTS stat:{shop}:miss"));
}
