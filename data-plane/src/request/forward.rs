//! Sends a request to an upstream, and to the next one when that is safe.

use std::{
    future::poll_fn,
    io,
    net::IpAddr,
    pin::pin,
    rc::Rc,
    task::Poll,
    time::{Duration, Instant},
};

use http::{Method, Request, Response, StatusCode, Version, header, request::Parts};
use hyper::body::{Body, Incoming};
use rustix::io::Errno;
use sidegate_shared::policy::Protocol;
use smallvec::SmallVec;

use super::{
    download::{Content, Download, Exchange},
    draft::Draft,
    headers,
    refusal::Refusal,
    upload::{Pauses, Upload, UploadBody},
};
use crate::{
    access_log::Line,
    connection::{Client, Tunnel},
    metrics::Bound,
    sessions::{Guest, Misplaced},
    upstream::{
        balance::Pool,
        connections::{Channel, Lease},
        server::Server,
    },
    worker::{Routing, alarms::Alarm},
};

/// A request that takes servers down must not be offered to all of them.
const MAX_DELIVERIES: u32 = 3;

pub struct Forward<'a> {
    client: &'a Rc<Client>,
    address: IpAddr,
    routing: &'a Routing,
    pool: &'a Pool,
    head: Draft,
    upload: Option<Rc<Upload>>,
    alarm: Rc<Alarm>,
    started: Instant,
    grpc: bool,
    upgrading: bool,
    http2: bool,
    /// Whether delivering it twice does no harm.
    repeatable: bool,
}

enum Failure {
    Connect(io::Error),
    /// The server did not get the request, or promises that it did nothing with it.
    Unsent,
    Broken(String),
    TimedOut,
    Client(Refusal),
    Session(Misplaced),
}

impl<'a> Forward<'a> {
    pub fn new(
        client: &'a Rc<Client>,
        address: IpAddr,
        routing: &'a Routing,
        pool: usize,
        head: Parts,
        body: Incoming,
        started: Instant,
    ) -> Self {
        let (pool, bounds) = (&routing.policy.pools[pool], &routing.policy.service.bounds);
        let grpc = head.version == Version::HTTP_2
            && headers::content_type_starts(&head.headers, "application/grpc")
            && !headers::content_type_starts(&head.headers, "application/grpc-web");
        let upgrading = head.headers.contains_key(header::UPGRADE);
        let http2 = !upgrading
            && (pool.protocol == Protocol::Http2 || (pool.protocol == Protocol::Auto && grpc));
        let repeatable = matches!(
            head.method,
            Method::GET
                | Method::HEAD
                | Method::OPTIONS
                | Method::TRACE
                | Method::PUT
                | Method::DELETE
        );
        let alarm = Rc::new(client.worker.alarms.add(Some(address)));
        let upload = (!body.is_end_stream()).then(|| {
            let pause = if grpc { bounds.idle_timeout } else { bounds.client_timeout };
            let pauses =
                Pauses { client: pause.0, send: pool.timeouts.send, read: pool.timeouts.read };
            Upload::new(
                body,
                client.clone(),
                alarm.clone(),
                pauses,
                bounds.body_size.map(|size| size.0),
                repeatable || http2,
            )
        });
        Self {
            client,
            address,
            routing,
            pool,
            head: Draft::new(head),
            upload,
            alarm,
            started,
            grpc,
            upgrading,
            http2,
            repeatable,
        }
    }

