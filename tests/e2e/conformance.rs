//! The corners of RFC 9110 and 9112 in which a gateway can lose or garble a message.

use std::{
    io::{BufReader, Write},
    thread::sleep,
    time::Duration,
};

use sidegate_harness::{
    certificates::Authority,
    fleet::{pair, shop},
    http::{Message, request},
    process::free_address,
    upstream::{Server, Upstream},
    wait::{eventually, throughout},
};
use sidegate_shared::certificates::{Certificates, TlsFiles};

use crate::setup::{Site, curl};

/// Answers with the `X-Head` lines of the request as its head, and with five bytes if the path is `/body`.
fn obliging() -> Site {
    let app = Upstream::new(|call| {
        let head = call.request.all("x-head").join("\r\n");
        let body = if call.request.target() == "/body" { "hello" } else { "" };
        call.write(format!("HTTP/1.1 {head}\r\n\r\n{body}"))
    });
    Site::before(app, "")
}

#[test]
fn a_repeated_length_becomes_one_and_a_204_has_none() {
    let site = obliging();
    let twice = ["X-Head: 200 OK", "X-Head: Content-Length: 5", "X-Head: Content-Length: 5"];
    let listed = ["X-Head: 200 OK", "X-Head: Content-Length: 5, 5"];
    for head in [&twice[..], &listed] {
        for (method, path) in [("GET", "/body"), ("HEAD", "/")] {
            let answer = site.sidecar.connect().send(request(method, path, head, ""));
            assert_eq!(answer.all("content-length"), ["5"], "{method} {head:?}");
        }
    }
    let over_http2 = |path: &str, status: &str, length: &str| {
        curl(&format!(
            "--http2-prior-knowledge -w %{{http_code}} -H X-Head:{status} -H X-Head:Content-Length:{length} {}{path}",
            site.sidecar.url()
        ))
    };
    over_http2("/body", "200", "5,5").expect(0, "hello200");
    over_http2("/", "204", "5").expect(0, "204");
}

#[test]
fn a_transfer_coding_that_is_not_undone_is_never_passed_off_as_plain() {
    let site = obliging();
    let coded = ["X-Head: 200 OK", "X-Head: Transfer-Encoding: gzip, chunked"];
    assert_eq!(site.sidecar.connect().get("/", &coded).status(), 502);
    for codings in [&["Transfer-Encoding: gzip, chunked"][..], &["Transfer-Encoding: chunked"; 2]] {
        let upload = request("POST", "/", codings, "") + "0\r\n\r\n";
        assert_eq!(site.sidecar.connect().send(upload).status(), 501);
    }
}

#[test]
fn an_upgrade_must_be_one_that_was_offered_and_a_426_names_its_protocol() {
    let site = obliging();
    let answer = |status: &str, protocol: &str| {
        let head = [format!("X-Head: {status} X"), format!("X-Head: Upgrade: {protocol}")];
        let offer = ["Connection: upgrade", "Upgrade: websocket", "X-Head: Content-Length: 0"];
        site.sidecar.connect().get("/", &[&[&*head[0], &head[1]], &offer[..]].concat())
    };
    assert_eq!([answer("101", "WebSocket").status(), answer("101", "h2c").status()], [101, 502]);
    assert_eq!(answer("426", "foo/2").header("upgrade"), Some("foo/2"));
}

#[test]
fn connection_options_are_announced_truthfully() {
    let site = Site::before(
        Upstream::new(|call| call.write("HTTP/1.1 200 OK\r\n\r\nok").and_then(|()| call.hang_up())),
        "",
    );
    let old = "GET / HTTP/1.0\r\nConnection: keep-alive, te\r\nTE: trailers\r\n\r\n";
    let answer = site.sidecar.connect().send(old);
    assert!(answer.text() == "ok" && !answer.all("connection").concat().contains("keep-alive"));
    assert_eq!(site.app.last().header("connection"), Some("te"));
}

#[test]
fn a_request_that_breaks_connections_is_delivered_three_times_at_most() {
    let apps = [(); 3].map(|()| {
        Upstream::new(|call| {
            if call.request.target() == "/" { call.answer(200, "") } else { call.hang_up() }
        })
    });
    let addresses = apps.each_ref().map(|app| app.address);
    let (_control, sidecar) = pair(&shop(&addresses, "balance = 'round_robin'"));
    let mut connection = sidecar.connect();
    assert_eq!(["/"; 6].map(|path| connection.get(path, &[]).status()), [200; 6]);
    assert_eq!(connection.get("/poison", &[]).status(), 502);
    assert_eq!(apps.iter().map(|app| app.seen().len()).sum::<usize>(), 6 + 3);
}

