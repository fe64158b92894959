//! HTTP/2, gRPC, WebSocket, event streams, TLS and Unix sockets, with real clients and servers.

use std::{fs, io::BufRead, net::TcpStream, process::Command};

use sidegate_harness::{
    certificates::Authority,
    fleet::{ADMIN_TOKEN, Node, Outcome, control, pair, run, shop},
    grpc::{self, RUNTIME},
    http::{self, Connection, request},
    nginx::Nginx,
    process::{free_address, output},
    upstream::{Server, Upstream},
    wait::{eventually, throughout},
};
use tungstenite::Message;

use crate::setup::{Site, curl, http2_client, meanwhile};

#[test]
fn cookies_that_an_http2_client_splits_are_joined() {
    let site = Site::new("");
    let upload = tempfile::NamedTempFile::new().unwrap();
    fs::write(&upload, "x".repeat(1 << 20)).unwrap();
    let url = format!("{}/a?b", site.sidecar.url());
    assert_eq!(
        output(
            Command::new("nghttp")
                .args(["-H", "cookie: a=1", "-H", "cookie: b=2", &url, "-d"])
                .arg(upload.path())
        ),
        "app"
    );
    let seen = site.app.last();
    assert_eq!(
        (seen.all("cookie"), seen.first_line.as_str(), seen.body.len()),
        (vec!["a=1; b=2"], "POST /a?b HTTP/1.1", 1 << 20)
    );
    assert_eq!(seen.header("host"), Some(site.sidecar.address.to_string().as_str()));
}

#[test]
fn grpc_passes_with_streams_trailers_and_trailers_only_errors() {
    // A control plane makes a real gRPC upstream that has every kind of call.
    let backend = control(&shop(&[free_address()], ""));
    let (_control, front) = pair(&shop(&[backend.address], "timeouts = { read = \"2s\" }"));
    let follower = Node::sidecar_with(&front.url(), &[]).ready();
    let targets = grpc::addresses(0..50_000);
    assert_eq!(
        grpc::replace_list(&mut grpc::admin(&front.url(), ADMIN_TOKEN), "feed", &targets)
            .unwrap()
            .enforcement
            .unwrap()
            .enforced,
        1
    );
    assert_eq!(run(&front.url(), "ban export").expect(0, "").lines().count(), 50_000);
    assert_eq!(follower.status_for(&targets[0]), 403);
    let error = RUNTIME
        .block_on(grpc::admin(&front.url(), "wrong").add_bans(grpc::ban_request("192.0.2.1")))
        .unwrap_err();
    assert_eq!(
        (error.code(), error.message()),
        (tonic::Code::Unauthenticated, "the control plane does not know this token")
    );
    throughout(3.0, "the two-way stream outlasts the read timeout", || {
        follower.process.log().matches("following").count() == 1
    });
}

#[test]
fn a_websocket_passes_and_is_closed_when_its_address_is_banned() {
    let app = Server::start(free_address(), |socket| {
        let Ok(mut websocket) = tungstenite::accept(socket) else { return };
        let mut next = Ok(Message::text("welcome"));
        while let Ok(message) = next {
            next = websocket.send(message).and_then(|()| websocket.read());
        }
    });
    let (control, sidecar) = pair(&shop(&[app.address], "timeouts = { read = \"1s\" }"));
    let open = |source| {
        let socket: TcpStream = Connection::from(source, sidecar.address).0.into_inner();
        let (mut websocket, _) = tungstenite::client("ws://shop.example/chat", socket).unwrap();
        assert_eq!(websocket.read().unwrap(), Message::text("welcome"));
        websocket
    };
    let (mut banned, mut other) = (open("127.0.0.9"), open("127.0.0.8"));
    throughout(1.5, "quiet tunnels outlast the read timeout", || {
        sidecar.metric("sidegate_connections") == 2.0
    });
    control.ok("ban add 127.0.0.9");
    assert!(banned.read().is_err_and(|error| !error.to_string().contains("temporarily")));
    let message = Message::binary(vec![7; 100_000]);
    other.send(message.clone()).unwrap();
    assert_eq!(
        (other.read().unwrap(), sidecar.metric("sidegate_streams_ended_total")),
        (message, 1.0)
    );
}

fn streaming_app() -> Upstream {
    Upstream::new(|call| match call.request.target() {
        "/events" => call
            .write("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: first\n\n")
            .and_then(|()| call.hang()),
        "/download" => {
            call.write("HTTP/1.1 200 OK\r\n\r\n")?;
            (0..4096).try_for_each(|_| call.write([0; 1 << 16]))?;
            call.hang()
        }
        _ => call.answer(200, "ok"),
    })
}