    /// Returns the answer, and the server that gave it if that is one that holds sessions.
    pub async fn send(
        &mut self,
        mut guest: Option<&mut Guest<'_>>,
        mut line: Option<&mut Line>,
    ) -> Result<(Response<Content>, Option<&'a Server>), Refusal> {
        // From here on a ban ends this task, even while it is connecting.
        let _ = poll_fn(|cx| Poll::Ready(self.alarm.poll(cx))).await;
        let (mut tried, mut deliveries, mut refusal) =
            (SmallVec::<[usize; 4]>::new(), 0, Refusal::NoUpstream);
        while let Some(member) = guest
            .as_ref()
            .and_then(|guest| guest.own_server(self.pool, &tried))
            .or_else(|| self.pool.pick(self.address, &tried))
        {
            tried.push(member.index);
            let (server, lease) =
                (&member.server, Lease::new(self.routing.connections[member.index].clone()));
            server.chosen();
            if let Some(line) = &mut line {
                line.entry.upstream = Some(server.clone());
            }
            let failure = match self.try_server(&lease, guest.as_deref_mut(), &tried).await {
                Ok((channel, response)) => {
                    server.answered();
                    self.client
                        .worker
                        .counts
                        .upstream_answered(response.status(), self.started.elapsed());
                    return Ok((
                        self.relay(lease, channel, response)?,
                        self.pool.holds_sessions.then_some(server),
                    ));
                }
                Err(failure) => failure,
            };
            let metrics = &self.client.worker.sidecar.metrics;
            let delivered = matches!(failure, Failure::Broken(_) | Failure::TimedOut);
            refusal = match &failure {
                _ if !delivered && matches!(refusal, Refusal::HandoverFailed) => refusal,
                Failure::Connect(error) if error.kind() == io::ErrorKind::TimedOut => {
                    Refusal::UpstreamTimedOut
                }
                Failure::TimedOut => Refusal::UpstreamTimedOut,
                Failure::Session(_) => Refusal::HandoverFailed,
                _ => Refusal::UpstreamFailed,
            };
            match failure {
                Failure::Client(refusal) | Failure::Session(Misplaced::Refused(refusal)) => {
                    return Err(refusal);
                }
                Failure::Session(Misplaced::Elsewhere | Misplaced::HandoverFailed) => continue,
                Failure::Connect(error) if is_our_shortage(&error) => {
                    metrics.bound_reached(Bound::FileDescriptors)
                }
                Failure::Connect(error) => server.eject(&error),
                Failure::Unsent => server.failed(&"it closes new connections"),
                Failure::Broken(cause) | Failure::Session(Misplaced::Unreachable(cause)) => {
                    server.failed(&cause)
                }
                Failure::TimedOut => server.failed(&"it does not answer in time"),
            }
            metrics.upstream_failures.inc();
            deliveries += u32::from(delivered);
            if !self.may_resend(delivered) || deliveries == MAX_DELIVERIES {
                break;
            }
        }
        Err(refusal)
    }

    fn may_resend(&self, delivered: bool) -> bool {
        (self.repeatable || !delivered)
            && self.upload.as_ref().is_none_or(|upload| upload.can_restart())
    }

    /// A pooled connection may have been closed just now through no fault of the server, so a new one gets a turn too.
    async fn try_server(
        &mut self,
        lease: &Lease,
        mut guest: Option<&mut Guest<'_>>,
        tried: &[usize],
    ) -> Result<(Channel, Response<Incoming>), Failure> {
        let mut pooled = lease.reuse(self.http2, self.repeatable);
        loop {
            let (mut channel, reused) = match pooled.take() {
                Some(channel) => (channel, true),
                None => Box::pin(self.connect(lease)).await.map_err(Failure::Connect)?,
            };
            if let Some(guest) = guest
                .as_mut()
                .filter(|guest| guest.needs_preparing(self.pool, &lease.server, self.started))
            {
                let http2 = self.pool.protocol == Protocol::Http2;
                Box::pin(guest.prepare(
                    self.pool,
                    &lease.server,
                    tried,
                    self.head.headers(),
                    http2,
                ))
                .await
                .map_err(Failure::Session)?;
            }
            match self.exchange(lease, &mut channel, guest.as_deref()).await {
                Ok(response) => return Ok((channel, response)),
                Err(Failure::Unsent) if reused && self.may_resend(false) => {}
                Err(Failure::Broken(_)) if reused && self.may_resend(true) => {}
                Err(failure) => return Err(failure),
            }
        }
    }

    async fn connect(&self, lease: &Lease) -> io::Result<(Channel, bool)> {
        tokio::time::timeout(
            self.pool.timeouts.connect,
            lease.open(self.http2, self.routing.policy.service.title_case_headers),
        )
        .await?
    }

