//! Sends a request to an upstream, and to the next one when that is safe.

use std::{
    future::poll_fn,
    pin::pin,
    task::Poll,
    time::{Duration, Instant},
};

use http::{Method, StatusCode, Version};
use sidegate_shared::policy::{Bounds, Protocol};
use smallvec::SmallVec;

use super::{InFlight, Request, failure::Failure, headers, transfer::Pauses};
use crate::{
    decide::refusal::Refusal,
    sessions::{Misplaced, RequestSession},
    upstream::{
        balance::{Member, Pool},
        checks,
        connections::Lease,
        link::Link,
        private::{Private, logs_in_connection},
        server::{Server, ms_at},
    },
    wire::{Framing, Head, Name},
    worker::Routing,
};

/// A request that takes servers down must not be offered to all of them.
const MAX_DELIVERIES: u8 = 3;

/// An upstream's answer, whose body is still to come.
pub struct Answer {
    pub head: Head,
    pub link: Link,
    pub lease: Lease,
    pub pauses: Pauses,
    pub capitalises_names: bool,
}

impl Answer {
    /// Its connection is pooled only if both messages were whole.
    pub fn free(self) {
        self.lease.give_back(self.link);
    }
}

struct Forward<'a, 'r> {
    routing: &'a Routing,
    pool: &'a Pool,
    request: &'r mut Request<'a>,
    session: Option<&'r mut RequestSession<'a>>,
    tried: SmallVec<usize, 4>,
    is_grpc: bool,
    http2: bool,
    /// Whether delivering it twice does no harm.
    is_repeatable: bool,
    lacks_host: bool,
    owes_continue: bool,
    deliveries: u8,
}

pub(super) fn forward<'a: 'r, 'r>(
    routing: &'a Routing,
    pool: &'a Pool,
    request: &'r mut Request<'a>,
    mut session: Option<&'r mut RequestSession<'a>>,
) -> impl Future<Output = Result<Answer, Refusal<'a>>> {
    let head = &mut request.head;
    let owes_continue = head.body != Framing::Empty && head.lists(Name::Expect, b"100-continue");
    headers::for_upstream(head, request.client, request.origin);
    let is_grpc = head.version == Version::HTTP_2
        && head.content_type_starts("application/grpc")
        && !head.content_type_starts("application/grpc-web");
    let http2 = !head.has(Name::Upgrade)
        && (pool.protocol == Protocol::Http2 || (pool.protocol == Protocol::Auto && is_grpc));
    let is_repeatable = matches!(
        head.method,
        Method::GET | Method::HEAD | Method::OPTIONS | Method::TRACE | Method::PUT | Method::DELETE
    );
    let lacks_host = !head.has(Name::Host);
    // An HTTP/2 server may hand a request back unread.
    request.transfer.upload.allow(routing.policy.rules.max_body_bytes(), is_repeatable || http2);
    if let Some(session) = &mut session {
        session.departs();
    }
    let tried = SmallVec::new();
    let mut forward = Forward {
        routing,
        pool,
        request,
        session,
        tried,
        is_grpc,
        http2,
        is_repeatable,
        lacks_host,
        owes_continue,
        deliveries: 0,
    };
    async move {
        let task = forward.request.transfer.task;
        let mut trying = pin!(forward.try_servers());
        poll_fn(|cx| {
            if task.is_banned() {
                Poll::Ready(Err(Refusal::Banned(&routing.policy.rules.ban_page)))
            } else {
                trying.as_mut().poll(cx)
            }
        })
        .await
    }
}

