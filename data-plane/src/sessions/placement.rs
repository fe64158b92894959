//! Keeps a session on its server, and hands it over when that is not possible.

use std::time::{Duration, Instant};

use sidegate_proto::{MoveRequest, Pointer};

use super::{
    Page, RequestSession,
    client::PATIENT,
    handover::{Holding, Probed, Trouble, check_canary, probe},
};
use crate::{
    decide::refusal::Refusal,
    report::metrics::Handover,
    upstream::{
        balance::{Member, Pool},
        server::{Server, clock_ms, ms_at},
    },
    wire::{Field, Head, Name},
};

const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

/// Why a request cannot go to the server that was picked.
pub enum Misplaced<'a> {
    Unreachable(String),
    HandoverFailed,
    /// A parallel request moved the session to another server.
    Elsewhere,
    Refused(Refusal<'a>),
}

impl<'a> RequestSession<'a> {
    /// The session's own server outranks the balancer for as long as it is usable.
    pub fn own_server<'p>(&self, pool: &'p Pool, tried: &[usize]) -> Option<&'p Member> {
        let token = self.affinity.filter(|_| pool.holds_sessions && self.cookie.is_some())?;
        pool.members().find(|member| {
            member.server.token == token
                && !member.drained
                && member.server.is_up()
                && !tried.contains(&member.index)
        })
    }

    fn is_held_by(&self, server: &Server, now_ms: u64) -> bool {
        let holdings = self.gate.holdings.as_ref();
        self.cookie.as_ref().zip(holdings).is_some_and(|(cookie, holdings)| {
            holdings.has(Holding::new(cookie.hash, server, now_ms))
        })
    }

    /// Whether `prepare` has anything to do. For a session in its usual place it has not.
    pub fn needs_preparing(&self, pool: &Pool, server: &Server, now: Instant) -> bool {
        let now_ms = ms_at(now);
        let hands_over = pool.holds_sessions && self.gate.holdings.is_some();
        hands_over
            && self.login.is_some()
            && (self.needs_reload
                || server.canary.is_due(server.canary.connections(), now_ms)
                || !self.is_held_by(server, now_ms))
    }

    /// Makes sure that the server holds the session. Call it with the connection for the real request already open.
    pub async fn prepare(
        &mut self,
        pool: &Pool,
        server: &Server,
        tried: &[usize],
        request: &Head,
        http2: bool,
    ) -> Result<(), Misplaced<'a>> {
        let timeout = pool.timeouts.read.min(PROBE_TIMEOUT);
        let is_context = |field: &Field<'_>| {
            field.name == Name::Host
                || field.spelling.to_ascii_lowercase().starts_with(b"x-forwarded-")
        };
        let mut context = Head::default();
        for field in request.fields().filter(is_context) {
            context.add_spelled(field.spelling, field.value);
        }
        let topic = format!("handover to {}", server.address);
        let cause = match self.hand_over(pool, server, tried, &context, http2, timeout).await {
            Ok(placed) => {
                self.local.problems.set(&topic, None);
                return placed;
            }
            Err(Trouble::Unreachable(cause)) => return Err(Misplaced::Unreachable(cause)),
            Err(Trouble::Misbehaves(cause)) => cause,
        };
        self.local.problems.set(
            &topic,
            Some(format!("sessions cannot be handed over to {}: {cause}", server.address)),
        );
        // A page that has never worked is a slip in the config, which need not stop sessions that have not moved.
        if server.canary.life() == 0
            && (self.affinity == Some(server.token) || self.is_held_by(server, clock_ms()))
        {
            return Ok(());
        }
        self.local.metrics.handover(Handover::Failed);
        Err(Misplaced::HandoverFailed)
    }

    async fn hand_over(
        &mut self,
        pool: &Pool,
        server: &Server,
        tried: &[usize],
        context: &Head,
        http2: bool,
        timeout: Duration,
    ) -> Result<Result<(), Misplaced<'a>>, Trouble> {
        check_canary(server, &self.gate.settings, http2, context, timeout).await?;
        // Once to move the session, once more under its new id, and again for each parallel move that won.
        for _ in 0..6 {
            let (Some(cookie), Some(holdings)) =
                (self.cookie.clone().filter(|_| self.login.is_some()), &self.gate.holdings)
            else {
                return Ok(if self.page == Page::Gated {
                    Err(Misplaced::Refused(self.gate.no_session()))
                } else {
                    Ok(())
                });
            };
            let holding = Holding::new(cookie.hash, server, clock_ms());
            if holdings.has(holding) && !self.needs_reload {
                return Ok(Ok(()));
            }
            let Probed::Issued(issued, set_cookie) =
                probe(server, &self.gate.settings, http2, context, Some(&cookie), timeout).await?
            else {
                holdings.add(holding);
                self.needs_reload = false;
                return Ok(Ok(()));
            };
            let to = Some(Pointer { id: issued.id(), set_cookie, upstream: server.token });
            let request = &MoveRequest { service: self.gate.service.clone(), id: cookie.id(), to };
            let Ok(standing) = self
                .local
                .client
                .call(PATIENT, |mut line| async move { line.r#move(request.clone()).await })
                .await
            else {
                self.local.metrics.handover(Handover::Failed);
                return Ok(Err(Misplaced::Refused(Refusal::SessionUnknowable)));
            };
            self.take_standing(standing);
            if self.cookie.as_ref().is_some_and(|winner| winner.hash == issued.hash) {
                tracing::info!(
                    "session {} was handed over to {} as {}",
                    cookie.hash,
                    server.address,
                    issued.hash
                );
                self.local.metrics.handover(Handover::Moved);
            } else if self.own_server(pool, tried).is_some() {
                return Ok(Err(Misplaced::Elsewhere));
            }
        }
        Err(Trouble::Misbehaves(
            "its handover page issues a new id each time, so it does not keep sessions".to_owned(),
        ))
    }
}
