//! A connection to a server, in either version of HTTP, and one request's use of it.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use h2::client::{Builder, SendRequest};
use http::uri::Scheme;
use tokio::sync::OwnedSemaphorePermit;

use super::dial::Dialer;
use crate::transport::{
    Corked, Stream, Upstream,
    http1::Http1,
    http2::{Asking, Http2, SEND_BUFFER},
};

/// On one connection, unless the server allows fewer.
const HTTP2_STREAMS: usize = 100;
const STREAM_WINDOW: u32 = 256 << 10;
/// What h2 may hold in small frames until their streams have had a turn. Past it, all of them would fail.
const SMALL_FRAMES: usize = 64 << 20;

/// A connection's place under the sidecar's bound. The sidecar's own requests need none.
type Permit = Option<OwnedSemaphorePermit>;

pub enum Link {
    Http1(Box<Http1Connection>),
    Http2(Box<Http2<Asking>>, Arc<Http2Connection>),
}

pub struct Http1Connection {
    pub http1: Http1,
    /// How many sweeps have found it idle.
    pub idle_sweeps: u32,
    _permit: Permit,
}

/// Each stream holds a reference.
pub struct Http2Connection {
    requests: SendRequest<Bytes>,
    scheme: Scheme,
    /// It failed a request and takes no new ones. Its other streams go on.
    is_retired: AtomicBool,
}

impl Link {
    pub async fn open(dialer: &Dialer, http2: bool, permit: Permit) -> io::Result<Self> {
        let stream = Stream::new(dialer.dial(http2).await?);
        if http2 {
            return Ok(Http2Connection::start(stream, dialer.scheme(), permit).await?.stream());
        }
        let connection =
            Http1Connection { http1: Http1::new(stream), idle_sweeps: 0, _permit: permit };
        Ok(Self::Http1(Box::new(connection)))
    }

    pub fn channel(&mut self) -> &mut dyn Upstream {
        match self {
            Self::Http1(connection) => &mut connection.http1,
            Self::Http2(stream, _) => &mut **stream,
        }
    }

    /// Whether the server has closed it, though no request was sent.
    pub fn is_stale(&mut self) -> bool {
        match self {
            Self::Http1(connection) => !connection.http1.is_quiet(),
            Self::Http2(_, connection) => !connection.is_usable(),
        }
    }

    /// Keeps further requests off its connection.
    pub fn retire(self) {
        if let Self::Http2(_, connection) = self {
            connection.is_retired.store(true, Relaxed);
        }
    }
}

impl Http2Connection {
    /// Its task ends once this and all its streams are dropped.
    async fn start(stream: Stream, scheme: Scheme, permit: Permit) -> io::Result<Arc<Self>> {
        let socket = Corked::new(stream);
        let handshake = Builder::new()
            .initial_window_size(STREAM_WINDOW)
            // It covers all its streams' windows, so one slow client cannot stall the others.
            .initial_connection_window_size((HTTP2_STREAMS as u32 + 1) * STREAM_WINDOW)
            .initial_max_send_streams(HTTP2_STREAMS)
            .max_header_list_size(256 << 10)
            .max_send_buffer_size(SEND_BUFFER)
            .data_frame_budget(SMALL_FRAMES)
            .enable_push(false)
            .handshake(socket.clone());
        let (requests, mut connection) = handshake.await.map_err(io::Error::other)?;
        tokio::spawn(poll_fn(move |cx| {
            let _counted = &permit;
            let has_ended = Pin::new(&mut connection).poll(cx).is_ready();
            // A failed write is not the end: the server's last answers may still be there to read.
            let _ = socket.poll_uncork(cx);
            if has_ended { Poll::Ready(()) } else { Poll::Pending }
        }));
        Ok(Arc::new(Self { requests, scheme, is_retired: AtomicBool::new(false) }))
    }

    pub fn stream(self: Arc<Self>) -> Link {
        Link::Http2(Box::new(Http2::open(self.requests.clone(), self.scheme.clone())), self)
    }

    pub fn is_usable(&self) -> bool {
        let cx = &mut Context::from_waker(Waker::noop());
        !self.is_retired.load(Relaxed)
            && !matches!(self.requests.clone().poll_ready(cx), Poll::Ready(Err(_)))
    }

    pub fn max_streams(&self) -> usize {
        self.requests.current_max_send_streams().clamp(1, HTTP2_STREAMS)
    }
}
