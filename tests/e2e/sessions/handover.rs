//! A login outlives its server.

use std::{
    io::{BufReader, Write},
    net::Shutdown,
    process::Command,
    sync::{Barrier, Mutex},
    thread,
    time::Instant,
};

use sidegate_harness::{
    fleet::{Outcome, pair, shop, sidegate},
    grpc,
    http::{Message, request},
    process::{Signal, free_address},
    redis::Redis,
    relay::Relay,
    tomcat::{Browser, field},
    upstream::Server,
    wait::eventually,
};

use super::Store;
use crate::setup::{meanwhile, redis_at};

#[test]
fn a_login_and_its_attributes_survive_one_kill_after_another() {
    let mut store = Store::new(3);
    let (mut alice, first) = store.login("alice");
    let (mut careless, _) = store.login("bob");
    alice.visit(store.front(0), "/shop/cart", "item=teapot");
    store.redis[0].call(&format!("PEXPIRE session:{} 9000000", alice.id()));

    store.tomcats[first].process.kill();
    let answer = alice.visit(store.front(1), "/shop/order", "number=1");
    assert_eq!([field(&answer, "user"), field(&answer, "cart")], ["alice", "teapot"]);
    assert_eq!(store.redis[0].query::<Vec<String>>("LRANGE orders 0 -1"), ["1"]);
    assert!(
        store.sidecars[1].process.log().contains("was handed over")
            && !store.sidecars[1].process.log().contains(alice.id())
    );
    // The answer that carries Bob's new cookie is lost.
    assert_eq!(store.who(&mut careless.clone(), 0), "bob");

    let second: usize = field(&answer, "server").parse().unwrap();
    store.tomcats[second].process.kill();
    assert_eq!([store.who(&mut alice, 0), store.who(&mut careless, 1)], ["alice", "bob"]);
    assert_eq!((store.entries().len(), store.handovers("moved")), (2, 4.0));

    // Neither the return of the dead nor a new address moves the session again.
    [first, second].into_iter().for_each(|number| store.tomcats[number].restart());
    let mut newcomers = grpc::addresses(0..100_000)
        .into_iter()
        .map(|address| Browser { address, ..Browser::default() });
    eventually("the first is in use again", || {
        field(&newcomers.next().unwrap().visit(store.front(0), "/shop/static/x", ""), "server")
            == first.to_string()
    });
    for address in grpc::addresses(0..10) {
        alice.address = address;
        assert_eq!(
            field(&alice.visit(store.front(0), "/shop/account", ""), "server"),
            (3 - first - second).to_string()
        );
    }
    assert_eq!(store.handovers("moved"), 4.0);
}

#[test]
fn parallel_requests_make_one_new_session_also_on_a_cluster() {
    let mut store = Store::with(Redis::cluster().into(), 3, |config| {
        config.replace("trusted_proxies", "balance = \"round_robin\"\ntrusted_proxies")
    });
    let (alice, first) = store.login("alice");
    store.tomcats[first].process.kill();
    let (store, start) = (&store, &Barrier::new(6));
    let visit = |number: usize| {
        let mut tab = alice.clone();
        start.wait();
        assert_eq!(store.who(&mut tab, number % 2), "alice");
        tab.cookies
    };
    let jars: Vec<_> = thread::scope(|scope| {
        (0..6)
            .map(|number| scope.spawn(move || visit(number)))
            .collect::<Vec<_>>()
            .into_iter()
            .map(|tab| tab.join().unwrap())
            .collect()
    });
    assert!(jars.iter().all(|jar| *jar == jars[0] && *jar != alice.cookies), "{jars:?}");
    assert_eq!(
        (store.entries(), store.handovers("moved")),
        (vec![format!("session:{}", jars[0]["JSESSIONID"])], 1.0)
    );

    // Shortly after the client has used its new id, the old one is dead.
    assert_eq!(store.who(&mut Browser { cookies: jars[0].clone(), ..alice.clone() }, 0), "alice");
    eventually("the old id is dead", || store.is_dead(&alice));
    assert!(store.control.json("stats cache")["days"][0]["hits"].as_u64() >= Some(7));
}

