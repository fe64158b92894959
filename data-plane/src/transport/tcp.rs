//! A TCP socket whose small writes wait in its worker's outbox until the tasks that were ready have run.
//!
//! System calls that follow each other find the kernel's code in the cache, which makes each cheaper. With no other
//! work there is no delay. To its owner the outbox is a part of the kernel's buffer, except that a close does not wait for it.

use std::{
    cell::RefCell,
    future::poll_fn,
    io::{self, ErrorKind, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker, ready},
};

use rustix::{
    io::Errno,
    net::{SendFlags, Shutdown, send, shutdown},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::TcpStream,
};

use super::buffers::{self, SMALL};

/// All that was written is with the kernel.
const CLEAR: u32 = u32::MAX;
/// The kernel had no room, and a task of its own is sending the rest.
const CONGESTED: u32 = u32::MAX - 1;

thread_local! {
    static OUTBOX: RefCell<Outbox> = const { RefCell::new(Outbox { queue: Vec::new(), sender: None }) };
}

struct Outbox {
    queue: Vec<(Arc<Shared>, Vec<u8>)>,
    /// `None` on a thread that is not a worker's, where writes go out at once.
    sender: Option<Waker>,
}

pub struct Tcp(Arc<Shared>);

struct Shared {
    socket: TcpStream,
    /// `CLEAR`, `CONGESTED`, or its place in the queue. Only one thread ever changes it.
    state: AtomicU32,
    /// A socket reports a reset only once. After a write has had it, reads would see an ordinary end.
    was_reset: AtomicBool,
    /// A write has failed. Later ones are not queued, so that they fail in sight of their owner.
    is_broken: AtomicBool,
}

/// Opens this thread's outbox, and never ends.
pub async fn run_outbox() {
    poll_fn(|cx| {
        OUTBOX.with_borrow_mut(|Outbox { queue, sender }| {
            sender.get_or_insert_with(|| cx.waker().clone());
            for (shared, bytes) in queue.drain(..).filter(|(_, bytes)| !bytes.is_empty()) {
                // With no owner, nothing would limit how long the rest may take.
                let has_owner = Arc::strong_count(&shared) > 1;
                shared.send_queued(bytes, has_owner);
            }
        });
        Poll::Pending
    })
    .await
}

impl Shared {
    #[inline]
    fn send(&self, bytes: &[u8], flags: SendFlags) -> io::Result<usize> {
        self.noting_failure(
            send(&self.socket, bytes, flags | SendFlags::NOSIGNAL).map_err(Errno::into),
        )
    }

    #[inline]
    fn noting_failure(&self, written: io::Result<usize>) -> io::Result<usize> {
        written.inspect_err(|error| {
            self.is_broken.fetch_or(error.kind() != ErrorKind::WouldBlock, Relaxed);
            self.was_reset.fetch_or(error.kind() == ErrorKind::ConnectionReset, Relaxed);
        })
    }

    #[inline]
    fn send_queued(self: &Arc<Self>, mut bytes: Vec<u8>, may_wait: bool) {
        let sent = match self.send(&bytes, SendFlags::empty()) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            sent => sent.unwrap_or(bytes.len()),
        };
        if sent < bytes.len() && may_wait {
            self.state.store(CONGESTED, Relaxed);
            tokio::spawn(self.clone().send_slowly(bytes[sent..].to_vec()));
        } else {
            self.state.store(CLEAR, Relaxed);
        }
        buffers::give_back(&mut bytes);
    }

    async fn send_slowly(self: Arc<Self>, bytes: Vec<u8>) {
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let sending =
                self.socket.async_io(Interest::WRITABLE, || self.send(rest, SendFlags::empty()));
            let Ok(sent) = sending.await else { break };
            rest = &rest[sent..];
        }
        self.state.store(CLEAR, Relaxed);
    }
}

