//! A client's socket, with or without TLS, and the view of it that hyper gets.

use std::{
    io::{self, IoSlice},
    mem::MaybeUninit,
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio_rustls::server::TlsStream;

use super::{
    Client,
    activity::{FAREWELL, Mode},
    request_line::{RequestLine, skip_blank_lines},
};
use crate::{upstream::dial::Duplex, worker::outbox::Batched};

pub enum Socket {
    Plain(Batched),
    Tls(Box<TlsStream<Batched>>),
}

impl Socket {
    fn io(&mut self) -> Pin<&mut dyn Duplex> {
        match self {
            Self::Plain(socket) => Pin::new(socket),
            Self::Tls(socket) => Pin::new(&mut **socket),
        }
    }

    /// The next bytes; none at the end of input. It holds no buffer while it waits.
    pub async fn read_some(&mut self) -> Bytes {
        std::future::poll_fn(|cx| {
            let mut space = [MaybeUninit::uninit(); 8192];
            let mut buffer = ReadBuf::uninit(&mut space);
            self.io().poll_read(cx, &mut buffer).map(|_| Bytes::copy_from_slice(buffer.filled()))
        })
        .await
    }

    /// Closing with input unread would reset the connection, and the client could lose the answer.
    pub async fn close_after(mut self, last_words: &[u8], linger: Duration) {
        let closing = async {
            self.io().write_all(last_words).await?;
            self.io().shutdown().await?;
            while !self.read_some().await.is_empty() {}
            io::Result::Ok(())
        };
        let _ = tokio::time::timeout(linger, closing).await;
    }

    /// Tells a TLS client that nothing was cut off.
    pub fn close(mut self) {
        if let Self::Tls(_) = self {
            let _ = self.io().poll_shutdown(&mut Context::from_waker(std::task::Waker::noop()));
        }
    }

    /// Tells the client that something was.
    pub fn reset(self) {
        let socket = match &self {
            Self::Plain(socket) => socket,
            Self::Tls(socket) => socket.get_ref().0,
        };
        socket.abort();
    }
}

/// Replays bytes that were read ahead, and keeps the client's activity up to date.
pub struct Watched {
    pub socket: Socket,
    pub unread: Bytes,
    pub client: Rc<Client>,
    line: RequestLine,
}

impl Watched {
    pub fn new(socket: Socket, unread: Bytes, client: Rc<Client>) -> Self {
        let mut line = RequestLine::default();
        let is_http1 = client.activity.mode.get() == Mode::Http1;
        let unread = unread.slice_ref(skip_blank_lines(&unread));
        let unread = is_http1.then(|| line.take(&unread)).flatten().unwrap_or(unread);
        Self { socket, unread, client, line }
    }

    fn note_write<T>(&self, outcome: Poll<T>) -> Poll<T> {
        self.client.activity.write_polled(outcome.is_pending());
        outcome
    }
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            if !self.unread.is_empty() {
                let mut unread = std::mem::take(&mut self.unread);
                buffer.put_slice(&unread.split_to(unread.len().min(buffer.remaining())));
                self.unread = if unread.is_empty() { Bytes::new() } else { unread };
                return Poll::Ready(Ok(()));
            }
            let before = buffer.filled().len();
            ready!(self.socket.io().poll_read(cx, buffer))?;
            let (fresh, activity) = (&buffer.filled()[before..], &self.client.activity);
            if fresh.is_empty() && activity.withholds_end() {
                return Poll::Pending;
            }
            let starts_head =
                !fresh.is_empty() && activity.bytes_read(skip_blank_lines(fresh).is_empty());
            let of_line = starts_head || self.line.is_unfinished();
            let Some(instead) = of_line.then(|| self.line.take(fresh)).flatten() else {
                return Poll::Ready(Ok(()));
            };
            self.unread = instead;
            buffer.set_filled(before);
        }
    }
}

impl AsyncWrite for Watched {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let outcome = self.socket.io().poll_write(cx, bytes);
        self.note_write(outcome)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outcome = self.socket.io().poll_write_vectored(cx, slices);
        self.note_write(outcome)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &mut self.socket {
            Socket::Tls(socket) if socket.get_ref().1.wants_write() => {
                let outcome = Pin::new(socket).poll_flush(cx);
                self.note_write(outcome)
            }
            _ => Poll::Ready(Ok(())),
        }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self.client.activity.mode.get() {
            // The socket comes back to us, and we know better how to close it.
            Mode::Http1 => Poll::Ready(Ok(())),
            Mode::Tunnel => self.socket.io().poll_shutdown(cx),
            // A client that is still receiving sends window updates, which a closed socket would answer with a reset.
            Mode::Http2 => {
                ready!(self.socket.io().poll_shutdown(cx))?;
                loop {
                    if self.client.activity.idle_timeout.replace(FAREWELL) != FAREWELL {
                        self.client.activity.restart();
                    }
                    if ready!(pin!(self.socket.read_some()).poll(cx)).is_empty() {
                        return Poll::Ready(Ok(()));
                    }
                    self.client.activity.restart();
                }
            }
        }
    }
}
