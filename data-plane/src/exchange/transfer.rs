//! Drives both sockets of a request, so that an early answer, a client that leaves, a ban and a pause are all noticed.

use std::{
    future::poll_fn,
    io,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use http::StatusCode;

use super::{
    Client,
    failure::Failure,
    forward::Answer,
    headers::{clean_answer_trailers, clean_interim},
    own_answer::put_refusal,
    pump::{Fault, Pump, poll_flush},
    upload::{Awaited, Upload},
};
use crate::{
    decide::refusal::Refusal,
    report::metrics::Bound,
    transport::{Downstream, Timer, Upstream},
    wire::{Flaw, Head, Piece},
    worker::{
        Worker,
        tasks::{Doing, Task},
    },
};

/// A client that has stopped sending may still be reading, or may be gone. It gets an answer that comes this soon.
const HALF_CLOSED: Duration = Duration::from_secs(2);

/// How long each party may make no progress.
#[derive(Clone, Copy)]
pub struct Pauses {
    pub client: Duration,
    pub send: Duration,
    pub read: Duration,
}

pub struct Transfer<'a> {
    worker: &'a Worker,
    client: &'a mut dyn Downstream,
    pub task: &'a Task,
    timer: &'a mut Timer,
    pub upload: Upload<'a>,
    pub last_progress: Instant,
    /// There was progress since then.
    moved: bool,
    has_queued_interim: bool,
    /// The client sends no more.
    is_half_closed: bool,
}

impl<'a> Transfer<'a> {
    pub fn new(
        client: &'a Client,
        channel: &'a mut dyn Downstream,
        task: &'a Task,
        timer: &'a mut Timer,
        now: Instant,
    ) -> Self {
        Self {
            worker: &client.worker,
            client: channel,
            task,
            timer,
            upload: Upload::new(&client.replay_bytes),
            last_progress: now,
            moved: false,
            has_queued_interim: false,
            is_half_closed: false,
        }
    }

    pub fn is_cancelled(&mut self) -> bool {
        self.client.is_cancelled()
    }

    pub fn put_interim(&mut self, head: &Head) {
        self.client.put_interim(head);
        self.has_queued_interim = true;
    }

