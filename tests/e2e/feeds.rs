//! Lists that are fetched on a timer, over HTTP or from a file.

use std::{
    fs,
    io::Write,
    sync::{Arc, Mutex},
};

use sidegate_harness::{
    fleet::shop,
    grpc,
    upstream::Upstream,
    wait::{eventually, throughout},
};

use crate::setup::{Site, meanwhile};

const LOCAL: &str = "[[blacklist.feeds]]\nname = 'local'\nurl = 'deny.txt'\nevery = '100ms'\n";

#[test]
fn a_feed_sends_only_differences_and_keeps_its_last_good_list() {
    let page = |tag: &str, body: &str| {
        format!("HTTP/1.1 200 OK\r\nETag: {tag}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
    };
    let many = grpc::addresses(0..5000).join("\n");
    let answer =
        Arc::new(Mutex::new(page("one", &format!("{many}\n192.0.2.1\n10.0.0.0/8\noops\n"))));
    let current = answer.clone();
    let source = Upstream::new(move |call| {
        let answer = current.lock().unwrap().clone();
        let unchanged = call
            .request
            .header("if-none-match")
            .is_some_and(|tag| answer.contains(&format!("ETag: {tag}\r\n")));
        call.write(if unchanged { "HTTP/1.1 304 Not Modified\r\n\r\n" } else { &answer })
            .and_then(|()| call.hang_up())
    });
    let mut site = Site::new(&format!(
        "[[blacklist.feeds]]\nname = \"drop\"\nurl = \"http://{}/list?key=hunter2\"\nevery = \"100ms\"",
        source.address
    ));
    eventually("it is in force", || site.statuses(["192.0.2.1", "10.0.0.1"]) == [403, 200]);
    assert!(site.control.await_status("line 5003: \"oops\"").contains("held back: 10.0.0.0/8"));
    eventually("it asks conditionally", || source.last().header("if-none-match") == Some("one"));

    let sent = site.control.metric("sidegate_control_update_bytes_sent_total");
    *answer.lock().unwrap() = page("two", &format!("{many}\n192.0.2.2\n"));
    eventually("the change is in force", || {
        site.statuses(["192.0.2.1", "192.0.2.2"]) == [200, 403]
    });
    assert!(site.control.metric("sidegate_control_update_bytes_sent_total") - sent < 200.0);

    for (failure, cause) in [
        ("HTTP/1.1 500 Oops\r\nContent-Length: 10\r\n\r\n192.0.2.3\n".to_owned(), "answered 500"),
        ("HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n192.0.2.3\n".to_owned(), "it was cut off:"),
        ("HTTP/1.1 200 OK\r\n\r\n192.0.2.3\n192.0.2.4".to_owned(), "in the middle of a line"),
        (page("a", ""), "no entries"),
        (page("b", "<!DOCTYPE html>\n192.0.2.3\n"), "web page"),
        (page("c", &format!("192.0.2.3\n{}", "oops\n".repeat(9))), "9 of its lines"),
        (page("d", "192.0.2.3\n"), "shrank from 5001"),
        (String::new(), "error sending request"),
    ] {
        *answer.lock().unwrap() = failure;
        assert!(!site.control.await_status(cause).contains("hunter2"));
        assert_eq!(site.statuses(["192.0.2.2", "192.0.2.3"]), [403, 200]);
    }
    site.control.restart();
    site.control.await_status("the feed drop failed");
    assert_eq!(site.control.json("why 192.0.2.2")["bans"][0]["source"], "feed:drop");
    assert!(!site.control.process.log().contains("hunter2"));
}

#[test]
fn a_file_can_be_a_feed_and_one_that_never_answers_holds_nothing_up() {
    let site = Site::new(
        "[[blacklist.feeds]]\nname = \"local\"\nurl = \"deny.txt\"\nevery = \"100ms\"\ninclude_private = true",
    );
    site.control.await_status("deny.txt");
    fs::write(site.control.path("deny.txt"), "10.0.0.0/8").unwrap();
    eventually("it is in force", || site.statuses(["10.0.0.1"]) == [403]);
    site.reconfigure("");
    eventually("it is lifted", || site.statuses(["10.0.0.1"]) == [200]);
}

#[test]
fn crowdsecs_decisions_keep_their_expiry_and_reason_and_can_run_out() {
    let decision = |address: &str, kind: &str, left: &str| {
        format!(
            r#"{{"origin":"cscli","scenario":"ssh-bf","scope":"Ip","type":"{kind}","value":"{address}","duration":"{left}"}}"#
        )
    };
    let many = grpc::addresses(0..200).into_iter().map(|address| decision(&address, "ban", "4h"));
    let own = [
        ("192.0.2.1", "ban", "3h59m10.5s"),
        ("192.0.2.2", "ban", "5s"),
        ("192.0.2.3", "captcha", "4h"),
    ];
    let all: Vec<_> =
        many.chain(own.map(|(address, kind, left)| decision(address, kind, left))).collect();
    let answer = Arc::new(Mutex::new(format!("[{}]", all.join(","))));
    let current = answer.clone();
    let source = Upstream::new(move |call| call.answer(200, &current.lock().unwrap()));
    let mut site = Site::new(&format!(
        "[[blacklist.feeds]]\nname = 'crowdsec'\nurl = 'http://{}/v1/decisions'\nevery = '100ms'",
        source.address
    ));
    eventually("only the lasting ban is in force", || {
        site.statuses(["192.0.2.1", "192.0.2.2", "192.0.2.3"]) == [403, 200, 200]
    });
    let ban = site.control.json("why 192.0.2.1")["bans"][0].clone();
    assert!(ban["reason"] == "ssh-bf" && ban["expires_at"] != "", "{ban}");
    site.control.restart();
    site.control.await_ready();
    assert_eq!(site.control.json("why 192.0.2.1")["bans"][0], ban);

    *answer.lock().unwrap() = "null".to_owned();
    eventually("the list is empty", || site.control.ok("ban export").is_empty());
    assert_eq!(site.control.json("status")["problems"].as_array().unwrap().len(), 0);
}

#[test]
fn a_feed_is_refused_if_it_makes_an_exception_or_suddenly_answers_null() {
    let answer = Arc::new(Mutex::new("192.0.2.1\n"));
    let current = answer.clone();
    let source = Upstream::new(move |call| call.answer(200, &current.lock().unwrap()));
    let feed = |path: &str| {
        format!(
            "[[blacklist.feeds]]\nname = 'pf'\nurl = 'http://{}/{path}'\nevery = '100ms'",
            source.address
        )
    };
    let site = Site::new(&feed(""));
    eventually("it is in force", || site.statuses(["192.0.2.1"]) == [403]);
    for (list, cause) in [
        ("198.51.100.0/24\n!198.51.100.9\n", "line 2: it excepts"),
        ("Whitelist\n198.51.100.9\n", "line 1: this title"),
        ("192.0.2.1\nWhitelist:\n198.51.100.9\n", "line 2: this title"),
        ("null", "no entries"),
    ] {
        *answer.lock().unwrap() = list;
        site.control.await_status(cause);
        assert_eq!(site.statuses(["192.0.2.1", "198.51.100.9"]), [403, 200]);
    }
    site.reconfigure(&feed("moved"));
    eventually("it is asked", || source.seen().iter().any(|request| request.target() == "/moved"));
    site.control.await_status("no entries");
    throughout(0.5, "it stays", || site.statuses(["192.0.2.1"]) == [403]);
}

#[test]
fn a_file_that_is_rewritten_in_place_is_taken_only_once_it_is_whole() {
    let site = Site::new(LOCAL);
    fs::write(site.control.path("deny.txt"), "192.0.2.1\n192.0.2.200\n").unwrap();
    eventually("it is in force", || site.statuses(["192.0.2.200"]) == [403]);
    let mut file = fs::File::create(site.control.path("deny.txt")).unwrap();
    for piece in ["192.0.2.3\n", "192.0.2.20", "0\n"] {
        file.write_all(piece.as_bytes()).unwrap();
        throughout(1.0, "no part of it is taken", || {
            site.statuses(["192.0.2.200", "192.0.2.20"]) == [403, 200]
        });
    }
    eventually("all of it is", || {
        site.statuses(["192.0.2.1", "192.0.2.3", "192.0.2.200"]) == [200, 403, 403]
    });
}

#[test]
fn a_file_that_never_stops_changing_still_adds_its_bans() {
    let site = Site::new(LOCAL);
    let path = site.control.path("deny.txt");
    let append = || {
        let mut file = fs::File::options().create(true).append(true).open(&path).unwrap();
        move || {
            file.write_all(b"192.0.2.1\n").unwrap();
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
    };
    meanwhile(1, append, || {
        site.control.await_status("only additions apply");
        eventually("it is in force", || site.statuses(["192.0.2.1"]) == [403]);
    });
}

#[test]
fn a_config_that_is_rewritten_in_place_loses_no_feed_meanwhile() {
    let site = Site::new(LOCAL);
    fs::write(site.control.path("deny.txt"), "192.0.2.1\n").unwrap();
    eventually("it is in force", || site.statuses(["192.0.2.1"]) == [403]);
    let mut file = fs::File::create(site.control.path("sidegate.toml")).unwrap();
    for piece in [shop(&[site.app.address], "refusal = { status = 410 }"), LOCAL.to_owned()] {
        file.write_all(piece.as_bytes()).unwrap();
        throughout(0.8, "the ban stays", || site.statuses(["192.0.2.1"]) != [200]);
    }
    eventually("the whole of it is taken", || site.statuses(["192.0.2.1"]) == [410]);
}
