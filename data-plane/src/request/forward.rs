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

use http::{HeaderValue, Method, Request, Response, StatusCode, Version};
use hyper::body::{Body, Incoming};
use sidegate_shared::policy::Protocol;
use smallvec::SmallVec;

use super::{
    Arrival,
    download::{Content, Download, Exchange},
    draft::Draft,
    failure::Failure,
    headers,
    refusal::Refusal,
    upload::{Pauses, Upload, UploadBody},
};
use crate::{
    access_log::Line,
    connection::{Client, Tunnel},
    sessions::{Guest, Misplaced},
    upstream::{
        balance::{Member, Pool},
        connections::{Channel, Lease},
        private::logs_in_connection,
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
    /// The protocols that the client offers to switch to.
    offered: Option<HeaderValue>,
    http2: bool,
    /// How long the answer's head may take.
    patience: Duration,
    deliveries: u32,
    /// Whether delivering it twice does no harm.
    repeatable: bool,
    logs_in: bool,
}

impl<'a> Forward<'a> {
    pub(super) fn new(
        Arrival { client, origin, head, body, time: started }: Arrival<'a>,
        routing: &'a Routing,
        pool: usize,
        offered: Option<HeaderValue>,
    ) -> Self {
        let address = origin.client;
        let (pool, bounds) = (&routing.policy.pools[pool], &routing.policy.service.bounds);
        let grpc = head.version == Version::HTTP_2
            && headers::content_type_starts(&head.headers, "application/grpc")
            && !headers::content_type_starts(&head.headers, "application/grpc-web");
        // A gRPC server sends the head of a stream with its first message.
        let patience =
            pool.timeouts.read.max(if grpc { bounds.idle_timeout.0 } else { Duration::ZERO });
        let http2 = offered.is_none()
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
            let pauses = Pauses { client: pause.0, send: pool.timeouts.send, read: patience };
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
            logs_in: logs_in_connection(&head.headers),
            head: Draft::new(head),
            upload,
            alarm,
            started,
            grpc,
            offered,
            http2,
            patience,
            deliveries: 0,
            repeatable,
        }
    }

    /// Returns the answer, and the server that gave it if that is one that holds sessions.
    pub async fn send(
        &mut self,
        guest: Option<&mut Guest<'_>>,
        line: Option<&mut Line>,
    ) -> Result<(Response<Content>, Option<&'a Server>), Refusal> {
        let (alarm, policy) = (self.alarm.clone(), &self.routing.policy);
        let mut trying = pin!(self.try_servers(guest, line));
        poll_fn(|cx| match alarm.poll_ban(cx) {
            Poll::Ready(()) => Poll::Ready(Err(Refusal::Banned(policy.ban_answer.clone()))),
            Poll::Pending => trying.as_mut().poll(cx),
        })
        .await
    }

    async fn try_servers(
        &mut self,
        mut guest: Option<&mut Guest<'_>>,
        mut line: Option<&mut Line>,
    ) -> Result<(Response<Content>, Option<&'a Server>), Refusal> {
        let (mut tried, mut refusal) = (SmallVec::<usize, 4>::new(), Refusal::NoUpstream);
        while let Some(member) = guest
            .as_ref()
            .and_then(|guest| guest.own_server(self.pool, &tried))
            .or_else(|| self.logged_in_server(&tried))
            .or_else(|| self.pool.pick(self.address, &tried))
        {
            tried.push(member.index);
            let server = &member.server;
            let lease = Lease::new(match self.client.private.get(self.address, server) {
                Some(own) => own,
                None if self.logs_in => self.client.private.add(self.address, server),
                None => self.routing.connections[member.index].clone(),
            });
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
            if failure.was_delivered() || !matches!(refusal, Refusal::HandoverFailed) {
                refusal = failure.refusal();
            }
            match failure {
                Failure::Client(refusal) | Failure::Session(Misplaced::Refused(refusal)) => {
                    return Err(refusal);
                }
                Failure::Session(Misplaced::Elsewhere | Misplaced::HandoverFailed) => continue,
                _ => {}
            }
            let clients_choice = self.http2 != (self.pool.protocol == Protocol::Http2);
            failure.hold_against(server, clients_choice, &self.client.worker.sidecar.metrics);
            if !self.may_resend(&failure) {
                break;
            }
        }
        Err(refusal)
    }

    /// The steps of a handshake must reach one server, whatever the balancer would choose.
    fn logged_in_server(&self, tried: &[usize]) -> Option<&'a Member> {
        self.pool.members().find(|member| {
            self.client.private.get(self.address, &member.server).is_some()
                && !member.drained
                && member.server.is_up()
                && !tried.contains(&member.index)
        })
    }

    fn may_resend(&self, failure: &Failure) -> bool {
        (!failure.was_delivered() || (self.repeatable && self.deliveries < MAX_DELIVERIES))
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
            let failure = match self.exchange(lease, &mut channel, guest.as_deref()).await {
                Ok(response) => return Ok((channel, response)),
                Err(failure) => failure,
            };
            self.deliveries += u32::from(failure.was_delivered());
            let was_stale = reused && matches!(failure, Failure::Unsent | Failure::Broken(_));
            if !(was_stale && self.may_resend(&failure)) {
                return Err(failure);
            }
        }
    }

    async fn connect(&self, lease: &Lease) -> io::Result<(Channel, bool)> {
        tokio::time::timeout(self.pool.timeouts.connect, lease.open(self.http2)).await?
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
        self.alarm.set(self.patience);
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
                    Poll::Ready(Some(outcome)) => Poll::Ready(outcome.map_err(Failure::from)),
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
                    Poll::Ready(outcome) => Poll::Ready(outcome.map_err(Failure::from)),
                    Poll::Pending => unless_late(cx),
                });
                outcome.await.inspect_err(|failure| {
                    if !matches!(failure, Failure::Cancelled) {
                        connection.retired.set(true);
                    }
                })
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
        headers::for_client(&mut head.headers, head.status, self.offered.as_ref())?;
        head.version = Version::HTTP_11;
        self.alarm.clear();
        self.alarm.end_on_ban();
        self.upload.iter().for_each(|upload| upload.answered.set(true));
        let exchange = Exchange { lease, alarm: self.alarm.clone() };
        let content =
            match channel {
                Channel::Http1(connection) if upgraded => {
                    let parts = connection.into_parts().ok_or(Refusal::UpstreamFailed)?;
                    self.client.tunnel.set(Some(Box::new(Tunnel {
                        upstream: parts.io.into_inner().0,
                        unread: parts.read_buf,
                        _exchange: exchange,
                    })));
                    Content::Own(bytes::Bytes::new())
                }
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
