//! Serves the requests of an HTTP/1 connection, one after another.

use std::{
    future::poll_fn,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use super::{
    Connection,
    linger::{LINGER, drop_upload, linger},
};
use crate::{
    decide::refusal::Refusal,
    exchange::{self, finish_unread, put_refusal},
    transport::http1::Http1,
    wire::Head,
    worker::tasks::{Doing, Task},
};

/// A client whose header was too slow has had its time.
const BRIEF_LINGER: Duration = Duration::from_millis(250);

pub async fn serve(connection: &mut Connection, http1: &mut Http1, task: &Task) -> Option<()> {
    let (patience, forwarded) = loop {
        let mut doing = None;
        let exchange = match poll_fn(|cx| poll_request(cx, connection, http1, task, &mut doing))
            .await
        {
            Ok(head) => Box::pin(exchange::serve(
                &connection.client,
                http1,
                head?,
                task,
                &mut connection.timer,
            )),
            Err(refusal) => {
                break (if refusal == Refusal::SlowHeader { BRIEF_LINGER } else { LINGER }, None);
            }
        };
        let forwarded = exchange.await;
        if !http1.is_reusable() {
            http1.expects_input().then_some(())?;
            break (LINGER, forwarded);
        }
    };
    Box::pin(async move {
        let poll_close = |cx: &mut Context<'_>| http1.stream.poll_close(cx);
        match forwarded {
            Some(_counted) => {
                drop_upload(&connection.client, task, &mut connection.timer, poll_close).await
            }
            None => {
                task.begin(Doing::Overhead(Instant::now()));
                linger(&mut connection.timer, LINGER, patience, poll_close).await;
            }
        }
    })
    .await;
    None
}

/// `None` closes the connection. With an error, the refusal is queued.
fn poll_request(
    cx: &mut Context<'_>,
    connection: &mut Connection,
    http1: &mut Http1,
    task: &Task,
    doing: &mut Option<Doing>,
) -> Poll<Result<Option<Head>, Refusal<'static>>> {
    let worker = &connection.client.worker;
    let bounds = worker.bounds();
    let refusal = match http1.poll_request(cx, bounds.header_size.0 as usize) {
        Poll::Ready(Ok(head)) => return Poll::Ready(Ok(head)),
        Poll::Ready(Err(flaw)) => Refusal::Malformed(flaw),
        Poll::Pending if http1.stream.input().is_empty() => {
            let since = match *doing {
                Some(Doing::Idle(since)) => since,
                _ => begin(task, doing, Doing::Idle),
            };
            if !task.is_dismissed() {
                ready!(connection.timer.poll_until(cx, since + bounds.idle_timeout.0));
            }
            // This tells a TLS client that nothing was cut off.
            let _ = http1.stream.poll_finish(cx);
            return Poll::Ready(Ok(None));
        }
        Poll::Pending => {
            let since = match *doing {
                Some(Doing::Overhead(since)) => since,
                _ => begin(task, doing, Doing::Overhead),
            };
            ready!(connection.timer.poll_until(cx, since + bounds.header_timeout.0));
            Refusal::SlowHeader
        }
    };
    finish_unread(worker, connection.client.peer.address, refusal);
    put_refusal(cx, http1, refusal, None, true);
    Poll::Ready(Err(refusal))
}

fn begin(task: &Task, doing: &mut Option<Doing>, from: fn(Instant) -> Doing) -> Instant {
    let now = Instant::now();
    task.begin(*doing.insert(from(now)));
    now
}
