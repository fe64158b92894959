//! Imports, exports and feeds. The forms themselves are tested beside their reader.

use std::{
    fs,
    sync::{Arc, Mutex},
};

use sidegate_harness::{
    fleet::{Outcome, cli},
    grpc,
    upstream::Upstream,
    wait::eventually,
};

use crate::setup::Site;

fn import(site: &Site, content: &str, flags: &str) -> Outcome {
    fs::write(site.control.path("list"), content).unwrap();
    site.control
        .run(format!("ban import {} {flags}", site.control.path("list").display()).trim_end())
}

#[test]
fn an_import_is_all_or_nothing_and_says_what_it_did() {
    let site = Site::new("");
    let list = "192.0.2.1\n192.0.2.300\n10.0.0.0/8\n224.0.0.0/3\n127.0.0.1\nallow 192.0.2.5;\n198.51.100.0/24\n";
    import(&site, list, "").expect(1, "line 2: \"192.0.2.300\"");
    import(&site, list, "--skip-invalid --dry-run").expect(0, "Would add 2 bans");
    import(&site, "192.0.2.1\n64.0.0.0/4\n", "").expect(1, "--force");
    import(&site, "<html>192.0.2.1</html>", "").expect(1, "web page");
    assert_eq!(site.control.ok("ban export"), "");

    site.control.ok("ban add 192.0.2.1");
    let report = import(&site, list, "--skip-invalid --for 1h --reason feed")
        .expect(0, "Added 1 ban; 1 already there; 3 held back; 1 unreadable. In force on 1");
    assert!(
        report.contains("line 6: skipped") && report.contains("10.0.0.0/8, 127.0.0.1"),
        "{report}"
    );
    assert_eq!(site.statuses(["198.51.100.7", "10.0.0.1", "192.0.2.5"]), [403, 200, 200]);
    let entry = &site.control.json("why 198.51.100.7")["bans"][0];
    assert!(entry["reason"] == "feed" && entry["expires_at"] != "");

    import(&site, "10.0.0.0/8\n203.0.113.1\n", "--replace office --include-private")
        .expect(0, "Added 2 bans");
    import(&site, "# nothing\n", "--replace office").expect(1, "has no bans");
    fs::write(site.control.path("list"), "203.0.113.1\n").unwrap();
    Outcome::of(
        cli(&site.control.url())
            .args(["ban", "import", "-", "--replace", "office"])
            .stdin(fs::File::open(site.control.path("list")).unwrap()),
    )
    .expect(0, "1 removed");
    fs::File::create(site.control.path("list")).unwrap().set_len(2 << 30).unwrap();
    site.control
        .run(&format!("ban import {}", site.control.path("list").display()))
        .expect(1, "larger than 1 GiB");
}

#[test]
fn every_export_imports_again_unchanged() {
    let (site, fresh) = (Site::new(""), Site::new(""));
    let sheet = "\u{feff}Banned;;\r\nNo;IP address;Reason\r\n1;192.0.2.3-192.0.2.8;\"a; \"\"b\"\", 恶意\"\r\n2;2001:db8::/48;=1+1\r\n3;198.51.100.1;'=2\r\n";
    import(&site, sheet, "--for 1d").expect(0, "Added 3 bans");
    site.control.ok("ban add 203.0.113.0/24");
    let csv = site.control.ok("ban export --format csv");
    assert!(
        csv.contains(",'=1+1,")
            && site.control.json("why 2001:db8::1")["bans"][0]["reason"] == "=1+1",
        "{csv}"
    );
    for format in ["plain", "csv", "json", "nginx", "ipset"] {
        let exported = site.control.ok(&format!("ban export --format {format}"));
        import(&fresh, &exported, "--replace copy").expect(0, "In force");
        assert_eq!(fresh.control.ok(&format!("ban export --format {format}")), exported);
    }
}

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
