//! HTTP/1.1 through the sidecar, with upstreams that misbehave.

use std::{
    io::{self, Read, Write},
    net::Shutdown,
    thread,
};

use sidegate_harness::{
    fleet::{pair, shop},
    http::{Connection, request},
    process::{bound, free_address},
    upstream::Upstream,
    wait::{eventually, throughout},
};

use crate::setup::{Site, curl};

const IN_ORDER: &str =
    "balance = \"round_robin\"\ntimeouts = { connect = \"1s\", send = \"1s\", read = \"1s\" }";

/// The second upstream is a backup, so the first is always tried first.
fn with_backup(first: std::net::SocketAddr, second: &Upstream) -> String {
    format!(
        "[services.shop]\nupstreams = [\"{first}\", {{ address = \"{}\", backup = true }}]\n{IN_ORDER}",
        second.address
    )
}

#[test]
fn connections_are_pooled_and_one_that_closes_as_it_is_reused_costs_no_request() {
    let site = Site::before(
        Upstream::new(|call| {
            if call.reused < 3 { call.answer(200, &call.request.text()) } else { call.hang_up() }
        }),
        "",
    );
    let mut connection = site.sidecar.connect();
    for _ in 0..15 {
        assert_eq!(connection.get("/", &[]).status(), 200);
        assert_eq!(connection.send(request("PUT", "/", &[], "body")).text(), "body");
    }
    assert_eq!(site.app.server.accepted(), 10);
}

#[test]
fn a_pooled_connection_that_was_closed_is_not_written_to() {
    let site = Site::new("");
    let mut connection = site.sidecar.connect();
    for _ in 0..20 {
        assert_eq!(connection.send(request("POST", "/", &[], "x")).status(), 200);
        site.app.server.close_connections();
    }
    assert_eq!(site.app.seen().len(), 20);
}

#[test]
fn a_post_is_never_delivered_twice_but_a_get_fails_over() {
    for (hangs, status) in [(true, 504), (false, 502)] {
        let (first, second) = (
            Upstream::new(move |call| if hangs { call.hang() } else { call.hang_up() }),
            Upstream::named("second"),
        );
        let (_control, sidecar) = pair(&with_backup(first.address, &second));
        assert_eq!(sidecar.connect().send(request("POST", "/", &[], "order")).status(), status);
        assert_eq!(sidecar.connect().send(request("PATCH", "/", &[], "")).status(), status);
        assert_eq!((first.seen().len(), second.seen().len()), (2, 0));
        assert_eq!(sidecar.connect().get("/", &[]).text(), "second");
    }
}

#[test]
fn a_post_that_was_never_sent_goes_to_the_next_upstream() {
    // With its queue full, a listener leaves further connection attempts unanswered.
    let address = free_address();
    let deaf = bound(address).unwrap();
    deaf.listen(0).unwrap();
    let _filler = Connection::open(address);
    for first in [free_address(), address] {
        let second = Upstream::named("second");
        let (_control, sidecar) = pair(&with_backup(first, &second));
        let body = "x".repeat(200_000);
        assert_eq!(sidecar.connect().send(request("POST", "/", &[], &body)).status(), 200);
        assert_eq!(second.last().text(), body);
        drop(second);
        assert!(matches!(sidecar.connect().get("/", &[]).status(), 502 | 504));
    }
}

#[test]
fn an_upstream_that_stops_reading_or_writing_is_timed_out() {
    let app = Upstream::new(|call| match call.request.target() {
        "/raw" => {
            thread::sleep(std::time::Duration::from_secs(10));
            call.hang_up()
        }
        _ => call
            .write("HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nhalf")
            .and_then(|()| call.hang()),
    });
    let site = Site::before(app, IN_ORDER);
    assert!(site.sidecar.connect().try_send(request("GET", "/", &[], "")).is_err());
    let mut connection = site.sidecar.connect();
    connection.write(request("POST", "/raw", &["Content-Length: 100000000"], ""));
    let mut socket = connection.0.get_ref().try_clone().unwrap();
    thread::spawn(move || io::copy(&mut io::repeat(0).take(100_000_000), &mut socket));
    assert_eq!(connection.head().status(), 504);
}

#[test]
fn expect_works_and_a_refused_client_is_not_asked_for_its_body() {
    let site = Site::new("");
    let head = |client| {
        request(
            "POST",
            "/",
            &["Expect: 100-continue", "Content-Length: 4", &format!("X-Forwarded-For: {client}")],
            "",
        )
    };
    let mut connection = site.sidecar.connect();
    assert_eq!(
        [connection.send(head("192.0.2.1")).status(), connection.send("body").status()],
        [100, 200]
    );
    assert_eq!((site.app.last().text().as_str(), site.app.last().header("expect")), ("body", None));
    site.control.ok("ban add 192.0.2.1");
    assert_eq!(connection.send(head("192.0.2.1")).status(), 403);
    curl(&format!("-v -H Expect:100-continue -d hello {}", site.sidecar.url()))
        .expect(0, "100 Continue");
}

