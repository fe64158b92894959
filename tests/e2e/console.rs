//! The JSON API, and the console in a real browser. With `SCREENSHOTS` set to a folder, it saves what it sees.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;
use sidegate_harness::{
    chromium::{Chromium, ENTER, TAB},
    fleet::{ADMIN_TOKEN, Node, PROXY_TOKEN, shop},
    http::{Connection, request},
    process::free_address,
    redis::Redis,
    wait::eventually,
};

use crate::setup::{Site, curl, limit, redis_at};

#[test]
fn one_curl_bans_and_errors_are_json() {
    let redis = Redis::start();
    let site = Site::new(&redis_at(&redis.url()));
    let standby =
        Node::control(&shop(&[site.app.address], &redis_at(&redis.url())), free_address(), &[]);
    standby.await_status("standby");
    let call = |token: &str, rest: &str| {
        curl(&format!("-w %{{http_code}} --oauth2-bearer {token} {}/api/v1/{rest}", standby.url()))
    };
    call(ADMIN_TOKEN, r#"bans -d {"targets":["192.0.2.1"],"duration":"1h","reason":"fraud"}"#)
        .expect(0, r#""enforced":1"#);
    assert_eq!(site.statuses(["192.0.2.1"]), [403]);
    call(ADMIN_TOKEN, "bans?target=192.0.2.0/24").expect(0, r#""reason":"fraud""#);
    call(ADMIN_TOKEN, r#"bans -X DELETE -d {"targets":["192.0.2.1"]}"#).expect(0, r#""removed":1"#);
    for (token, rest, words) in [
        (ADMIN_TOKEN, r#"bans -d {"targets":["192.0.2.1"],"for":"1h"}"#, "unknown field `for`"),
        (ADMIN_TOKEN, r#"bans?duration=1h -d {"targets":["192.0.2.1"]}"#, "\n400"),
        (ADMIN_TOKEN, r#"bans -d {"targets":["0.0.0.0/0"]}"#, "\n409"),
        (ADMIN_TOKEN, "nothing", "\n404"),
        (ADMIN_TOKEN, "status -X PUT", "\n405"),
        (PROXY_TOKEN, "status", "\n403"),
        ("guess", "status", "\n401"),
    ] {
        assert!(call(token, rest).expect(0, words).starts_with("{\"error\":"));
    }

    call(ADMIN_TOKEN, "status -I").expect(0, "200 OK");
    call("guess", "status -i").expect(0, "www-authenticate: Bearer");

    // What a page on another site can make a browser send.
    let forged = request(
        "POST",
        "/api/v1/bans",
        &["Origin: http://evil.example", &format!("Cookie: token={ADMIN_TOKEN}")],
        r#"{"targets":["192.0.2.1"]}"#,
    );
    assert_eq!(Connection::open(site.control.address).send(forged).status(), 401);
    let preflight = request(
        "OPTIONS",
        "/api/v1/bans",
        &["Origin: http://evil.example", "Access-Control-Request-Method: POST"],
        "",
    );
    assert_eq!(
        Connection::open(site.control.address)
            .send(preflight)
            .header("access-control-allow-origin"),
        None
    );
    assert_eq!(site.control.ok("ban export"), "");
}

#[test]
fn traffic_is_counted_across_the_fleet_and_marked_when_it_is_an_estimate() {
    let site = Site::new(&limit("rate = \"4/h\""));
    let other = sidegate_harness::fleet::sidecar(&site.control);
    for sidecar in [&site.sidecar, &other] {
        (0..6).for_each(|_| {
            drop(sidecar.connect().get_for("192.0.2.1", "/busy;jsessionid=SECRET?q=1"))
        });
    }
    site.statuses(["2001:db8::1"]);
    eventually("all is counted", || site.control.json("top")["visits"] == 13);
    for window in ["minute", "hour", "day"] {
        let top = site.control.json(&format!("top --window {window} --service shop"));
        assert_eq!(
            top["clients"][0],
            json!({ "name": "192.0.2.1", "visits": 12, "refusals": 4, "estimated": false })
        );
        assert_eq!(
            [&top["paths"][0]["name"], &top["clients"][1]["name"]],
            ["/busy", "2001:db8::1"]
        );
    }
    assert_eq!(
        (
            site.control.json("why 192.0.2.1")["traffic"][2]["visits"].as_u64(),
            site.control.json("top --service shop")["visits"].as_u64()
        ),
        (Some(12), Some(13))
    );

    let mut connection = other.connect();
    for (number, client) in sidegate_harness::grpc::addresses(0..20_000).iter().enumerate() {
        connection.get_for(if number % 10 == 0 { "192.0.2.9" } else { client }, "/");
    }
    eventually("the total is still exact", || {
        site.control.json("top --window hour")["visits"] == 20_013
    });
    let top = site.control.ok("top --window hour");
    assert!(
        top.lines()
            .nth(3)
            .is_some_and(|line| line.starts_with("192.0.2.9") && line.contains("estimate")),
        "{top}"
    );
}

fn look(browser: &Chromium, name: &str) {
    for (width, height) in [(375, 1100), (1280, 860)] {
        browser.resize(width, height);
        assert_eq!(
            browser.evaluate("document.documentElement.scrollWidth <= innerWidth"),
            true,
            "{name} at {width}"
        );
        if let Ok(folder) = std::env::var("SCREENSHOTS") {
            let image = BASE64_STANDARD
                .decode(browser.call("GET", "/screenshot", json!({})).as_str().unwrap())
                .unwrap();
            std::fs::write(format!("{folder}/{name}-{width}.png"), image).unwrap();
        }
    }
}

#[test]
fn an_operator_runs_the_console_by_keyboard_and_markup_stays_text() {
    const MARKUP: &str = "<img/src=x/onerror=window.hacked=1>";
    let redis = Redis::start();
    redis.call("HSET session:a user alice");
    let sessions = "[services.shop.sessions]\nkey = 'session:{id}'\nuser_field = 'user'\n";
    let site =
        Site::new(&format!("{}{sessions}{}", limit("rate = \"20/s\""), redis_at(&redis.url())));
    site.control.ok(&format!("ban add 203.0.113.0/24 --reason {MARKUP}"));
    let (mut connection, mut random) = (site.sidecar.connect(), fastrand::Rng::with_seed(7));
    let seconds = if std::env::var("SCREENSHOTS").is_ok() { 100.0 } else { 1.0 };
    sidegate_harness::wait::throughout(seconds, "visitors are answered", || {
        let client = random
            .choice([
                "198.51.100.66",
                "198.51.100.66",
                "198.51.100.66",
                "192.0.2.10",
                "192.0.2.41",
                "2001:db8::7",
                "203.0.113.5",
            ])
            .unwrap();
        let path = random
            .choice(["/", "/", "/search", "/search", "/search", "/cart", "/item/42"])
            .unwrap();
        connection
            .get(path, &[&format!("X-Forwarded-For: {client}"), "Cookie: JSESSIONID=a"])
            .status()
            < 500
    });

    let browser = Chromium::start();
    browser.call("POST", "/url", json!({ "url": site.control.url() }));
    browser.await_text("Token");
    browser.type_keys(&format!("guess{ENTER}"));
    browser.await_text("does not know this token");
    browser.type_keys(&format!("{ADMIN_TOKEN}{ENTER}"));
    [&site.sidecar.name(), "1 of 1 sidecars", "198.51.100.66", "/search"]
        .into_iter()
        .for_each(|text| browser.await_text(text));
    eventually("the chart has bars", || {
        browser.evaluate("document.getElementById('refused').getBBox().height > 0") == true
    });
    look(&browser, "fleet");
    browser.tab_to("[aria-label='Ban 198.51.100.66']");
    browser.type_keys(ENTER);
    browser.await_text("Banned 198.51.100.66 for an hour. In force on 1 of 1");
    assert_eq!(site.statuses(["198.51.100.66"]), [403]);

    let open = |page: &str, text: &str| {
        browser.tab_to(&format!("a[href='#{page}']"));
        browser.type_keys(ENTER);
        browser.await_text(text);
    };
    open("bans", MARKUP);
    browser.tab_to("#add [name=target]");
    browser.type_keys(&format!("192.0.2.99{TAB}2h{TAB}scraper{ENTER}"));
    browser.await_text("Banned 192.0.2.99.");
    browser.tab_to("#why input");
    browser.type_keys(&format!("203.0.113.5{ENTER}"));
    browser.await_text("203.0.113.5: refused");
    look(&browser, "bans");
    browser.tab_to("#search input");
    browser.type_keys(&format!("192.0.2.0/24{ENTER}"));
    eventually("one ban matches", || {
        browser.evaluate("document.querySelectorAll('#ban-list tbody tr').length") == 1
    });
    browser.tab_to("[aria-label='Remove 192.0.2.99']");
    browser.type_keys(ENTER);
    browser.await_text("No bans match");

    open("cache", "100.0%");
    look(&browser, "cache");
    open("audit", "ban remove");
    browser.await_text(MARKUP);
    look(&browser, "audit");
    let outside = format!(
        "performance.getEntriesByType('resource').filter((entry) => !entry.name.startsWith('{}/')).length",
        site.control.url()
    );
    assert_eq!(
        browser.evaluate(&format!("[window.hacked, document.images.length, {outside}]")),
        json!([null, 0, 0])
    );
    browser.tab_to("#sign-out");
    browser.type_keys(ENTER);
    assert_eq!(
        browser.evaluate("[sessionStorage.length, document.body.innerText.includes('ban remove')]"),
        json!([0, false])
    );
}
