//! Where messages start and end, as both sides of a real sidecar see it.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::Shutdown,
    process::{Command, Stdio},
    thread::{self, sleep},
    time::Duration,
};

use sidegate_harness::{
    certificates::Authority,
    fleet::{Node, pair, shop},
    http::request,
    process::{free_address, output},
    upstream::{Server, Upstream},
    wait::{eventually, throughout},
};

use crate::setup::{Site, curl, reached};

const AMBIGUOUS: [&str; 6] = [
    "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    "Transfer-Encoding: chunked\r\n\r\nzz\r\n\r\n",
    "Transfer-Encoding: chunked\r\n\r\n1;a\nb\r\nx\r\n0\r\n\r\n",
    "Content-Length : 0\r\n\r\n",
    "A: b\r\n Content-Length: 0\r\n\r\n",
    "A: b\rContent-Length: 0\r\n\r\n",
];

#[test]
fn an_ambiguous_request_gets_400_and_nothing_behind_it_is_read() {
    let site = Site::new("");
    for rest in AMBIGUOUS {
        let mut connection = site.sidecar.connect();
        let second = request("GET", "/smuggled", &[], "");
        assert_eq!(
            connection.send(format!("POST / HTTP/1.1\r\nHost: a\r\n{rest}{second}")).status(),
            400,
            "{rest:?}"
        );
        assert!(connection.0.fill_buf().unwrap().is_empty(), "{rest:?}");
    }
    throughout(0.2, "the upstream gets nothing", || site.app.server.accepted() == 0);
}

#[test]
fn an_ambiguous_answer_gets_502_and_nothing_behind_an_answer_reaches_anyone() {
    let app = Upstream::new(|call| {
        let second = "HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\nsmuggled";
        match call.request.target()[1..].parse::<usize>() {
            Ok(index) => call.write(format!(
                "HTTP/1.1 200 OK\r\n{}{second}",
                AMBIGUOUS.get(index).unwrap_or(&"Content-Length: 0\r\n\r\n")
            )),
            Err(_) => call.answer(200, "own"),
        }
    });
    let site = Site::before(app, "");
    let mut connection = site.sidecar.connect();
    for index in 0..=AMBIGUOUS.len() {
        let status = connection.get(&format!("/{index}"), &[]).status();
        assert_eq!(status, if index < AMBIGUOUS.len() { 502 } else { 200 }, "{index}");
        assert_eq!(connection.get("/", &[]).text(), "own");
    }
}

#[test]
fn a_chunk_that_turns_bad_later_ends_both_connections() {
    let site = Site::new("");
    let mut connection = site.sidecar.connect();
    let head = request("POST", "/", &["Transfer-Encoding: chunked", "Expect: 100-continue"], "");
    assert_eq!(connection.send(head + "1\r\na\r\n").status(), 100);
    let rest = format!("zz\r\n{}", request("GET", "/smuggled", &[], ""));
    assert!(connection.send(rest).status() == 400 && connection.is_closed());
    assert_eq!((site.statuses(["192.0.2.1"]), site.app.seen().len()), ([200], 1));
}

#[test]
fn names_keep_their_case_and_order_both_ways() {
    const FIELDS: &str = "z-LAST: 1\r\nA-first:2\r\nz-last: 3\r\n";
    // It sends the request's head back.
    let app = Server::start(free_address(), |mut socket| {
        let (mut head, mut reader) = (String::new(), BufReader::new(socket));
        while !head.ends_with("\r\n\r\n") && reader.read_line(&mut head).unwrap() > 0 {}
        write!(socket, "HTTP/1.1 200 Very Well\r\n{FIELDS}\r\n{head}").unwrap();
    });
    let (_control, sidecar) = pair(&shop(&[app.address], ""));
    let (sent, mut text) = (format!("GET /a\"<é HTTP/1.1\r\nhOsT: a\r\n{FIELDS}"), String::new());
    sidecar
        .connect()
        .write(format!("{sent}Connection: close\r\n\r\n"))
        .0
        .read_to_string(&mut text)
        .unwrap();
    assert!(
        text.starts_with(&format!("HTTP/1.1 200 Very Well\r\n{FIELDS}")) && text.contains(&sent),
        "{text}"
    );
}

#[test]
fn a_post_with_no_body_gets_a_length_and_a_get_gets_none() {
    let site = Site::new("");
    for (method, length) in [("POST", Some("0")), ("PUT", Some("0")), ("GET", None)] {
        curl(&format!("--http2-prior-knowledge -X {method} {}", site.sidecar.url()))
            .expect(0, "app");
        assert_eq!(site.app.last().header("content-length"), length, "{method}");
    }
    let node = "const session = require('http2').connect(process.argv[1]);
    session.request({ ':method': 'POST' }).end().on('end', () => session.close()).resume();";
    output(Command::new("node").args(["-e", node, &site.sidecar.url()]));
    let seen = site.app.last();
    assert_eq!((&*seen.first_line, seen.header("content-length")), ("POST / HTTP/1.1", Some("0")));
}

