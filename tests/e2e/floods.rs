//! One client, banned or not, cannot take a sidecar away from the others.

use std::{
    fs,
    io::Write,
    sync::{Arc, RwLock},
};

use bytes::Bytes;
use sidegate_harness::{
    certificates::Authority,
    fleet::Node,
    grpc::RUNTIME,
    http::{Connection, request},
    process::{allow_many_files, bound, free_address, wrapped},
    upstream::Upstream,
    wait::{eventually, throughout},
};

use crate::setup::{Site, curl, http2_over, limit, reached};

const FLOODER: &str = "127.0.0.9";
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// HEADERS for GET / at host "a".
fn get_frame(stream: u32) -> Vec<u8> {
    [&b"\0\0\x06\x01\x05"[..], &stream.to_be_bytes(), b"\x82\x86\x84\x01\x01a"].concat()
}

fn slow_page() -> Upstream {
    Upstream::new(|call| {
        if call.request.target() == "/slow" { call.hang() } else { call.answer(200, "app") }
    })
}

/// It has room for 96 connections of clients, and as many to upstreams.
fn cramped(site: &Site) -> Node {
    allow_many_files();
    Node::sidecar(&site.control.url(), |command, _| {
        wrapped(&["prlimit", "--nofile=256:256"], &command)
    })
    .ready()
}

fn open_streams(
    connection: Connection,
    count: usize,
    request: impl Fn(usize) -> http::request::Builder,
) -> Vec<(h2::client::ResponseFuture, h2::SendStream<Bytes>)> {
    RUNTIME.block_on(async {
        let mut sender = http2_over(connection).await;
        let mut streams = Vec::new();
        for number in 0..count {
            let request = request(number).body(()).unwrap();
            let has_body = request.method() != http::Method::GET;
            sender = sender.ready().await.unwrap();
            streams.push(sender.send_request(request, !has_body).unwrap());
        }
        streams
    })
}

#[test]
fn one_address_gets_its_share_of_requests_in_flight_and_others_are_served() {
    let site = Site::before(slow_page(), "timeouts = { read = '10m' }");
    let sidecar = cramped(&site);
    let flood = [(); 8].map(|()| {
        open_streams(Connection::from(FLOODER, sidecar.address), 256, |_| {
            http::Request::get("http://a/slow")
        })
    });
    eventually("all past its share are refused", || {
        reached(&sidecar, "requests_per_address") == 8.0 * 256.0 - 24.0
    });
    assert_eq!(Connection::from(FLOODER, sidecar.address).get("/", &[]).status(), 429);
    assert_eq!(
        [
            sidecar.status_for("192.0.2.1"),
            Connection::from("127.0.0.8", sidecar.address).get("/", &[]).status()
        ],
        [200; 2]
    );
    assert_eq!(reached(&sidecar, "file_descriptors"), 0.0);
    drop(flood);
    eventually("it has its share back", || {
        Connection::from(FLOODER, sidecar.address).get("/", &[]).status() == 200
    });
}

#[test]
fn upstream_connections_are_bounded_in_all_and_a_shortage_ejects_no_server() {
    let site = Site::before(slow_page(), "timeouts = { read = '10m' }");
    let sidecar = cramped(&site);
    let crowd = open_streams(sidecar.connect(), 200, |number| {
        http::Request::get("http://a/slow").header("x-forwarded-for", format!("192.0.2.{number}"))
    });
    eventually("the rest are refused", || {
        reached(&sidecar, "upstream_connections") == 200.0 - 96.0
    });
    assert_eq!(
        [sidecar.status_for("198.51.100.1"), reached(&sidecar, "file_descriptors") as u16],
        [503, 0]
    );
    drop(crowd);
    eventually("it serves again", || sidecar.status_for("198.51.100.1") == 200);
    assert!(!sidecar.process.log().contains("passed over"));
}

