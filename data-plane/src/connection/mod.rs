//! A client's connection, from accept to close. While it is idle it holds a socket and little else.

pub mod activity;
pub mod census;
mod http1;
mod http2;
mod proxy_protocol;
mod request_line;
mod socket;

use std::{
    cell::Cell,
    net::IpAddr,
    rc::Rc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::HeaderValue;
use sidegate_shared::{blacklist::Verdict, policy::Bounds};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;

use self::{
    activity::{Activity, Mode, PARK_AFTER},
    census::Counted,
    socket::Socket,
};
use crate::{
    metrics::Bound,
    request::download::Exchange,
    upstream::{dial, private::Private},
    worker::{Worker, accept::Load, outbox::Batched},
};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2";
const FULL: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\nContent-Length: 21\r\n\r\nToo many connections\n";

/// What requests know of their connection.
pub struct Client {
    pub worker: Rc<Worker>,
    /// The socket's peer, or the source that the PROXY protocol named.
    pub peer: IpAddr,
    pub peer_text: HeaderValue,
    /// Whether `peer` is the socket's own.
    pub direct: bool,
    pub tls: bool,
    pub activity: Activity,
    pub private: Rc<Private>,
    pub spoke_http10: Cell<bool>,
    /// Left here by a request that was upgraded.
    pub tunnel: Cell<Option<Box<Tunnel>>>,
}

pub struct Tunnel {
    pub upstream: dial::Socket,
    pub unread: Bytes,
    /// Keeps the request counted against its server, and subject to bans.
    pub _exchange: Exchange,
}

/// Keeps a connection busy from a request's header to the end of its answer.
pub struct Busy(Rc<Client>);

impl Client {
    fn begin(self: &Rc<Self>) -> Busy {
        self.activity.request_began();
        Busy(self.clone())
    }
}

impl std::ops::Deref for Busy {
    type Target = Rc<Client>;

    fn deref(&self) -> &Rc<Client> {
        &self.0
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.activity.request_ended();
    }
}

struct Connection {
    worker: Rc<Worker>,
    peer: IpAddr,
    direct: bool,
    tls: bool,
    private: Rc<Private>,
    _counted: Option<Counted>,
}

pub fn spawn(worker: &Rc<Worker>, socket: TcpStream, peer: IpAddr, tls: bool, load: Load) {
    let connection = Connection {
        worker: worker.clone(),
        peer,
        direct: true,
        tls,
        private: Rc::default(),
        _counted: None,
    };
    tokio::task::spawn_local(worker.alarms.clone().guard(Box::pin(connection.run(socket, load))));
}

impl Connection {
    /// The steps that need much memory are boxed, so that an idle connection does not pay for them.
    async fn run(mut self, socket: TcpStream, load: Load) -> Option<()> {
        let mut socket = Box::pin(self.open(socket, load)).await?;
        let mut unread = self.next_bytes(&mut socket, true).await?;
        while unread.len() < HTTP2_PREFACE.len() && HTTP2_PREFACE.starts_with(&unread) {
            unread = [unread, self.next_bytes(&mut socket, true).await?].concat().into();
        }
        if unread.starts_with(HTTP2_PREFACE) {
            Box::pin(http2::serve(self.client(Mode::Http2)?, socket, unread, self.bounds())).await;
            return None;
        }
        'serving: loop {
            let header_size = self.bounds().header_size.0 as usize;
            (socket, unread) =
                Box::pin(http1::serve(self.client(Mode::Http1)?, socket, unread, header_size))
                    .await?;
            // A few blank lines are no request, and more must not keep the connection open.
            for _ in 0..3 {
                if !request_line::skip_blank_lines(&unread).is_empty() {
                    break;
                }
                let Some(bytes) = self.next_bytes(&mut socket, false).await else { break 'serving };
                unread = bytes;
            }
        }
        socket.close();
        None
    }

    fn bounds(&self) -> Bounds {
        self.worker.with_snapshot(|snapshot| {
            snapshot.map(|snapshot| snapshot.policy.service.bounds.clone()).unwrap_or_default()
        })
    }

    fn client(&self, mode: Mode) -> Option<Rc<Client>> {
        Some(Rc::new(Client {
            worker: self.worker.clone(),
            peer: self.peer,
            peer_text: self.peer.to_string().try_into().ok()?,
            direct: self.direct,
            tls: self.tls,
            activity: Activity::new(self.worker.alarms.add(None), &self.bounds(), mode),
            private: self.private.clone(),
            spoke_http10: Cell::new(false),
            tunnel: Cell::new(None),
        }))
    }

    /// PROXY protocol, bans, bounds on connections, then TLS: the cheapest refusal comes first.
    async fn open(&mut self, mut socket: TcpStream, load: Load) -> Option<Socket> {
        let (worker, bounds) = (self.worker.clone(), self.bounds());
        let (census, metrics) = (&worker.sidecar.census, &worker.sidecar.metrics);
        let fullness = census.fullness(&bounds);
        if fullness > 90 {
            worker.dismiss.notify_one();
        }
        let announces = worker.with_snapshot(|snapshot| {
            snapshot.is_some_and(|snapshot| {
                snapshot.policy.service.proxy_protocol && snapshot.policy.service.trusts(self.peer)
            })
        });
        if announces && fullness <= 100 {
            self.peer =
                timeout(bounds.header_timeout.0, proxy_protocol::source(&mut socket, self.peer))
                    .await
                    .ok()??;
            self.direct = false;
        }
        let (exempt, dropped) = worker.with_snapshot(|snapshot| match snapshot {
            Some(snapshot) if !snapshot.policy.service.trusts(self.peer) => {
                let verdict =
                    snapshot.bans.blacklist.verdict(self.peer, || worker.sidecar.clock.now_ms());
                (
                    verdict == Verdict::Allowed,
                    verdict == Verdict::Banned && (self.tls || snapshot.policy.ban_answer.closes()),
                )
            }
            _ => (true, false),
        });
        if dropped {
            metrics.connections_dropped.inc();
            return None;
        }
        let socket = Batched::new(socket, Some(load));
        self._counted = if exempt { None } else { census.count(self.peer, &bounds) };
        if fullness > 100 || !(exempt || self._counted.is_some()) {
            metrics.bound_reached(if fullness > 100 {
                Bound::Connections
            } else {
                Bound::ConnectionsPerAddress
            });
            if !self.tls {
                Socket::Plain(socket).close_after(FULL, Duration::from_millis(100)).await;
            }
            return None;
        }
        match worker.sidecar.certificates.as_ref().filter(|_| self.tls) {
            Some(certificates) => {
                let handshake = Box::pin(TlsAcceptor::from(certificates.config()).accept(socket));
                Some(Socket::Tls(Box::new(
                    timeout(bounds.header_timeout.0, handshake).await.ok()?.ok()?,
                )))
            }
            None => Some(Socket::Plain(socket)),
        }
    }

    /// Waits for the start of a request. `None` means that the connection is to close.
    async fn next_bytes(&self, socket: &mut Socket, first: bool) -> Option<Bytes> {
        let patience = if first {
            self.bounds().header_timeout.0
        } else {
            self.bounds().idle_timeout.0.saturating_sub(PARK_AFTER)
        };
        let dismissed = async {
            let since = Instant::now();
            if !self.worker.sidecar.stages.closed.is_cancelled() {
                self.worker.dismiss.notified().await;
            }
            // A client that has only just connected is about to send.
            if first { PARK_AFTER.saturating_sub(since.elapsed()) } else { Duration::ZERO }
        };
        let last_chance = tokio::select! {
            biased;
            bytes = socket.read_some() => return Some(bytes).filter(|bytes| !bytes.is_empty()),
            outcome = timeout(patience, dismissed) => outcome.ok()?,
        };
        timeout(last_chance, socket.read_some()).await.ok().filter(|bytes| !bytes.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_connection_holds_a_small_future() {
        fn size_of_future<F>(_: impl Fn(Connection, TcpStream, Load) -> F) -> usize {
            size_of::<F>()
        }
        let size = size_of_future(Connection::run);
        assert!(size <= 1024, "{size} bytes");
    }
}
