//! An HTTP/1 connection, to a client or to a server. The request's own task drives it.

use std::{
    future::poll_fn,
    io::{self, ErrorKind},
    pin::pin,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use http::{Method, StatusCode, Version};
use tokio::task::coop::unconstrained;

use super::{
    Channel, Downstream, Stream, Upstream,
    buffers::{LARGE, SMALL},
    splice::poll_splice,
};
use crate::wire::{Decoder, Encoder, Flaw, Found, Framing, Head, HeadReader, Name, Piece};

/// Some clients send a blank line after a body (RFC 9112, 2.2). More must not keep a connection open.
const MAX_BLANK_BYTES: u8 = 8;

pub struct Http1 {
    pub stream: Stream,
    heads: HeadReader,
    incoming: Decoder,
    outgoing: Encoder,
    /// What matters of the request under way.
    request: Asked,
    /// Neither side has ruled out a further request.
    stays_open: bool,
    ending: Ending,
    blank_bytes: u8,
}

#[derive(Clone, Copy, Default)]
struct Asked {
    is_head: bool,
    is_http10: bool,
    is_last: bool,
    has_body: bool,
    /// It was answered with an error.
    was_refused: bool,
}

/// Whether the outgoing message is the connection's last, and whether all of it is queued.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    No,
    AfterBody,
    Now,
}

impl Http1 {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            heads: HeadReader::default(),
            incoming: Decoder::Done,
            outgoing: Encoder::new(Framing::Empty),
            request: Asked::default(),
            stays_open: true,
            ending: Ending::No,
            blank_bytes: 0,
        }
    }

    /// The next request's head, or `None` if the client is done.
    pub fn poll_request(
        &mut self,
        cx: &mut Context<'_>,
        max_bytes: usize,
    ) -> Poll<Result<Option<Head>, Flaw>> {
        self.request = Asked::default();
        loop {
            while let [b'\r' | b'\n', ..] = self.stream.input() {
                self.stream.take(1);
                self.blank_bytes += 1;
                if self.blank_bytes > MAX_BLANK_BYTES {
                    return Poll::Ready(Ok(None));
                }
            }
            if let input @ [_, ..] = self.stream.input()
                && let Some((mut head, length)) = self.heads.request(input, max_bytes)?
            {
                head.flaw = self.begin_message(&head, length).err().or(head.flaw);
                self.request = Asked::by(&head);
                self.stays_open = !self.request.is_last && head.flaw.is_none();
                self.blank_bytes = 0;
                return Poll::Ready(Ok(Some(head)));
            }
            if !matches!(ready!(self.stream.poll_fill_some(cx)), Ok(1..)) {
                return Poll::Ready(Ok(None));
            }
        }
    }

    /// Moves past a head. A flaw in what came with it is found before any of the message is passed on.
    fn begin_message(&mut self, head: &Head, length: usize) -> Result<(), Flaw> {
        self.stream.take(length);
        self.stream.release();
        self.incoming = Decoder::new(head.body);
        if head.body == Framing::Chunked {
            self.incoming.check(self.stream.input())
        } else {
            Ok(())
        }
    }

    /// From here on, bytes pass both ways until each side has closed.
    fn become_tunnel(&mut self) {
        self.incoming = Decoder::UntilClose;
        self.outgoing = Encoder::new(Framing::UntilClose);
        self.request.is_last = false;
        self.stays_open = false;
        self.ending = Ending::AfterBody;
    }

    /// Both messages are whole, and another exchange may follow.
    pub fn is_reusable(&self) -> bool {
        self.stays_open
            && self.incoming == Decoder::Done
            && self.outgoing.is_done()
            && self.stream.unsent() == 0
    }

    /// A close would reset the connection, and the client could lose its answer.
    pub fn expects_input(&self) -> bool {
        self.stream.is_finished()
            && (self.incoming != Decoder::Done || !self.stream.input().is_empty())
    }

    /// Whether a server has neither closed the connection, nor sent what was not asked for.
    pub fn is_quiet(&mut self) -> bool {
        if !self.stream.input().is_empty() {
            return false;
        }
        // A read that yields for fairness would look like silence.
        let read = pin!(unconstrained(poll_fn(|cx| self.stream.poll_fill_some(cx))));
        read.poll(&mut Context::from_waker(Waker::noop())).is_pending()
    }

    /// Whether the body that is coming in can go to the sink without being read.
    pub fn can_pass_to(&self, sink: &Self) -> bool {
        matches!(self.incoming, Decoder::Bytes(left) if left > SMALL as u64 && sink.outgoing.left() == Some(left))
            && self.stream.input().is_empty()
            && self.stream.socket.plain().is_some()
            && sink.stream.socket.plain().is_some()
    }

    /// Passes on a part of such a body, to a sink that is flushed. Says how much; none if it has to be read after all.
    pub fn poll_pass_to(
        &mut self,
        cx: &mut Context<'_>,
        sink: &mut Self,
    ) -> Poll<io::Result<usize>> {
        let left = sink.outgoing.left().unwrap_or(0);
        let passed = ready!(poll_splice(cx, &self.stream, &mut sink.stream, left))?;
        let rest = Framing::Length(left - passed as u64);
        self.incoming = Decoder::new(rest);
        sink.outgoing = Encoder::new(rest);
        Poll::Ready(Ok(passed))
    }

    /// What the end of the input means for the body that is coming in.
    fn input_ended(&mut self, error: Option<io::Error>) -> io::Result<Piece<'_>> {
        // A server that refuses an upload and closes without reading it ends its answer with a reset.
        let is_forgiven = |error: &io::Error| {
            error.kind() == ErrorKind::ConnectionReset
                && self.request.has_body
                && self.request.was_refused
        };
        if self.incoming == Decoder::UntilClose && error.as_ref().is_none_or(is_forgiven) {
            self.incoming = Decoder::Done;
            return Ok(Piece::Last(&[]));
        }
        Err(error.unwrap_or_else(|| io::Error::other(Flaw::Body)))
    }
}