#[test]
fn http2_uploads_that_the_upstream_does_not_read_hold_little_memory() {
    const CONNECTIONS: usize = 4;
    const STREAMS: usize = 100;
    allow_many_files();
    let gate = Arc::new(RwLock::new(()));
    let (closed, waiting) = (gate.write().unwrap(), gate.clone());
    let app = Upstream::new(move |call| {
        drop(waiting.read());
        call.hang_up()
    });
    let site =
        Site::before(app, "timeouts = { send = '10m' }\nbounds = { client_timeout = '10m' }");
    let megabyte = Bytes::from(vec![7; 1 << 20]);
    let stall = || {
        let before = site.app.seen().len();
        let mut streams =
            open_streams(site.sidecar.connect(), STREAMS, |_| http::Request::put("http://a/raw"));
        for (_, body) in &mut streams {
            body.send_data(megabyte.clone(), false).unwrap();
        }
        eventually("all have reached the upstream", || site.app.seen().len() == before + STREAMS);
        streams
    };
    // The first ones also page in the code, and fill each worker's spare buffers.
    let _first = [stall(), stall()];
    // The allocator gives back what was freed only after a few seconds.
    let settle = |open: usize| {
        throughout(5.0, "they stay open", || {
            site.sidecar.metric("sidegate_connections") == open as f64
        })
    };
    settle(2);
    let before = site.sidecar.process.memory("VmRSS");
    let _rest = [(); CONNECTIONS].map(|()| stall());
    settle(2 + CONNECTIONS);
    let held = (site.sidecar.process.memory("VmRSS") - before) / CONNECTIONS as f64;
    assert!(held < 2.0, "each connection holds {held} MB");
    drop(closed);
}

#[test]
fn one_address_that_dribbles_cannot_fill_the_connections() {
    let site = Site::new("");
    let sidecar = cramped(&site);
    let mut flood = Vec::new();
    for _ in 0..200 {
        flood.push_mut(Connection::from(FLOODER, sidecar.address)).write("GET / HTTP/1.1\r\n");
        if flood.len() % 10 == 0 {
            eventually("the rest are closed", || sidecar.metric("sidegate_connections") <= 48.0);
            assert_eq!(sidecar.status_for("192.0.2.1"), 200);
        }
    }
    assert_eq!(reached(&sidecar, "connections_per_address"), 200.0 - 48.0);
}

#[test]
fn a_banned_peers_connections_give_way_first() {
    let site = Site::new("bounds = { connections = 40, connections_per_address = 40 }");
    let mut visitors = [(); 4].map(|()| Connection::from("127.0.0.8", site.sidecar.address));
    assert_eq!(visitors.each_mut().map(|visitor| visitor.get("/", &[]).status()), [200; 4]);
    site.control.ok(&format!("ban add {FLOODER}"));
    let starts: [&[u8]; 4] =
        [b"", b"GET / HTTP/1.1\r\nA: ", b"GET / HTTP/1.1\r\nHost: a\r\n\r\n", PREFACE];
    let mut flood = Vec::new();
    for start in starts.iter().cycle().take(120) {
        let connection = flood.push_mut(Connection::from(FLOODER, site.sidecar.address));
        // The sidecar may have closed it already.
        let _ = connection.0.get_mut().write_all(start);
        assert_eq!(site.statuses(["192.0.2.1"]), [200]);
    }
    assert!(site.sidecar.metric("sidegate_connections_dropped_total") >= 80.0);
    assert_eq!(visitors.each_mut().map(|visitor| visitor.get("/", &[]).status()), [200; 4]);
}

#[test]
fn a_banned_peer_that_is_dropped_before_its_handshake_is_counted_and_logged() {
    let (site, authority) = (Site::new(""), Authority::default());
    let (identity, log) = (authority.issue("shop.example"), site.control.path("access.log"));
    let flags = [
        "--tls-cert",
        &identity.cert,
        "--tls-key",
        &identity.key,
        "--access-log",
        log.to_str().unwrap(),
    ];
    let sidecar = Node::sidecar_with(&site.control.url(), &flags).ready();
    site.control.ok(&format!("ban add {FLOODER}"));
    for _ in 0..3 {
        curl(&format!("-k --interface {FLOODER} https://{}/", sidecar.address)).expect(35, "");
    }
    eventually("top has it", || site.control.json("top")["refusals"] == 3);
    assert!(site.control.ok("top").contains(FLOODER));
    let why = site.control.ok(&format!("why {FLOODER}"));
    assert!(why.split_whitespace().collect::<Vec<_>>().join(" ").contains("minute 3 3"), "{why}");
    let line = r#"] "-" 444 0 "-" "-" banned "blacklist" "-""#;
    eventually("the log has it", || fs::read_to_string(&log).unwrap().matches(line).count() == 3);
    assert!(fs::read_to_string(&log).unwrap().starts_with(FLOODER));
}

