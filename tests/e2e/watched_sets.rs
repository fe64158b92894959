//! Sets that a business system keeps in Redis. Each test runs with pushes and with polling alone.

use sidegate_harness::{
    grpc,
    process::slow_disk,
    redis::Redis,
    relay::Relay,
    wait::{eventually, throughout},
};

use crate::setup::{NO_PUSHES, Site, TAGGED_SET, UNTAGGED_SET, meanwhile, redis_at, steady_client};

macro_rules! with_and_without_pushes {
    ($($test:ident),*) => {$(
        mod $test {
            use super::*;

            #[test]
            fn pushes() {
                $test(&Redis::start());
            }

            #[test]
            fn polling() {
                $test(&Redis::with(NO_PUSHES));
            }
        }
    )*};
}

with_and_without_pushes!(
    an_address_in_both_lists_is_never_served_during_a_rewrite,
    a_swap_or_an_addition_with_no_tag_change_is_picked_up,
    removing_the_last_member_lifts_its_ban
);

fn watching(redis: &Redis, set: &str) -> Site {
    Site::new(&(redis_at(&redis.url()) + set))
}

fn an_address_in_both_lists_is_never_served_during_a_rewrite(redis: &Redis) {
    redis.call("SADD deny:ips 192.0.2.1 192.0.2.2");
    redis.add_all("deny:ips", &grpc::addresses(0..5000));
    redis.call("SET deny:tag 1");
    let site = watching(redis, TAGGED_SET);
    meanwhile(
        1,
        || steady_client(site.sidecar.address, "192.0.2.1", 403),
        || {
            redis.call("DEL deny:ips");
            for batch in grpc::addresses(1000..6000).chunks(2500) {
                throughout(1.5, "the old list holds", || {
                    site.sidecar.status_for("192.0.2.2") == 403
                });
                redis.add_all("deny:ips", batch);
            }
            site.control.run("why 192.0.2.2").expect(0, "its removal is waiting");
            redis.call("SADD deny:ips 192.0.2.1 192.0.2.3");
            redis.call("INCR deny:tag");
            eventually("the new list is in force", || {
                site.statuses(["192.0.2.2", "192.0.2.3"]) == [200, 403]
            });

            redis.call("SADD deny:new 192.0.2.1 192.0.2.4");
            redis.call("RENAME deny:new deny:ips");
            redis.call("INCR deny:tag");
            eventually("the renamed list is in force", || {
                site.statuses(["192.0.2.3", "192.0.2.4"]) == [200, 403]
            });
        },
    );
    assert_eq!(site.control.ok("ban export"), "192.0.2.1\n192.0.2.4\n");
}

fn a_swap_or_an_addition_with_no_tag_change_is_picked_up(redis: &Redis) {
    redis.call("SADD deny:ips 192.0.2.1 192.0.2.2");
    redis.call("SET deny:tag 1");
    let site = watching(redis, TAGGED_SET);
    redis.call("SADD deny:ips 192.0.2.3");
    eventually("the addition is in force", || site.statuses(["192.0.2.3"]) == [403]);
    let swap = redis::pipe()
        .atomic()
        .srem("deny:ips", "192.0.2.1")
        .sadd("deny:ips", "192.0.2.4")
        .exec(&mut redis.connection());
    swap.unwrap();
    eventually("the new member is in force", || site.statuses(["192.0.2.4"]) == [403]);
    throughout(2.0, "the removal waits for the tag", || site.statuses(["192.0.2.1"]) == [403]);
    redis.call("INCR deny:tag");
    eventually("the old member is served", || site.statuses(["192.0.2.1"]) == [200]);
}

fn removing_the_last_member_lifts_its_ban(redis: &Redis) {
    redis.call("SADD deny:ips 192.0.2.1");
    redis.call("SADD other 192.0.2.2");
    redis.call("SET deny:tag 1");
    let site = watching(redis, &format!("{TAGGED_SET}[[blacklist.redis_sets]]\nkey = \"other\""));
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.2"]), [403, 403]);
    redis.call("SREM deny:ips 192.0.2.1");
    redis.call("INCR deny:tag");
    redis.call("SREM other 192.0.2.2");
    eventually("both are served", || site.statuses(["192.0.2.1", "192.0.2.2"]) == [200, 200]);
}

