//! Real Express and real PHP behind the gate.

use std::{fs, thread};

use sidegate_harness::{
    apps::App,
    fleet::{Node, pair, shop},
    http::request,
    redis::Redis,
    tomcat::{Browser, field},
    wait::{eventually, throughout},
};
use tempfile::NamedTempFile;

use crate::setup::redis_at;

const PAGES: &str = "login_paths = ['/login']\nlogout_paths = ['/logout']\npublic_paths = ['/open']\nidle_timeout = '1h'";

struct Gated {
    redis: Redis,
    app: App,
    control: Node,
    sidecar: Node,
}

impl Gated {
    fn new(redis: Redis, app: App, settings: &str) -> Self {
        let sessions =
            format!("[services.shop.sessions]\n{PAGES}\n{settings}\n{}", redis_at(&redis.url()));
        let (control, sidecar) = pair(&shop(&[app.address], &sessions));
        Self { redis, app, control, sidecar }
    }

    fn express(secrets: &NamedTempFile) -> Self {
        fs::write(secrets, "first secret\n").unwrap();
        let redis = Redis::start();
        let app = App::express(&redis, secrets.path());
        let settings = "cookie = 'connect.sid'\ncookie_format = 'express'\nkey = 'sess:{id}'\nuser_field = 'user'";
        Self::new(redis, app, &format!("{settings}\nsecret_file = {:?}", secrets.path()))
    }

    fn login(&self, query: &str) -> Browser {
        let mut browser = Browser::default();
        browser.visit(self.sidecar.address, &format!("/login?{query}"), "");
        browser
    }

    /// What the page says, or else its status. The browser's cookies stay as they are.
    fn page(&self, browser: &Browser, path: &str) -> String {
        let answer = browser.clone().visit(self.sidecar.address, path, "");
        if answer.status() == 200 { answer.text() } else { answer.status().to_string() }
    }
}

#[test]
fn an_express_cookie_is_a_login_only_with_its_signature() {
    let secrets = NamedTempFile::new().unwrap();
    let mut site = Gated::express(&secrets);
    let alice = site.login("user=alice");
    assert_eq!(site.page(&alice, "/"), "user=alice header=alice");

    let mut forger = alice.clone();
    let (id, _) = alice.cookies["connect.sid"].rsplit_once('.').unwrap();
    forger.cookies.insert("connect.sid".to_owned(), format!("{id}.{}", "A".repeat(43)));
    assert_eq!(site.page(&forger, "/"), "401");
    assert_eq!(site.page(&forger, "/logout"), "ok");
    let mut after_a_page = forger.clone();
    assert_eq!(after_a_page.visit(site.sidecar.address, "/open", "").text(), "user= header=");
    assert_eq!(site.page(&after_a_page, "/"), "401");
    assert_eq!(site.page(&alice, "/"), "user=alice header=alice");

    // While both secrets hold, both cookies do, and with no control plane too.
    fs::write(&secrets, "second secret\nfirst secret\n").unwrap();
    site.app.restart();
    let bob = site.login("user=bob");
    eventually("both are let in", || {
        [site.page(&alice, "/"), site.page(&bob, "/")]
            == ["user=alice header=alice", "user=bob header=bob"]
    });
    eventually("the sidecar has both", || site.sidecar.metric("sidegate_sessions") == 2.0);
    let stored = fs::read(site.sidecar.snapshot_file()).unwrap();
    assert!(!String::from_utf8_lossy(&stored).contains("secret"));
    site.control.process.kill();
    assert_eq!(
        [site.page(&alice, "/"), site.page(&forger, "/")],
        ["user=alice header=alice", "401"]
    );
    site.control.restart();

    fs::write(&secrets, "second secret\n").unwrap();
    eventually("the old secret logs nobody in", || {
        [site.page(&alice, "/"), site.page(&bob, "/")] == ["401", "user=bob header=bob"]
    });
    fs::remove_file(&secrets).unwrap();
    site.control.await_status("the last good secrets");
    assert_eq!(site.page(&bob, "/"), "user=bob header=bob");
}

#[test]
fn the_express_format_is_refused_without_its_secrets() {
    let (redis, site) = (Redis::start(), crate::setup::Site::new(""));
    let sessions = "[services.shop.sessions]\ncookie_format = 'express'\nkey = 'sess:{id}'\nuser_field = 'user'\n";
    site.control
        .write_config(&shop(&[site.app.address], &(sessions.to_owned() + &redis_at(&redis.url()))));
    site.control.await_status("add secret_file");
}

#[test]
fn an_express_session_with_a_max_age_lasts_as_long_as_express_says() {
    let secrets = NamedTempFile::new().unwrap();
    let site = Gated::express(&secrets);
    let alice = site.login("user=alice&seconds=4");
    let key: Vec<String> = site.redis.query("KEYS sess:*");
    // Express renews it at each use, though the date in its entry passes.
    throughout(6.0, "use keeps it alive, and adds nothing", || {
        site.page(&alice, "/") == "user=alice header=alice"
            && site.redis.query::<i64>(&format!("TTL {}", key[0])) <= 4
    });
    eventually("it expires", || !site.redis.query::<bool>(&format!("EXISTS {}", key[0])));
    eventually("it is no login", || site.page(&alice, "/") == "401");
}

#[test]
fn a_new_id_from_php_never_gets_the_last_users_entry() {
    let redis = Redis::start();
    let app = App::php(&redis);
    let site = Gated::new(
        redis,
        app,
        "cookie = 'PHPSESSID'\nkey = 'PHPREDIS_SESSION:{id}'\nany_entry = true",
    );
    let alice = site.login("user=alice");
    assert_eq!(site.page(&alice, "/"), "user=alice");

    let cookie = format!("Cookie: PHPSESSID={}", alice.cookies["PHPSESSID"]);
    let mut held = site.sidecar.connect();
    let head = held.write(request("GET", "/switch?user=bob&held", &[&cookie], "")).head();
    let issued = head.header("set-cookie").unwrap().split([';', '=']).nth(1).unwrap();
    assert!(!site.redis.query::<bool>(&format!("EXISTS PHPREDIS_SESSION:{issued}")));
    site.redis.call("RPUSH release 1");

    for _ in 0..200 {
        let mut browser = site.login("user=alice");
        thread::scope(|scope| {
            for tab in [browser.clone(), browser.clone()] {
                let site = &site;
                scope.spawn(move || site.page(&tab, "/"));
            }
            browser.visit(site.sidecar.address, "/switch?user=bob", "");
        });
        assert_eq!(field(&browser.visit(site.sidecar.address, "/", ""), "user"), "bob");
    }
}
