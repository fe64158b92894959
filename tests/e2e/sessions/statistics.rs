//! Hits and misses for each scene and day, on a real cluster.

use sidegate_harness::{
    fleet::{Node, Outcome, cli, control, shop},
    grpc::{self, RUNTIME},
    process::free_address,
    redis::Redis,
    wait::eventually,
};
use sidegate_proto as pb;
use tempfile::NamedTempFile;

use crate::setup::{Site, redis_at};

/// A file that holds `cache-token`, and the table that names it.
fn cache_token() -> (NamedTempFile, String) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, "cache-token").unwrap();
    let table = format!("[[tokens]]\nname = 'app'\nrole = 'cache'\nfile = {:?}\n", file.path());
    (file, table)
}

#[test]
fn apps_and_sessions_are_counted_in_redis_hashes() {
    let (nodes, (_file, token)) = (Redis::cluster(), cache_token());
    let config = |stats: &str| {
        let sessions = "[services.shop.sessions]\nkey = 'session:{id}'\nuser_field = 'user'";
        format!(
            "{sessions}\n{}{token}[stats]\ntime_zone = 'Pacific/Kiritimati'\n{stats}",
            redis_at(&nodes[0].url())
        )
    };
    let anywhere = |line: &str| {
        nodes.iter().find_map(|node| node.try_query::<redis::Value>(line).ok()).unwrap()
    };
    ["SET item:1 teapot", "HSET item:2 name pen", "HSET session:a user alice"]
        .into_iter()
        .for_each(|line| drop(anywhere(line)));
    let site = Site::new(&config("key_prefixes = ['item:']"));
    let mut cache = grpc::cache(&site.control.url(), "cache-token");
    let mut get = |key: &str| {
        RUNTIME
            .block_on(cache.get(pb::CacheGetRequest { scene: "items".into(), key: key.into() }))
            .map(tonic::Response::into_inner)
    };
    assert_eq!(
        (
            get("item:1").unwrap().value,
            &get("item:2").unwrap().fields["name"],
            get("item:3").unwrap().found
        ),
        (b"teapot".to_vec(), &b"pen".to_vec(), false)
    );
    assert_eq!(get("session:a").unwrap_err().code(), tonic::Code::PermissionDenied);
    Outcome::of(cli(&site.control.url()).args(["ban", "list", "--admin-token", "cache-token"]))
        .expect(1, "may not do this");
    for id in ["a", "a", "a", "b"] {
        site.sidecar.connect().get("/", &[&format!("Cookie: JSESSIONID={id}")]);
    }
    let shows = |words: &[&str]| {
        site.control
            .ok("stats cache")
            .lines()
            .any(|line| words.iter().all(|word| line.contains(word)))
    };
    eventually("the rates show", || shows(&["items", "66.7%"]) && shows(&["shop", "75.0%"]));
    let day = site.control.json("stats cache")["days"][0]["day"].as_str().unwrap().replace('-', "");
    let local =
        Outcome::of(std::process::Command::new("date").env("TZ", "<+14>-14").arg("+%Y%m%d")).text;
    assert_eq!(
        (day.as_str(), anywhere(&format!("HGET stat:{{items}}:hit {day}"))),
        (local.trim(), redis::Value::BulkString(b"2".to_vec()))
    );

    site.reconfigure(&config("sample_percent = 10"));
    let counts = vec![pb::SceneCount { scene: "pages".into(), hits: 9000, misses: 1000 }];
    RUNTIME.block_on(cache.count(pb::CacheCountRequest { counts })).unwrap();
    eventually("the sample shows unscaled", || {
        shows(&["pages", " 900 ", " 100 ", "90.0%", "10% sample"])
    });
    site.control.write_config(&shop(&[site.app.address], &config("key_prefixes = ['s']")));
    site.control.await_status("would let a cache token read sessions");
}

#[test]
fn the_bound_on_scenes_outlasts_a_restart_and_room_can_be_made() {
    let (redis, (_file, token)) = (Redis::start(), cache_token());
    let mut control = control(&shop(&[free_address()], &(redis_at(&redis.url()) + &token)));
    let count = |control: &Node, scenes: std::ops::Range<u32>, hits| {
        let counts = scenes.map(|n| pb::SceneCount { scene: format!("s{n}"), hits, misses: 0 });
        let request = pb::CacheCountRequest { counts: counts.collect() };
        RUNTIME
            .block_on(grpc::cache(&control.url(), "cache-token").count(request))
            .map_err(|status| status.message().to_owned())
    };
    // A call that is refused uses up no room.
    count(&control, 2000..3001, 1).unwrap_err();
    eventually("there is room for all", || count(&control, 0..1000, 1).is_ok());
    eventually("they are stored", || redis.query::<usize>("SCARD sidegate:{bans}:scenes") == 1000);
    control.restart();
    control.await_ready();
    eventually("one more is refused", || {
        count(&control, 1000..1001, 0).is_err_and(|error| error.contains("sidegate:{bans}:scenes"))
    });
    redis.call("SREM sidegate:{bans}:scenes s0");
    eventually("it fits", || count(&control, 1000..1001, 1).is_ok());
}
