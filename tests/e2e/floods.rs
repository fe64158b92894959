//! One client, banned or not, cannot take a sidecar away from the others.

use std::{
    fs,
    sync::{Arc, RwLock},
};

use bytes::Bytes;
use sidegate_harness::{
    certificates::Authority,
    fleet::{Node, pair},
    grpc::RUNTIME,
    http::{Connection, request},
    process::{allow_many_files, wrapped},
    upstream::Upstream,
    wait::{eventually, throughout},
};

use crate::setup::{Site, curl, http2_over, reached};

const FLOODER: &str = "127.0.0.9";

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
    let site = Site::before(app, "timeouts = { send = '10m' }");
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
    throughout(1.0, "they stay open", || site.sidecar.metric("sidegate_connections") == 2.0);
    let before = site.sidecar.process.memory("VmRSS");
    let _rest = [(); CONNECTIONS].map(|()| stall());
    throughout(2.0, "each connection holds under 2 MB", || {
        (site.sidecar.process.memory("VmRSS") - before) / (CONNECTIONS as f64) < 2.0
    });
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
    let site = Site::new("bounds = { connections = 40 }");
    let mut visitors = [(); 4].map(|()| Connection::from("127.0.0.8", site.sidecar.address));
    assert_eq!(visitors.each_mut().map(|visitor| visitor.get("/", &[]).status()), [200; 4]);
    site.control.ok(&format!("ban add {FLOODER}"));
    let starts: [&[u8]; 4] = [
        b"",
        b"GET / HTTP/1.1\r\nA: ",
        b"GET / HTTP/1.1\r\nHost: a\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    ];
    let mut flood = Vec::new();
    for start in starts.iter().cycle().take(120) {
        let connection = flood.push_mut(Connection::from(FLOODER, site.sidecar.address));
        // The sidecar may have closed it already.
        let _ = std::io::Write::write_all(connection.0.get_mut(), start);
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
fn a_slow_page_is_not_tried_elsewhere_and_ejects_no_server() {
    let (apps, backup) = ([(); 3].map(|()| slow_page()), Upstream::named("backup"));
    let [a, b, c] = apps.each_ref().map(|app| app.address);
    let (_control, sidecar) = pair(&format!(
        "[services.shop]\nupstreams = ['{a}', '{b}', '{c}', {{ address = '{}', backup = true }}]\ntimeouts = {{ read = '1s' }}",
        backup.address
    ));
    let mut waiting = [(); 12].map(|()| sidecar.connect());
    for (number, connection) in waiting.iter_mut().enumerate() {
        connection.write(request(["GET", "POST"][number % 2], "/slow", &[], ""));
    }
    assert_eq!(waiting.map(|mut connection| connection.head().status()), [504; 12]);
    let deliveries = apps.iter().flat_map(Upstream::seen).filter(|seen| seen.target() == "/slow");
    assert_eq!(
        (deliveries.count(), sidecar.connect().get("/", &[]).text()),
        (12, "app".to_owned())
    );
    assert!(backup.seen().is_empty() && !sidecar.process.log().contains("passed over"));
}
