//! A socket, with what was read and not yet used, and what was queued and not yet written.

use std::{
    io::{self, ErrorKind, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::BufMut;
use tokio::io::AsyncWrite;
use tokio_util::io::poll_read_buf;

use super::{
    Socket,
    buffers::{self, LARGE, SMALL},
};

pub struct Stream {
    pub socket: Socket,
    input: Vec<u8>,
    output: Vec<u8>,
    /// How much of each buffer is done with.
    used: u32,
    sent: u32,
    /// All that the socket ever took. It wraps around, and only shows that there is progress.
    pub written: u32,
    /// The last read was a large one, so the next gets a large buffer.
    is_flowing: bool,
    is_finished: bool,
}

impl Stream {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            input: Vec::new(),
            output: Vec::new(),
            used: 0,
            sent: 0,
            written: 0,
            is_flowing: false,
            is_finished: false,
        }
    }

    #[inline]
    pub fn input(&self) -> &[u8] {
        &self.input[self.used as usize..]
    }

    /// Returns the first bytes of the input, which are then no longer part of it.
    #[inline]
    pub fn take(&mut self, length: usize) -> &[u8] {
        let start = self.used as usize;
        self.used += length as u32;
        &self.input[start..self.used as usize]
    }

    /// Gives up the input's buffer if nothing is left in it.
    #[inline]
    pub fn release(&mut self) {
        if self.used as usize == self.input.len() {
            buffers::give_back(&mut self.input);
            self.used = 0;
        }
    }

    /// Reads more input, and says how much; none at its end.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>, wanted: usize) -> Poll<io::Result<usize>> {
        self.release();
        if self.input.is_empty() {
            self.input =
                buffers::take(if self.is_flowing && wanted > SMALL { LARGE } else { SMALL });
        } else {
            self.input.drain(..std::mem::take(&mut self.used) as usize);
            self.input.reserve(SMALL / 4);
        }
        let wanted = wanted.min(self.input.capacity() - self.input.len());
        let read =
            poll_read_buf(Pin::new(&mut self.socket), cx, &mut (&mut self.input).limit(wanted));
        match read {
            Poll::Ready(Ok(length @ 1..)) => self.is_flowing = length >= SMALL,
            _ => self.release(),
        }
        read
    }

    /// Reads as much as heads take.
    #[inline]
    pub fn poll_fill_some(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        self.poll_fill(cx, SMALL)
    }

    /// Where to queue bytes.
    #[inline]
    pub fn output(&mut self) -> &mut Vec<u8> {
        if self.output.capacity() == 0 {
            self.output = buffers::take(SMALL);
        }
        &mut self.output
    }

    #[inline]
    pub fn unsent(&self) -> usize {
        self.output.len() - self.sent as usize
    }

    /// Queues two parts. Large ones are not worth a copy, so the socket first gets as much as it takes.
    #[inline]
    pub fn put(&mut self, cx: &mut Context<'_>, mut parts: [&[u8]; 2]) {
        if self.unsent() + parts[0].len() + parts[1].len() > SMALL {
            self.write_through(cx, &mut parts);
        }
        for part in parts.into_iter().filter(|part| !part.is_empty()) {
            self.output().extend_from_slice(part);
        }
    }

    fn write_through(&mut self, cx: &mut Context<'_>, parts: &mut [&[u8]; 2]) {
        while !parts[0].is_empty() {
            let slices = [&self.output[self.sent as usize..], parts[0], parts[1]].map(IoSlice::new);
            let written = Pin::new(&mut self.socket).poll_write_vectored(cx, &slices);
            let Poll::Ready(Ok(mut length)) = written.map(|written| self.note(written)) else {
                break;
            };
            let mut share = |part: usize| {
                let share = length.min(part);
                length -= share;
                share
            };
            self.sent += share(self.unsent()) as u32;
            *parts = parts.map(|part| &part[share(part.len())..]);
        }
        self.output.drain(..std::mem::take(&mut self.sent) as usize);
    }

    #[inline]
    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let unsent @ [_, ..] = &self.output[self.sent as usize..] {
            let written = ready!(Pin::new(&mut self.socket).poll_write(cx, unsent));
            self.sent += self.note(written)? as u32;
        }
        buffers::give_back(&mut self.output);
        self.sent = 0;
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    #[inline]
    fn note(&mut self, written: io::Result<usize>) -> io::Result<usize> {
        let length = written?;
        self.written = self.written.wrapping_add(length as u32);
        (length > 0).ok_or(ErrorKind::WriteZero)?;
        Ok(length)
    }

    /// Writes what is queued so that its end shares a packet with the close, which must follow at once.
    pub fn poll_flush_last(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let (Some(tcp), unsent @ [_, ..]) =
            (self.socket.plain(), &self.output[self.sent as usize..])
        {
            let written = ready!(tcp.poll_write_last(cx, unsent));
            self.sent += self.note(written)? as u32;
        }
        ready!(self.poll_flush(cx))?;
        self.socket.poll_clear(cx).map(Ok)
    }

    /// Writes what is queued, and tells the peer that nothing follows.
    pub fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_finished {
            return Poll::Ready(Ok(()));
        }
        ready!(self.poll_flush_last(cx))?;
        // It fails if the peer has closed first, which is no loss.
        let _ = ready!(Pin::new(&mut self.socket).poll_shutdown(cx));
        self.is_finished = true;
        Poll::Ready(Ok(()))
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// Finishes, and then drops input until it ends. Ready with true each time that it has dropped some.
    pub fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        if ready!(self.poll_finish(cx)).is_err() {
            return Poll::Ready(false);
        }
        self.take(self.input().len());
        self.poll_fill(cx, LARGE).map(|read| read.is_ok_and(|length| length > 0))
    }
}
