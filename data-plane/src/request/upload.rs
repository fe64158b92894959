//! A request's body on its way to an upstream. It streams, and keeps its start only when a second attempt is allowed.

use std::{
    cell::{Cell, RefCell},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::{headers::clean_trailers, refusal::Refusal};
use crate::{connection::Client, metrics::Bound, worker::alarms::Alarm};

const REPLAY_BYTES: u64 = 64 << 10;

/// How long each party may pause.
pub struct Pauses {
    pub client: Duration,
    pub send: Duration,
    pub read: Duration,
}

pub struct Upload {
    client: Rc<Client>,
    pub alarm: Rc<Alarm>,
    pauses: Pauses,
    limit: u64,
    length: Option<u64>,
    source: RefCell<Incoming>,
    taken: Cell<u64>,
    /// All that was taken so far, or `None` once some of it is gone.
    kept: RefCell<Option<Vec<Bytes>>>,
    keeps: bool,
    ended: Cell<bool>,
    attempt: Cell<u32>,
    awaiting_client: Cell<bool>,
    /// Once the answer has begun, its pace is what the alarm watches.
    pub answered: Cell<bool>,
    fault: Cell<Option<Refusal>>,
    /// How long the answer may pause, while it is being waited for. Progress here starts that time anew.
    pub answer_pause: Cell<Option<Duration>>,
    /// An HTTP/2 upstream is sent the body by a task of its own.
    sender: Cell<Option<Waker>>,
}

impl Upload {
    pub fn new(
        source: Incoming,
        client: Rc<Client>,
        alarm: Rc<Alarm>,
        pauses: Pauses,
        limit: Option<u64>,
        keeps: bool,
    ) -> Rc<Self> {
        Rc::new(Self {
            client,
            alarm,
            pauses,
            limit: limit.unwrap_or(u64::MAX),
            length: source.size_hint().exact(),
            source: RefCell::new(source),
            taken: Cell::new(0),
            kept: RefCell::new(Some(Vec::new())),
            keeps,
            ended: Cell::new(false),
            attempt: Cell::new(0),
            awaiting_client: Cell::new(false),
            answered: Cell::new(false),
            fault: Cell::new(None),
            answer_pause: Cell::new(None),
            sender: Cell::new(None),
        })
    }

    pub fn can_restart(&self) -> bool {
        self.kept.borrow().is_some()
    }

    /// The body for a new attempt. Those of earlier attempts stop working.
    pub fn body(self: &Rc<Self>) -> UploadBody {
        self.abandon();
        self.wait_for(self.pauses.send, false);
        UploadBody(Some(Reader {
            upload: self.clone(),
            attempt: self.attempt.get(),
            chunks_sent: 0,
            bytes_sent: 0,
        }))
    }

    /// Why an attempt failed, if it was the client's doing.
    pub fn client_fault(&self, timed_out: bool) -> Option<Refusal> {
        if timed_out && self.awaiting_client.get() {
            self.client.worker.sidecar.metrics.bound_reached(Bound::ClientTimeout);
            return Some(Refusal::SlowBody);
        }
        self.fault.take()
    }

    fn wait_for(&self, pause: Duration, on_client: bool) {
        let already = self.awaiting_client.replace(on_client) && on_client;
        if !already && !self.answered.get() {
            self.alarm.set(pause);
        } else if let Some(pause) = self.answer_pause.get().filter(|_| !on_client) {
            self.alarm.set(pause);
        }
    }

    /// Makes whoever is sending the body stop.
    pub fn abandon(&self) {
        self.attempt.update(|attempt| attempt + 1);
        self.sender.take().into_iter().for_each(Waker::wake);
    }

    fn fail(&self, fault: Refusal) -> Poll<Option<Result<Frame<Bytes>, Abandoned>>> {
        self.fault.set(Some(fault));
        self.kept.take();
        Poll::Ready(Some(Err(Abandoned)))
    }

    fn poll_source(&self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Abandoned>>> {
        let mut source = self.source.borrow_mut();
        let Poll::Ready(next) = Pin::new(&mut *source).poll_frame(cx) else {
            self.wait_for(self.pauses.client, true);
            self.sender.set(Some(cx.waker().clone()));
            return Poll::Pending;
        };
        let Ok(mut frame) = next.transpose() else {
            return self.fail(Refusal::Malformed("the request's body is broken or incomplete"));
        };
        if frame.as_ref().is_none_or(Frame::is_trailers) || source.is_end_stream() {
            self.ended.set(true);
            self.client.activity.body_unread.set(false);
        }
        if let Some(trailers) = frame.as_mut().and_then(Frame::trailers_mut) {
            clean_trailers(trailers, true);
            self.kept.take();
        }
        if let Some(chunk) = frame.as_ref().and_then(Frame::data_ref) {
            self.taken.update(|taken| taken + chunk.len() as u64);
            if self.taken.get() > self.limit {
                self.client.worker.sidecar.metrics.bound_reached(Bound::BodySize);
                return self.fail(Refusal::BodyTooLarge);
            }
            match &mut *self.kept.borrow_mut() {
                Some(kept) if self.keeps && self.taken.get() <= REPLAY_BYTES && kept.len() < 64 => {
                    kept.push(chunk.clone())
                }
                kept => *kept = None,
            }
        }
        Poll::Ready(frame.map(Ok))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the request's body was abandoned")]
pub struct Abandoned;

/// Empty by default.
#[derive(Default)]
pub struct UploadBody(Option<Reader>);

struct Reader {
    upload: Rc<Upload>,
    attempt: u32,
    chunks_sent: usize,
    bytes_sent: u64,
}

impl Body for UploadBody {
    type Data = Bytes;
    type Error = Abandoned;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Abandoned>>> {
        let Some(reader) = &mut self.0 else { return Poll::Ready(None) };
        let upload = &reader.upload;
        if reader.attempt != upload.attempt.get() {
            return Poll::Ready(Some(Err(Abandoned)));
        }
        let replayed =
            upload.kept.borrow().as_ref().and_then(|kept| kept.get(reader.chunks_sent).cloned());
        let frame = match replayed {
            Some(chunk) => Some(Frame::data(chunk)),
            None if upload.ended.get() => None,
            None => std::task::ready!(upload.poll_source(cx)).transpose()?,
        };
        reader.chunks_sent += 1;
        reader.bytes_sent +=
            frame.as_ref().and_then(Frame::data_ref).map_or(0, |chunk| chunk.len() as u64);
        let all_sent = upload.length == Some(reader.bytes_sent)
            || (upload.ended.get() && reader.bytes_sent == upload.taken.get());
        upload.wait_for(if all_sent { upload.pauses.read } else { upload.pauses.send }, false);
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|reader| {
            reader.upload.ended.get() && reader.bytes_sent == reader.upload.taken.get()
        })
    }

    fn size_hint(&self) -> SizeHint {
        let left = self.0.as_ref().map_or(Some(0), |reader| {
            Some(reader.upload.length?.saturating_sub(reader.bytes_sent))
        });
        left.map(SizeHint::with_exact).unwrap_or_default()
    }
}