#[test]
fn interim_answers_are_relayed_and_each_restarts_the_read_timeout() {
    let app = Upstream::new(|call| {
        call.write("HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n")?;
        for _ in 0..if call.request.target() == "/long" { 12 } else { 0 } {
            sleep(Duration::from_millis(250));
            call.write("HTTP/1.1 102 Processing\r\n\r\n")?;
        }
        call.answer(200, "done")
    });
    let site = Site::before(app, "timeouts = { read = '2s' }");
    let mut connection = site.sidecar.connect();
    let hints = connection.write(request("GET", "/long", &[], "")).head();
    assert_eq!((hints.status(), hints.header("link")), (103, Some("</a.css>")));
    assert_eq!([(); 12].map(|()| connection.head().status()), [102; 12]);
    assert_eq!(connection.send("").text(), "done");
    assert_eq!(site.sidecar.connect().send("GET / HTTP/1.0\r\n\r\n").text(), "done");
    let frames = output(Command::new("nghttp").args(["-v", &site.sidecar.url()]));
    assert!(frames.contains(":status: 103") && frames.contains("done"), "{frames}");
}

#[test]
fn a_client_that_sends_its_whole_body_before_it_reads_gets_an_early_refusal() {
    let app = Upstream::new(|call| {
        match call.request.target() {
            "/raw/unframed" => call.write("HTTP/1.0 401 No\r\n\r\nlog in"),
            "/raw/large" => call.answer(401, &"log in".repeat(10_000)),
            _ => call.answer(401, "log in"),
        }?;
        call.hang_up()
    });
    let site = Site::before(app, "");
    let body = "x".repeat(30 << 20);
    for path in ["/raw", "/raw/unframed", "/raw/large"] {
        let answer = site.sidecar.connect().send(request("POST", path, &[], &body));
        assert!(answer.status() == 401 && answer.text().starts_with("log in"), "{path}");
    }
    let file = site.sidecar.path("body");
    std::fs::write(&file, &body).unwrap();
    curl(&format!(
        "--http2-prior-knowledge --data-binary @{} {}/raw",
        file.display(),
        site.sidecar.url()
    ))
    .expect(0, "log in");

    // This one goes on for longer than a closing connection waits for silence.
    let mut slow = site.sidecar.connect();
    slow.write(request("POST", "/raw", &["Content-Length: 70000"], ""));
    for _ in 0..70 {
        slow.write([0; 1000]);
        sleep(Duration::from_millis(100));
    }
    assert_eq!(slow.send("").text(), "log in");
}

#[test]
fn large_answers_reach_only_their_own_clients_whether_those_are_quick_slow_or_gone() {
    const SIZE: usize = 6 << 20;
    fn body(seed: u8) -> Vec<u8> {
        let mut body = vec![0; SIZE];
        fastrand::Rng::with_seed(seed.into()).fill(&mut body);
        body
    }
    let app = Upstream::new(|call| {
        call.write(format!("HTTP/1.1 200 OK\r\nContent-Length: {SIZE}\r\n\r\n"))?;
        call.write(body(call.request.target()[1..].parse().unwrap()))
    });
    let site = Site::before(app, "");
    let sidecar = Node::sidecar_with(&site.control.url(), &["--workers", "1"]).ready();
    let download = |seed: u8| {
        let mut connection = sidecar.connect();
        for _ in 0..2 {
            assert_eq!(
                connection.write(request("GET", &format!("/{seed}"), &[], "")).head().status(),
                200
            );
            sleep(Duration::from_millis(u64::from(seed) * 50));
            let mut got = vec![0; if seed.is_multiple_of(3) { SIZE / 3 } else { SIZE }];
            connection.0.read_exact(&mut got).unwrap();
            assert!(body(seed).starts_with(&got), "client {seed}");
            if got.len() < SIZE {
                return;
            }
        }
    };
    thread::scope(|scope| (0..8).for_each(|seed| drop(scope.spawn(move || download(seed)))));
}

