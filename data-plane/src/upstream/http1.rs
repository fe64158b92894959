//! An HTTP/1 connection to an upstream that has no task of its own.
//!
//! The request's task polls it, which saves two task switches a request. hyper's
//! channels would still wake that task for work that it is already doing, so the
//! connection gets a waker that only reaches the task while the task is waiting.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures_util::task::AtomicWaker;
use hyper::client::conn::http1::{Builder, Connection, Parts, SendRequest};
use hyper_util::rt::TokioIo;

use super::{
    dial::{Forgiving, Socket},
    server::Server,
};
use crate::request::{headers::MAX_HEADER_LINES, upload::UploadBody};

/// Bounds a response's header, and how much of its body is read ahead.
const BUFFER_BYTES: usize = 256 << 10;

/// Set and read only on the worker's own thread.
struct Relay {
    woken: AtomicBool,
    waiting_task: AtomicWaker,
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.woken.store(true, Relaxed);
        self.waiting_task.wake();
    }
}

pub struct Http1 {
    pub sender: SendRequest<UploadBody>,
    /// Taken apart when it ends, which is when hyper hands back a request that it never began to send.
    connection: Option<Connection<TokioIo<Forgiving>, UploadBody>>,
    remains: Option<Parts<TokioIo<Forgiving>>>,
    relay: Arc<Relay>,
    waker: Waker,
    /// How many sweeps have found it idle.
    pub idle_sweeps: u32,
}

/// How the sidecar speaks HTTP/1 to a server, in its own requests too.
pub fn dialect(server: &Server) -> Builder {
    let mut builder = Builder::new();
    builder
        .title_case_headers(server.title_case)
        .max_buf_size(BUFFER_BYTES)
        .max_headers(MAX_HEADER_LINES)
        .allow_spaces_after_header_name_in_responses(true);
    builder
}

impl Http1 {
    pub async fn handshake(socket: Socket, server: &Server) -> hyper::Result<Box<Self>> {
        let (sender, connection) =
            dialect(server).handshake(TokioIo::new(Forgiving(socket))).await?;
        let relay =
            Arc::new(Relay { woken: AtomicBool::new(true), waiting_task: AtomicWaker::new() });
        Ok(Box::new(Self {
            sender,
            connection: Some(connection),
            remains: None,
            waker: relay.clone().into(),
            relay,
            idle_sweeps: 0,
        }))
    }

    /// Lets the connection do whatever it was woken for.
    fn drive(&mut self) {
        while self.relay.woken.load(Relaxed) {
            self.relay.woken.store(false, Relaxed);
            let cx = &mut Context::from_waker(&self.waker);
            if let Some(ended) =
                self.connection.take_if(|connection| Pin::new(connection).poll(cx).is_ready())
            {
                self.remains = Some(ended.into_parts());
            }
        }
    }

    /// Polls something that only this connection can complete, such as its response or that response's body.
    /// `None` means that the connection has ended without completing it.
    pub fn poll_with<T>(
        &mut self,
        cx: &Context<'_>,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Option<T>> {
        loop {
            self.drive();
            match poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(value) => return Poll::Ready(Some(value)),
                Poll::Pending if self.relay.woken.load(Relaxed) => {}
                Poll::Pending if self.connection.is_none() => return Poll::Ready(None),
                Poll::Pending => {
                    self.relay.waiting_task.register(cx.waker());
                    return Poll::Pending;
                }
            }
        }
    }

    /// Whether it can take a request. A close that has arrived is noticed here.
    pub fn is_idle(&mut self) -> bool {
        self.drive();
        self.connection.is_some() && self.sender.is_ready()
    }

    /// After a 101: the socket, and what was read past the response.
    pub fn into_parts(self) -> Option<Parts<TokioIo<Forgiving>>> {
        self.remains.or(self.connection.map(Connection::into_parts))
    }
}