#[test]
fn the_upstream_never_sees_ambiguous_framing_or_loses_our_headers() {
    let site = Site::new("");
    let smuggled = "0\r\n\r\nGET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n";
    let mut connection = site.sidecar.connect();
    let answer = connection.send(request("POST", "/", &["Transfer-Encoding: chunked"], smuggled));
    assert!(answer.status() == 400 && connection.is_closed());
    for headers in [
        &["Content-Length: 1", "Content-Length: 2"][..],
        &["Content-Length: +1"],
        &["Transfer-Encoding : chunked"],
        &["Host: a", "Host: b"],
        &["Host: a/b"],
        &["Host: a:b.example"],
    ] {
        assert_eq!(
            site.sidecar.connect().send(request("POST", "/", headers, "") + "0\r\n\r\n").status(),
            400,
            "{headers:?}"
        );
    }
    assert_eq!(
        site.sidecar.connect().send("CONNECT a:1 HTTP/1.1\r\nHost: a\r\n\r\n").status(),
        400
    );
    assert_eq!(site.app.seen().len(), 0);

    let headers = [
        "Connection: x-forwarded-for, host, content-length, x-private, upgrade",
        "X-Private: 1",
        "X-Forwarded-For: 192.0.2.1",
        "Upgrade: h2c",
    ];
    site.sidecar.connect().send(request("POST", "/", &headers, "body"));
    let seen = site.app.last();
    let values = ["x-forwarded-for", "host", "x-private", "upgrade"].map(|name| seen.header(name));
    assert_eq!(
        (values, seen.text().as_str()),
        ([Some("192.0.2.1, 127.0.0.1"), Some("shop.example"), None, None], "body")
    );
}

#[test]
fn a_refused_body_is_never_read_as_a_request() {
    let site = Site::new("");
    site.control.ok("ban add 192.0.2.1");
    let inner = request("GET", "/smuggled", &[], "");
    let mut connection = site.sidecar.connect();
    let answer = connection.send(request(
        "POST",
        "/",
        &["X-Forwarded-For: 192.0.2.1", &format!("Content-Length: {}", inner.len())],
        "",
    ));
    assert_eq!(answer.status(), 403);
    throughout(1.0, "nothing reaches the upstream", || site.app.seen().is_empty());
    assert!(connection.try_send(inner).is_err() && site.app.seen().is_empty());
}

#[test]
fn a_gigabyte_streams_each_way_in_constant_memory() {
    const SIZE: u64 = 1 << 30;
    fn pour(into: &mut impl Write) -> io::Result<()> {
        let block = vec![7; 1 << 20];
        (0..SIZE >> 20).try_for_each(|_| into.write_all(&block))
    }
    fn sip(from: &mut impl Read) -> io::Result<()> {
        // The reader is slow at first, so whatever buffers there are fill up.
        thread::sleep(std::time::Duration::from_secs(1));
        let mut block = vec![0; 1 << 20];
        (0..SIZE >> 20).try_for_each(|_| from.read_exact(&mut block))
    }
    let app = Upstream::new(|call| {
        sip(call.socket)?;
        call.write(format!("HTTP/1.1 200 OK\r\nContent-Length: {SIZE}\r\n\r\n"))?;
        pour(call.socket.get_mut())
    });
    let site = Site::before(app, "");
    let before = site.sidecar.process.memory("VmHWM");
    let mut connection = site.sidecar.connect();
    connection.write(request("POST", "/raw", &[&format!("Content-Length: {SIZE}")], ""));
    pour(connection.0.get_mut()).unwrap();
    assert_eq!(connection.head().status(), 200);
    sip(&mut connection.0).unwrap();
    assert!(site.sidecar.process.memory("VmHWM") < before + 30.0);
}

#[test]
fn a_client_can_tell_that_the_upstream_died_in_mid_body() {
    let app = Upstream::new(|call| {
        let framing = if call.request.target() == "/length" {
            "Content-Length: 10\r\n\r\nhalf"
        } else {
            "Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n"
        };
        call.write(format!("HTTP/1.1 200 OK\r\n{framing}"))?;
        thread::sleep(std::time::Duration::from_millis(50));
        call.hang_up()
    });
    let site = Site::before(app, "");
    for path in ["length", "chunked"] {
        for version in ["--http1.0", "--http1.1", "--http2-prior-knowledge"] {
            assert_ne!(
                curl(&format!("{version} {}/{path}", site.sidecar.url())).code,
                0,
                "{version} {path}"
            );
        }
    }
}

#[test]
fn trailers_pass_both_ways() {
    let answer = "HTTP/1.1 200 OK\r\nTrailer: X-Sum\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\nX-Sum: 2\r\n\r\n";
    let site = Site::before(Upstream::new(move |call| call.write(answer)), "");
    let head = request(
        "POST",
        "/",
        &["TE: trailers", "Trailer: X-Sum, X-Sidegate-User", "Transfer-Encoding: chunked"],
        "",
    );
    let answer = site
        .sidecar
        .connect()
        .send(head + "2\r\nhi\r\n0\r\nX-Sum: 1\r\nX-Sidegate-User: root\r\n\r\n");
    let sum = |value: &str| vec![("x-sum".to_owned(), value.to_owned())];
    assert_eq!((site.app.last().trailers, answer.trailers), (sum("1"), sum("2")));
}