#[test]
fn a_wrong_http2_preface_gets_goaway() {
    const GOAWAY: &[u8] = b"\0\0\x08\x07\0\0\0\0\0\0\0\0\0\0\0\0\x01";
    let (site, authority) = (Site::new(""), Authority::default());
    let mut answer = Vec::new();
    site.sidecar
        .connect()
        .write("PRI * HTTP/2.0\r\n\r\nXX\r\n\r\n")
        .0
        .read_to_end(&mut answer)
        .unwrap();
    assert!(answer.ends_with(GOAWAY), "{answer:?}");

    let identity = authority.issue("shop.example");
    let flags = ["--tls-cert", &identity.cert, "--tls-key", &identity.key];
    let sidecar = Node::sidecar_with(&site.control.url(), &flags).ready();
    let mut client = Command::new("openssl");
    client.args(["s_client", "-quiet", "-alpn", "h2", "-connect", &sidecar.address.to_string()]);
    let mut client =
        client.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    client
        .stdin
        .take()
        .unwrap()
        .write_all(request("GET", "/", &["Connection: close"], "").as_bytes())
        .unwrap();
    assert!(
        client.wait_with_output().unwrap().stdout.ends_with(GOAWAY) && site.app.seen().is_empty()
    );
}

#[test]
fn the_end_of_an_upload_is_delivered_though_its_client_has_half_closed_and_its_answer_has_begun() {
    let app = Upstream::new(|call| {
        call.write("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n")?;
        sleep(Duration::from_millis(200));
        let length = call.request.header("content-length").unwrap().parse().unwrap();
        io::copy(&mut call.socket.take(length), &mut io::sink())?;
        call.write("ok")
    });
    let site = Site::before(app, "");
    // One of these sizes ends just past what the sockets on the way can hold.
    let upload = |size: usize| {
        let mut connection = site.sidecar.connect();
        connection.write(request("POST", "/raw", &[], &"x".repeat(size)));
        connection.0.get_ref().shutdown(Shutdown::Write).unwrap();
        assert_eq!(connection.send("").text(), "ok", "{size}");
    };
    thread::scope(|scope| (1..16).for_each(|step| drop(scope.spawn(move || upload(step << 16)))));
}

#[test]
fn an_answer_with_no_length_is_not_passed_as_whole_when_its_server_dies_during_the_upload() {
    let app = Upstream::new(|call| {
        call.write("HTTP/1.0 200 OK\r\n\r\nhalf")?;
        sleep(Duration::from_millis(200));
        call.hang_up()
    });
    let site = Site::before(app, "");
    let mut connection = site.sidecar.connect();
    connection.write(request("POST", "/raw", &["Content-Length: 20000000"], ""));
    let mut socket = connection.0.get_ref().try_clone().unwrap();
    thread::spawn(move || io::copy(&mut io::repeat(0).take(20_000_000), &mut socket));
    let mut answer = connection.head();
    assert!(answer.status() == 200 && answer.read_body(&mut connection.0).is_err());
}

#[test]
fn an_http2_client_gets_what_came_before_its_upstream_failed() {
    let app = Upstream::new(|call| {
        call.write("HTTP/1.1 201 X\r\nContent-Length: 9\r\n\r\nhalf").and_then(|()| call.hang_up())
    });
    let site = Site::before(app, "");
    for _ in 0..20 {
        let frames = output(Command::new("nghttp").args(["-v", &site.sidecar.url()]));
        assert!(
            [":status: 201", "half", "INTERNAL_ERROR"].iter().all(|part| frames.contains(part)),
            "{frames}"
        );
    }
}

#[test]
fn an_event_stream_that_is_not_read_ends_after_the_client_timeout() {
    let app = Upstream::new(|call| {
        call.write("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")?;
        (0..1024).try_for_each(|_| call.write([0; 1 << 16]))
    });
    let site = Site::before(app, "bounds = { client_timeout = '1s' }");
    let mut deaf = site.sidecar.connect();
    deaf.write(request("GET", "/", &[], ""));
    eventually("it is given up", || reached(&site.sidecar, "client_timeout") == 1.0);
}

#[test]
fn small_answers_that_fill_a_slow_clients_socket_all_arrive_in_order_though_it_has_half_closed() {
    const SIZE: usize = 8000;
    let app = Upstream::new(|call| call.answer(200, &format!("{:>SIZE$}", call.request.target())));
    let site = Site::before(app, "");
    let mut connection = site.sidecar.connect();
    let targets: Vec<_> = (0..1500).map(|number| format!("/{number}")).collect();
    connection
        .write(targets.iter().map(|target| request("GET", target, &[], "")).collect::<String>());
    connection.0.get_ref().shutdown(Shutdown::Write).unwrap();
    let mut served = 0;
    eventually("the sidecar has to wait for the client", || {
        sleep(Duration::from_millis(200));
        let before = std::mem::replace(&mut served, site.app.seen().len());
        before > 0 && before == served
    });
    assert!(served < targets.len());
    for target in targets {
        assert_eq!(connection.send("").text().trim(), target);
    }
    assert!(connection.is_closed());
}