#[test]
fn an_address_has_half_of_a_lowered_bound_on_connections() {
    let site = Site::before(slow_page(), "bounds = { connections = 20 }");
    let mut flood = [(); 10].map(|()| Connection::from(FLOODER, site.sidecar.address));
    flood.iter_mut().for_each(|connection| _ = connection.write(request("GET", "/slow", &[], "")));
    eventually("all are in flight", || site.app.seen().len() == 10);
    assert_eq!(Connection::from(FLOODER, site.sidecar.address).get("/", &[]).status(), 503);
    assert_eq!(site.statuses(["192.0.2.1"]), [200]);
}

#[test]
fn an_answer_that_its_client_does_not_take_and_a_kept_upstream_connection_count_as_requests() {
    let site = Site::new("bounds = { requests_per_address = 4 }");
    let status = || Connection::from(FLOODER, site.sidecar.address).get("/", &[]).status();
    let mut deaf = Connection::from(FLOODER, site.sidecar.address);
    // Its settings give each stream a window of zero.
    deaf.write([PREFACE, b"\0\0\x06\x04\0\0\0\0\0\0\x04\0\0\0\0"].concat());
    [1, 3, 5, 7].into_iter().for_each(|stream| _ = deaf.write(get_frame(stream)));
    eventually("the upstream has answered all", || {
        site.sidecar.metric("sidegate_requests_total{decision=\"forwarded\"}") == 4.0
    });
    assert_eq!(status(), 429);
    drop(deaf);
    eventually("it has its share back", || status() == 200);

    let mut logins = [(); 4].map(|()| Connection::from(FLOODER, site.sidecar.address));
    let statuses =
        logins.each_mut().map(|login| login.get("/", &["Authorization: NTLM x"]).status());
    assert_eq!(statuses, [200, 200, 200, 429]);
}

#[test]
fn streams_that_are_reset_at_once_count_against_limits_and_reach_no_upstream() {
    let site = Site::new(&limit("rate = '5/h'"));
    let reset =
        |stream: u32| [&b"\0\0\x04\x03\0"[..], &stream.to_be_bytes(), b"\0\0\0\x08"].concat();
    let streams = (1..40).step_by(2).flat_map(|stream| [get_frame(stream), reset(stream)].concat());
    let mut connection = Connection::from(FLOODER, site.sidecar.address);
    connection.write([PREFACE, b"\0\0\0\x04\0\0\0\0\0", &Vec::from_iter(streams)].concat());
    eventually("the rest are limited", || {
        site.sidecar.metric("sidegate_requests_total{decision=\"limited\"}") == 15.0
    });
    assert_eq!(site.app.server.accepted(), 0);
}

#[test]
fn one_address_gets_only_some_of_the_wide_windows() {
    let site = Site::new("");
    let upload = |source| {
        open_streams(Connection::from(source, site.sidecar.address), 1, |_| {
            http::Request::post("http://a/")
        })
    };
    let _flood = [FLOODER; 40].map(upload);
    let _other = upload("127.0.0.8");
    eventually("all have reached the upstream", || site.app.server.accepted() == 41);
    assert_eq!(reached(&site.sidecar, "http2_uploads"), 40.0 - 32.0);
}

#[test]
fn a_ban_ends_a_request_that_is_connecting_and_an_upload_that_is_being_dropped() {
    // With its queue full, a listener leaves further connection attempts unanswered.
    let address = free_address();
    let deaf = bound(address).unwrap();
    deaf.listen(0).unwrap();
    let _filler = Connection::open(address);
    let route = format!(
        "routes = [{{ path = '/deaf', upstreams = ['{address}'], timeouts = {{ connect = '10m' }} }}]"
    );
    let site = Site::new(&route);
    let [mut connecting, mut uploading] =
        [(); 2].map(|()| Connection::from(FLOODER, site.sidecar.address));
    connecting.write(request("GET", "/deaf", &[], ""));
    assert_eq!(
        uploading.send(request("POST", "/raw", &["Content-Length: 1000000000"], "")).status(),
        200
    );
    site.control.ok(&format!("ban add {FLOODER}"));
    assert_eq!(connecting.send("").status(), 403);
    eventually("the upload is cut off", || uploading.0.get_mut().write_all(b"x").is_err());
}
