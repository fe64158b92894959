//! Counts a request once its outcome is known. Its line of the access log is written when its answer has ended.

use std::{net::IpAddr, time::Instant};

use http::StatusCode;

use super::{Outcome, Request};
use crate::{
    decide::refusal::Refusal,
    report::{access_log::Line, entry::Entry, metrics::Decision},
    wire::{Head, Name},
    worker::Worker,
};

/// Copies what the log needs, before the head is changed for the upstream.
#[inline]
pub fn begin_line<'a>(
    worker: &'a Worker,
    head: &Head,
    client: IpAddr,
    arrived: Instant,
) -> Option<Box<Line<'a>>> {
    let log = worker.sidecar.access_log.as_ref()?;
    let names = [Name::Host, Name::Referer, Name::UserAgent, Name::XRequestId];
    let [host, referer, agent, id] = names.map(|name| head.get(name).unwrap_or_default());
    let texts = [head.target(), host, referer, agent, id];
    Some(log.begin(Entry::new(client, head.method.clone(), head.version, texts), arrived))
}

pub(super) fn finish(request: &mut Request<'_>, outcome: &Outcome<'_>) {
    let outcome =
        outcome.as_ref().map(|(permit, answer)| (answer.head.status, permit.would_refuse));
    let path = Some(request.head.path());
    let line = request.line.as_deref_mut();
    record(
        &request.client.worker,
        request.origin.client,
        path,
        outcome.map_err(|refusal| *refusal),
        line,
    );
}

/// For a peer that is refused before a request of its could be read.
pub fn finish_unread(worker: &Worker, peer: IpAddr, refusal: Refusal<'_>) {
    let log = worker.sidecar.access_log.as_ref();
    let mut line = log.map(|log| log.begin(Entry::unread(peer), Instant::now()));
    record(worker, peer, None, Err(refusal), line.as_deref_mut());
}

/// An outcome that is no refusal is the upstream's status, and what a dry run would have refused it for.
fn record(
    worker: &Worker,
    client: IpAddr,
    path: Option<&[u8]>,
    outcome: Result<(StatusCode, Option<&str>), Refusal<'_>>,
    line: Option<&mut Line<'_>>,
) {
    let decision = match outcome {
        Ok((_, None)) => Some(Decision::Forwarded),
        Ok((_, Some(_))) => Some(Decision::WouldRefuse),
        Err(refusal) => refusal.decision(),
    };
    if let Some(decision) = decision {
        worker.counts.decided(decision);
    }
    if let Some(bound) = outcome.err().and_then(Refusal::bound) {
        worker.sidecar.metrics.bound_reached(bound);
    }
    worker.traffic.borrow_mut().count(client, path, decision.is_some_and(Decision::is_refusal));
    if let Some(Line { entry, .. }) = line {
        let (status, reason) = match outcome {
            Ok((status, reason)) => (Some(status), reason.unwrap_or_default()),
            Err(refusal) => (refusal.status(), refusal.reason()),
        };
        entry.decision = decision;
        entry.reason = reason.into();
        entry.status = status.map_or(0, |status| status.as_u16());
    }
}
