//! Drops what a client still sends after its answer.

use std::{
    future::poll_fn,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use crate::{exchange::Client, transport::Timer, worker::tasks::Task};

/// How long a client may pause meanwhile.
pub const LINGER: Duration = Duration::from_secs(5);

/// Drops input until it ends. Closing with input unread would reset the connection, and the client could lose its answer.
pub async fn linger(
    timer: &mut Timer,
    pause: Duration,
    at_most: Duration,
    mut poll_discard: impl FnMut(&mut Context<'_>) -> Poll<bool>,
) {
    let mut last_input = Instant::now();
    let end = last_input + at_most;
    poll_fn(|cx| {
        while let Poll::Ready(goes_on) = poll_discard(cx) {
            last_input = Instant::now();
            if !goes_on || last_input >= end {
                return Poll::Ready(());
            }
        }
        timer.poll_until(cx, end.min(last_input + pause))
    })
    .await
}

/// A client may send all of a large body before it reads why the upstream did not want it. Until then it has a request under way.
pub async fn drop_upload(
    client: &Client,
    task: &Task,
    timer: &mut Timer,
    mut poll_discard: impl FnMut(&mut Context<'_>) -> Poll<bool>,
) {
    let unless_banned =
        |cx: &mut Context<'_>| if task.is_banned() { Poll::Ready(false) } else { poll_discard(cx) };
    linger(timer, LINGER, client.worker.bounds().idle_timeout.0, unless_banned).await;
}
