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
    exchange::{self, Forwarded, finish_unread, put_refusal},
    transport::http1::Http1,
    wire::Head,
    worker::tasks::{Doing, Task},
};

/// A client whose header was too slow has had its time.
const BRIEF_LINGER: Duration = Duration::from_millis(250);

/// What is left to do before the socket is dropped.
enum Closing {
    Nothing,
    /// The last bytes go out, and the client gets this long to take them.
    Linger(Duration),
    DropUpload(Forwarded),
}

pub async fn serve(connection: &mut Connection, http1: &mut Http1, task: &Task) {
    let closing = loop {
        task.begin(Doing::Idle(Instant::now()));
        let exchange = match poll_fn(|cx| poll_request(cx, connection, http1, task)).await {
            Ok(head) => Box::pin(exchange::serve(
                &connection.client,
                http1,
                head,
                task,
                &mut connection.timer,
            )),
            Err(closing) => break closing,
        };
        match exchange.await {
            _ if http1.is_reusable() => {}
            _ if !http1.expects_input() => return,
            forwarded => break forwarded.map_or(Closing::Linger(LINGER), Closing::DropUpload),
        }
    };
    Box::pin(close(connection, http1, task, closing)).await;
}

async fn close(
    Connection { client, timer }: &mut Connection,
    http1: &mut Http1,
    task: &Task,
    closing: Closing,
) {
    let poll_close = |cx: &mut Context<'_>| http1.stream.poll_close(cx);
    match closing {
        Closing::Nothing => {}
        Closing::Linger(patience) => {
            task.begin(Doing::Overhead(Instant::now()));
            linger(timer, patience, patience, poll_close).await;
        }
        Closing::DropUpload(_counted) => drop_upload(client, task, timer, poll_close).await,
    }
}

fn poll_request(
    cx: &mut Context<'_>,
    Connection { client, timer }: &mut Connection,
    http1: &mut Http1,
    task: &Task,
) -> Poll<Result<Head, Closing>> {
    let bounds = client.worker.bounds();
    let (refusal, patience) =
        match (http1.poll_request(cx, bounds.header_size.0 as usize), task.doing()) {
            (Poll::Ready(Ok(Some(head))), _) => return Poll::Ready(Ok(head)),
            (Poll::Ready(Err(flaw)), _) => (Refusal::Malformed(flaw), LINGER),
            (Poll::Ready(Ok(None)), _) => {
                return Poll::Ready(Err(finish(cx, http1, bounds.client_timeout.0)));
            }
            (Poll::Pending, Doing::Idle(since)) if http1.stream.input().is_empty() => {
                if !task.is_dismissed() {
                    ready!(timer.poll_until(cx, since + bounds.idle_timeout.0));
                }
                return Poll::Ready(Err(finish(cx, http1, bounds.client_timeout.0)));
            }
            (Poll::Pending, doing) => {
                let since = if let Doing::Overhead(since) = doing { since } else { Instant::now() };
                if doing != Doing::Overhead(since) {
                    task.begin(Doing::Overhead(since));
                }
                ready!(timer.poll_until(cx, since + bounds.header_timeout.0));
                (Refusal::SlowHeader, BRIEF_LINGER)
            }
        };
    finish_unread(&client.worker, client.peer.address, refusal);
    put_refusal(cx, http1, refusal, None, true);
    Poll::Ready(Err(Closing::Linger(patience)))
}

/// Tells a TLS client that nothing was cut off. A slow client may have yet to take the end of its last answer.
fn finish(cx: &mut Context<'_>, http1: &mut Http1, patience: Duration) -> Closing {
    let stream = &mut http1.stream;
    let finished = if stream.socket.plain().is_some() {
        stream.socket.poll_clear(cx)
    } else {
        stream.poll_finish(cx).map(drop)
    };
    if finished.is_pending() { Closing::Linger(patience) } else { Closing::Nothing }
}
