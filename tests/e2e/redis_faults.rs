//! Redis loses data, refuses commands, or is gone.

use sidegate_harness::{
    fleet::{Node, control, shop},
    grpc,
    process::free_address,
    redis::Redis,
    wait::{eventually, throughout},
};

use crate::setup::{Site, TAGGED_SET, UNTAGGED_SET, meanwhile, redis_at, steady_client};

/// 192.0.2.1 and .4 are in the set, .2 is banned by hand, and .3 was banned and is no longer.
fn stocked(redis: &Redis, set: &str) -> Site {
    redis.call("SADD deny:ips 192.0.2.1 192.0.2.4");
    redis.call("SET deny:tag 1");
    let site = Site::new(&(redis_at(&redis.url()) + set));
    site.control.ok("ban add 192.0.2.2 192.0.2.3");
    site.control.ok("ban remove 192.0.2.3");
    site
}

fn is_intact(sidecar: &Node) -> bool {
    ["192.0.2.1", "192.0.2.2", "192.0.2.3"].map(|client| sidecar.status_for(client))
        == [403, 403, 200]
}

#[test]
fn an_empty_redis_lifts_no_ban_and_gets_our_keys_back() {
    let mut redis = Redis::start();
    let mut site = stocked(&redis, UNTAGGED_SET);
    meanwhile(
        1,
        || || assert!(is_intact(&site.sidecar)),
        || {
            redis.restart();
            site.control.await_status("ban release deny:ips");
            redis.call("SADD deny:ips 192.0.2.9");
            eventually("additions still apply", || site.sidecar.status_for("192.0.2.9") == 403);
            throughout(6.0, "the hold outlasts the quiet spell", || is_intact(&site.sidecar));

            site.control.process.kill();
            redis.call("FLUSHALL");
            site.control.restart();
            site.control.await_ready();
            site.control.run("ban add 192.0.2.8").expect(0, "In force on 1 sidecar");
            site.control.await_status("on hold");
            site.control.stop();
        },
    );

    // A control plane with no local copy finds everything in Redis, the hold included.
    let fresh = control(&shop(&[site.app.address], &(redis_at(&redis.url()) + UNTAGGED_SET)));
    assert_eq!(fresh.ok("ban export"), "192.0.2.1\n192.0.2.2\n192.0.2.4\n192.0.2.8\n192.0.2.9\n");
    fresh.run("ban release deny:ips --no-wait").expect(0, "Lifted 3 bans");
    assert_eq!(fresh.ok("ban export"), "192.0.2.2\n192.0.2.8\n");
}

#[test]
fn a_hold_ends_when_the_owner_writes_the_set_again() {
    let redis = Redis::start();
    let site = stocked(&redis, TAGGED_SET);
    redis.call("FLUSHALL");
    site.control.await_status("on hold");
    redis.call("SADD deny:ips 192.0.2.9");
    redis.call("INCR deny:tag");
    throughout(3.0, "one more ban is no rewrite", || is_intact(&site.sidecar));
    redis.call("SADD deny:ips 192.0.2.1");
    redis.call("INCR deny:tag");
    eventually("the new list is in force", || {
        site.statuses(["192.0.2.1", "192.0.2.4"]) == [403, 200]
    });
    assert!(!site.control.ok("status").contains("on hold"));
}

#[test]
fn a_slow_load_of_an_old_backup_reverses_nothing() {
    let mut redis = Redis::with("key-load-delay 1000\nloading-process-events-interval-bytes 1024");
    redis.call("SADD deny:ips 192.0.2.4");
    let mut site = Site::new(&(redis_at(&redis.url()) + TAGGED_SET));
    site.control.ok("ban add 192.0.2.3");
    redis::cmd("MSET")
        .arg((0..8000).map(|number| number.to_string()).collect::<Vec<_>>())
        .exec(&mut redis.connection())
        .unwrap();
    redis.call("SAVE");
    redis.call("SADD deny:ips 192.0.2.1");
    site.control.ok("ban add 192.0.2.2");
    site.control.ok("ban remove 192.0.2.3");
    eventually("all is in force", || is_intact(&site.sidecar));
    meanwhile(
        1,
        || || assert!(is_intact(&site.sidecar)),
        || {
            redis.restart();
            site.control.await_status("LOADING");
            site.control.restart();
            site.control.await_ready();
            site.control.await_status("on hold");
            site.control.run("ban add 192.0.2.8").expect(0, "In force on 1 sidecar");
        },
    );
}

