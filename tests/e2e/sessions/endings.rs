//! A session that has ended stays ended.

use sidegate_harness::{
    redis::Redis,
    wait::{eventually, throughout},
};

use super::redis_faults::{gated_with, status};
use crate::setup::NO_PUSHES;

#[test]
fn an_entry_that_comes_back_under_a_dead_id_does_not_outlast_its_tombstone() {
    for settings in ["", NO_PUSHES] {
        let redis = Redis::with(settings);
        // A logout whose `dead_for` is nearly over.
        let until = sidegate_shared::time::now_ms() + 6000;
        let hash = sidegate_shared::sessions::IdHash::of("a");
        redis.call(&format!("ZADD sidegate:{{bans}}:dead:v1:shop {until} {hash}:dead"));
        redis.call("HSET session:b user bob");
        let site = gated_with(&redis.url(), "");
        eventually("the scan at the start is done", || {
            site.sidecar.metric("sidegate_sessions") == 2.0
        });
        redis.call("HSET session:a user alice");
        eventually("the tombstone ends", || {
            assert_eq!(status(&site, "a"), 401);
            site.sidecar.metric("sidegate_sessions") == 1.0
        });
        assert!(status(&site, "a") == 401 && !redis.query::<bool>("EXISTS session:a"));
    }
}

/// As Java's own serializer writes an `Integer`.
fn java_integer(value: i32) -> Vec<u8> {
    let class = b"\xac\xed\x00\x05sr\x00\x11java.lang.Integer\x12\xe2\xa0\xa4\xf7\x81\x878\x02\x00\x01I\x00\x05valuexr\x00\x10java.lang.Number\x86\xac\x95\x1d\x0b\x94\xe0\x8b\x02\x00\x00xp";
    [&class[..], &value.to_be_bytes()].concat()
}

#[test]
fn an_entry_that_says_it_has_ended_is_no_login_and_is_never_extended() {
    let redis = Redis::start();
    let site = gated_with(&redis.url(), "idle_timeout = '1h'");
    let set_interval = |seconds| {
        let fields =
            ("session:spring", "user", "alice", "maxInactiveInterval", java_integer(seconds));
        redis::cmd("HSET").arg(fields).exec(&mut redis.connection()).unwrap();
        redis.call("EXPIRE session:spring 300");
    };
    set_interval(1800);
    redis.call(
        "HSET session:idle user alice maxInactiveInterval 1800 lastAccessedTime 1700000000000",
    );
    redis.call("EXPIRE session:idle 300");
    for (id, year) in [("past", 2020), ("future", 2099)] {
        redis.call(&format!(r#"SET session:{id} {{"user":"bob","cookie":{{"expires":"{year}-01-01T00:00:00.000Z"}}}} EX 300"#));
    }
    let ids = ["spring", "idle", "past", "future"];
    throughout(1.5, "each lives as it says", || {
        ids.map(|id| status(&site, id)) == [200, 401, 401, 200]
    });
    set_interval(0);
    eventually("the ended one is refused", || status(&site, "spring") == 401);
    assert!(ids.iter().all(|id| redis.query::<i64>(&format!("TTL session:{id}")) <= 300));
}

#[test]
fn without_pushes_the_first_request_of_a_deleted_session_is_refused() {
    let redis = Redis::with(NO_PUSHES);
    redis.call("HSET session:used user alice");
    redis.call("HSET session:unused user bob");
    let site = gated_with(&redis.url(), "");
    eventually("the sidecar has both", || site.sidecar.metric("sidegate_sessions") == 2.0);
    assert_eq!(status(&site, "used"), 200);
    throughout(2.0, "they are idle", || site.sidecar.metric("sidegate_sessions") == 2.0);
    redis.call("DEL session:used session:unused");
    assert_eq!([status(&site, "used"), status(&site, "unused")], [401, 401]);
}