#[test]
fn a_target_passes_as_it_came_however_it_arrives_and_a_stray_line_end_draws_no_answer() {
    let site = Site::new("bounds = { header_timeout = '1s' }");
    let (mut connection, long) = (site.sidecar.connect(), "x".repeat(9000));
    assert_eq!(connection.get(&format!("/{long}<"), &[]).status(), 200);
    // The pause only makes it likely that the two halves are read apart.
    connection.write("GET /a<");
    sleep(Duration::from_millis(50));
    assert_eq!(connection.send("b HTTP/1.1\r\nHost: a\r\n\r\n\r\n").status(), 200);
    assert_eq!(site.app.last().target(), "/a<b");
    for _ in 0..2 {
        throughout(1.8, "it stays open", || site.sidecar.metric("sidegate_connections") == 1.0);
        connection.write("\r\n");
    }
    assert_eq!(connection.get("/", &[]).status(), 200);
}

#[test]
fn a_body_behind_the_end_of_a_pipelined_head_is_not_taken_for_a_request() {
    let site = Site::new("");
    let mut connection = site.sidecar.connect();
    for body in ["HELLO", "GET /<a> HTTP/1.1\r\nxyz"] {
        let post = request("POST", "/", &[], body);
        let (start, rest) = post.split_at(post.len() - body.len() - 2);
        connection.send(request("GET", "/", &[], "") + start);
        assert_eq!(
            (connection.send(rest).status(), site.app.last().text()),
            (200, body.to_owned())
        );
    }
}

#[test]
fn blank_lines_do_not_keep_a_connection_open() {
    let site = Site::new("bounds = { header_timeout = '1s' }");
    let mut connection = site.sidecar.connect();
    connection.get("/", &[]);
    eventually("it is closed", || connection.0.get_mut().write_all(b"\r\n").is_err());
}

#[test]
fn a_health_check_speaks_and_reads_http_as_other_requests_do() {
    let hints = "HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\nContent-Length: 0\n\n";
    for (answer, status) in [(hints, 200), ("HTTP/1.1 200 OK\r\nContent-Length : 0\r\n\r\n", 502)] {
        let site = Site::before(
            Upstream::new(move |call| call.write(answer)),
            "health = { every = '100ms' }",
        );
        eventually("it was checked a few times", || site.app.seen().len() > 3);
        assert_eq!(site.sidecar.process.log().contains("fails its health check"), status == 502);
        assert_eq!(site.sidecar.connect().send("GET / HTTP/1.0\r\n\r\n").status(), status);
    }
}

#[test]
fn an_answer_that_ends_with_its_tls_connection_is_whole_only_after_close_notify() {
    let authority = Authority::default();
    let identity = authority.issue("app.example");
    let files =
        TlsFiles { pairs: vec![(identity.cert.into(), identity.key.into())], client_ca: None };
    let config = Certificates::load(files).unwrap().config();
    let app = Server::start(free_address(), move |socket| {
        let session = rustls::ServerConnection::new(config.clone()).unwrap();
        let mut stream = BufReader::new(rustls::StreamOwned::new(session, socket));
        let Ok(request) = Message::read_head(&mut stream) else { return };
        stream.get_mut().write_all(b"HTTP/1.1 200 OK\r\n\r\nbody").unwrap();
        if request.target() == "/whole" {
            stream.get_mut().conn.send_close_notify();
        }
        stream.get_mut().flush().unwrap();
    });
    let (_control, sidecar) = pair(&format!(
        "[services.shop]\nupstreams = ['https://{}']\nupstream_tls = {{ ca_file = {:?} }}",
        app.address, authority.cert
    ));
    assert_eq!(sidecar.connect().get("/whole", &[]).text(), "body");
    assert!(sidecar.connect().try_send(request("GET", "/cut", &[], "")).is_err());
}

#[test]
fn a_request_that_is_waiting_when_its_ban_lands_is_refused_and_its_connection_lasts() {
    let site = Site::before(
        Upstream::new(|call| {
            if call.request.target() == "/" { call.answer(200, "") } else { call.hang() }
        }),
        "",
    );
    let mut connection = site.sidecar.connect();
    connection.write(request("GET", "/slow", &["X-Forwarded-For: 192.0.2.1"], ""));
    eventually("it is waiting", || site.app.seen().len() == 1);
    site.control.ok("ban add 192.0.2.1");
    assert_eq!([connection.send("").status(), connection.get("/", &[]).status()], [403, 200]);
}
