//! Entries as other frameworks write them, behind a gate with no handover.

use sidegate_harness::{
    http::request,
    redis::Redis,
    upstream::{Call, Upstream},
    wait::{eventually, throughout},
};

use crate::setup::{NO_PUSHES, Site, redis_at};

fn gated(redis: &Redis, settings: &str) -> Site {
    Site::new(&format!("[services.shop.sessions]\n{settings}\n{}", redis_at(&redis.url())))
}

fn status(site: &Site, path: &str, cookie: &str) -> u16 {
    site.sidecar.connect().get(path, &[&format!("Cookie: {cookie}")]).status()
}

#[test]
fn spring_django_and_php_sessions_pass_the_gate() {
    let redis = Redis::start();
    redis.call("HSET spring:session:sessions:3f4a-bc12 sessionAttr:user \"alice\"");
    redis.call(r#"SET :1:django.contrib.sessions.cache7x9k {"_auth_user_id":"alice"}"#);
    redis.call("SET PHPREDIS_SESSION:a,b user|s:5:\"alice\";");
    for (name, value, settings, user) in [
        (
            "SESSION",
            "M2Y0YS1iYzEy",
            "cookie_format = 'base64'\nkey = 'spring:session:sessions:{id}'\nuser_field = 'sessionAttr:user'",
            Some("alice"),
        ),
        (
            "sessionid",
            "7x9k",
            "key = ':1:django.contrib.sessions.cache{id}'\nuser_field = '_auth_user_id'",
            Some("alice"),
        ),
        ("PHPSESSID", "a%2Cb", "key = 'PHPREDIS_SESSION:{id}'\nany_entry = true", None),
    ] {
        let mut site = gated(&redis, &format!("cookie = '{name}'\n{settings}"));
        assert_eq!(
            [
                status(&site, "/", &format!("{name}=x{value}")),
                status(&site, "/", &format!("a=1; {name}={value}"))
            ],
            [401, 200],
            "{name}"
        );
        assert_eq!(
            (site.app.last().header("x-sidegate-user"), site.app.last().header("cookie")),
            (user, Some(&*format!("a=1; {name}={value}")))
        );
        site.control.stop();
    }
}

#[test]
fn an_apps_changes_reach_a_session_in_use_with_and_without_pushes() {
    for redis in [
        Redis::start(),
        Redis::with("notify-keyspace-events KA\nuser default on nopass ~* &* +@all -client"),
        Redis::with(NO_PUSHES),
    ] {
        redis.call("HSET session:early user alice permissions /reports/2027");
        let rules = "default = 'deny'\nrules = [{ path = '/admin', require = 'admin' }, { path = '/home' }, { path = '/open/x' }]\npublic_paths = ['/open']";
        let site = gated(
            &redis,
            &format!(
                "key = 'session:{{id}}'\nuser_field = 'user'\npermissions_field = 'permissions'\nidle_timeout = '1h'\n{rules}"
            ),
        );
        eventually("the scan at start finds it", || {
            site.sidecar.metric("sidegate_sessions") == 1.0
        });
        let statuses = |id: &str| {
            ["/admin", "/home", "/reports/2027/may", "/reports", "/open", "/open/x"]
                .map(|path| status(&site, path, &format!("JSESSIONID={id}")))
        };
        // Without tracking, the first request after a pause is looked up.
        let look_ups = || site.control.metric("sidegate_control_session_lookups_total");
        eventually("a session in use costs no look-up", || {
            assert_eq!(statuses("early"), [403, 200, 200, 403, 200, 200]);
            let before = look_ups();
            statuses("early")[1] == 200 && look_ups() == before
        });
        assert_eq!(statuses("none"), [401, 401, 401, 401, 200, 401]);
        redis.call("HSET session:early permissions admin");
        eventually("the new permissions apply", || {
            statuses("early") == [200, 200, 403, 403, 200, 200]
        });

        // Use extends a TTL, and neither shortens one nor adds one.
        let ttl = |id: &str| redis.query::<i64>(&format!("TTL session:{id}"));
        for (id, seconds) in [("short", 100), ("long", 9000)] {
            redis.call(&format!("HSET session:{id} user bob"));
            redis.call(&format!("EXPIRE session:{id} {seconds}"));
        }
        eventually("the short one is extended", || {
            [statuses("short")[1], statuses("long")[1]] == [200, 200] && ttl("short") > 3000
        });
        assert!(ttl("long") > 8000 && ttl("early") == -1);

        redis.call("DEL session:early");
        eventually("the deletion applies", || statuses("early")[1] == 401);
        redis.call("HSET session:anonymous cart pen");
        throughout(0.2, "an entry with no user is no login", || statuses("anonymous")[1] == 401);
        redis.call("HSET session:unseen user bob");
        site.control.run("session revoke --user bob").expect(0, "Revoked 3 sessions");
        assert_eq!(["short", "long", "unseen"].map(ttl), [-2; 3]);
    }
}

#[test]
fn a_session_that_expires_unused_is_dropped() {
    // Redis is kept from noticing the expiry by itself.
    let redis = Redis::with("enable-debug-command local");
    redis.call("DEBUG SET-ACTIVE-EXPIRE 0");
    redis.call(r#"SET session:brief {"user":"alice"} PX 6000"#);
    let site = gated(&redis, "key = 'session:{id}'\nuser_field = 'user'");
    eventually("it arrives", || site.sidecar.metric("sidegate_sessions") == 1.0);
    eventually("it is dropped", || site.sidecar.metric("sidegate_sessions") == 0.0);
}

#[test]
fn many_sessions_reach_a_new_sidecar_whole() {
    let redis = Redis::start();
    let entries: Vec<_> = (0..30_000)
        .map(|number| (format!("session:{number}"), format!("{{\"user\":\"u{number}\"}}")))
        .collect();
    redis::cmd("MSET").arg(&entries).exec(&mut redis.connection()).unwrap();
    let site = gated(&redis, "key = 'session:{id}'\nuser_field = 'user'");
    eventually("the first has all", || site.sidecar.metric("sidegate_sessions") == 30_000.0);
    let late = sidegate_harness::fleet::sidecar(&site.control);
    eventually("the second has all", || late.metric("sidegate_sessions") == 30_000.0);
    assert_eq!(
        site.control.json("session list --limit 2500")["sessions"].as_array().unwrap().len(),
        2500
    );
    assert!(
        !late.process.log().contains("digest") && !site.sidecar.process.log().contains("digest")
    );
}

#[test]
fn a_logout_holds_against_a_parallel_new_id_and_another_route_cannot_displace_a_login() {
    let (redis, gate) = (Redis::start(), std::sync::Arc::new(std::sync::Barrier::new(2)));
    redis.call("HSET session:first user alice");
    let held = gate.clone();
    let issue = |call: &mut Call<'_>| {
        call.write("HTTP/1.1 200 OK\r\nSet-Cookie: JSESSIONID=second\r\nContent-Length: 0\r\n\r\n")
    };
    let reports = Upstream::new(issue);
    let app = Upstream::new(move |call| match call.request.target() {
        "/rotate" => issue(call),
        "/logout" => call.answer(200, &format!("{:?}", held.wait())),
        _ => call.answer(200, ""),
    });
    let route = format!(
        "[[services.shop.routes]]\npath = '/reports'\nupstreams = ['{}']\n",
        reports.address
    );
    let site = Site::before(
        app,
        &format!(
            "{route}[services.shop.sessions]\nkey = 'session:{{id}}'\nuser_field = 'user'\nlogout_paths = ['/logout']\n{}",
            redis_at(&redis.url())
        ),
    );
    assert_eq!(
        site.sidecar.connect().get("/reports", &["Cookie: JSESSIONID=first"]).header("set-cookie"),
        None
    );

    let mut leaving = site.sidecar.connect();
    leaving.write(request("GET", "/logout", &["Cookie: JSESSIONID=first"], ""));
    eventually("the logout is under way", || !site.app.seen().is_empty());
    redis.call("HSET session:second user alice");
    assert_eq!(
        [status(&site, "/rotate", "JSESSIONID=first"), status(&site, "/", "JSESSIONID=second")],
        [200, 200]
    );
    gate.wait();
    assert_eq!([leaving.send("").status(), status(&site, "/", "JSESSIONID=second")], [200, 401]);
}

#[test]
fn a_new_id_that_arrives_after_the_logout_is_no_login() {
    let (redis, gate) = (Redis::start(), std::sync::Arc::new(std::sync::Barrier::new(2)));
    redis.call("HSET session:first user alice");
    let held = gate.clone();
    let app = Upstream::new(move |call| match call.request.target() {
        "/rotate" => {
            held.wait();
            call.write(
                "HTTP/1.1 200 OK\r\nSet-Cookie: JSESSIONID=second\r\nContent-Length: 0\r\n\r\n",
            )
        }
        _ => call.answer(200, ""),
    });
    let sessions = "[services.shop.sessions]\nkey = 'session:{id}'\nuser_field = 'user'\nlogout_paths = ['/logout']";
    let site = Site::before(app, &format!("{sessions}\n{}", redis_at(&redis.url())));
    let mut renewing = site.sidecar.connect();
    renewing.write(request("GET", "/rotate", &["Cookie: JSESSIONID=first"], ""));
    eventually("the page is under way", || !site.app.seen().is_empty());
    assert_eq!(status(&site, "/logout", "JSESSIONID=first"), 200);
    redis.call("HSET session:second user alice");
    gate.wait();
    assert_eq!(renewing.send("").header("set-cookie"), None);
    assert_eq!(status(&site, "/", "JSESSIONID=second"), 401);
}
