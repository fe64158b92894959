//! Upstreams that speak HTTP/2, and clients that ask for a version which an upstream does not speak.

use std::{net::SocketAddr, time::Duration};

use bytes::Bytes;
use sidegate_harness::{
    fleet::{Node, pair, shop},
    grpc::RUNTIME,
    http::request,
    process::free_address,
    upstream::Upstream,
    wait::eventually,
};
use tokio::{net::TcpListener, time::sleep};

use crate::setup::{Site, curl, http2_client, http2_over};

const CHATTER: usize = 150_000;

/// Reads each request to its end. Then `/cancel` is reset, `/slow` is answered after 2 s, `/hold` never ends,
/// `/chatter` sends many small frames, and the rest get 200.
fn serve(max_streams: u32) -> SocketAddr {
    let listener = RUNTIME.block_on(TcpListener::bind(free_address())).unwrap();
    let address = listener.local_addr().unwrap();
    let answer = async |request: http::Request<h2::RecvStream>,
                        mut reply: h2::server::SendResponse<Bytes>| {
        let (head, mut body) = request.into_parts();
        while let Some(Ok(data)) = body.data().await {
            let _ = body.flow_control().release_capacity(data.len());
        }
        match head.uri.path() {
            "/cancel" => return reply.send_reset(h2::Reason::CANCEL),
            "/slow" => sleep(Duration::from_secs(2)).await,
            _ => {}
        }
        let held = matches!(head.uri.path(), "/hold" | "/chatter");
        if let Ok(mut stream) = reply.send_response(http::Response::new(()), !held) {
            for _ in 0..if head.uri.path() == "/chatter" { CHATTER } else { 0 } {
                let _ = stream.send_data(Bytes::from("x"), false);
            }
            let _ = std::future::poll_fn(|cx| stream.poll_reset(cx)).await;
        }
    };
    RUNTIME.spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut builder = h2::server::Builder::new();
                let handshake = builder.max_concurrent_streams(max_streams).handshake(socket);
                let Ok(mut connection) = handshake.await else { return };
                while let Some(Ok((request, reply))) = connection.accept().await {
                    tokio::spawn(answer(request, reply));
                }
            });
        }
    });
    address
}

fn before(upstream: SocketAddr) -> (Node, Node) {
    pair(&shop(&[upstream], "protocol = 'http2'\ntimeouts = { read = '1s' }"))
}

fn grpc_call(sidecar: &Node, path: &str, status: &str) {
    let flags = "--http2-prior-knowledge -w %{http_code} -H content-type:application/grpc -X POST";
    curl(&format!("{flags} {}{path}", sidecar.url())).expect(0, status);
}

#[test]
fn a_grpc_stream_may_be_quiet_before_its_first_message() {
    let (_control, sidecar) = before(serve(100));
    grpc_call(&sidecar, "/slow", "200");
    grpc_call(&sidecar, "/slow -d message", "200");
    assert_eq!(sidecar.connect().send(request("POST", "/slow", &[], "x")).status(), 504);
}

#[test]
fn a_body_that_ends_in_an_empty_frame_leaves_the_upstream_its_whole_read_timeout() {
    let app = Upstream::new(|call| {
        std::thread::sleep(Duration::from_secs(2));
        call.answer(200, "")
    });
    let site = Site::before(app, "timeouts = { send = '1s' }");
    let post = async |with_length: bool| {
        let mut client = http2_client(&site).await;
        let mut head = http::Request::post(site.sidecar.url() + "/").body(()).unwrap();
        head.headers_mut().extend(with_length.then(|| (http::header::CONTENT_LENGTH, 1.into())));
        let (answer, mut body) = client.send_request(head, false).unwrap();
        body.send_data(Bytes::from("x"), false).unwrap();
        if with_length {
            eventually("the body has arrived", || !site.app.seen().is_empty());
        }
        body.send_data(Bytes::new(), true).unwrap();
        answer.await.unwrap().status()
    };
    assert_eq!([true, false].map(|with_length| RUNTIME.block_on(post(with_length))), [200, 200]);
}

#[test]
fn nothing_that_a_client_asks_for_gets_a_healthy_upstream_passed_over() {
    let ((_control, sidecar), http1) = (before(serve(100)), Site::new(""));
    let trailers = request("POST", "/", &["Transfer-Encoding: chunked"], "")
        + "1\r\na\r\n0\r\nConnection: close\r\n\r\n";
    for _ in 0..4 {
        assert_eq!(sidecar.connect().send(&trailers).status(), 200);
    }
    for _ in 0..4 {
        grpc_call(&sidecar, "/cancel", "502");
        let upgrade = ["Connection: upgrade", "Upgrade: websocket"];
        assert_eq!(sidecar.connect().get("/", &upgrade).status(), 502);
        grpc_call(&http1.sidecar, "/", "502");
    }
    for sidecar in [&sidecar, &http1.sidecar] {
        assert!(!sidecar.process.log().contains("passed over"), "{}", sidecar.process.log());
    }
}

#[test]
fn another_connection_is_opened_when_the_upstream_allows_no_more_streams() {
    let (control, sidecar) = pair(&shop(&[serve(1)], "protocol = 'http2'"));
    let held: Vec<_> = (0..6)
        .map(|_| {
            let mut connection = sidecar.connect();
            assert_eq!(connection.write(request("GET", "/hold", &[], "")).head().status(), 200);
            connection
        })
        .collect();
    eventually("all are in flight together", || {
        control.json("status")["upstreams"][0]["requests_in_flight"] == held.len()
    });
}

#[test]
fn many_small_frames_or_chunks_close_no_connection() {
    let (_control, sidecar) = pair(&shop(&[serve(100)], "protocol = 'http2'"));
    let chunks = "1\r\nx\r\n".repeat(100_000) + "0\r\n\r\n";
    assert_eq!(
        sidecar
            .connect()
            .send(request("POST", "/", &["Transfer-Encoding: chunked"], "") + &chunks)
            .status(),
        200
    );
    RUNTIME.block_on(async {
        let mut client = http2_over(sidecar.connect()).await;
        let (answer, mut body) =
            client.send_request(http::Request::post("http://a/").body(()).unwrap(), false).unwrap();
        (0..5000).for_each(|number| {
            body.send_data(Bytes::from("x".repeat(20)), number == 4999).unwrap()
        });
        assert_eq!(answer.await.unwrap().status(), 200);

        // Each answer waits unread behind a window that it has filled.
        let mut answers = Vec::new();
        for _ in 0..4 {
            let asked =
                client.send_request(http::Request::get("http://a/chatter").body(()).unwrap(), true);
            answers.push(asked.unwrap().0.await.unwrap().into_body());
        }
        for body in answers.iter_mut().rev() {
            let mut received = 0;
            while received < CHATTER {
                let length = body.data().await.unwrap().unwrap().len();
                body.flow_control().release_capacity(length).unwrap();
                received += length;
            }
        }
    });
    assert_eq!(sidecar.metric("sidegate_upstream_failures_total"), 0.0);
}
