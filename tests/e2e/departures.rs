//! Sets and feeds that leave the config while others come in their place.

use std::fs;

use sidegate_harness::{
    fleet::{Node, control, shop, sidecar},
    grpc,
    process::free_address,
    redis::Redis,
    wait::{eventually, throughout},
};

use crate::setup::{Site, meanwhile, redis_at, steady_client};

fn set(redis: &Redis, key: &str) -> String {
    format!("{}[[blacklist.redis_sets]]\nkey = '{key}'\n", redis_at(&redis.url()))
}

fn feed(name: &str) -> String {
    format!("[[blacklist.feeds]]\nname = '{name}'\nurl = '{name}.txt'\nevery = '100ms'\n")
}

#[test]
fn a_mistyped_key_lifts_no_ban_and_neither_does_a_move_to_another_key() {
    let redis = Redis::start();
    redis.call("SADD old 192.0.2.1 192.0.2.2");
    redis.add_all("new", &grpc::addresses(0..20_000));
    redis.call("SADD new 192.0.2.1");
    let mut site = Site::new(&set(&redis, "old"));
    let address = site.sidecar.address;
    meanwhile(
        1,
        || steady_client(address, "192.0.2.1", 403),
        || {
            site.reconfigure(&set(&redis, "nwe"));
            site.control
                .await_status("set:old has left the config, but its bans stay while set:nwe");
            assert!(site.control.ok("why 192.0.2.2").contains("has left the config"));

            site.control.process.kill();
            site.control.write_config(&shop(&[site.app.address], &set(&redis, "neww")));
            site.control.restart();
            site.control.await_status("while set:neww has none");
            site.control.ok("ban add 192.0.2.3 --timeout 30s");
            assert_eq!(site.statuses(["192.0.2.2"]), [403]);

            site.reconfigure(&set(&redis, "new"));
            eventually("the old set is lifted", || site.statuses(["192.0.2.2"]) == [200]);
        },
    );
    assert!(!site.control.ok("status").contains("set:old"));
}

#[test]
fn a_replaced_feed_keeps_its_terms_until_it_is_released() {
    let tried = format!("{}dry_run = true\n", feed("tried"));
    let site = Site::new(&format!("{}{}include_private = true\n{tried}", feed("a"), feed("b")));
    for (name, list) in [("a", "192.0.2.1\n10.0.0.1"), ("b", "10.0.0.2"), ("tried", "192.0.2.2")] {
        fs::write(site.control.path(&format!("{name}.txt")), list).unwrap();
    }
    eventually("all are read", || site.control.json("ban list")["entries"][3].is_object());
    let statuses = || site.statuses(["192.0.2.1", "10.0.0.1", "10.0.0.2", "192.0.2.2"]);

    fs::write(site.control.path("wrong.txt"), "127.0.0.1").unwrap();
    site.reconfigure(&feed("wrong"));
    site.control.await_status("feed:wrong has 1 entry held back");
    assert!(!site.control.await_status("`sidegate ban release feed:a`").contains("feed:tried"));
    throughout(1.0, "each keeps its terms", || statuses() == [403, 200, 403, 200]);
    site.control.run("ban release feed:a").expect(0, "Lifted 1 ban");
    assert_eq!(statuses(), [200, 200, 403, 200]);
    site.reconfigure("");
    eventually("nothing is awaited", || statuses() == [200; 4]);
}

#[test]
fn a_set_that_was_empty_all_along_delays_no_removal() {
    let (redis, other) = (Redis::start(), "[[blacklist.redis_sets]]\nkey = 'old'");
    redis.call("SADD old 192.0.2.1");
    let site = Site::new(&(set(&redis, "empty") + other));
    assert_eq!(site.statuses(["192.0.2.1"]), [403]);
    site.reconfigure(&set(&redis, "empty"));
    eventually("it is lifted", || site.statuses(["192.0.2.1"]) == [200]);
}

#[test]
fn a_standby_with_a_mistyped_key_lifts_no_ban_when_it_takes_over() {
    let redis = Redis::start();
    redis.call("SADD old 192.0.2.1");
    let config = |more: String| shop(&[free_address()], &more);
    let mut first = control(&config(redis_at(&redis.url())));
    let second = Node::control(&config(set(&redis, "odl")), free_address(), &[]);
    first.reconfigure(&config(set(&redis, "old") + "dry_run = true"));
    eventually("the set is read", || first.ok("ban list").contains("192.0.2.1"));
    first.reconfigure(&config(set(&redis, "old")));
    eventually("the standby has it", || second.metric("sidegate_control_bans") == 1.0);
    first.stop();
    second.await_status("while set:odl has none");
    let sidecar = sidecar(&second);
    assert_eq!(sidecar.status_for("192.0.2.1"), 403);
    second.run("ban release old").expect(0, "Lifted 1 ban");
    assert_ne!(sidecar.status_for("192.0.2.1"), 403);
}

#[test]
fn a_store_that_began_with_a_mistyped_key_keeps_the_set_of_one_that_joins_it() {
    let redis = Redis::start();
    redis.call("SADD old 192.0.2.1");
    let config = |key| shop(&[free_address()], &set(&redis, key));
    let mut first = control(&config("old"));
    first.stop();
    redis.call("FLUSHALL");
    let second = control(&config("odl"));
    second.ok("ban add 192.0.2.2");
    first.restart();
    second.await_status("set:old has left the config, but its bans stay while set:odl");
    assert_eq!(second.ok("ban export"), "192.0.2.1\n192.0.2.2\n");
}