    /// Sends a request, and returns the head of its answer. The upload may still be under way.
    pub fn ask<'s, 'p>(
        &'s mut self,
        upstream: &'s mut dyn Upstream,
        request: &'s Head,
        pauses: Pauses,
    ) -> impl Future<Output = Result<Head, Failure<'p>>> {
        let mut unsent = Some(request);
        poll_fn(move |cx| {
            if let Some(request) = unsent.take() {
                upstream.put_request(request)?;
                self.upload.restart(cx, upstream);
                self.moved = true;
            }
            self.poll_answer(cx, upstream, pauses)
        })
    }

    fn poll_answer<'p>(
        &mut self,
        cx: &mut Context<'_>,
        upstream: &mut dyn Upstream,
        pauses: Pauses,
    ) -> Poll<Result<Head, Failure<'p>>> {
        let client_failed = |refusal| Poll::Ready(Err(Failure::Client(refusal)));
        if let Poll::Ready(Err(error)) =
            self.upload.poll(cx, self.client, upstream, &mut self.moved)
        {
            return client_failed(match error.kind() {
                io::ErrorKind::FileTooLarge => Refusal::BodyTooLarge,
                _ if error.kind() == io::ErrorKind::ConnectionReset || self.has_left(cx) => {
                    Refusal::Abandoned
                }
                _ => Refusal::Malformed(Flaw::Body),
            });
        }
        loop {
            if self.has_queued_interim {
                match poll_flush(cx, self.client, &mut self.moved) {
                    Poll::Ready(Ok(())) => self.has_queued_interim = false,
                    Poll::Ready(Err(_)) => return client_failed(Refusal::Abandoned),
                    Poll::Pending => break,
                }
            }
            match upstream.poll_answer(cx)? {
                Poll::Ready(mut head) if head.is_interim() => {
                    self.moved = true;
                    // The sidecar answers `Expect` itself.
                    if head.status != StatusCode::CONTINUE {
                        clean_interim(&mut head);
                        self.put_interim(&head);
                    }
                }
                Poll::Ready(head) => return Poll::Ready(Ok(head)),
                Poll::Pending => break,
            }
        }
        if self.has_left(cx) {
            return client_failed(Refusal::Abandoned);
        }
        let (pause, refusal) = match self.upload.awaited() {
            _ if self.has_queued_interim => (pauses.client, Some(Refusal::Abandoned)),
            _ if self.is_half_closed && HALF_CLOSED < pauses.read => {
                (HALF_CLOSED, Some(Refusal::Abandoned))
            }
            Awaited::Client => (pauses.client, Some(Refusal::SlowBody)),
            Awaited::Upstream => (pauses.send, None),
            Awaited::Nobody => (pauses.read, None),
        };
        ready!(self.poll_pause(cx, pause));
        Poll::Ready(Err(refusal.map_or(Failure::TimedOut, Failure::Client)))
    }

    /// Passes an answer on, with the rest of the upload. Returns how many bytes of its body it passed.
    pub fn relay<'s>(
        &'s mut self,
        answer: &'s mut Answer,
        is_last: bool,
    ) -> impl Future<Output = u64> {
        let is_tunnel = answer.head.status == StatusCode::SWITCHING_PROTOCOLS;
        if answer.capitalises_names {
            answer.head.capitalise_names();
        }
        self.client.put_answer(&mut answer.head, is_last);
        self.upload.commit();
        if is_tunnel {
            self.upload.reopen();
        }
        let mut download = Pump::unread();
        let upstream = answer.link.channel();
        let pauses = answer.pauses;
        async move {
            if let Err(cause) =
                poll_fn(|cx| self.poll_bodies(cx, upstream, &mut download, pauses, is_tunnel)).await
            {
                // An HTTP/2 connection gets a turn to send what came before the fault, which the reset would discard.
                tokio::task::yield_now().await;
                self.client.abort(cause.as_ref());
            }
            download.bytes
        }
    }

    /// An error has the upstream's, if it was the upstream that failed.
    fn poll_bodies(
        &mut self,
        cx: &mut Context<'_>,
        upstream: &mut dyn Upstream,
        download: &mut Pump,
        pauses: Pauses,
        is_tunnel: bool,
    ) -> Poll<Result<(), Option<io::Error>>> {
        if self.task.is_banned() {
            return Poll::Ready(Err(None));
        }
        match self.upload.poll(cx, self.client, upstream, &mut self.moved) {
            Poll::Ready(Err(_)) if is_tunnel => return Poll::Ready(Err(None)),
            // The answer has begun, and may be why the client gave up its upload.
            Poll::Ready(Err(error)) => {
                if error.kind() == io::ErrorKind::FileTooLarge {
                    self.worker.sidecar.metrics.bound_reached(Bound::BodySize);
                }
                self.is_half_closed = true;
            }
            _ => self.upload.discard_refused(cx, self.client, &mut self.moved),
        }
        let inspect = |piece: &mut Piece<'_>| {
            if let Piece::Trailers(trailers) = piece {
                clean_answer_trailers(trailers);
            }
            Ok(())
        };
        match download.poll(cx, upstream, self.client, &mut self.moved, inspect) {
            Poll::Ready(Err(Fault::Source(error))) => return Poll::Ready(Err(Some(error))),
            Poll::Ready(Err(Fault::Sink)) => return Poll::Ready(Err(None)),
            Poll::Ready(Ok(())) if !is_tunnel || self.upload.awaited() == Awaited::Nobody => {
                return Poll::Ready(Ok(()));
            }
            _ if !is_tunnel && self.has_left(cx) => return Poll::Ready(Err(None)),
            _ => {}
        }
        if download.awaits_sink() {
            return self.poll_slow_reader(cx, pauses.client).map(|()| Err(None));
        }
        let is_impatient = self.is_half_closed && !is_tunnel;
        let pause = if is_impatient { pauses.read.min(HALF_CLOSED) } else { pauses.read };
        self.poll_pause(cx, pause).map(|()| Err(None))
    }

    /// Sends the sidecar's own answer. Returns the length of its body.
    pub fn refuse<'s>(
        &'s mut self,
        refusal: Refusal<'s>,
        request: &'s Head,
        is_last: bool,
    ) -> impl Future<Output = u64> {
        self.task.begin(Doing::Overhead(self.last_progress));
        let mut bytes = None;
        poll_fn(move |cx| {
            if bytes.is_none() {
                bytes = put_refusal(cx, self.client, refusal, Some(request), is_last);
                self.moved = true;
            }
            match bytes.map(|_| poll_flush(cx, self.client, &mut self.moved)) {
                Some(Poll::Ready(Ok(()))) => return Poll::Ready(bytes.unwrap_or(0)),
                Some(Poll::Pending) => {
                    ready!(self.poll_slow_reader(cx, self.worker.bounds().client_timeout.0))
                }
                _ => {}
            }
            self.client.abort(None);
            Poll::Ready(0)
        })
    }

    fn has_left(&mut self, cx: &mut Context<'_>) -> bool {
        match self.client.poll_hang_up(cx) {
            Poll::Ready(Ok(())) => self.moved |= !std::mem::replace(&mut self.is_half_closed, true),
            Poll::Ready(Err(_)) => return true,
            Poll::Pending => {}
        }
        false
    }

    fn poll_slow_reader(&mut self, cx: &mut Context<'_>, pause: Duration) -> Poll<()> {
        ready!(self.poll_pause(cx, pause));
        self.worker.sidecar.metrics.bound_reached(Bound::ClientTimeout);
        Poll::Ready(())
    }

    /// Ready once nothing has moved for that long.
    #[inline]
    fn poll_pause(&mut self, cx: &mut Context<'_>, pause: Duration) -> Poll<()> {
        if std::mem::take(&mut self.moved) {
            self.last_progress = Instant::now();
        }
        self.timer.poll_until(cx, self.last_progress + pause)
    }
}
