//! One HTTP/2 stream, from a client or to a server.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Bytes, BytesMut};
use h2::{
    Reason, RecvStream, SendStream,
    client::{ResponseFuture, SendRequest},
    server::SendResponse,
};
use http::{HeaderMap, Method, Request, uri::Scheme};

use super::{Channel, Downstream, Upstream};
use crate::wire::{Flaw, Framing, Head, Piece, http2 as wire};

/// What a stream, or a connection's socket, holds for a peer that is slow to take it.
pub const SEND_BUFFER: usize = 64 << 10;
/// They are not flow-controlled, so a client that does not read could make them pile up.
const MAX_INTERIM_ANSWERS: u8 = 16;

pub struct Http2<Role> {
    role: Role,
    incoming: Option<RecvStream>,
    /// Taken when the body has ended.
    outgoing: Option<SendStream<Bytes>>,
    /// The piece that was handed out last, and what has come since while no more was wanted.
    piece: Bytes,
    gathered: BytesMut,
    unreleased: usize,
    /// It goes to h2 only as the peer's window allows, so the request lasts until its last byte can be sent.
    queued: BytesMut,
    end: Option<End>,
    written: u32,
    /// Shown at the next flush.
    error: Option<h2::Error>,
    is_head_request: bool,
}

enum End {
    WithData,
    WithTrailers(Box<HeaderMap>),
}

pub struct Answering {
    reply: SendResponse<Bytes>,
    interim_answers: u8,
}

pub struct Asking {
    connection: SendRequest<Bytes>,
    scheme: Scheme,
    answer: Option<ResponseFuture>,
}

/// The server did nothing with a request, since its connection was closing.
#[derive(Debug, thiserror::Error)]
#[error("it takes no more requests on this connection")]
pub struct Unsent;

/// The request cannot be put into HTTP/2.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Unwritable(pub Flaw);

/// What h2 made of an error, if it came from there.
pub fn cause(error: &io::Error) -> Option<&h2::Error> {
    error.get_ref()?.downcast_ref()
}

impl<Role> Http2<Role> {
    fn new(role: Role, incoming: Option<RecvStream>, is_head_request: bool) -> Self {
        let piece = Bytes::new();
        Self {
            role,
            incoming,
            outgoing: None,
            piece,
            gathered: BytesMut::new(),
            unreleased: 0,
            queued: BytesMut::new(),
            end: None,
            written: 0,
            error: None,
            is_head_request,
        }
    }
}

impl Http2<Answering> {
    pub fn accept(request: Request<RecvStream>, reply: SendResponse<Bytes>) -> (Self, Head) {
        let (parts, body) = request.into_parts();
        let has_ended = body.is_end_stream();
        let head = wire::read_request(parts, has_ended);
        let role = Answering { reply, interim_answers: 0 };
        (Self::new(role, (!has_ended).then_some(body), head.method == Method::HEAD), head)
    }

    /// Ready once the body has begun or ended, with whether it has ended with nothing in it.
    pub fn poll_is_empty(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        self.hold(cx);
        match self.incoming.as_ref().is_none_or(RecvStream::is_end_stream) {
            _ if !self.gathered.is_empty() => Poll::Ready(false),
            true => Poll::Ready(true),
            false => Poll::Pending,
        }
    }

    /// The client is still sending a body.
    pub fn expects_input(&self) -> bool {
        self.incoming.is_some()
    }
}

impl Http2<Asking> {
    pub fn open(connection: SendRequest<Bytes>, scheme: Scheme) -> Self {
        Self::new(Asking { connection, scheme, answer: None }, None, false)
    }
}