impl Asked {
    fn by(head: &Head) -> Self {
        Self {
            is_head: head.method == Method::HEAD,
            is_http10: head.version == Version::HTTP_10,
            is_last: !keeps_alive(head),
            has_body: head.body != Framing::Empty,
            was_refused: false,
        }
    }
}

fn keeps_alive(head: &Head) -> bool {
    !head.lists(Name::Connection, b"close")
        && (head.version == Version::HTTP_11 || head.lists(Name::Connection, b"keep-alive"))
}

impl Channel for Http1 {
    fn poll_piece(&mut self, cx: &mut Context<'_>, wanted: usize) -> Poll<io::Result<Piece<'_>>> {
        loop {
            let piece = match self.incoming.step(self.stream.input()).map_err(io::Error::other)? {
                (Found::Data, length) => Piece::Data(self.stream.take(length)),
                (Found::Last, length) => Piece::Last(self.stream.take(length)),
                (Found::End(trailers), length) => {
                    self.stream.take(length);
                    trailers.map_or(Piece::Last(&[]), Piece::Trailers)
                }
                (Found::Framing, length) => {
                    self.stream.take(length);
                    continue;
                }
                (Found::Nothing, _) => match ready!(self.stream.poll_fill(cx, wanted)) {
                    Ok(1..) => continue,
                    ended => self.input_ended(ended.err())?,
                },
            };
            return Poll::Ready(Ok(piece));
        }
    }

    fn release(&mut self) {
        self.stream.release();
    }

    fn hold(&mut self, _: &mut Context<'_>) {
        self.stream.release();
    }

    fn room(&self) -> usize {
        LARGE
    }

    fn put(&mut self, cx: &mut Context<'_>, piece: &Piece<'_>) {
        let parts = self.outgoing.frame(piece, self.stream.output());
        self.stream.put(cx, parts);
        if piece.is_end() && self.ending == Ending::AfterBody {
            self.ending = Ending::Now;
        }
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // A client that has said that it sends no more needs no warning of the close, unless TLS calls for one.
        let closes_at_once = || {
            self.request.is_last
                && !self.request.has_body
                && self.incoming == Decoder::Done
                && self.stream.input().is_empty()
                && self.stream.socket.plain().is_some()
        };
        match self.ending {
            Ending::No | Ending::AfterBody => self.stream.poll_flush(cx),
            Ending::Now if closes_at_once() => self.stream.poll_flush_last(cx),
            Ending::Now => self.stream.poll_finish(cx),
        }
    }

    fn written(&self) -> u32 {
        self.stream.written
    }

    fn as_http1(&mut self) -> Option<&mut Http1> {
        Some(self)
    }
}

impl Downstream for Http1 {
    fn put_interim(&mut self, head: &Head) {
        if !self.request.is_http10 {
            head.write_answer(self.stream.output());
        }
    }

