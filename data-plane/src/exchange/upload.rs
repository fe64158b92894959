//! A request's body on its way to an upstream. It streams, and its start is kept only when a second attempt is allowed.

use std::{
    cell::Cell,
    io,
    task::{Context, Poll, ready},
};

use super::{
    headers::clean_request_trailers,
    pump::{Fault, Pump},
};
use crate::{
    transport::{Channel, poll_discard},
    wire::Piece,
};

const REPLAY_BYTES: usize = 64 << 10;
/// Over all the streams of one connection.
const CONNECTION_REPLAY_BYTES: usize = 256 << 10;

pub struct Upload<'a> {
    pump: Pump,
    /// The upstream has stopped taking it, or the client has broken it off.
    is_stopped: bool,
    /// What the limit on its size still allows.
    room: u64,
    has_ended: bool,
    replay: Replay<'a>,
}

/// A copy of all that was read so far, for as long as that is little.
struct Replay<'a> {
    /// `None` once some of it is gone.
    copy: Option<Vec<u8>>,
    is_wanted: bool,
    connection_total: &'a Cell<u32>,
}

/// Whom an upload is waiting for.
#[derive(Clone, Copy, PartialEq)]
pub enum Awaited {
    Client,
    Upstream,
    Nobody,
}

impl<'a> Upload<'a> {
    pub fn new(connection_total: &'a Cell<u32>) -> Self {
        let replay = Replay { copy: Some(Vec::new()), is_wanted: false, connection_total };
        Self { pump: Pump::new(), is_stopped: false, room: u64::MAX, has_ended: false, replay }
    }

    pub fn allow(&mut self, max_bytes: u64, may_be_sent_again: bool) {
        self.room = max_bytes;
        self.replay.is_wanted = may_be_sent_again;
    }

    pub fn can_restart(&self) -> bool {
        self.replay.copy.is_some()
    }

    /// Begins an attempt, with what earlier ones have read. The head must be queued already.
    #[inline]
    pub fn restart(&mut self, cx: &mut Context<'_>, upstream: &mut dyn Channel) {
        self.pump = Pump::new();
        self.is_stopped = false;
        if let Some(copy @ [_, ..]) = self.replay.copy.as_deref() {
            upstream.put(cx, &Piece::Data(copy));
        }
    }

    /// No further attempt follows.
    pub fn commit(&mut self) {
        self.replay.forget();
    }

    /// What the client sends from here on is a tunnel's.
    pub fn reopen(&mut self) {
        self.pump = Pump::new();
        self.room = u64::MAX;
        self.has_ended = false;
    }

    pub fn awaited(&self) -> Awaited {
        match self.pump.awaits_sink() {
            _ if self.pump.is_done() || self.is_stopped => Awaited::Nobody,
            true => Awaited::Upstream,
            false => Awaited::Client,
        }
    }

    pub fn is_delivered(&self) -> bool {
        self.pump.is_done()
    }

    /// An error is the client's. An upstream that stops reading may still have answered, so that is none.
    #[inline]
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        client: &mut dyn Channel,
        upstream: &mut dyn Channel,
        moved: &mut bool,
    ) -> Poll<io::Result<()>> {
        if self.awaited() == Awaited::Nobody {
            return Poll::Ready(Ok(()));
        }
        let inspect = |piece: &mut Piece<'_>| {
            let room = self.room.checked_sub(piece.data().len() as u64);
            self.room = room.ok_or(io::ErrorKind::FileTooLarge)?;
            self.has_ended = piece.is_end();
            if let Piece::Trailers(trailers) = piece {
                clean_request_trailers(trailers);
                self.replay.forget();
            }
            self.replay.keep(piece.data());
            Ok(())
        };
        match ready!(self.pump.poll(cx, client, upstream, moved, inspect)) {
            Err(Fault::Source(error)) => {
                // Nothing more is read or sent.
                self.is_stopped = true;
                self.has_ended = true;
                return Poll::Ready(Err(error));
            }
            Err(Fault::Sink) => self.is_stopped = true,
            Ok(()) => {}
        }
        Poll::Ready(Ok(()))
    }

    /// Drops what the upstream has refused, since a client may send its whole body before it reads.
    #[inline]
    pub fn discard_refused(
        &mut self,
        cx: &mut Context<'_>,
        client: &mut dyn Channel,
        moved: &mut bool,
    ) {
        while self.is_stopped
            && !self.has_ended
            && let Poll::Ready(goes_on) = poll_discard(client, cx)
        {
            self.has_ended = !goes_on;
            *moved = true;
        }
    }
}

impl Replay<'_> {
    #[inline]
    fn keep(&mut self, data: &[u8]) {
        let total = self.connection_total.get() as usize + data.len();
        match &mut self.copy {
            _ if data.is_empty() => {}
            Some(copy)
                if self.is_wanted
                    && copy.len() + data.len() <= REPLAY_BYTES
                    && total <= CONNECTION_REPLAY_BYTES =>
            {
                copy.extend_from_slice(data);
                self.connection_total.set(total as u32);
            }
            _ => self.forget(),
        }
    }

    #[inline]
    fn forget(&mut self) {
        let length = self.copy.take().map_or(0, |copy| copy.len());
        self.connection_total.update(|total| total - length as u32);
    }
}

impl Drop for Replay<'_> {
    fn drop(&mut self) {
        self.forget();
    }
}
