//! Hands what we accepted and wrote out to hyper and to real nginx, with another message behind it.
//! They may refuse it, but if they take it, they must find the same body and the same end.

use std::{
    convert::Infallible,
    io::{BufReader, Write},
    sync::Arc,
};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use sidegate_harness::{
    grpc::RUNTIME,
    http::{Connection, Message as Seen, request},
    nginx::Nginx,
    process::free_address,
    upstream::{Server, Upstream},
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use super::{
    messages::messages,
    reader::{Kind, Message, read},
};

const NEXT_REQUEST: &[u8] = b"GET /next HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n";
const NEXT_ANSWER: &[u8] = b"HTTP/1.1 299 Next\r\nContent-Length: 4\r\n\r\nnext";

/// The start and the body of each message that a reader found.
type Found = Vec<(Vec<u8>, Vec<u8>)>;

/// `witness` returns nothing if it refuses the message.
fn compare(kind: Kind, next: &Found, mut witness: impl FnMut(&[u8]) -> Found) {
    let accepted = messages(kind, 3, 3000).filter_map(|input| read(kind, [&input[..]]).ok());
    // These are no final answers.
    let accepted: Vec<_> = accepted
        .filter(|message| kind == Kind::Request || !message.start.starts_with(b"1"))
        .collect();
    let mut agreed = 0;
    for Message { start, body, written, .. } in &accepted {
        let found = witness(written);
        let expected = [&[(start.clone(), body.clone())], &next[..]].concat();
        assert!(
            found.is_empty() || found == expected,
            "{} was read as {found:?}",
            written.escape_ascii()
        );
        agreed += usize::from(!found.is_empty());
    }
    assert!(
        agreed > 1000 && agreed * 10 > accepted.len() * 9,
        "it took {agreed} of {}",
        accepted.len()
    );
}

fn next_request() -> Found {
    vec![(b"GET /next".into(), Vec::new())]
}

/// It passes each request on with its own idea of the body's length.
fn nginx_before(upstream: std::net::SocketAddr) -> (Nginx, std::net::SocketAddr) {
    let address = free_address();
    let config = format!(
        "server {{ listen {address}; location / {{ proxy_http_version 1.1; proxy_pass http://{upstream}; }} }}"
    );
    (Nginx::start(address, &config), address)
}

#[test]
fn nginx_frames_our_requests_as_we_do() {
    let found = Arc::new(Mutex::new(Found::new()));
    let record = found.clone();
    let app = Upstream::new(move |call| {
        let start = call.request.first_line.trim_suffix(" HTTP/1.1").chars().map(|byte| byte as u8);
        record.lock().push((start.collect(), call.request.body.clone()));
        call.answer(200, "")
    });
    let (_nginx, address) = nginx_before(app.address);
    compare(Kind::Request, &next_request(), |written| {
        assert!(Connection::open(address).write([written, NEXT_REQUEST].concat()).is_closed());
        std::mem::take(&mut found.lock())
    });
}

#[test]
fn nginx_frames_our_answers_as_we_do() {
    let answer = Arc::new(Mutex::new(Vec::new()));
    let served = answer.clone();
    let app = Server::start(free_address(), move |mut socket| {
        Seen::read_head(&mut BufReader::new(socket)).unwrap();
        socket.write_all(&served.lock()).unwrap();
    });
    let (_nginx, address) = nginx_before(app.address);
    compare(Kind::Answer, &Found::new(), |written| {
        *answer.lock() = [written, NEXT_ANSWER].concat();
        let seen = Connection::open(address).try_send(request("GET", "/", &[], ""));
        let passed = seen.into_iter().filter(|seen| seen.status() != 502);
        passed.map(|seen| (seen.target().into(), seen.body)).collect()
    });
}

#[test]
fn hyper_frames_our_requests_as_we_do() {
    let serve = async |written: &[u8]| {
        let (mut client, server) = duplex(1 << 16);
        client.write_all(&[written, NEXT_REQUEST].concat()).await.unwrap();
        let found = Mutex::new(Found::new());
        let record = service_fn(async |request: Request<Incoming>| {
            let start = format!("{} {}", request.method(), request.uri());
            let body = request.collect().await.unwrap().to_bytes();
            found.lock().push((start.into(), body.into()));
            Ok::<_, Infallible>(Response::new(Empty::<Bytes>::new()))
        });
        let _ = hyper::server::conn::http1::Builder::new()
            .serve_connection(TokioIo::new(server), record)
            .await;
        found.into_inner()
    };
    compare(Kind::Request, &next_request(), |written| RUNTIME.block_on(serve(written)));
}

#[test]
fn hyper_frames_our_answers_as_we_do() {
    let fetch = async |written: &[u8]| {
        let (client, mut server) = duplex(1 << 16);
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(client)).await.unwrap();
        tokio::spawn(connection);
        let mut found = Found::new();
        // The second answer is read only if the first ended exactly where we said.
        for answer in [written, NEXT_ANSWER] {
            sender.ready().await.unwrap();
            let asked = sender.send_request(Request::new(Empty::<Bytes>::new()));
            assert!(server.read(&mut [0; 100]).await.unwrap() > 0);
            server.write_all(answer).await.unwrap();
            let Ok(response) = asked.await else { break };
            let status = response.status().as_str().into();
            found.push((status, response.collect().await.unwrap().to_bytes().into()));
        }
        found
    };
    compare(Kind::Answer, &vec![(b"299".into(), b"next".into())], |written| {
        RUNTIME.block_on(fetch(written))
    });
}