#[test]
fn a_restart_in_place_a_hang_and_a_drain_log_nobody_out() {
    let health = "health = { path = \"/shop/static/x\", every = \"200ms\", timeout = \"2s\" }\ntrusted_proxies";
    let mut store =
        Store::with(vec![Redis::start()], 2, |config| config.replace("trusted_proxies", health));
    let ((mut alice, home), (mut bob, _)) = (store.login("alice"), store.login("bob"));
    assert_eq!([store.who(&mut alice, 0), store.who(&mut bob, 1)], ["alice", "bob"]);
    let await_healthy = |store: &Store| {
        eventually("both are healthy", || store.control.ok("status").matches("2 of 2").count() == 2)
    };

    let before = alice.id().to_owned();
    store.tomcats[home].restart();
    await_healthy(&store);
    assert_eq!(store.who(&mut alice, 0), "alice");
    assert_eq!(field(&bob.visit(store.front(1), "/shop/cart", "item=pen"), "user"), "bob");
    assert_ne!(alice.id(), before);

    store.tomcats[home].process.signal(Signal::STOP);
    store.control.await_status("0 of 2");
    assert_eq!(store.who(&mut alice, 1), "alice");
    store.tomcats[home].process.signal(Signal::CONT);
    await_healthy(&store);

    store.control.ok(&format!("upstream drain {}", store.tomcats[1 - home].address));
    let answer = alice.visit(store.front(0), "/shop/account", "");
    assert_eq!(
        [field(&answer, "user"), field(&answer, "server")],
        ["alice".to_owned(), home.to_string()]
    );
    store.control.ok(&format!("upstream resume {}", store.tomcats[1 - home].address));

    // A rolling restart with SIGTERM, during which Tomcat must not erase the entries.
    for number in 0..2 {
        store.tomcats[number].process.signal(Signal::TERM);
        store.tomcats[number].process.exit_status();
        assert_eq!([store.who(&mut alice, 0), store.who(&mut bob, 1)], ["alice", "bob"]);
        store.tomcats[number].restart();
        await_healthy(&store);
    }
    assert_eq!(field(&bob.visit(store.front(0), "/shop/account", ""), "cart"), "pen");
}

#[test]
fn after_a_failover_and_a_logout_both_ids_are_dead() {
    let mut store = Store::new(2);
    let ((mut alice, home), (mut bob, _)) = (store.login("alice"), store.login("bob"));
    let (old_alice, old_bob) = (alice.clone(), bob.clone());
    store.tomcats[home].process.kill();
    assert_eq!(store.who(&mut alice, 0), "alice");
    let new_alice = alice.clone();
    assert_eq!(
        [&mut alice, &mut bob]
            .map(|browser| browser.visit(store.front(1), "/shop/logout.action", "").status()),
        [200, 200]
    );
    assert!(store.entries().is_empty());

    // A late write revives nothing, also after the control plane has restarted.
    [&old_alice, &new_alice].iter().for_each(|browser| {
        store.redis[0].call(&format!("HSET session:{} user alice", browser.id()))
    });
    assert!(
        [&old_alice, &new_alice, &old_bob, &bob].into_iter().all(|browser| store.is_dead(browser))
    );
    store.control.restart();
    store.sidecars.iter_mut().for_each(|sidecar| sidecar.restart());
    eventually("they are dead as before", || {
        store.is_dead(&old_alice) && store.is_dead(&new_alice)
    });
}

#[test]
fn a_slow_answer_does_not_put_back_an_id_that_was_replaced_meanwhile() {
    let mut store = Store::new(2);
    let (mut browser, first) = store.login("alice");
    store.tomcats[first].process.kill();
    let (mut tab, front) = (browser.clone(), store.front(0));
    let slow = thread::spawn(move || tab.visit(front, "/shop/quirks/held", ""));
    eventually("it was handed over, and is waiting", || store.redis[0].query("EXISTS held"));
    assert_eq!(store.who(&mut browser, 0), "alice");
    let handed_over = browser.clone();
    browser.visit(front, "/shop/login.action", "user=bob");
    eventually("the id of the handover is dead", || store.is_dead(&handed_over));
    store.redis[0].call("RPUSH release 1");
    let answer = slow.join().unwrap();
    assert_eq!((answer.status(), answer.header("set-cookie")), (200, None));
}

