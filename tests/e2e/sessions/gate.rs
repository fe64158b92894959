//! Who gets in, and what logins and logouts do.

use sidegate_harness::{
    fleet::shop,
    grpc,
    redis::Redis,
    tomcat::{Browser, field},
    wait::{eventually, throughout},
};

use super::Store;
use crate::setup::{NO_PUSHES, limit, meanwhile};

#[test]
fn no_spelling_of_a_path_gets_past_its_rule() {
    let store = Store::new(1);
    let ((mut alice, _), (mut root, _)) = (store.login("alice"), store.login("root"));
    for path in [
        "/static/..;/admin/x",
        "/static/%2e%2e;/admin/x",
        "/admin;a=b/x",
        "//admin//x",
        "/%61dmin/x",
        "/admin/x;login.action",
        "/admin/login.action",
        "/ADMIN/x",
    ] {
        for (browser, redirect) in
            [(&mut alice, "/shop/noPermission"), (&mut Browser::default(), "/shop/sessionError")]
        {
            let answer = browser.visit(store.front(0), &format!("/shop{path}"), "");
            assert!(
                answer.status() == 400 || answer.header("location") == Some(redirect),
                "{path}: {answer:?}"
            );
        }
    }
    assert_eq!(field(&root.visit(store.front(1), "/shop/admin;a=b/x", ""), "page"), "/admin/x");
    let open = [
        "/static/a.css",
        "/sessionError",
        "/noPermission",
        "/login.action",
        "/Static/a.css",
        "/login.action/x",
    ];
    assert_eq!(
        open.map(|path| Browser::default()
            .visit(store.front(0), &format!("/shop{path}"), "")
            .status()),
        [200, 200, 200, 200, 302, 302]
    );
}

#[test]
fn the_upstream_sees_only_the_id_that_was_checked() {
    let store = Store::new(1);
    let ((alice, _), (root, _)) = (store.login("alice"), store.login("root"));
    let (alice, root) = (alice.id(), root.id());
    let seen = |target: &str, cookies: &str| {
        let answer = store.sidecars[1].connect().get(
            &format!("/shop/quirks{target}"),
            &[&format!("Cookie: {cookies}"), "X-Sidegate-User: forged"],
        );
        format!("{} {}", field(&answer, "id"), field(&answer, "header"))
    };
    for (target, cookies) in [
        ("/echo".to_owned(), format!("JSESSIONID={alice}; JSESSIONID={root}")),
        ("/echo".to_owned(), format!("JSESSIONID=made-up; a=1; JSESSIONID={alice}")),
        (
            "/echo".to_owned(),
            format!("a=1,JSESSIONID={root}; JSESSIONID ={root}; JSESSIONID={alice}"),
        ),
        (format!("/echo;jsessionid={root}"), format!("JSESSIONID={alice}")),
    ] {
        assert_eq!(seen(&target, &cookies), format!("{alice} alice"), "{target} {cookies}");
    }
    assert_eq!(seen(&format!("/echo;jsessionid={root}"), "a=1"), " ");
    assert_eq!(seen(&format!("/public;jsessionid={root}"), "a=1"), "null null");
    assert_eq!(seen("/public", "JSESSIONID=anonymous"), "anonymous null");
}

#[test]
fn the_request_right_after_a_login_is_never_sent_to_the_login_page() {
    let store = Store::with(vec![Redis::with(NO_PUSHES)], 1, |config| config);
    for (number, address) in grpc::addresses(0..1000).into_iter().enumerate() {
        let mut browser = Browser { address, ..Browser::default() };
        let mut page = "/shop/login.action";
        if number % 2 == 0 {
            // This id is looked up in vain first, and stays the same at login.
            browser.visit(store.front(0), page, "");
            assert_eq!(store.who(&mut browser, 1), "302");
            page = "/shop/quirks/login-in-place";
        }
        browser.visit(store.front(0), page, "user=alice");
        assert_eq!(store.who(&mut browser, 1), "alice");
    }
}

