//! Requests of the sidecar's own, each on a connection of its own: health checks, and probes of a server that is late.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, ready},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use http::Method;
use sidegate_shared::policy::Health;
use tokio::time::error::Elapsed;

use super::{
    dial::is_unreachable,
    link::Link,
    server::{Server, clock_ms},
};
use crate::wire::{Head, Name};

/// For this long an answer shows that a server is alive, and a probe's result stands.
const RECENT_MS: u64 = 1000;

pub async fn run(server: Arc<Server>, health: Health, http2: bool) {
    // A server that fails its very first check has earned no patience.
    let mut passes = 0u16;
    let mut failures = health.fall.get() - 1;
    loop {
        match check(&server, &health, http2).await {
            Ok(()) => {
                passes = passes.saturating_add(1);
                failures = 0;
                if passes >= health.rise.get() {
                    server.pass_checks();
                }
            }
            Err(error) => {
                passes = 0;
                failures = failures.saturating_add(1);
                if failures >= health.fall.get() {
                    server.fail_checks(&error);
                }
            }
        }
        tokio::time::sleep(health.every.0).await;
    }
}

async fn check(server: &Server, health: &Health, http2: bool) -> Result<()> {
    let status = fetch(server, health_request(health), http2, health.timeout.0).await?.status;
    ensure!(status.is_success() || status.is_redirection(), "it answered {status}");
    Ok(())
}

fn health_request(health: &Health) -> Head {
    let mut request = Head::request(Method::GET, health.path.as_str().as_bytes());
    if let Some(host) = &health.host {
        request.add(Name::Host, host.as_bytes());
    }
    request
}

/// A request that was sent at `sent_ms` has timed out. Anyone can ask for a slow page, so that alone says
/// nothing: the server is dead only if a probe fails too. One is sent if something hangs on the result,
/// or if the server has long been silent.
pub async fn is_dead(
    server: &Server,
    sent_ms: u64,
    is_urgent: bool,
    http2: bool,
    timeout: Duration,
) -> bool {
    let is_silent = || server.last_answer_ms() <= sent_ms;
    let must_know = match is_silent() {
        true => server.count_timeout() || is_urgent,
        false => is_urgent && server.last_answer_ms() + RECENT_MS < clock_ms(),
    };
    let is_dead = must_know && !answers_probe(server, http2, timeout).await;
    if is_dead && is_silent() {
        server.eject(&"it does not answer in time");
    }
    is_dead
}

/// Any answer will do, and so will a close, with which some servers answer an unknown host.
/// Requests that time out together share one probe.
async fn answers_probe(server: &Server, http2: bool, timeout: Duration) -> bool {
    let mut last = server.last_probe.lock().await;
    if let Some((_, answered)) = last.filter(|(ended_ms, _)| ended_ms + RECENT_MS > clock_ms()) {
        return answered;
    }
    let request =
        server.health.as_ref().map_or_else(|| Head::request(Method::OPTIONS, b"/"), health_request);
    let is_silence = |error: anyhow::Error| {
        error.is::<Elapsed>() || error.downcast_ref().is_some_and(is_unreachable)
    };
    let answered = !fetch(server, request, http2, timeout).await.is_err_and(is_silence);
    *last = Some((clock_ms(), answered));
    answered
}

/// Sends a request with no body, and returns once the whole answer has come.
pub async fn fetch(
    server: &Server,
    mut request: Head,
    http2: bool,
    timeout: Duration,
) -> Result<Head> {
    if !request.has(Name::Host) {
        request.add(Name::Host, server.host.as_bytes());
    }
    request.add(Name::UserAgent, b"sidegate");
    request.add(Name::Connection, b"close");
    let exchange = async {
        let mut link = Link::open(&server.dialer, http2, None).await?;
        let channel = link.channel();
        channel.put_request(&request)?;
        poll_fn(|cx| channel.poll_flush(cx)).await?;
        let mut answer = poll_fn(|cx| channel.poll_answer(cx)).await?;
        while answer.is_interim() {
            answer = poll_fn(|cx| channel.poll_answer(cx)).await?;
        }
        poll_fn(|cx| {
            while !ready!(channel.poll_piece(cx, usize::MAX))?.is_end() {
                channel.release();
            }
            Poll::Ready(anyhow::Ok(()))
        })
        .await?;
        Ok(answer)
    };
    tokio::time::timeout(timeout, exchange).await.context("no answer in time")?
}
