//! Messages over sockets. A client and an upstream look the same from here on, in either version of HTTP.

mod buffers;
mod corked;
pub mod http1;
pub mod http2;
mod socket;
mod splice;
mod stream;
mod tcp;
mod timer;

use std::{
    io,
    task::{Context, Poll},
};

use bytes::Bytes;

pub use self::{
    corked::Corked,
    socket::Socket,
    stream::Stream,
    tcp::{Tcp, run_outbox},
    timer::Timer,
};
use crate::wire::{Head, Piece};

/// One exchange with a peer: a body that comes in, and one that goes out.
pub trait Channel: Send {
    /// The next piece that has come, of about `wanted` bytes at most.
    fn poll_piece(&mut self, cx: &mut Context<'_>, wanted: usize) -> Poll<io::Result<Piece<'_>>>;

    /// The pieces so far were delivered, so the peer may send more in their place.
    fn release(&mut self);

    /// The pieces so far are waiting for a slow receiver, and no more are wanted yet.
    fn hold(&mut self, cx: &mut Context<'_>);

    /// How large a piece `put` takes without holding it for long.
    fn room(&self) -> usize;

    /// Queues a piece. A failure shows in the next flush.
    fn put(&mut self, cx: &mut Context<'_>, piece: &Piece<'_>);

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;

    /// A number that changes while a flush makes progress.
    fn written(&self) -> u32;

    fn as_http1(&mut self) -> Option<&mut http1::Http1> {
        None
    }
}

/// Drops a piece of a body that nobody wants. Ready with whether more may follow.
pub fn poll_discard(channel: &mut dyn Channel, cx: &mut Context<'_>) -> Poll<bool> {
    let goes_on =
        channel.poll_piece(cx, usize::MAX).map(|piece| piece.is_ok_and(|piece| !piece.is_end()));
    channel.release();
    goes_on
}

/// The channel to a client.
pub trait Downstream: Channel {
    /// Queues a 1xx answer, if the client can take one.
    fn put_interim(&mut self, head: &Head);

    /// Queues the answer's head. `is_last` asks for no further request on this connection.
    fn put_answer(&mut self, head: &mut Head, is_last: bool);

    /// Queues an answer of the sidecar's own.
    fn put_whole_answer(
        &mut self,
        cx: &mut Context<'_>,
        head: &mut Head,
        body: &Bytes,
        is_last: bool,
    );

    /// Whether the client has taken its request back already.
    fn is_cancelled(&mut self) -> bool {
        false
    }

    /// Ready once the client has stopped sending, or with an error once it is gone.
    fn poll_hang_up(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;

    /// Ends the exchange so that the client cannot take what it got for a whole answer.
    fn abort(&mut self, cause: Option<&io::Error>);
}

/// The channel to a server.
pub trait Upstream: Channel {
    fn put_request(&mut self, head: &Head) -> io::Result<()>;

    /// The head of the next answer, which may be a 1xx.
    fn poll_answer(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Head>>;
}
