//! A connection to a client or to a server, with or without TLS.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use rustix::net::{SendFlags, send, sockopt};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpStream, UnixStream},
};
use tokio_rustls::TlsStream;

pub enum Socket {
    Tcp(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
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
    pub fn plain(&self) -> Option<&TcpStream> {
        if let Self::Tcp(socket) = self { Some(socket) } else { None }
    }

    /// Makes the close a reset.
    pub fn reset(&self) {
        let socket = if let Self::Tls(tls) = self { Some(tls.get_ref().0) } else { self.plain() };
        if let Some(socket) = socket {
            let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
        }
    }

    /// Tries to write the last bytes so that they share their packet with the close, and says how many it took.
    pub fn write_last(&self, bytes: &[u8]) -> usize {
        let flags = SendFlags::NOSIGNAL | SendFlags::MORE;
        self.plain().and_then(|socket| send(socket, bytes, flags).ok()).unwrap_or(0)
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