    fn put_answer(&mut self, head: &mut Head, is_last: bool) {
        head.body = match head.body {
            _ if self.request.is_head => Framing::Empty,
            Framing::Chunked | Framing::UntilClose if self.request.is_http10 => Framing::UntilClose,
            Framing::UntilClose => Framing::Chunked,
            known => known,
        };
        self.outgoing = Encoder::new(head.body);
        // The rest of a body that was not read must not be taken for a request.
        self.stays_open &=
            !is_last && self.incoming == Decoder::Done && head.body != Framing::UntilClose;
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            self.become_tunnel();
        } else if !self.stays_open {
            head.add(Name::Connection, b"close");
            self.ending = Ending::AfterBody;
        } else if self.request.is_http10 {
            head.add(Name::Connection, b"keep-alive");
        }
        head.write_answer(self.stream.output());
    }

    fn put_whole_answer(
        &mut self,
        cx: &mut Context<'_>,
        head: &mut Head,
        body: &Bytes,
        is_last: bool,
    ) {
        self.put_answer(head, is_last);
        self.put(cx, &Piece::Last(body));
    }

    fn poll_hang_up(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // What follows the request stays unread until its turn, and a close behind it is not seen.
        if self.incoming != Decoder::Done || !self.stream.input().is_empty() {
            return Poll::Pending;
        }
        match ready!(self.stream.poll_fill_some(cx))? {
            0 => Poll::Ready(Ok(())),
            _ => Poll::Pending,
        }
    }

    fn abort(&mut self, _: Option<&io::Error>) {
        self.stays_open = false;
        self.ending = Ending::No;
        if self.outgoing.ends_by_closing() || self.stream.unsent() > 0 {
            self.stream.socket.reset();
        }
    }
}

impl Upstream for Http1 {
    fn put_request(&mut self, head: &Head) -> io::Result<()> {
        head.write_request(self.stream.output());
        self.outgoing = Encoder::new(head.body);
        self.request = Asked::by(head);
        // Until an answer says otherwise.
        self.stays_open = false;
        Ok(())
    }

    fn poll_answer(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Head>> {
        loop {
            if let input @ [_, ..] = self.stream.input()
                && let Some((head, length)) =
                    self.heads.answer(input, self.request.is_head).map_err(io::Error::other)?
            {
                self.begin_message(&head, length).map_err(io::Error::other)?;
                self.request.was_refused = head.status.as_u16() >= 400;
                self.stays_open = keeps_alive(&head)
                    && head.body != Framing::UntilClose
                    && !head.status.is_informational();
                if head.status == StatusCode::SWITCHING_PROTOCOLS {
                    self.become_tunnel();
                }
                return Poll::Ready(Ok(head));
            }
            if ready!(self.stream.poll_fill_some(cx))? == 0 {
                return Poll::Ready(Err(io::Error::other("it closed the connection")));
            }
        }
    }
}