#[test]
fn status_names_the_way_that_changes_are_noticed() {
    let keyspace = "notify-keyspace-events KA\nuser default on nopass ~* &* +@all -client";
    for (settings, mode) in
        [("", "tracking"), (keyspace, "keyspace notifications"), (NO_PUSHES, "polling")]
    {
        let redis = Redis::with(settings);
        redis.call("SADD deny:ips 192.0.2.1");
        let site = watching(&redis, UNTAGGED_SET);
        site.control.await_status(&format!("Watch:   {mode}"));
        redis::pipe()
            .atomic()
            .srem("deny:ips", "192.0.2.1")
            .sadd("deny:ips", "192.0.2.2")
            .exec(&mut redis.connection())
            .unwrap();
        eventually("the swap is in force", || {
            site.statuses(["192.0.2.1", "192.0.2.2"]) == [200, 403]
        });
    }
}

#[test]
fn members_are_read_as_people_write_them_and_the_rest_is_shown() {
    let redis = Redis::start();
    let members =
        [" 192.0.2.1 ", "\"192.0.2.2\"", "198.51.100.77/24", "oops", "0.0.0.0/0", "127.0.0.0/24"];
    redis.add_all("deny:ips", &members.map(str::to_owned));
    let site = watching(&redis, TAGGED_SET);
    assert_eq!(
        site.statuses(["192.0.2.1", "192.0.2.2", "198.51.100.3", "203.0.113.1"]),
        [403, 403, 403, 200]
    );
    let status = site.control.await_status("[\"oops\"]");
    assert!(
        status.contains("held back: 0.0.0.0/0")
            && status.contains("127.0.0.0/24 (it covers the trusted proxy"),
        "{status}"
    );
    site.control.run("why 203.0.113.1").expect(0, "held back");
}

#[test]
fn ban_remove_leaves_the_set_alone_and_prints_commands_that_work() {
    let redis = Redis::start();
    redis.add_all(
        "deny:ips",
        &["\"192.0.2.2\"", "192.0.2.77/24", "198.51.100.1"].map(str::to_owned),
    );
    let site = watching(&redis, TAGGED_SET);
    let printed = site.control.ok("ban remove 192.0.2.2");
    assert_eq!((redis.query::<u32>("SCARD deny:ips"), site.statuses(["192.0.2.2"])), (3, [403]));
    for command in
        printed.lines().filter(|line| line.starts_with("  SREM") || line.starts_with("  INCR"))
    {
        let line = format!("redis-cli -p {} {command}", redis.address.port());
        sidegate_harness::process::output(std::process::Command::new("sh").args(["-c", &line]));
    }
    eventually("it is served", || site.statuses(["192.0.2.2", "198.51.100.1"]) == [200, 403]);
}

#[test]
fn a_set_can_be_tried_in_dry_run_and_dropped_from_the_config() {
    let redis = Redis::start();
    redis.call("SADD deny:ips 192.0.2.1");
    let site = watching(&redis, &format!("{UNTAGGED_SET}dry_run = true"));
    assert_eq!(
        (
            site.statuses(["192.0.2.1"]),
            site.sidecar.metric("sidegate_requests_total{decision=\"would_refuse\"}")
        ),
        ([200], 1.0)
    );
    site.reconfigure(&(redis_at(&redis.url()) + UNTAGGED_SET));
    assert_eq!(site.statuses(["192.0.2.1"]), [403]);
    site.reconfigure(&redis_at(&redis.url()));
    eventually("it is lifted", || site.statuses(["192.0.2.1"]) == [200]);
}

#[test]
fn a_large_busy_set_does_not_keep_a_small_one_waiting() {
    let redis = Redis::start();
    redis.add_all("large", &grpc::addresses(0..200_000));
    let site =
        watching(&redis, &format!("{UNTAGGED_SET}[[blacklist.redis_sets]]\nkey = \"large\""));
    let churn =
        || || redis.call(&format!("SADD large 198.51.{}.{}", fastrand::u8(..), fastrand::u8(..)));
    meanwhile(1, churn, || {
        for client in ["192.0.2.1", "192.0.2.2", "192.0.2.3"] {
            throughout(1.0, "it is served before", || site.statuses([client]) == [200]);
            redis.call(&format!("SADD deny:ips {client}"));
            eventually("it is refused", || site.statuses([client]) == [403]);
        }
    });
}

