//! Serves an HTTP/2 connection. Each stream is a task, which a ban or a timeout can end alone.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::pin,
    rc::Rc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use bytes::Bytes;
use h2::{
    Reason,
    server::{self, Builder},
};
use sidegate_shared::policy::Bounds;
use tokio::{task::JoinSet, time::timeout};

use super::{
    Connection,
    linger::{drop_upload, linger},
};
use crate::{
    census::WideWindow,
    exchange::{self, Client, Forwarded},
    report::metrics::Bound,
    transport::{
        Corked, Stream, Timer,
        http2::{Answering, Http2, SEND_BUFFER},
        poll_discard,
    },
    wire::{Framing, Head, Name},
    worker::tasks::{Doing, Task},
};

/// How much of its uploads a client may send ahead: on one stream, and on a connection that has large ones.
const STREAM_WINDOW: u32 = 128 << 10;
const WIDE_WINDOW: u32 = 384 << 10;
/// The protocol's own, which a connection starts with.
const NARROW_WINDOW: u64 = 65_535;
/// What h2 may hold in small frames before their requests read them. A stream's window of 20-byte messages fits.
const SMALL_FRAMES: usize = 2 << 20;
/// How long a request with no length waits to see whether it has a body at all.
const BODY_BEGINS: Duration = Duration::from_millis(100);
/// How long a client that has nothing left to receive gets to close its side.
const FAREWELL: Duration = Duration::from_secs(1);

struct Streams<'a> {
    client: &'a Rc<Client>,
    task: &'a Task,
    bounds: Bounds,
    h2: server::Connection<Corked, Bytes>,
    socket: Corked,
    requests: JoinSet<Option<Forwarded>>,
    /// Requests whose last bytes may still be waiting for the socket.
    unsent: VecDeque<Forwarded>,

    wide_window: Option<WideWindow<'a>>,
    waiting: Waiting,
    since: Instant,
    /// It has sent GOAWAY.
    is_closing: bool,
}

/// What the connection waits for, and so which timeout runs.
#[derive(Clone, Copy, PartialEq)]
enum Waiting {
    FirstRequest,
    NextRequest,
    Requests,
    /// With a number that changes as it takes bytes.
    Reader(u32),
}

pub async fn serve(
    Connection { client, mut timer }: Connection,
    stream: Stream,
    task: &Task,
) -> Option<()> {
    let client = Rc::new(client);
    let bounds = client.worker.bounds();
    let resets = bounds.http2_resets.get() as usize;
    let socket = Corked::new(stream);
    let since = Instant::now();
    task.begin(Doing::Overhead(since));
    let handshake = Builder::new()
        .max_concurrent_streams(bounds.http2_streams.get())
        .max_pending_accept_reset_streams(resets)
        .max_local_error_reset_streams(Some(resets))
        .max_header_list_size(bounds.header_size.0 as u32)
        .initial_window_size(STREAM_WINDOW)
        .max_send_buffer_size(SEND_BUFFER)
        .data_frame_budget(SMALL_FRAMES)
        .handshake(socket.clone());
    let mut streams = Streams {
        h2: timeout(bounds.header_timeout.0, handshake).await.ok()?.ok()?,
        client: &client,
        task,
        bounds,
        socket: socket.clone(),
        requests: JoinSet::new(),
        unsent: VecDeque::new(),

        wide_window: None,
        waiting: Waiting::FirstRequest,
        since,
        is_closing: false,
    };
    let mut stopping = pin!(client.worker.sidecar.stages.closed.cancelled());
    let has_closed = poll_fn(|cx| {
        if !streams.is_closing && stopping.as_mut().poll(cx).is_ready() {
            streams.close();
        }
        streams.poll(cx, &mut timer)
    });
    let has_closed = has_closed.await;
    drop(streams);
    // A client that is still receiving sends window updates, which a closed socket would answer with a reset.
    has_closed.then_some(())?;
    linger(&mut timer, FAREWELL, bounds.client_timeout.0, |cx| socket.0.lock().poll_close(cx))
        .await;
    None
}

