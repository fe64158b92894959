//! Moves one body from one channel to another. It reads only as fast as the other side takes.

use std::{
    io,
    task::{Context, Poll, ready},
};

use crate::{transport::Channel, wire::Piece};

/// Small pieces that have come together leave together, up to about this much.
const BATCH_BYTES: usize = 16 << 10;

pub struct Pump {
    state: State,
    /// Since the last flush. The head counts as one byte.
    queued: usize,
    /// Nobody needs to see the data.
    may_pass_unread: bool,
    pub bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Reading,
    Flushing,
    FlushingLast,
    Done,
}

pub enum Fault {
    Source(io::Error),
    Sink,
}

impl Pump {
    /// For a sink in which a head is queued.
    pub fn new() -> Self {
        Self { state: State::Reading, queued: 1, may_pass_unread: false, bytes: 0 }
    }

    /// One that may keep data from `inspect`.
    pub fn unread() -> Self {
        Self { may_pass_unread: true, ..Self::new() }
    }

    pub fn is_done(&self) -> bool {
        self.state == State::Done
    }

    pub fn awaits_sink(&self) -> bool {
        matches!(self.state, State::Flushing | State::FlushingLast)
    }

    /// `inspect` sees each piece before it is passed on. `moved` is set if anything made progress.
    #[inline]
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut dyn Channel,
        sink: &mut dyn Channel,
        moved: &mut bool,
        mut inspect: impl FnMut(&mut Piece<'_>) -> io::Result<()>,
    ) -> Poll<Result<(), Fault>> {
        loop {
            let state = self.state;
            self.state = match state {
                State::Done => return Poll::Ready(Ok(())),
                State::Reading
                    if self.may_pass_unread && ready!(self.poll_pass(cx, source, sink))? =>
                {
                    *moved = true;
                    State::Flushing
                }
                State::Reading => match source.poll_piece(cx, sink.room()) {
                    Poll::Pending if self.queued == 0 => return Poll::Pending,
                    Poll::Pending => State::Flushing,
                    Poll::Ready(piece) => {
                        // What came before a fault is still passed on, if that needs no wait.
                        let mut piece = piece
                            .inspect_err(|_| drop(sink.poll_flush(cx)))
                            .map_err(Fault::Source)?;
                        inspect(&mut piece).map_err(Fault::Source)?;
                        sink.put(cx, &piece);
                        self.queued += piece.data().len();
                        self.bytes += piece.data().len() as u64;
                        *moved |= piece.is_end() || !piece.data().is_empty();
                        match piece.is_end() {
                            true => State::FlushingLast,
                            false if self.queued >= BATCH_BYTES => State::Flushing,
                            false => State::Reading,
                        }
                    }
                },
                flushing => {
                    let Poll::Ready(flushed) = poll_flush(cx, sink, moved) else {
                        source.hold(cx);
                        return Poll::Pending;
                    };
                    source.release();
                    flushed.map_err(|_| Fault::Sink)?;
                    self.queued = 0;
                    if flushing == State::FlushingLast { State::Done } else { State::Reading }
                }
            }
        }
    }

    /// Has the kernel move a large body between two plain sockets. Ready with whether the sink is to be flushed next.
    fn poll_pass(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut dyn Channel,
        sink: &mut dyn Channel,
    ) -> Poll<Result<bool, Fault>> {
        let pair = source.as_http1().zip(sink.as_http1());
        let Some((source, sink)) = pair.filter(|(source, sink)| source.can_pass_to(sink)) else {
            return Poll::Ready(Ok(false));
        };
        if self.queued > 0 {
            return Poll::Ready(Ok(true));
        }
        let passed = ready!(source.poll_pass_to(cx, sink)).map_err(Fault::Source)?;
        self.bytes += passed as u64;
        Poll::Ready(Ok(passed > 0))
    }
}

#[inline]
pub fn poll_flush(
    cx: &mut Context<'_>,
    sink: &mut dyn Channel,
    moved: &mut bool,
) -> Poll<io::Result<()>> {
    let before = sink.written();
    let flushed = sink.poll_flush(cx);
    *moved |= flushed.is_ready() || sink.written() != before;
    flushed
}
