//! Clients that take too much, or too long.

use std::io::Write;

use sidegate_harness::{
    fleet::Node,
    http::{Connection, request},
    process::{allow_many_files, wrapped},
    upstream::Upstream,
    wait::{eventually, throughout},
};

use crate::setup::{Site, curl, reached};

#[test]
fn headers_and_bodies_past_their_size_are_refused() {
    let site = Site::new("bounds = { body_size = \"1KiB\" }");
    let with_cookie = |size| {
        site.sidecar.connect().get("/", &[&format!("Cookie: {}", "x".repeat(size))]).status()
    };
    assert_eq!([with_cookie(60_000), with_cookie(70_000)], [200, 431]);
    let post =
        |size| site.sidecar.connect().send(request("POST", "/", &[], &"x".repeat(size))).status();
    assert_eq!([post(1024), post(1025), post(3_000_000)], [200, 413, 413]);
    let chunked = request("POST", "/", &["Transfer-Encoding: chunked"], "")
        + &format!("800\r\n{}\r\n0\r\n\r\n", "x".repeat(0x800));
    assert_eq!(site.sidecar.connect().send(chunked).status(), 413);
    assert_eq!(
        (
            site.app.seen().len(),
            reached(&site.sidecar, "header_size"),
            reached(&site.sidecar, "body_size")
        ),
        (2, 1.0, 3.0)
    );
}

#[test]
fn thousands_that_dribble_headers_are_timed_out_while_others_are_served() {
    allow_many_files();
    let site = Site::new("bounds = { header_timeout = \"3s\" }");
    let mut dribblers: Vec<_> = (0..2000).map(|_| site.sidecar.connect()).collect();
    dribblers.iter_mut().for_each(|connection| _ = connection.write("GET / HTTP/1.1\r\nX-Slow: "));
    eventually("all are timed out", || {
        dribblers.iter_mut().for_each(|connection| drop(connection.0.get_mut().write(b"x")));
        assert_eq!(site.statuses(["192.0.2.1"]), [200]);
        site.sidecar.metric("sidegate_connections") <= 1.0
            && reached(&site.sidecar, "header_timeout") == 2000.0
    });
}

#[test]
fn silent_idle_and_stalled_clients_are_timed_out() {
    let app = Upstream::new(|call| match call.request.target() {
        "/download" => call
            .write("HTTP/1.1 200 OK\r\n\r\n")
            .and_then(|()| (0..4096).try_for_each(|_| call.write([0; 1 << 16]))),
        _ => call.answer(200, "ok"),
    });
    let site = Site::before(
        app,
        "bounds = { header_timeout = \"1s\", idle_timeout = \"1s\", client_timeout = \"1s\" }",
    );
    let [mut silent, mut slow_head, mut idle, mut slow_body, mut deaf, mut http2] =
        [(); 6].map(|()| site.sidecar.connect());
    slow_head.write("GET /");
    idle.get("/", &[]);
    slow_body.write(request("POST", "/", &["Content-Length: 10"], "") + "half");
    deaf.write(request("GET", "/download", &[], ""));
    http2.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0");
    assert_eq!([slow_head.head().status(), slow_body.head().status()], [408, 408]);
    eventually("the reader is given up", || reached(&site.sidecar, "client_timeout") == 2.0);
    assert!(silent.is_closed() && idle.is_closed() && deaf.is_closed() && http2.is_closed());
}

#[test]
fn connections_are_bounded_for_each_address_and_in_all() {
    let site = Site::before(
        Upstream::new(|call| call.hang()),
        "bounds = { connections = 20, connections_per_address = 2 }",
    );
    let busy = |source| {
        let (mut connection, before) =
            (Connection::from(source, site.sidecar.address), site.app.seen().len());
        connection.write(request("POST", "/", &[], ""));
        eventually("it is in flight", || site.app.seen().len() > before);
        connection
    };
    let mut open = vec![busy("127.0.0.9"), busy("127.0.0.9")];
    assert_eq!(Connection::from("127.0.0.9", site.sidecar.address).get("/", &[]).status(), 503);
    eventually("the refused one is gone", || site.sidecar.metric("sidegate_connections") == 2.0);
    open.extend((0..18).map(|_| busy("127.0.0.1")));
    assert_eq!(site.sidecar.connect().get("/", &[]).text(), "Too many connections\n");
    assert_eq!(
        [reached(&site.sidecar, "connections_per_address"), reached(&site.sidecar, "connections")],
        [1.0, 1.0]
    );
}

#[test]
fn with_few_file_descriptors_the_sidecar_neither_dies_nor_spins() {
    allow_many_files();
    let site = Site::new("bounds = { header_timeout = \"2s\" }");
    let cramped = Node::sidecar(&site.control.url(), |command, _| {
        wrapped(&["prlimit", "--nofile=128:128"], &command)
    })
    .ready();
    let flood: Vec<_> = (0..1000).map(|_| cramped.connect()).collect();
    eventually("a visitor is served", || {
        cramped
            .connect()
            .try_send(request("GET", "/", &[], ""))
            .is_ok_and(|answer| answer.status() == 200)
    });
    drop(flood);
    // Each failed accept is followed by a pause, so a spinning loop would count millions.
    assert!(
        (1.0..2000.0).contains(&reached(&cramped, "file_descriptors")),
        "{}",
        reached(&cramped, "file_descriptors")
    );
    throughout(0.3, "it serves as before", || cramped.status_for("192.0.2.1") == 200);
}

#[test]
fn http2_streams_and_resets_are_bounded() {
    let site = Site::new("bounds = { http2_streams = 7, http2_resets = 5 }");
    let settings = sidegate_harness::process::output(
        std::process::Command::new("nghttp").args(["-v", &site.sidecar.url()]),
    );
    assert!(settings.contains("SETTINGS_MAX_CONCURRENT_STREAMS(0x03):7"), "{settings}");

    let mut burst = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0".to_vec();
    for stream in (1..200u32).step_by(2).map(u32::to_be_bytes) {
        // HEADERS for GET / at host "a", then RST_STREAM.
        burst.extend(
            [
                &b"\0\0\x06\x01\x05"[..],
                &stream,
                b"\x82\x86\x84\x01\x01a",
                b"\0\0\x04\x03\0",
                &stream,
                b"\0\0\0\x08",
            ]
            .concat(),
        );
    }
    assert!(site.sidecar.connect().write(burst).is_closed());
    eventually("it is counted", || reached(&site.sidecar, "http2_resets") == 1.0);
    curl(&format!("--http2-prior-knowledge {}", site.sidecar.url())).expect(0, "app");
}
