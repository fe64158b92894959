//! A connection to a client or to a server, with or without TLS.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use rustix::net::sockopt;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::UnixStream,
};
use tokio_rustls::TlsStream;

use super::Tcp;

pub enum Socket {
    Tcp(Tcp),
    Tls(Box<TlsStream<Tcp>>),
    Unix(Box<UnixStream>),
}

macro_rules! with_each {
    ($socket:expr, $inner:ident => $call:expr) => {
        match $socket.get_mut() {
            Socket::Tcp($inner) => $call,
            Socket::Tls($inner) => $call,
            Socket::Unix($inner) => $call,
        }
    };
}

impl Socket {
    /// If it is TCP with no TLS.
    pub fn plain(&self) -> Option<&Tcp> {
        if let Self::Tcp(socket) = self { Some(socket) } else { None }
    }

    fn tcp(&self) -> Option<&Tcp> {
        if let Self::Tls(tls) = self { Some(tls.get_ref().0) } else { self.plain() }
    }

    /// Ready once a close would lose nothing that was written.
    pub fn poll_clear(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.tcp().map_or(Poll::Ready(()), |tcp| tcp.poll_clear(cx))
    }

    /// Makes the close a reset.
    pub fn reset(&self) {
        if let Some(tcp) = self.tcp() {
            let _ = sockopt::set_socket_linger(tcp.socket(), Some(Duration::ZERO));
        }
    }
}

impl AsyncRead for Socket {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        with_each!(self, socket => Pin::new(socket).poll_read(cx, buffer))
    }
}

impl AsyncWrite for Socket {
    #[inline]
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        with_each!(self, socket => Pin::new(socket).poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        with_each!(self, socket => Pin::new(socket).poll_write_vectored(cx, slices))
    }

    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        with_each!(self, socket => Pin::new(socket).poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        with_each!(self, socket => Pin::new(socket).poll_shutdown(cx))
    }
}
