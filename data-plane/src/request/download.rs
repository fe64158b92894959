//! A response's body on its way to the client. It is read from the upstream only as fast as the client takes it.

use std::{
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::{headers::clean_trailers, upload::Upload};
use crate::{
    access_log::Line,
    connection::Busy,
    upstream::connections::{Channel, Lease},
    worker::alarms::Alarm,
};

type Error = Box<dyn std::error::Error + Send + Sync>;

/// A request's hold on a server.
pub struct Exchange {
    pub lease: Lease,
    pub alarm: Rc<Alarm>,
}

pub struct Download {
    pub exchange: Exchange,
    /// Taken when the body ends.
    pub channel: Option<Channel>,
    pub source: Incoming,
    pub read_timeout: Duration,
    /// For HTTP/2 clients, whose connection stays lively while one stream is stalled.
    pub stall_timeout: Option<Duration>,
    pub waiting: bool,
    pub upload: Option<Rc<Upload>>,
    /// Held back for one poll, so that hyper first sends what came before it.
    pub error: Option<Error>,
}

impl Download {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        if let Some(error) = self.error.take() {
            return Poll::Ready(Some(Err(error)));
        }
        let mut source = Pin::new(&mut self.source);
        let polled = match &mut self.channel {
            Some(Channel::Http1(connection)) => {
                connection.poll_with(cx, |cx| source.as_mut().poll_frame(cx))
            }
            _ => source.poll_frame(cx).map(Some),
        };
        let alarm = &self.exchange.alarm;
        self.upload.iter().for_each(|upload| {
            upload.answer_pause.set(polled.is_pending().then_some(self.read_timeout))
        });
        let Poll::Ready(next) = polled else {
            if !std::mem::replace(&mut self.waiting, true) {
                alarm.set(self.read_timeout);
            }
            return alarm.poll(cx).map(|()| Some(Err("the upstream went silent".into())));
        };
        self.waiting = false;
        match self.stall_timeout {
            Some(timeout) => alarm.set_fatal(timeout),
            None => alarm.clear(),
        }
        self.error = match next.map(Option::transpose) {
            Some(Ok(mut frame)) => {
                if let Some(trailers) = frame.as_mut().and_then(Frame::trailers_mut) {
                    clean_trailers(trailers, false);
                }
                return Poll::Ready(frame.map(Ok));
            }
            Some(Err(error)) => Some(error.into()),
            None => Some("the upstream hung up".into()),
        };
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

impl Drop for Download {
    /// The connection is pooled only if it is idle, which it is not in the middle of a body.
    fn drop(&mut self) {
        self.upload.iter().for_each(|upload| upload.abandon());
        if let Some(Channel::Http1(connection)) = self.channel.take() {
            self.exchange.lease.give_back(connection);
        }
    }
}

pub enum Content {
    Own(Bytes),
    Upstream(Download),
}

pub struct ResponseBody {
    pub content: Content,
    /// Written to the access log when it is dropped.
    pub line: Option<Box<Line>>,
    pub _busy: Busy,
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let next = match &mut self.content {
            Content::Own(bytes) => {
                (!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes))))
            }
            Content::Upstream(download) => std::task::ready!(download.poll_frame(cx)),
        };
        if let (Some(line), Some(Ok(frame))) = (&mut self.line, &next) {
            line.entry.bytes += frame.data_ref().map_or(0, Bytes::len);
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        match &self.content {
            Content::Own(bytes) => bytes.is_empty(),
            Content::Upstream(download) => {
                download.error.is_none() && download.source.is_end_stream()
            }
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Own(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Content::Upstream(download) => download.source.size_hint(),
        }
    }
}
