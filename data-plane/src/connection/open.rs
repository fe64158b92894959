//! From an accepted socket to its first bytes of HTTP. The cheapest refusal comes first.

use std::{
    future::poll_fn,
    rc::Rc,
    task::{Poll, ready},
    time::{Duration, Instant},
};

use sidegate_shared::blacklist::Verdict;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::{
    Accepted, Connection,
    linger::{LINGER, linger},
    proxy_protocol,
};
use crate::{
    census::Crowding,
    decide::{
        client_address::Peer,
        refusal::{Page, Refusal},
    },
    exchange::{Client, finish_unread},
    report::metrics::Bound,
    transport::{Socket, Stream, Tcp, Timer},
    worker::{
        Worker,
        tasks::{Doing, Task},
    },
};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// No HTTP/1 request starts like this.
const HTTP2_HINT: &[u8] = b"PRI * HTTP/2";
/// Empty settings, which must come first, and a GOAWAY for a protocol error.
const WRONG_PREFACE: &[u8] = b"\0\0\0\x04\0\0\0\0\0\0\0\x08\x07\0\0\0\0\0\0\0\0\0\0\0\0\x01";
const FULL: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\nContent-Length: 21\r\n\r\nToo many connections\n";

pub enum Opened {
    Http1(Connection, Stream),
    Http2(Connection, Stream),
}

/// The PROXY protocol, bans, bounds on connections, TLS, and then the version of HTTP.
pub async fn open(
    worker: &Rc<Worker>,
    Accepted { socket, address, is_tls }: Accepted,
    task: &Task,
) -> Option<Opened> {
    let sidecar = &worker.sidecar;
    let bounds = worker.bounds();
    let crowding = sidecar.census.crowding(&bounds);
    if crowding >= Crowding::Banned {
        sidecar.review.send_replace(());
    }
    let trusts = |address| worker.with_snapshot(|snapshot| snapshot.policy.service.trusts(address));
    let announces = worker.with_snapshot(|snapshot| snapshot.policy.service.proxy_protocol);
    let mut socket = tokio::net::TcpStream::from_std(socket).ok()?;
    let mut peer = Peer { address, is_direct: true };
    if announces == Some(true) && trusts(address) == Some(true) && crowding < Crowding::Newcomers {
        let reading =
            Box::pin(timeout(bounds.header_timeout.0, proxy_protocol::source(&mut socket)));
        if let Some(address) = reading.await.ok()?.ok()? {
            peer = Peer { address, is_direct: false };
        }
    }

    let socket = Tcp::new(socket);

    let verdict = (trusts(peer.address) == Some(false)).then(|| worker.verdict(peer.address));
    let closes =
        || worker.with_snapshot(|snapshot| snapshot.policy.rules.ban_page.status.is_none());
    if verdict == Some(Verdict::Banned)
        && (is_tls || crowding >= Crowding::Banned || closes() == Some(true))
    {
        sidecar.metrics.connections_dropped.inc();
        let unanswered = Page { status: None, content_type: None, body: Default::default() };
        finish_unread(worker, peer.address, Refusal::Banned(&unanswered));
        return None;
    }
    if verdict.is_some() {
        task.set_peer(peer.address);
    }

    let has_share = verdict.is_some_and(|verdict| verdict != Verdict::Allowed);
    let is_counted = has_share && sidecar.census.connection_opened(peer.address, &bounds);
    let client = Client::new(worker.clone(), peer, is_tls, is_counted);
    let mut connection = Connection { client, timer: Timer::default() };
    if crowding == Crowding::Newcomers || has_share != is_counted {
        let bound = if crowding == Crowding::Newcomers {
            Bound::Connections
        } else {
            Bound::ConnectionsPerAddress
        };
        sidecar.metrics.bound_reached(bound);
        if !is_tls {
            let stream = Stream::new(Socket::Tcp(socket));
            Box::pin(close_with(connection, stream, FULL, Duration::from_millis(100))).await;
        }
        return None;
    }

    let (socket, chose_http2) = match sidecar.certificates.as_ref().filter(|_| is_tls) {
        Some(certificates) => {
            let acceptor = TlsAcceptor::from(certificates.config());
            let socket = Box::pin(timeout(bounds.header_timeout.0, acceptor.accept(socket)))
                .await
                .ok()?
                .ok()?;
            let chose_http2 = socket.get_ref().1.alpn_protocol() == Some(b"h2");
            (Socket::Tls(Box::new(socket.into())), chose_http2)
        }
        None => (Socket::Tcp(socket), false),
    };

    let mut stream = Stream::new(socket);
    let started = Instant::now();
    task.begin(Doing::Idle(started));
    let first_bytes = poll_fn(|cx| {
        while stream.input().len() < HTTP2_PREFACE.len()
            && HTTP2_PREFACE.starts_with(stream.input())
        {
            match stream.poll_fill_some(cx) {
                Poll::Ready(Ok(1..)) => {}
                Poll::Ready(_) => return Poll::Ready(None),
                Poll::Pending => {
                    ready!(connection.timer.poll_until(cx, started + bounds.header_timeout.0));
                    return Poll::Ready(None);
                }
            }
        }
        Poll::Ready(Some(()))
    });
    first_bytes.await?;
    if stream.input().starts_with(HTTP2_PREFACE) {
        Some(Opened::Http2(connection, stream))
    } else if chose_http2 || stream.input().starts_with(HTTP2_HINT) {
        Box::pin(close_with(connection, stream, WRONG_PREFACE, LINGER)).await;
        None
    } else {
        Some(Opened::Http1(connection, stream))
    }
}

async fn close_with(
    mut connection: Connection,
    mut stream: Stream,
    last_words: &[u8],
    patience: Duration,
) {
    stream.output().extend_from_slice(last_words);
    linger(&mut connection.timer, patience, patience, |cx| stream.poll_close(cx)).await;
}