#[test]
fn a_tag_announces_a_removal_although_the_push_is_read_after_a_slow_write() {
    let redis = Redis::start();
    redis.call("SADD deny:ips 192.0.2.1 192.0.2.2");
    redis.call("SET deny:tag 1");
    let link = Relay::to(redis.address);
    let mut site = Site::new(&(redis_at(&format!("redis://{}", link.address)) + TAGGED_SET));
    slow_disk(&mut site.control.command, site.control.folder.path(), 500);
    site.control.restart();
    site.control.await_status("tracking");
    site.control.await_status("current");
    throughout(1.0, "it is refused", || site.statuses(["192.0.2.2"]) == [403]);

    // In mid-probe, so that the new tag is read before the pushes are.
    let mut owner = redis.connection();
    link.before("GET\r\n$8\r\ndeny:tag", move || {
        let mut edit = redis::pipe();
        edit.sadd("deny:ips", "192.0.2.3").srem("deny:ips", "192.0.2.2").incr("deny:tag", 1);
        edit.exec(&mut owner).unwrap();
    });
    eventually("the new list is in force", || {
        site.statuses(["192.0.2.2", "192.0.2.3"]) == [200, 403]
    });
}

#[test]
fn a_set_that_redis_evicts_goes_on_hold() {
    let redis = &Redis::start();
    redis.add_all("deny:ips", &grpc::addresses(0..100_000));
    redis.call("SADD deny:ips 192.0.2.1");
    let site = watching(redis, UNTAGGED_SET);
    let mut connection = redis.connection();
    let info: String = redis.query("INFO memory");
    let used = info.lines().find_map(|line| line.strip_prefix("used_memory:")).unwrap();
    let dump: Vec<u8> = redis.query("DUMP deny:ips");
    // It is made the idlest key, so that it alone has to go.
    let mut squeeze = redis::pipe();
    squeeze.atomic().cmd("RESTORE").arg(("deny:ips", 0, dump, "REPLACE", "IDLETIME", 100_000));
    squeeze.cmd("CONFIG").arg(("SET", "maxmemory-policy", "allkeys-lru", "maxmemory-samples", 64));
    squeeze.cmd("CONFIG").arg(("SET", "maxmemory", used.parse::<u64>().unwrap() - 1_000_000));
    squeeze.exec(&mut connection).unwrap();
    eventually("it is evicted", || !redis.query::<bool>("EXISTS deny:ips"));
    redis.call("CONFIG SET maxmemory 0");
    redis.call("SADD deny:ips 192.0.2.2");

    site.control.await_status("is on hold");
    eventually("additions apply", || site.statuses(["192.0.2.2"]) == [403]);
    throughout(6.0, "nothing is lifted", || site.statuses(["192.0.2.1"]) == [403]);
    site.control.ok("ban release deny:ips");
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.2"]), [200, 403]);
}

#[test]
fn an_eviction_from_before_the_start_holds_back_no_removal() {
    let redis = &Redis::start();
    redis.call("SET cached x");
    redis.call("CONFIG SET maxmemory-policy allkeys-lru maxmemory 1");
    eventually("it is evicted", || !redis.query::<bool>("EXISTS cached"));
    redis.call("CONFIG SET maxmemory-policy noeviction maxmemory 0");
    redis.call("SADD deny:ips 192.0.2.1 192.0.2.2");
    let site = watching(redis, UNTAGGED_SET);
    redis.call("SREM deny:ips 192.0.2.2");
    eventually("it is lifted", || site.statuses(["192.0.2.1", "192.0.2.2"]) == [403, 200]);
}

#[test]
fn a_set_that_vanishes_goes_on_hold_where_redis_does_not_say_whether_it_evicts() {
    let redis = Redis::with("user default on nopass ~* &* +@all -info");
    redis.call("SADD deny:ips 192.0.2.1");
    let site = watching(&redis, UNTAGGED_SET);
    redis.call("DEL deny:ips");
    site.control.await_status("is on hold");
    assert!(site.statuses(["192.0.2.1"]) == [403] && site.control.process.log().contains("+info"));
}
