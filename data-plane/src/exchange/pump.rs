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
        Self { state: State::Reading, queued: 1, bytes: 0 }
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
            self.state = match self.state {
                State::Done => return Poll::Ready(Ok(())),
                State::Reading => match source.poll_piece(cx, sink.room()) {
                    Poll::Pending if self.queued == 0 => return Poll::Pending,
                    Poll::Pending => State::Flushing,
                    Poll::Ready(piece) => {
                        let mut piece = piece.map_err(Fault::Source)?;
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
                    let flushed = poll_flush(cx, sink, moved);
                    source.release(flushed.is_ready());
                    ready!(flushed).map_err(|_| Fault::Sink)?;
                    self.queued = 0;
                    if flushing == State::FlushingLast { State::Done } else { State::Reading }
                }
            }
        }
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