impl<'a> Forward<'a, '_> {
    async fn try_servers(&mut self) -> Result<Answer, Refusal<'a>> {
        let mut refusal = Refusal::NoUpstream;
        while let Some(member) = self.choose() {
            self.tried.push(member.index);
            let lease = self.lease(member)?;
            let is_trial = member.server.chosen();
            let failure = match self.try_server(&lease).await {
                Ok((link, head)) => return self.accept(lease, link, head),
                Err(failure) => failure,
            };
            if failure.was_delivered() || refusal != Refusal::HandoverFailed {
                refusal = failure.refusal();
            }
            match failure {
                Failure::Client(refusal) | Failure::Session(Misplaced::Refused(refusal)) => {
                    // A client that wins each trial and spoils it must not keep a server out.
                    if is_trial {
                        member.server.reinstate();
                    }
                    return Err(refusal);
                }
                Failure::Session(Misplaced::Elsewhere | Misplaced::HandoverFailed) => {}
                failure
                    if Box::pin(self.goes_on_after(&failure, &member.server, is_trial)).await => {}
                _ => break,
            }
        }
        Err(refusal)
    }

    fn choose(&self) -> Option<&'a Member> {
        let own =
            self.session.as_ref().and_then(|session| session.own_server(self.pool, &self.tried));
        own.or_else(|| self.logged_in_server())
            .or_else(|| self.pool.pick(self.request.origin.client, &self.tried))
    }

    /// The steps of a handshake must reach one server, whatever the balancer would choose.
    fn logged_in_server(&self) -> Option<&'a Member> {
        let private = self.request.client.private.get()?;
        self.pool.members().find(|member| {
            private.get(self.request.origin.client, &member.server).is_some()
                && !member.drained
                && member.server.is_up()
                && !self.tried.contains(&member.index)
        })
    }

    fn lease(&mut self, member: &Member) -> Result<Lease, Refusal<'a>> {
        let Request { client, head, origin, line, in_flight, .. } = &mut *self.request;
        if let Some(line) = line {
            line.entry.upstream = member.server.address.as_str().into();
        }
        let shared = &self.routing.connections[member.index];
        let own =
            client.private.get().and_then(|private| private.get(origin.client, &member.server));
        Ok(Lease::new(match own {
            Some(own) => own,
            None if logs_in_connection(head) => {
                let share = in_flight.as_ref().map(InFlight::another).transpose()?;
                client.private.get_or_init(|| Box::new(Private::new())).add(
                    origin.client,
                    shared,
                    share,
                )
            }
            None => shared.clone(),
        }))
    }

    /// A pooled connection may have been closed just now through no fault of the server, so a new one gets a turn too.
    async fn try_server(&mut self, lease: &Lease) -> Result<(Link, Head), Failure<'a>> {
        let mut pooled = lease.reuse(self.http2, self.is_repeatable);
        let mut may_redial = true;
        loop {
            let (mut link, was_reused) = match pooled.take() {
                Some(link) => (link, true),
                None => Box::pin(self.connect(lease)).await?,
            };
            if let Some(session) = &mut self.session
                && session.needs_preparing(self.pool, &lease.server, self.request.arrived)
            {
                let http2 = self.pool.protocol == Protocol::Http2;
                let preparing = session.prepare(
                    self.pool,
                    &lease.server,
                    &self.tried,
                    &self.request.head,
                    http2,
                );
                Box::pin(preparing).await.map_err(Failure::Session)?;
                // A handover can take longer than a server keeps an idle connection.
                if link.is_stale() && std::mem::take(&mut may_redial) {
                    continue;
                }
            }
            self.address_to(&lease.server);
            let pauses = self.pauses(self.is_grpc);
            let Request { transfer, head, .. } = &mut *self.request;
            let failure = match transfer.ask(link.channel(), head, pauses).await {
                Ok(answer) => return Ok((link, answer)),
                Err(failure) => failure,
            };
            if failure.spoils_connection() {
                link.retire();
            }
            self.deliveries += u8::from(failure.was_delivered());
            let was_stale = was_reused && matches!(failure, Failure::Unsent | Failure::Broken(_));
            if !(was_stale && self.may_resend(&failure)) {
                return Err(failure);
            }
        }
    }

    async fn connect(&self, lease: &Lease) -> Result<(Link, bool), Failure<'a>> {
        let opened = tokio::time::timeout(self.pool.timeouts.connect, lease.open(self.http2)).await;
        opened.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(Failure::of_connecting)
    }

    /// The last changes to the request, which depend on the server.
    fn address_to(&mut self, server: &Server) {
        let Request { transfer, head, .. } = &mut *self.request;
        if let Some(session) = &self.session {
            session.present(head);
        }
        if self.lacks_host {
            head.set(Name::Host, server.host.as_bytes());
        }
        if self.routing.policy.service.title_case_headers {
            head.capitalise_names();
        }
        if std::mem::take(&mut self.owes_continue) {
            transfer.put_interim(&Head::answer(StatusCode::CONTINUE));
        }
    }

    /// A stream may be quiet for as long as an idle connection. A gRPC server sends even its head only with the first message.
    fn pauses(&self, is_stream: bool) -> Pauses {
        let Bounds { idle_timeout, client_timeout, .. } = &self.routing.policy.service.bounds;
        let quiet = if is_stream { idle_timeout.0 } else { Duration::ZERO };
        let timeouts = &self.pool.timeouts;
        Pauses {
            client: client_timeout.0.max(quiet),
            send: timeouts.send,
            read: timeouts.read.max(quiet),
        }
    }

    fn may_resend(&self, failure: &Failure<'_>) -> bool {
        (!failure.was_delivered() || (self.is_repeatable && self.deliveries < MAX_DELIVERIES))
            && self.request.transfer.upload.can_restart()
    }

    /// Holds a failure against its server, and says whether another server should get the request.
    async fn goes_on_after(&self, failure: &Failure<'_>, server: &Server, is_trial: bool) -> bool {
        let Request { client, head, transfer, .. } = &*self.request;
        let speaks_http2 = self.pool.protocol == Protocol::Http2;
        let was_uploading = failure.was_delivered()
            && head.body != Framing::Empty
            && !transfer.upload.is_delivered();
        let may_be_provoked = self.http2 != speaks_http2 || was_uploading;
        failure.hold_against(server, may_be_provoked, &client.worker.sidecar.metrics);
        let may_resend = self.may_resend(failure) && self.pool.members().count() > self.tried.len();
        let timed_out = matches!(failure, Failure::TimedOut);
        let timeout = self.pool.timeouts.connect.min(self.pool.timeouts.read);
        let sent_ms = ms_at(transfer.last_progress);
        let is_only_slow = timed_out
            && !checks::is_dead(server, sent_ms, may_resend || is_trial, speaks_http2, timeout)
                .await;
        if is_trial && (is_only_slow || (may_be_provoked && failure.was_delivered() && !timed_out))
        {
            server.reinstate();
        }
        may_resend && !is_only_slow
    }

    fn accept(&self, lease: Lease, link: Link, mut head: Head) -> Result<Answer, Refusal<'a>> {
        let now = Instant::now();
        let request = &*self.request;
        lease.server.answered(ms_at(now));
        request.client.worker.counts.upstream_answered(head.status, now - request.arrived);
        let is_tunnel = head.status == StatusCode::SWITCHING_PROTOCOLS;
        // The rest of a body would be taken for the tunnel's first bytes.
        if !headers::for_client(&mut head, &request.head)
            || (is_tunnel && !request.transfer.upload.is_delivered())
        {
            return Err(Refusal::UpstreamFailed);
        }
        let service = &self.routing.policy.service;
        let mut pauses =
            self.pauses(self.is_grpc || is_tunnel || head.content_type_starts("text/event-stream"));
        if is_tunnel {
            pauses.read = service.bounds.idle_timeout.0;
        } else if request.head.version != Version::HTTP_2 {
            // Only in HTTP/2 is it usual for a client to leave a stream unread for a while.
            pauses.client = service.bounds.client_timeout.0;
        }
        Ok(Answer { head, link, lease, pauses, capitalises_names: service.title_case_headers })
    }
}