#[test]
fn logins_logouts_and_new_ids_end_exactly_the_right_sessions() {
    let store = Store::new(1);
    let (mut browser, _) = store.login("alice");
    browser.visit(store.front(1), "/shop/login.action", "");
    assert_eq!(store.who(&mut browser, 0), "alice", "viewing the login page changes nothing");

    let as_alice = browser.clone();
    browser.visit(store.front(1), "/shop/login.action", "user=bob");
    assert!(store.is_dead(&as_alice) && store.who(&mut browser, 0) == "bob");

    let before_rotation = browser.clone();
    browser.visit(store.front(0), "/shop/quirks/rotate", "");
    assert_eq!(store.who(&mut browser, 1), "bob");
    eventually("the app has ended the old id", || store.is_dead(&before_rotation));

    store
        .control
        .run("session revoke --user bob --reason stolen")
        .expect(0, "Revoked 1 session. In force on 2 sidecars");
    assert!(store.is_dead(&browser) && store.entries().is_empty());
    browser.visit(store.front(0), "/shop/quirks/login-in-place", "user=bob");
    assert_eq!(store.who(&mut browser, 1), "bob", "a revoked user can log in again");

    let before_logout = browser.clone();
    browser.visit(store.front(0), "/shop/quirks/php-logout", "");
    assert!(
        store.is_dead(&before_logout) && store.entries().is_empty() && browser.cookies.is_empty()
    );

    let ((by_id, _), (by_handle, _)) = (store.login("carol"), store.login("dave"));
    let listed = store.control.json("session list --user dave");
    assert!(!store.control.ok("session list").contains(by_id.id()));
    for id in [by_id.id(), listed["sessions"][0]["handle"].as_str().unwrap()] {
        store.control.run(&format!("session revoke {id}")).expect(0, "Revoked 1 session");
    }
    assert!(
        store.is_dead(&by_id)
            && store.is_dead(&by_handle)
            && !store.control.ok("audit").contains(by_id.id())
    );
}

#[test]
fn a_flood_of_made_up_ids_is_bounded_and_live_sessions_cost_no_call() {
    let store = Store::new(1);
    let (alice, _) = store.login("alice");
    let (started, mut connection) = (std::time::Instant::now(), store.sidecars[1].connect());
    let regular = || || assert_eq!(store.who(&mut alice.clone(), 1), "alice");
    meanwhile(1, regular, || {
        for number in 0..5000 {
            let status = connection
                .get(
                    "/shop/account",
                    &[&format!("Cookie: JSESSIONID=fake{number}"), "X-Forwarded-For: 192.0.2.66"],
                )
                .status();
            assert!(matches!(status, 302 | 503), "{status}");
        }
    });
    let allowance = 250.0 + 50.0 * started.elapsed().as_secs_f64();
    assert!(store.control.metric("sidegate_control_session_lookups_total") <= allowance);
    assert!(
        store.sidecars[1].metric("sidegate_bound_reached_total{bound=\"session_lookups\"}") > 0.0
    );
    assert_eq!(store.who(&mut store.login("bob").0, 1), "bob");

    // A logout counts even when there is no budget left to look its id up.
    store.redis[0].call("HSET session:unseen user carol");
    connection
        .get("/shop/logout.action", &["Cookie: JSESSIONID=unseen", "X-Forwarded-For: 192.0.2.66"]);
    eventually("its entry is gone", || !store.entries().contains(&"session:unseen".to_owned()));
}

#[test]
fn without_the_control_plane_known_sessions_last_for_a_time_and_logouts_hold() {
    let mut store = Store::with(vec![Redis::start()], 1, |config| {
        config.replace("user_field", "stale_for = \"6s\"\nuser_field")
    });
    let ((mut alice, _), (mut bob, _)) = (store.login("alice"), store.login("bob"));
    let stolen = bob.clone();
    store.control.process.kill();
    assert_eq!(store.who(&mut alice, 1), "alice");
    bob.visit(store.front(0), "/shop/logout.action", "");
    store.redis[0].call(&format!("HSET session:{} user bob", stolen.id()));
    assert!(!bob.cookies.contains_key("JSESSIONID") && store.who(&mut stolen.clone(), 0) == "302");
    bob.cookies.insert("JSESSIONID".to_owned(), "unknown".to_owned());
    assert_eq!(store.who(&mut bob, 0), "503");
    eventually("nobody is let in on a doubt", || store.who(&mut alice, 1) == "503");

    store.control.restart();
    eventually("the logout is delivered", || {
        store.is_dead(&stolen) && store.who(&mut alice, 1) == "alice"
    });
}

#[test]
fn a_limit_can_be_keyed_on_the_user() {
    let store = Store::with(vec![Redis::start()], 1, |config| {
        config + &limit("key = [\"user\"]\nrate = \"2/h\"\npaths = [\"/shop/account\"]")
    });
    let [mut phone, mut laptop, mut other] =
        ["alice", "alice", "bob"].map(|user| store.login(user).0);
    laptop.address = "198.51.100.1".to_owned();
    assert_eq!(
        [&mut phone.clone(), &mut laptop, &mut phone, &mut other]
            .map(|browser| store.who(browser, 0)),
        ["alice", "alice", "429", "bob"]
    );
}

#[test]
fn affinity_works_alone_with_no_redis() {
    let store = Store::with(vec![Redis::start()], 2, |config| {
        format!(
            "{}balance = \"round_robin\"\nsessions = {{}}",
            &config[..config.find("[services.shop.sessions]").unwrap()]
        )
    });
    let (mut alice, _) = store.login("alice");
    throughout(0.5, "she stays on her server", || {
        store.who(&mut alice, fastrand::usize(..2)) == "alice"
    });
    store.control.write_config(&shop(&[store.tomcats[0].address], &super::sessions_table()));
    store.control.await_status("sessions need Redis, because that is where apps write them");
}
