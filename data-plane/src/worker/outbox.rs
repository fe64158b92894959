//! Sends a worker's small writes together, once the tasks that were ready have run.
//!
//! System calls that follow each other find the kernel's code in the cache and their
//! receivers awake, which makes each much cheaper. With no other work there is no delay.

use std::{
    cell::{Cell, RefCell},
    io::{self, IoSlice},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use rustix::{
    io::Errno,
    net::{SendFlags, Shutdown, send, shutdown},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    task::spawn_local,
};

use super::accept::Load;

/// Larger writes are not worth a copy, and go out at once.
const SMALL: usize = 16 << 10;
const SPARE_BUFFERS: usize = 128;
/// How long the last bytes for a socket that was dropped may wait for room.
const ORPHANED: Duration = Duration::from_secs(60);

thread_local! {
    static QUEUED: RefCell<Vec<Rc<Writer>>> = const { RefCell::new(Vec::new()) };
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// A TCP socket whose small writes go through the outbox. They are sent even if it is dropped first.
pub struct Batched {
    reader: OwnedReadHalf,
    writer: Rc<Writer>,
}

struct Writer {
    socket: RefCell<Option<OwnedWriteHalf>>,
    unsent: RefCell<Vec<u8>>,
    /// The socket was full, and a task of its own is sending the rest.
    congested: Cell<bool>,
    waiting: Cell<Option<Waker>>,
    /// Keeps a client's connection counted, and so a stopping process alive, until all is sent.
    _load: Option<Load>,
}

impl Batched {
    pub fn new(socket: TcpStream, load: Option<Load>) -> Self {
        let (reader, writer) = socket.into_split();
        let writer = Writer {
            socket: RefCell::new(Some(writer)),
            unsent: RefCell::default(),
            congested: Cell::new(false),
            waiting: Cell::new(None),
            _load: load,
        };
        Self { reader, writer: Rc::new(writer) }
    }

    /// Makes the close a reset.
    pub fn abort(&self) {
        self.writer.send();
        let _ = socket2::SockRef::from(self.reader.as_ref()).set_linger(Some(Duration::ZERO));
    }

    /// Ready once all that was written before is with the kernel.
    fn poll_clear(&self, cx: &Context<'_>) -> Poll<()> {
        self.writer.send();
        self.poll_room(cx)
    }

    fn poll_room(&self, cx: &Context<'_>) -> Poll<()> {
        if self.writer.congested.get() {
            self.writer.waiting.set(Some(cx.waker().clone()));
            return Poll::Pending;
        }
        Poll::Ready(())
    }

    fn with_socket<T>(
        &self,
        work: impl FnOnce(Pin<&mut OwnedWriteHalf>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        self.writer
            .socket
            .borrow_mut()
            .as_mut()
            .map_or(Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())), |socket| {
                work(Pin::new(socket))
            })
    }
}

impl Writer {
    fn send(self: &Rc<Self>) {
        if self.congested.get() || self.unsent.borrow().is_empty() {
            return;
        }
        let mut bytes = self.unsent.take();
        let sent = self.socket.borrow().as_ref().map_or(bytes.len(), |socket| {
            // The last bytes of a connection share their packet with its close.
            let is_last = Rc::strong_count(self) == 1;
            let sent = send(
                socket.as_ref(),
                &bytes,
                if is_last { SendFlags::NOSIGNAL | SendFlags::MORE } else { SendFlags::NOSIGNAL },
            );
            if is_last && sent == Ok(bytes.len()) {
                let _ = shutdown(socket.as_ref(), Shutdown::Write);
            }
            // A broken socket shows at the next read or write.
            sent.unwrap_or_else(|error| if error == Errno::AGAIN { 0 } else { bytes.len() })
        });
        if sent < bytes.len() {
            self.congested.set(true);
            spawn_local(self.clone().send_slowly(bytes, sent));
            return;
        }
        bytes.clear();
        SPARE.with_borrow_mut(|spare| spare.extend((spare.len() < SPARE_BUFFERS).then_some(bytes)));
    }

    async fn send_slowly(self: Rc<Self>, bytes: Vec<u8>, sent: usize) {
        let Some(mut socket) = self.socket.take() else { return };
        let mut rest = &bytes[sent..];
        while !rest.is_empty() {
            match tokio::time::timeout(ORPHANED, tokio::io::AsyncWriteExt::write(&mut socket, rest))
                .await
            {
                Ok(Ok(sent)) => rest = &rest[sent..],
                Err(_) if Rc::strong_count(&self) > 1 => {}
                _ => break,
            }
        }
        self.socket.replace(Some(socket));
        self.congested.set(false);
        self.waiting.take().into_iter().for_each(Waker::wake);
    }
}

impl Drop for Writer {
    /// Closing the socket is enough, and saves the system call that the half would make.
    fn drop(&mut self) {
        self.socket.take().into_iter().for_each(OwnedWriteHalf::forget);
    }
}

impl AsyncRead for Batched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Batched {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_room(cx));
        let length = slices.iter().map(|slice| slice.len()).sum::<usize>();
        if self.writer.unsent.borrow().len() + length > SMALL {
            ready!(self.poll_clear(cx));
            return self.with_socket(|socket| socket.poll_write_vectored(cx, slices));
        }
        let mut unsent = self.writer.unsent.borrow_mut();
        if unsent.is_empty() {
            *unsent = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
            QUEUED.with_borrow_mut(|queued| {
                if queued.is_empty() {
                    spawn_local(async {
                        QUEUED.take().into_iter().for_each(|writer| writer.send())
                    });
                }
                queued.push(self.writer.clone());
            });
        }
        unsent.reserve(length);
        slices.iter().for_each(|slice| unsent.extend_from_slice(slice));
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// What is queued needs nothing more from the caller.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_clear(cx));
        self.with_socket(|socket| socket.poll_shutdown(cx))
    }
}