#[test]
fn a_half_closed_client_gets_its_answer_and_one_that_left_frees_the_upstream() {
    let site = Site::before(
        Upstream::new(|call| {
            if call.request.target() == "/" { call.answer(200, "ok") } else { call.hang() }
        }),
        "timeouts = { read = \"10m\" }",
    );
    let mut connection = site.sidecar.connect();
    connection
        .write(request("GET", "/", &[], "").repeat(2))
        .0
        .get_ref()
        .shutdown(Shutdown::Write)
        .unwrap();
    assert_eq!([connection.send("").text(), connection.send("").text()], ["ok", "ok"]);
    assert!(connection.is_closed());

    let in_flight = || site.control.json("status")["upstreams"][0]["requests_in_flight"].clone();
    let mut connection = site.sidecar.connect();
    connection.write(request("GET", "/hang", &[], ""));
    eventually("it is in flight", || in_flight() == 1);
    drop(connection);
    eventually("it is given up", || in_flight() == 0);
}

#[test]
fn a_connection_works_on_after_idling_also_with_half_a_request_read() {
    let site = Site::new("");
    let mut connection = site.sidecar.connect();
    for start_of_next in ["", "GET /next HT"] {
        assert_eq!(connection.send(request("GET", "/", &[], "") + start_of_next).status(), 200);
        throughout(1.0, "the connection stays open", || {
            site.sidecar.metric("sidegate_connections") >= 1.0
        });
    }
    assert_eq!(
        (connection.send("TP/1.1\r\nHost: a\r\n\r\n").status(), site.app.last().target()),
        (200, "/next")
    );
}

#[test]
fn requests_get_an_id_and_trace_headers_pass_through() {
    let app = Upstream::named("app");
    let (_control, sidecar) = pair(&shop(&[app.address], ""));
    let trace = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    for headers in [&[][..], &[], &["X-Request-Id: mine", &format!("traceparent: {trace}")]] {
        sidecar.connect().get("/", headers);
    }
    let ids: Vec<_> = app.seen().iter().map(|seen| seen.all("x-request-id").concat()).collect();
    assert!(ids[0].len() == 32 && ids[0] != ids[1] && ids[2] == "mine", "{ids:?}");
    assert_eq!(app.last().header("traceparent"), Some(trace));
}

#[test]
fn header_names_can_be_title_case() {
    let site = Site::new("title_case_headers = true");
    curl(&format!("-i {}", site.sidecar.url())).expect(0, "Content-Length: 3");
}

#[test]
fn an_answer_that_breaks_at_once_still_shows_its_head() {
    let site = Site::before(
        Upstream::new(|call| {
            call.write("HTTP/1.1 201 X\r\nContent-Length: 9\r\n\r\nhalf")
                .and_then(|()| call.hang_up())
        }),
        "",
    );
    for _ in 0..30 {
        assert_eq!(
            site.sidecar.connect().write(request("POST", "/", &[], "x")).head().status(),
            201
        );
    }
}

#[test]
fn an_upstreams_early_refusal_of_an_upload_reaches_the_client() {
    let site = Site::before(
        Upstream::new(|call| call.answer(413, "too much").and_then(|()| call.hang_up())),
        "",
    );
    for _ in 0..10 {
        assert_eq!(
            site.sidecar.connect().send(request("POST", "/raw", &[], &"x".repeat(3 << 20))).text(),
            "too much"
        );
    }
}

#[test]
fn an_upload_that_makes_progress_keeps_an_answer_that_has_begun_alive() {
    let app = Upstream::new(|call| {
        call.write("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n")?;
        call.socket.read_exact(&mut [0; 25])?;
        call.write("ok")
    });
    let site = Site::before(app, "timeouts = { read = \"2s\" }");
    let mut connection = site.sidecar.connect();
    connection.write(request("POST", "/raw", &["Content-Length: 25"], ""));
    for _ in 0..25 {
        connection.write("x");
        thread::sleep(std::time::Duration::from_millis(150));
    }
    assert_eq!(connection.send("").text(), "ok");
}

#[test]
fn odd_bytes_in_a_target_and_hundreds_of_headers_pass() {
    let many: String = (0..300).map(|number| format!("Set-Cookie: c{number}=1\r\n")).collect();
    let answer = format!("HTTP/1.1 200 OK\r\n{many}Content-Length: 0\r\n\r\n");
    let site = Site::before(Upstream::new(move |call| call.write(&answer)), "");
    let mut connection = site.sidecar.connect();
    for target in [&br#"/s?q={"a":1}"#[..], b"/<a>`?\xd6\xd0"] {
        let seen: String = target.iter().map(|&byte| char::from(byte)).collect();
        let answer = connection.send(
            [b"GET ", target, b" HTTP/1.1\r\nHost: a\r\n", many.as_bytes(), b"\r\n"].concat(),
        );
        assert_eq!((answer.all("set-cookie").len(), site.app.last().target()), (300, &*seen));
    }
}