impl<Role: Send> Channel for Http2<Role> {
    fn poll_piece(&mut self, cx: &mut Context<'_>, _: usize) -> Poll<io::Result<Piece<'_>>> {
        let Some(incoming) = &mut self.incoming else { return Poll::Ready(Ok(Piece::Last(&[]))) };
        let data = if self.gathered.is_empty() {
            ready!(incoming.poll_data(cx))
        } else {
            Some(Ok(std::mem::take(&mut self.gathered).freeze()))
        };
        let Some(data) = data else {
            let trailers = ready!(incoming.poll_trailers(cx)).map_err(io::Error::other)?;
            self.incoming = None;
            let trailers = trailers.map(|fields| Box::new(wire::read_trailers(&fields)));
            return Poll::Ready(Ok(trailers.map_or(Piece::Last(&[]), Piece::Trailers)));
        };
        self.piece = data.map_err(io::Error::other)?;
        self.unreleased += self.piece.len();
        if !incoming.is_end_stream() {
            return Poll::Ready(Ok(Piece::Data(&self.piece)));
        }
        self.release_window();
        self.incoming = None;
        Poll::Ready(Ok(Piece::Last(&self.piece)))
    }

    fn release(&mut self) {
        self.piece = Bytes::new();
        self.release_window();
    }

    /// The window counts only data. Each small frame that stayed in h2 would take many times its size, and in the end close the connection.
    fn hold(&mut self, cx: &mut Context<'_>) {
        self.piece = Bytes::new();
        let Some(incoming) = &mut self.incoming else { return };
        // The end, or an error, shows again when the next piece is asked for.
        while let Poll::Ready(Some(Ok(data))) = incoming.poll_data(cx) {
            self.gathered.extend_from_slice(&data);
        }
    }

    fn room(&self) -> usize {
        SEND_BUFFER
    }

    fn put(&mut self, _: &mut Context<'_>, piece: &Piece<'_>) {
        if self.outgoing.is_some() {
            self.queued.extend_from_slice(piece.data());
            self.end = match piece {
                Piece::Data(_) => None,
                Piece::Last(_) => Some(End::WithData),
                Piece::Trailers(trailers) => {
                    Some(End::WithTrailers(Box::new(wire::write_fields(trailers))))
                }
            };
        }
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_send(cx).map_err(io::Error::other)
    }

    fn written(&self) -> u32 {
        self.written
    }
}

impl<Role> Http2<Role> {
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), h2::Error>> {
        self.error.take().map_or(Ok(()), Err)?;
        let Some(outgoing) = &mut self.outgoing else { return Poll::Ready(Ok(())) };
        let mut has_ended = false;
        while !self.queued.is_empty() {
            outgoing.reserve_capacity(self.queued.len());
            let length = outgoing.capacity().min(self.queued.len());
            if length == 0 {
                ready!(outgoing.poll_capacity(cx)).ok_or(Reason::STREAM_CLOSED)??;
                continue;
            }
            has_ended = length == self.queued.len() && matches!(self.end, Some(End::WithData));
            let data = if length == self.queued.len() {
                std::mem::take(&mut self.queued)
            } else {
                self.queued.split_to(length)
            };
            outgoing.send_data(data.freeze(), has_ended)?;
            self.written = self.written.wrapping_add(length as u32);
        }
        match self.end.take() {
            None => return Poll::Ready(Ok(())),
            Some(End::WithData) if has_ended => {}
            Some(End::WithData) => outgoing.send_data(Bytes::new(), true)?,
            Some(End::WithTrailers(trailers)) => outgoing.send_trailers(*trailers)?,
        }
        self.outgoing = None;
        Poll::Ready(Ok(()))
    }

    fn release_window(&mut self) {
        if let (Some(incoming), length @ 1..) =
            (&mut self.incoming, std::mem::take(&mut self.unreleased))
        {
            // It fails only for more than was received.
            let _ = incoming.flow_control().release_capacity(length);
        }
    }
}

impl Downstream for Http2<Answering> {
    fn put_interim(&mut self, head: &Head) {
        if self.role.interim_answers < MAX_INTERIM_ANSWERS {
            self.role.interim_answers += 1;
            self.error = self.role.reply.send_informational(wire::write_answer(head)).err();
        }
    }

    fn put_answer(&mut self, head: &mut Head, _: bool) {
        let is_whole = head.body == Framing::Empty || self.is_head_request;
        match self.role.reply.send_response(wire::write_answer(head), is_whole) {
            Ok(outgoing) => self.outgoing = (!is_whole).then_some(outgoing),
            Err(error) => self.error = Some(error),
        }
    }

    /// It does not wait for the client's window, and the body is shared, so a refused stream holds next to nothing.
    fn put_whole_answer(
        &mut self,
        _: &mut Context<'_>,
        head: &mut Head,
        body: &Bytes,
        is_last: bool,
    ) {
        self.put_answer(head, is_last);
        if let Some(mut outgoing) = self.outgoing.take() {
            self.error = outgoing.send_data(body.clone(), true).err();
        }
    }

    fn is_cancelled(&mut self) -> bool {
        self.poll_hang_up(&mut Context::from_waker(Waker::noop())).is_ready()
    }

    fn poll_hang_up(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let reset = match &mut self.outgoing {
            Some(outgoing) => outgoing.poll_reset(cx),
            None => self.role.reply.poll_reset(cx),
        };
        reset.map(|_| Err(io::ErrorKind::ConnectionReset.into()))
    }

    fn abort(&mut self, error: Option<&io::Error>) {
        let passed_on = error.and_then(cause).and_then(h2::Error::reason);
        let reason = passed_on.filter(|&reason| reason != Reason::NO_ERROR);
        self.role.reply.send_reset(reason.unwrap_or(Reason::INTERNAL_ERROR));
        self.incoming = None;
    }
}

impl Upstream for Http2<Asking> {
    fn put_request(&mut self, head: &Head) -> io::Result<()> {
        let request = wire::write_request(head, self.role.scheme.clone())
            .map_err(|flaw| io::Error::other(Unwritable(flaw)))?;
        let is_whole = head.body == Framing::Empty;
        let sent = self.role.connection.send_request(request, is_whole);
        let (answer, outgoing) = sent.map_err(|_| io::Error::other(Unsent))?;
        self.role.answer = Some(answer);
        self.outgoing = (!is_whole).then_some(outgoing);
        self.is_head_request = head.method == Method::HEAD;
        Ok(())
    }

    fn poll_answer(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Head>> {
        let answer = self.role.answer.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let parts = match ready!(answer.poll_informational(cx)) {
            Some(interim) => interim.map_err(io::Error::other)?.into_parts().0,
            None => {
                let answer = ready!(Pin::new(answer).poll(cx)).map_err(io::Error::other)?;
                let (parts, body) = answer.into_parts();
                self.role.answer = None;
                self.incoming = (!body.is_end_stream()).then_some(body);
                parts
            }
        };
        let head = wire::read_answer(&parts, self.incoming.is_none(), self.is_head_request);
        Poll::Ready(head.map_err(io::Error::other))
    }
}