#[test]
fn a_handover_page_that_fails_is_explained_and_the_entry_is_untouched() {
    let mut store = Store::with(vec![Redis::start()], 2, |config| {
        config.replace("/shop/session\"", "/shop/quirks/fragile\"")
    });
    let (mut alice, home) = store.login("alice");
    let entries = store.entries();
    store.tomcats[home].process.kill();
    for status in ["404", "500"] {
        store.redis[0].call(&format!("SET fragile {status}"));
        assert_eq!(store.who(&mut alice, 0), "503");
        store.control.await_status(&format!("/shop/quirks/fragile answered {status}"));
        assert_eq!(store.entries(), entries);
    }
    store.redis[0].call("DEL fragile");
    assert_eq!((store.who(&mut alice, 0).as_str(), store.handovers("failed")), ("alice", 2.0));
}

#[test]
fn ids_in_the_url_work_when_the_service_opts_in() {
    let mut store = Store::with(vec![Redis::start()], 2, |config| {
        config.replace("user_field", "ids_in_url = true\nuser_field")
    });
    let (alice, home) = store.login("alice");
    let visit = |store: &Store, target: String| {
        Browser { cookies: Default::default(), ..alice.clone() }.visit(store.front(1), &target, "")
    };
    assert_eq!(
        field(&visit(&store, format!("/shop/account;jsessionid={}?a=1", alice.id())), "user"),
        "alice"
    );
    store.tomcats[home].process.kill();
    let link =
        field(&visit(&store, format!("/shop/quirks/echo;jsessionid={}", alice.id())), "link");
    assert!(link.contains(";jsessionid=") && !link.contains(alice.id()), "{link}");
    assert_eq!(field(&visit(&store, link), "user"), "alice");
}

#[test]
fn a_move_is_finished_wherever_the_control_plane_dies() {
    let redis = Redis::start();
    let link = Relay::to(redis.address);
    let (direct, relayed) = (redis.url(), format!("redis://{}", link.address));
    let mut store = Store::with(vec![redis], 2, |config| config.replace(&direct, &relayed));
    // The pointer, the read of the entry, its copy, the tombstone, and the deletion.
    for step in ["\r\nNX\r\n", "'HGETALL'", "'PERSIST'", "ZADD", "\r\nDEL\r\n"] {
        let (mut alice, home) = store.login("alice");
        let (front, home) = (store.front(0), store.tomcats[home].address);
        alice.visit(front, "/shop/cart", "item=teapot");
        store.control.ok(&format!("upstream drain {home}"));
        link.fall_silent_after(step);
        let visiting =
            thread::spawn(move || (alice.visit(front, "/shop/account", "").status(), alice));
        eventually("the step is reached", || link.is_silent());
        store.control.process.kill();
        link.set_silent(false);
        store.control.restart();
        store.control.await_ready();
        let (status, mut alice) = visiting.join().unwrap();
        assert!(matches!(status, 200 | 503), "{status}");
        store.control.run(&format!("upstream resume {home} --timeout 30s")).expect(0, "2 sidecars");
        let answer = alice.visit(store.front(1), "/shop/account", "");
        assert_eq!([field(&answer, "user"), field(&answer, "cart")], ["alice", "teapot"], "{step}");
        assert_eq!(store.entries(), [format!("session:{}", alice.id())], "{step}");
        alice.visit(front, "/shop/logout.action", "");
    }
}