#[test]
fn event_streams_and_downloads_flow_at_once_and_end_when_their_address_is_banned() {
    let site = Site::before(streaming_app(), "timeouts = { read = \"1s\" }");
    let [mut events, mut download] = ["/events", "/download"].map(|path| {
        let mut connection = site.sidecar.connect();
        assert_eq!(
            connection
                .write(request("GET", path, &["X-Forwarded-For: 192.0.2.1"], ""))
                .head()
                .status(),
            200
        );
        connection
    });
    assert_eq!((&mut events.0).lines().nth(1).unwrap().unwrap(), "data: first");
    throughout(1.5, "neither a quiet stream nor a slow reader times out", || {
        site.sidecar.metric("sidegate_connections") == 2.0
    });
    site.control.ok("ban add 192.0.2.1");
    eventually("both are ended", || site.sidecar.metric("sidegate_streams_ended_total") == 2.0);
    assert!(events.is_closed() && download.is_closed());
}

async fn ask(
    sender: h2::client::SendRequest<bytes::Bytes>,
    request: ::http::Request<()>,
) -> ::http::Response<h2::RecvStream> {
    sender.ready().await.unwrap().send_request(request, true).unwrap().0.await.unwrap()
}

#[test]
fn a_ban_ends_only_its_own_stream_of_a_shared_http2_connection() {
    let site = Site::before(streaming_app(), "");
    RUNTIME.block_on(async {
        let sender = http2_client(&site).await;
        let get = async |path: &str, client: &str| {
            let request = ::http::Request::get(format!("http://shop.example{path}"))
                .header("x-forwarded-for", client)
                .body(())
                .unwrap();
            ask(sender.clone(), request).await
        };
        // The download's window is never opened, so nothing polls its body.
        let (mut stalled, mut events) = (
            get("/download", "192.0.2.1").await.into_body(),
            get("/events", "192.0.2.2").await.into_body(),
        );
        site.control.ok("ban add 192.0.2.1");
        while stalled.data().await.unwrap().is_ok() {}
        assert_eq!(events.data().await.unwrap().unwrap(), "data: first\n\n");
        assert_eq!(
            [get("/", "192.0.2.1").await.status(), get("/", "192.0.2.2").await.status()],
            [403, 200]
        );
    });
}

#[test]
fn tls_serves_both_versions_by_name_and_drops_a_banned_peer_before_the_handshake() {
    let (site, authority, plain) = (Site::new(""), Authority::default(), free_address());
    let (shop, blog) = (authority.issue("shop.example"), authority.issue("blog.example"));
    let flags = [
        "--tls-cert",
        &shop.cert,
        "--tls-key",
        &shop.key,
        "--tls-cert",
        &blog.cert,
        "--tls-key",
        &blog.key,
        "--plain-listen",
        &plain.to_string(),
    ];
    let sidecar = Node::sidecar_with(&site.control.url(), &flags).ready();
    let fetch = |host: &str, more: &str| {
        curl(&format!(
            "--cacert {} --connect-to ::{} -w %{{http_version}} {more} https://{host}/",
            authority.cert, sidecar.address
        ))
    };
    fetch("shop.example", "--http1.1").expect(0, "app1.1");
    fetch("blog.example", "--http2 --tls-max 1.2").expect(0, "app2");
    assert_eq!(
        [site.app.last().header("x-forwarded-proto"), site.app.last().header("host")],
        [Some("https"), Some("blog.example")]
    );
    assert_eq!(
        (http::get(plain, "/").status(), site.app.last().header("x-forwarded-proto")),
        (200, Some("http"))
    );

    site.control.ok("ban add 127.0.0.9");
    fetch("shop.example", "--interface 127.0.0.9").expect(35, "");
    assert_eq!(sidecar.metric("sidegate_connections_dropped_total"), 1.0);
}

#[test]
fn a_tls_session_is_resumed_however_many_clients_came_between() {
    let (site, authority) = (Site::new(""), Authority::default());
    let identity = authority.issue("shop.example");
    let flags = ["--tls-cert", &identity.cert, "--tls-key", &identity.key];
    let sidecar = Node::sidecar_with(&site.control.url(), &flags).ready();
    let visit = |flag: &str| {
        let mut client = Command::new("openssl");
        client.args(["s_client", "-tls1_2", "-connect", &sidecar.address.to_string(), flag]);
        output(client.arg(sidecar.path("session")))
    };
    visit("-sess_out");
    let crowd =
        ["--h1", "-n", "300", "-H", "connection: close", &format!("https://{}", sidecar.address)];
    Outcome::of(Command::new("h2load").args(crowd)).expect(0, "300 2xx");
    assert!(visit("-sess_in").contains("Reused,"));
}