    async fn exchange(
        &mut self,
        lease: &Lease,
        channel: &mut Channel,
        guest: Option<&Guest<'_>>,
    ) -> Result<Response<Incoming>, Failure> {
        let mut head = self.head.take();
        guest.inspect(|guest| guest.present(&mut head.headers, &mut head.uri));
        headers::address_to(&mut head, &lease.server, self.http2, self.upload.is_some())
            .map_err(Failure::Client)?;
        self.alarm.set(self.pool.timeouts.read);
        let request = Request::from_parts(
            head,
            self.upload.as_ref().map_or_else(UploadBody::default, Upload::body),
        );
        let unless_late =
            |cx: &std::task::Context<'_>| self.alarm.poll(cx).map(|()| Err(Failure::TimedOut));
        let outcome = match channel {
            Channel::Http1(connection) => {
                let mut response = pin!(connection.sender.try_send_request(request));
                poll_fn(|cx| match connection.poll_with(cx, |cx| response.as_mut().poll(cx)) {
                    Poll::Ready(Some(outcome)) => Poll::Ready(outcome.map_err(classify)),
                    Poll::Ready(None) => {
                        Poll::Ready(Err(Failure::Broken("it closed the connection".to_owned())))
                    }
                    Poll::Pending => unless_late(cx),
                })
                .await
            }
            Channel::Http2(connection) => {
                let mut response = Box::pin(connection.sender.clone().try_send_request(request));
                let outcome = poll_fn(|cx| match response.as_mut().poll(cx) {
                    Poll::Ready(outcome) => Poll::Ready(outcome.map_err(classify)),
                    Poll::Pending => unless_late(cx),
                });
                outcome.await.inspect_err(|_| connection.retired.set(true))
            }
        };
        outcome.map_err(|failure| {
            let fault = self
                .upload
                .as_ref()
                .and_then(|upload| upload.client_fault(matches!(failure, Failure::TimedOut)));
            fault.map_or(failure, Failure::Client)
        })
    }

    fn relay(
        &self,
        lease: Lease,
        channel: Channel,
        response: Response<Incoming>,
    ) -> Result<Response<Content>, Refusal> {
        let (mut head, source) = response.into_parts();
        let upgraded = head.status == StatusCode::SWITCHING_PROTOCOLS;
        headers::for_client(&mut head.headers, upgraded);
        head.version = Version::HTTP_11;
        self.alarm.clear();
        self.upload.iter().for_each(|upload| upload.answered.set(true));
        let exchange = Exchange { lease, alarm: self.alarm.clone() };
        let content =
            match channel {
                Channel::Http1(connection) if upgraded && self.upgrading => {
                    let parts = connection.into_parts().ok_or(Refusal::UpstreamFailed)?;
                    self.client.tunnel.set(Some(Box::new(Tunnel {
                        upstream: parts.io.into_inner().0,
                        unread: parts.read_buf,
                        _exchange: exchange,
                    })));
                    Content::Own(bytes::Bytes::new())
                }
                _ if upgraded => return Err(Refusal::UpstreamFailed),
                channel => {
                    let bounds = &self.routing.policy.service.bounds;
                    let is_stream = self.grpc
                        || headers::content_type_starts(&head.headers, "text/event-stream");
                    Content::Upstream(Download {
                        exchange,
                        channel: Some(channel),
                        source,
                        read_timeout: self.pool.timeouts.read.max(if is_stream {
                            bounds.idle_timeout.0
                        } else {
                            Duration::ZERO
                        }),
                        stall_timeout: (self.head.version == Version::HTTP_2).then_some(
                            if is_stream { bounds.idle_timeout.0 } else { bounds.client_timeout.0 },
                        ),
                        waiting: false,
                        upload: self.upload.clone(),
                        error: None,
                    })
                }
            };
        Ok(Response::from_parts(head, content))
    }
}

fn classify(error: hyper::client::conn::TrySendError<Request<UploadBody>>) -> Failure {
    let http2 = std::error::Error::source(error.error())
        .and_then(|cause| cause.downcast_ref::<h2::Error>());
    let unprocessed = http2.is_some_and(|error| {
        let reason =
            if error.is_go_away() { h2::Reason::NO_ERROR } else { h2::Reason::REFUSED_STREAM };
        error.is_remote() && error.reason() == Some(reason)
    });
    if unprocessed || error.message().is_some() {
        Failure::Unsent
    } else {
        Failure::Broken(error.error().to_string())
    }
}

fn is_our_shortage(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)
    )
}