#[test]
fn two_hundred_users_lose_no_login_and_repeat_no_order_through_twenty_kills() {
    let health = "health = { path = \"/shop/static/x\", every = \"200ms\", timeout = \"10s\", rise = 1 }\ntrusted_proxies";
    let mut store =
        Store::with(vec![Redis::start()], 3, |config| config.replace("trusted_proxies", health));
    let fronts = [store.front(0), store.front(1)];
    let users = grpc::addresses(0..200).into_iter().enumerate().map(|(number, address)| {
        let mut browser = Browser { address, ..Browser::default() };
        browser.visit(fronts[0], "/shop/login.action", &format!("user=u{number}"));
        Mutex::new((browser, 0))
    });
    let (users, orders, mut kills) =
        (&users.collect::<Vec<_>>(), &Mutex::new(Vec::new()), Vec::new());
    assert_eq!(store.entries().len(), 200, "the shop has written every login");
    let shopper = || {
        move || {
            let number = fastrand::usize(..users.len());
            let ((browser, count), began) = (&mut *users[number].lock().unwrap(), Instant::now());
            *count += 1;
            let (order, is_post) = (format!("{number}-{count}"), fastrand::bool());
            let (target, form) = if is_post {
                ("/shop/order", format!("number={order}"))
            } else {
                ("/shop/account", String::new())
            };
            let answer = browser.visit(fronts[fastrand::usize(..2)], target, &form);
            assert!(
                field(&answer, "user") == format!("u{number}")
                    || (is_post && answer.status() == 502),
                "{answer:?} {}",
                answer.text()
            );
            orders
                .lock()
                .unwrap()
                .extend(is_post.then(|| (order, answer.status(), began, Instant::now())));
            thread::sleep(std::time::Duration::from_millis(20));
        }
    };
    meanwhile(6, shopper, || {
        for round in 0..20 {
            let began = Instant::now();
            store.tomcats[round % 3].process.kill();
            kills.push((began, Instant::now()));
            store.tomcats[round % 3].restart();
            eventually("all are healthy", || {
                store.control.ok("status").matches("2 of 2").count() == 3
            });
        }
    });
    let placed: Vec<String> = store.redis[0].query("LRANGE orders 0 -1");
    let distinct: std::collections::HashSet<_> = placed.iter().collect();
    assert_eq!(distinct.len(), placed.len(), "an order ran twice");
    for (order, status, began, ended) in orders.lock().unwrap().iter() {
        let at_a_kill = kills.iter().any(|(from, to)| from <= ended && began <= to);
        assert!(
            if *status == 200 { distinct.contains(order) } else { at_a_kill },
            "{order}: {status}"
        );
    }
    assert!(users.iter().enumerate().all(|(number, user)| store.who(&mut user.lock().unwrap().0, 1) == format!("u{number}")));
    println!("{} orders, {} handovers", placed.len(), store.handovers("moved"));
    assert!(placed.len() > 200 && store.handovers("moved") > 200.0);
}

#[test]
fn the_example_shows_a_login_that_survives_a_kill() {
    // Its ports are fixed, so it gets a network of its own.
    let script =
        format!("ip link set lo up && exec {}/deploy/example/run", env!("CARGO_MANIFEST_DIR"));
    let mut example = Command::new("unshare");
    example
        .args(["--map-root-user", "--net", "sh", "-c", &script])
        .env("SIDEGATE", sidegate().get_program());
    let shown = Outcome::of(&mut example).expect(0, "Alice is still logged in");
    assert!(
        shown.contains("page=/sessionError") && shown.contains("page=/noPermission"),
        "{shown}"
    );
}

#[test]
fn a_post_survives_a_handover_page_that_outlasts_the_servers_keep_alive() {
    // It closes the connection that was opened for the request, while its handover page issues the first session.
    let sockets = Mutex::new(Vec::new());
    let app = Server::start(free_address(), move |mut socket| {
        sockets.lock().unwrap().push(socket.try_clone().unwrap());
        let Ok(asked) = Message::read_head(&mut BufReader::new(socket)) else { return };
        if asked.header("cookie").is_none() {
            eventually("the request's connection is there", || sockets.lock().unwrap().len() == 2);
            for other in sockets
                .lock()
                .unwrap()
                .iter()
                .filter(|other| other.peer_addr().ok() != socket.peer_addr().ok())
            {
                other.shutdown(Shutdown::Both).unwrap();
            }
        }
        let cookie =
            if asked.header("cookie").is_none() { "Set-Cookie: JSESSIONID=canary\r\n" } else { "" };
        write!(socket, "HTTP/1.1 200 OK\r\n{cookie}Connection: close\r\nContent-Length: 0\r\n\r\n")
            .unwrap();
    });
    let redis = Redis::start();
    redis.call("SET session:alice 1");
    let settings = "[services.shop.sessions]\nkey = 'session:{id}'\nany_entry = true\nhandover_path = '/handover'\n";
    let (_control, sidecar) =
        pair(&shop(&[app.address], &(settings.to_owned() + &redis_at(&redis.url()))));
    let order = request("POST", "/order", &["Cookie: JSESSIONID=alice"], "");
    assert_eq!(sidecar.connect().send(order).status(), 200);
}