#[test]
fn a_new_certificate_is_picked_up_and_no_request_fails() {
    let (site, authority) = (Site::new(""), Authority::default());
    let (live, renewed) = (authority.issue("old.example"), authority.issue("new.example"));
    let sidecar = Node::sidecar_with(
        &site.control.url(),
        &["--tls-cert", &live.cert, "--tls-key", &live.key],
    )
    .ready();
    let fetch = || {
        curl(&format!("-v --cacert {} https://{}/", authority.cert, sidecar.address))
            .expect(0, " 200")
    };
    meanwhile(
        2,
        || || drop(fetch()),
        || {
            fs::copy(&renewed.cert, &live.cert).unwrap();
            site.control.await_status("the last good certificate stays");
            assert!(fetch().contains("CN=old.example"));
            fs::copy(&renewed.key, &live.key).unwrap();
            eventually("the new one is served", || fetch().contains("CN=new.example"));
        },
    );
}

#[test]
fn upstreams_are_reached_over_verified_tls_http2_and_unix_sockets() {
    let (authority, stranger, folder) =
        (Authority::default(), Authority::default(), tempfile::tempdir().unwrap());
    let (identity, tls, cleartext, unix) = (
        authority.issue("app.example"),
        free_address(),
        free_address(),
        folder.path().join("app.sock"),
    );
    let _nginx = Nginx::start(
        tls,
        &format!(
            "server {{ listen {tls} ssl http2; listen {cleartext} http2; listen unix:{}; keepalive_requests 5;
               ssl_certificate {}; ssl_certificate_key {}; return 200 '$server_protocol $scheme $host$request_uri'; }}",
            unix.display(),
            identity.cert,
            identity.key
        ),
    );
    let route = |path: &str, upstream: &str, more: &str| {
        format!(
            "[[services.shop.routes]]\npath = \"/{path}\"\nupstreams = [\"{upstream}\"]\n{more}\n"
        )
    };
    let (https, trust) = (format!("https://{tls}"), |ca: &str, name: &str| {
        format!("upstream_tls = {{ ca_file = {ca:?}, server_name = {name:?} }}")
    });
    let routes = [
        route("tls", &https, &trust(&authority.cert, "app.example")),
        route(
            "h2",
            &https,
            &(trust(&authority.cert, "app.example") + "\nprotocol = \"http2\"\nhealth = {}"),
        ),
        route("h2c", &cleartext.to_string(), "protocol = \"http2\""),
        route("unix", &format!("unix:{}", unix.display()), ""),
        route("wrong-name", &https, &trust(&authority.cert, "other.example")),
        route("wrong-authority", &https, &trust(&stranger.cert, "app.example")),
    ];
    let site = Site::new(&routes.concat());
    for (path, seen) in [
        ("/tls", "HTTP/1.1 https"),
        ("/h2", "HTTP/2.0 https"),
        ("/h2c", "HTTP/2.0 http"),
        ("/unix", "HTTP/1.1 http"),
    ] {
        assert_eq!(
            http::get(site.sidecar.address, path).text(),
            format!("{seen} shop.example{path}")
        );
    }
    assert_eq!(
        ["/wrong-name", "/wrong-authority"]
            .map(|path| http::get(site.sidecar.address, path).status()),
        [502, 502]
    );

    // nginx retires each connection after five requests, while others are under way on it.
    let mut load = Command::new("h2load");
    Outcome::of(load.args([
        "-n",
        "400",
        "-c",
        "2",
        "-m",
        "2",
        "-H",
        ":method: POST",
        &format!("{}/h2c", site.sidecar.url()),
    ]))
    .expect(0, "400 2xx");
}

#[test]
fn a_ban_ends_a_two_way_grpc_stream_in_both_directions() {
    let backend = control(&shop(&[free_address()], ""));
    let (control, front) = pair(&shop(&[backend.address], ""));
    let follower = Node::sidecar_with(&front.url(), &[]).ready();
    control.ok("ban add 127.0.0.1 --force");
    backend.await_status("not connected");
    assert_eq!(follower.metric("sidegate_control_connected"), 0.0);
}

#[test]
fn a_slow_http2_download_is_finished_before_the_sidecar_stops() {
    let mut site = Site::before(Upstream::new(|call| call.answer(200, &"x".repeat(100_000))), "");
    RUNTIME.block_on(async {
        let sender = http2_client(&site).await;
        let request = ::http::Request::get("http://shop.example/").body(()).unwrap();
        let mut body = ask(sender, request).await.into_body();
        site.sidecar.process.signal(sidegate_harness::process::Signal::TERM);
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        let mut received = 0;
        while let Some(chunk) = body.data().await.transpose().unwrap() {
            received += chunk.len();
            body.flow_control().release_capacity(chunk.len()).unwrap();
        }
        assert_eq!(received, 100_000);
    });
    assert!(site.sidecar.process.exit_status().success());
}