impl Tcp {
    pub fn new(socket: TcpStream) -> Self {
        Self(Arc::new(Shared {
            socket,
            state: AtomicU32::new(CLEAR),
            was_reset: AtomicBool::new(false),
            is_broken: AtomicBool::new(false),
        }))
    }

    /// For writes of the caller's own, which must wait for `poll_clear`.
    pub fn socket(&self) -> &TcpStream {
        &self.0.socket
    }

    /// Ready once all that was written before is with the kernel.
    #[inline]
    pub fn poll_clear(&self, cx: &mut Context<'_>) -> Poll<()> {
        if let place @ ..CONGESTED = self.0.state.load(Relaxed) {
            let take = |outbox: &mut Outbox| {
                Some(std::mem::take(&mut outbox.queue.get_mut(place as usize)?.1))
            };
            self.0.send_queued(OUTBOX.with_borrow_mut(take).unwrap_or_default(), true);
        }
        if self.0.state.load(Relaxed) == CLEAR {
            return Poll::Ready(());
        }
        // Whatever wakes the task that sends the rest wakes this one too. If there is room already, that task is about to run.
        if self.0.socket.poll_write_ready(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// The bytes wait to share their packet with the close, which must follow at once.
    pub fn poll_write_last(&self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_now(cx, |_| self.0.send(bytes, SendFlags::MORE))
    }

    fn poll_write_now(
        &self,
        cx: &mut Context<'_>,
        write: impl Fn(&TcpStream) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        let socket = &self.0.socket;
        ready!(self.poll_clear(cx));
        loop {
            ready!(socket.poll_write_ready(cx))?;
            match socket.try_io(Interest::WRITABLE, || write(socket)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => return Poll::Ready(self.0.noting_failure(written)),
            }
        }
    }

    /// Returns false if this thread has no outbox.
    #[inline]
    fn queue(&self, slices: &[IoSlice<'_>]) -> bool {
        OUTBOX.with_borrow_mut(|Outbox { queue, sender }| {
            let Some(sender) = sender else { return false };
            if queue.is_empty() {
                sender.wake_by_ref();
            }
            let mut bytes = buffers::take(SMALL);
            for slice in slices {
                bytes.extend_from_slice(slice);
            }
            self.0.state.store(queue.len() as u32, Relaxed);
            queue.push((self.0.clone(), bytes));
            true
        })
    }
}

impl Drop for Tcp {
    /// Stops the task that is sending the rest.
    fn drop(&mut self) {
        if self.0.state.load(Relaxed) == CONGESTED {
            let _ = shutdown(&self.0.socket, Shutdown::Both);
        }
    }
}

impl AsyncRead for Tcp {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Shared { socket, was_reset, .. } = &*self.0;
        let mut read = None;
        while read.is_none() {
            ready!(socket.poll_read_ready(cx))?;
            let outcome = socket.try_io(Interest::READABLE, || {
                let length = *read.insert(socket.try_read_buf(buffer)?);
                // A short read has emptied the socket. Saying so spares the next read a system call.
                (length == 0 || buffer.remaining() == 0).ok_or(ErrorKind::WouldBlock.into())
            });
            outcome.or_else(|error| (error.kind() == ErrorKind::WouldBlock).ok_or(error))?;
        }
        let is_cut = read == Some(0) && was_reset.load(Relaxed);
        Poll::Ready((!is_cut).ok_or(ErrorKind::ConnectionReset.into()))
    }
}

impl AsyncWrite for Tcp {
    #[inline]
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    #[inline]
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length = slices.iter().map(|slice| slice.len()).sum();

        if (1..=SMALL).contains(&length)
            && self.0.state.load(Relaxed) == CLEAR
            && !self.0.is_broken.load(Relaxed)
            && self.queue(slices)
        {
            return Poll::Ready(Ok(length));
        }
        self.poll_write_now(cx, |socket| socket.try_write_vectored(slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_clear(cx));
        Poll::Ready(Ok(shutdown(&self.0.socket, Shutdown::Write)?))
    }
}