#[test]
fn a_key_of_the_wrong_type_is_named_and_the_last_list_stays() {
    let redis = Redis::start();
    let site = stocked(&redis, UNTAGGED_SET);
    redis.call("SET deny:ips oops");
    assert!(site.control.await_status("WRONGTYPE").contains("the set \"deny:ips\" cannot be read"));
    throughout(6.0, "the last list stays", || is_intact(&site.sidecar));
}

#[test]
fn nothing_is_published_until_every_set_was_read() {
    let redis = Redis::start();
    redis.call("SET deny:ips oops");
    let control = Node::control(
        &shop(&[free_address()], &(redis_at(&redis.url()) + UNTAGGED_SET)),
        free_address(),
        &[],
    );
    control.await_status("has never been read");
    let sidecar = Node::sidecar_with(&control.url(), &[]);
    assert_eq!(
        (control.is_ready(), sidecar.is_ready(), sidecar.status_for("192.0.2.1")),
        (false, false, 503)
    );
    redis.call("SADD new 192.0.2.1");
    redis.call("RENAME new deny:ips");
    assert_eq!(sidecar.ready().status_for("192.0.2.1"), 403);
}

#[test]
fn with_redis_down_a_last_state_that_lacks_a_set_is_not_served() {
    let mut control = control(&shop(&[free_address()], ""));
    control.stop();
    let redis = redis_at(&format!("redis://{}", free_address()));
    control.write_config(&shop(&[free_address()], &(redis + UNTAGGED_SET)));
    control.restart();
    let sidecar = Node::sidecar_with(&control.url(), &[]);
    throughout(6.0, "it is not ready", || !sidecar.is_ready());
}

#[test]
fn a_wrong_password_is_named_but_never_shown() {
    let redis = Redis::with("user app on >hunter2 ~* &* +@all");
    redis.call("SADD deny:ips 192.0.2.1");
    let site =
        Site::new(&(redis_at(&format!("redis://app:hunter2@{}", redis.address)) + UNTAGGED_SET));
    redis.call("ACL SETUSER app resetpass >another");
    redis.call("CLIENT KILL USER app");
    let status = site.control.await_status("password is wrong");
    let refusal = site.control.run("ban add 192.0.2.2").expect(1, "password is wrong");
    assert!(![status, refusal, site.control.process.log()].concat().contains("hunter2"));
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.2"]), [403, 200]);
}

#[test]
fn with_redis_full_a_write_fails_with_the_reason_and_the_list_stays() {
    let redis = Redis::start();
    let site = stocked(&redis, UNTAGGED_SET);
    redis.call("CONFIG SET maxmemory 1");
    site.control.run("ban add 192.0.2.9").expect(1, "OOM");
    assert!(is_intact(&site.sidecar) && site.statuses(["192.0.2.9"]) == [200]);
    redis.call("CONFIG SET maxmemory 0");
    site.control.run("ban add 192.0.2.9").expect(0, "In force on 1 sidecar");
}

#[test]
fn an_eviction_policy_that_could_drop_bans_is_shown() {
    let redis = Redis::with("maxmemory 100mb\nmaxmemory-policy allkeys-lru");
    control(&shop(&[free_address()], &redis_at(&redis.url()))).await_status("maxmemory-policy");
}

#[test]
fn with_redis_gone_old_and_new_sidecars_enforce_the_last_state() {
    let mut redis = Redis::start();
    let mut site = stocked(&redis, TAGGED_SET);
    redis.process.kill();
    meanwhile(
        1,
        || steady_client(site.sidecar.address, "192.0.2.1", 403),
        || {
            site.control.restart();
            assert!(is_intact(&Node::sidecar_with(&site.control.url(), &[]).ready()));
            site.control.run("why 192.0.2.1").expect(0, "is refused");
            site.control.run("ban add 192.0.2.9").expect(1, "Connection refused");
        },
    );
}

#[test]
fn the_journal_in_redis_does_not_grow_without_bound() {
    let redis = Redis::start();
    let control = control(&shop(&[free_address()], &redis_at(&redis.url())));
    for round in 0..20 {
        grpc::replace_list(&mut control.admin(), "feed", &grpc::addresses(round..round + 40_000))
            .unwrap();
    }
    eventually("it is rewritten", || {
        redis.query::<u64>("MEMORY USAGE sidegate:{bans}:journal SAMPLES 0") < 2 << 20
    });
}

