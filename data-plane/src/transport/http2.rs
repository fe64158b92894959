//! One HTTP/2 stream, from a client or to a server, and the socket under its connection.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h2::{
    Reason, RecvStream, SendStream,
    client::{ResponseFuture, SendRequest},
    server::SendResponse,
};
use http::{Method, Request, uri::Scheme};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Channel, Downstream, Stream, Upstream, buffers::SMALL};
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
    /// The piece that was handed out last.
    piece: Bytes,
    unreleased: usize,
    room: usize,
    /// Shown at the next flush.
    error: Option<h2::Error>,
    is_head_request: bool,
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
            unreleased: 0,
            room: SMALL,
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
        let Some(data) = ready!(incoming.poll_data(cx)) else {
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

    fn release(&mut self, were_delivered: bool) {
        self.piece = Bytes::new();
        if were_delivered {
            self.release_window();
        }
    }

    fn room(&self) -> usize {
        self.room
    }

    fn put(&mut self, _: &mut Context<'_>, piece: &Piece<'_>) {
        let Some(outgoing) = &mut self.outgoing else { return };
        let sent = match piece {
            Piece::Trailers(trailers) => outgoing.send_trailers(wire::write_fields(trailers)),
            _ => outgoing.send_data(Bytes::copy_from_slice(piece.data()), piece.is_end()),
        };
        self.error = self.error.take().or(sent.err());
        self.outgoing.take_if(|_| piece.is_end());
    }

    /// Ready once the peer's window has room for more than is queued.
    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(error) = self.error.take() {
            return Poll::Ready(Err(io::Error::other(error)));
        }
        let Some(outgoing) = &mut self.outgoing else { return Poll::Ready(Ok(())) };
        outgoing.reserve_capacity(SEND_BUFFER);
        while outgoing.capacity() == 0 {
            let capacity = ready!(outgoing.poll_capacity(cx)).ok_or(io::ErrorKind::BrokenPipe)?;
            capacity.map_err(io::Error::other)?;
        }
        self.room = outgoing.capacity().max(SMALL);
        // A stream that goes quiet must not keep a part of the connection's window from the others.
        outgoing.reserve_capacity(0);
        Poll::Ready(Ok(()))
    }

    fn written(&self) -> u32 {
        0
    }
}

impl<Role> Http2<Role> {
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

/// The socket as h2 gets it. h2 flushes after each frame of data; this gathers them into one write,
/// which whoever polls the connection makes afterwards through a clone.
#[derive(Clone)]
pub struct Corked(pub Arc<Mutex<Stream>>);

impl Corked {
    pub fn new(stream: Stream) -> Self {
        Self(Arc::new(Mutex::new(stream)))
    }

    pub fn poll_uncork(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.lock().poll_flush(cx)
    }
}

impl AsyncRead for Corked {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut stream = self.0.lock();
        let length = stream.input().len().min(buffer.remaining());
        if length == 0 {
            return Pin::new(&mut stream.socket).poll_read(cx, buffer);
        }
        buffer.put_slice(stream.take(length));
        stream.release();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Corked {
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
        let mut stream = self.0.lock();
        if stream.output().len() >= SEND_BUFFER {
            ready!(stream.poll_flush(cx))?;
        }
        let output = stream.output();
        let before = output.len();
        for slice in slices {
            output.extend_from_slice(slice);
        }
        Poll::Ready(Ok(output.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.lock().poll_finish(cx)
    }
}