impl Streams<'_> {
    /// Ready with whether the connection ended in good order.
    fn poll(&mut self, cx: &mut Context<'_>, timer: &mut Timer) -> Poll<bool> {
        let metrics = &self.client.worker.sidecar.metrics;
        loop {
            if self.task.is_dismissed() {
                self.h2.abrupt_shutdown(Reason::NO_ERROR);
            }
            while let Poll::Ready(accepted) = self.h2.poll_accept(cx) {
                match accepted {
                    Some(Ok((request, reply))) => self.spawn(Http2::accept(request, reply)),
                    Some(Err(error)) => {
                        if error.reason() == Some(Reason::ENHANCE_YOUR_CALM) {
                            metrics.bound_reached(Bound::Http2Resets);
                        }
                        return Poll::Ready(!error.is_io());
                    }
                    None => return Poll::Ready(true),
                }
            }
            while let Poll::Ready(Some(ended)) = self.requests.poll_join_next(cx) {
                self.unsent.extend(ended.ok().flatten());
            }
            let flushed = self.socket.poll_uncork(cx);
            let open_streams =
                if flushed.is_pending() { self.bounds.http2_streams.get() as usize } else { 0 };
            self.unsent.drain(..self.unsent.len().saturating_sub(open_streams));
            let waiting = match flushed {
                Poll::Ready(Err(_)) => return Poll::Ready(false),
                Poll::Pending => Waiting::Reader(self.socket.0.lock().written),
                _ if !self.requests.is_empty() => Waiting::Requests,
                _ if self.waiting == Waiting::FirstRequest => Waiting::FirstRequest,
                _ => Waiting::NextRequest,
            };
            self.wait_for(waiting);
            let Bounds { header_timeout, idle_timeout, client_timeout, .. } = self.bounds;
            let (patience, bound) = match waiting {
                Waiting::Requests => return Poll::Pending,
                Waiting::FirstRequest => (header_timeout.0, Some(Bound::HeaderTimeout)),
                Waiting::Reader(_) => (client_timeout.0, Some(Bound::ClientTimeout)),
                // The end of an answer may still be waiting for the client to take it.
                Waiting::NextRequest if self.is_closing => {
                    (client_timeout.0.min(idle_timeout.0), None)
                }
                Waiting::NextRequest => (idle_timeout.0, None),
            };
            std::task::ready!(timer.poll_until(cx, self.since + patience));
            match bound {
                None if !self.is_closing => self.close(),
                None => return Poll::Ready(false),
                Some(bound) => {
                    metrics.bound_reached(bound);
                    return Poll::Ready(false);
                }
            }
        }
    }

    fn wait_for(&mut self, waiting: Waiting) {
        if std::mem::replace(&mut self.waiting, waiting) != waiting && !self.task.is_dismissed() {
            self.since = Instant::now();
            self.task.begin(if self.requests.is_empty() {
                Doing::Overhead(self.since)
            } else {
                Doing::Streams
            });
        }
    }

    fn close(&mut self) {
        self.h2.graceful_shutdown();
        self.is_closing = true;
        self.since = Instant::now();
    }

    fn spawn(&mut self, (channel, head): (Http2<Answering>, Head)) {
        let sidecar = &self.client.worker.sidecar;
        let is_small = matches!(head.body, Framing::Empty | Framing::Length(..=NARROW_WINDOW));
        if !is_small && self.wide_window.is_none() {
            let counted_peer = self.client.is_counted.then_some(self.client.peer.address);
            self.wide_window = sidecar.census.wide_window(counted_peer);
            match self.wide_window {
                Some(_) => self.h2.set_target_window_size(WIDE_WINDOW),
                None => sidecar.metrics.bound_reached(Bound::Http2Uploads),
            }
        }
        self.requests.spawn_local(serve_stream(self.client.clone(), channel, head));
    }
}

impl Drop for Streams<'_> {
    /// Each request finds out by itself that the client is gone, so that it is finished like any other.
    fn drop(&mut self) {
        self.requests.detach_all();
    }
}

async fn serve_stream(
    client: Rc<Client>,
    mut channel: Http2<Answering>,
    mut head: Head,
) -> Option<Forwarded> {
    let mut timer = Timer::default();
    // Some clients end a request that has no body with an empty frame. Some servers refuse chunks, even none.
    if head.body == Framing::Chunked
        && !head.has(Name::Expect)
        && !head.content_type_starts("application/grpc")
    {
        let deadline = Instant::now() + BODY_BEGINS;
        let is_empty = poll_fn(|cx| match channel.poll_is_empty(cx) {
            Poll::Pending => timer.poll_until(cx, deadline).map(|()| false),
            known => known,
        });
        if is_empty.await {
            head.body = Framing::Empty;
        }
    }
    let task = client.worker.tasks.join(Doing::Streams).await;
    let forwarded =
        Box::pin(exchange::serve(&client, &mut channel, head, &task, &mut timer)).await?;
    // Some clients take the reset that would stop their upload for a failure, and drop the answer.
    if channel.expects_input() {
        drop_upload(&client, &task, &mut timer, |cx| poll_discard(&mut channel, cx)).await;
    }
    Some(forwarded)
}