#[test]
fn a_long_journal_is_read_in_small_replies() {
    let redis = Redis::with("client-output-buffer-limit normal 2mb 0 0");
    let config = shop(&[free_address()], &redis_at(&redis.url()));
    let (active, mut random) = (control(&config), fastrand::Rng::with_seed(1));
    let address =
        |_| format!("2001:db8:{}", [(); 6].map(|()| format!("{:x}", random.u16(..))).join(":"));
    let targets: Vec<_> = (0..300_000).map(address).collect();
    grpc::replace_list(&mut active.admin(), "big", &targets).unwrap();
    assert!(redis.query::<u64>("MEMORY USAGE sidegate:{bans}:journal SAMPLES 0") > 3 << 20);
    let standby = Node::control(&config, free_address(), &[]);
    eventually("the standby has it", || standby.metric("sidegate_control_bans") == 300_000.0);
}

#[test]
fn a_store_that_began_from_an_empty_redis_does_not_void_the_real_copy_of_a_set() {
    let mut redis = Redis::start();
    let mut site = stocked(&redis, UNTAGGED_SET);
    site.control.process.kill();
    redis.restart();
    redis.call("SADD deny:ips 192.0.2.9");
    let fresh = control(&shop(&[site.app.address], &(redis_at(&redis.url()) + UNTAGGED_SET)));
    site.control.restart();
    eventually("the sidecar follows the merged store", || site.statuses(["192.0.2.9"]) == [403]);
    throughout(7.0, "nothing is lifted", || is_intact(&site.sidecar));
    fresh.await_status("on hold");
}

#[test]
fn a_flush_in_the_middle_of_a_scan_is_still_a_loss() {
    let redis = Redis::start();
    let link = sidegate_harness::relay::Relay::to(redis.address);
    redis.call("SADD deny:ips 192.0.2.1");
    let site = Site::new(&(redis_at(&format!("redis://{}", link.address)) + UNTAGGED_SET));
    // The scan has found an addition, and is about to raise the marker.
    let mut connection = redis.connection();
    link.before("local raised", move || redis::cmd("FLUSHALL").exec(&mut connection).unwrap());
    redis.call("SADD deny:ips 192.0.2.2");
    site.control.await_status("on hold");
    assert_eq!(site.statuses(["192.0.2.1"]), [403]);
}

#[test]
fn repeating_a_ban_outranks_an_older_removal_that_turns_up_later() {
    let redis = Redis::start();
    let config = shop(&[free_address()], &redis_at(&redis.url()));
    let mut first = control(&config);
    first.ok("ban add 192.0.2.1");
    let length: u32 = redis.query("LLEN sidegate:{bans}:journal");
    first.ok("ban remove 192.0.2.1");
    first.ok("ban add 192.0.2.2");
    first.stop();
    redis.call(&format!("LTRIM sidegate:{{bans}}:journal 0 {}", length - 1));
    let second = control(&config);
    second.run("ban add 192.0.2.1").expect(0, "already there");
    second.ok("ban remove 192.0.2.2");
    first.restart();
    second.await_status("standby");
    throughout(1.5, "the later decisions stand", || second.ok("ban export") == "192.0.2.1\n");
}

#[test]
fn an_old_copy_from_before_the_marker_is_not_taken_for_a_set_written_again() {
    let mut redis = Redis::start();
    for line in ["SADD deny:ips 192.0.2.1 192.0.2.2", "SET deny:tag 1", "SAVE"] {
        redis.call(line);
    }
    redis.call("SADD deny:ips 192.0.2.3");
    redis.call("INCR deny:tag");
    let site = Site::new(&(redis_at(&redis.url()) + TAGGED_SET));
    redis.restart();
    site.control.await_status("on hold");
    throughout(3.0, "the lost member stays banned", || site.statuses(["192.0.2.3"]) == [403]);
}

#[test]
fn the_same_old_copy_is_noticed_each_time_that_it_comes_back() {
    let mut redis = Redis::start();
    let site = Site::new(&(redis_at(&redis.url()) + UNTAGGED_SET));
    let add = |redis: &Redis, member: &str| {
        redis.call(&format!("SADD deny:ips {member}"));
        eventually("it is in force", || site.statuses([member]) == [403]);
    };
    ["192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4"]
        .into_iter()
        .for_each(|member| add(&redis, member));
    redis.call("SAVE");
    for member in ["192.0.2.5", "192.0.2.6"] {
        add(&redis, member);
        redis.restart();
        site.control.await_status("on hold");
        site.control.run("ban release deny:ips").expect(0, "");
    }
}
