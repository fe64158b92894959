//! The framing of HTTP/1 bodies. Chunks are decoded and framed again, and never passed on raw.

use std::io::Write;

use memchr::{memchr, memchr_iter};

use super::{Flaw, Head, read::parse_trailers};

const MAX_SIZE_LINE: usize = 4 << 10;
const MAX_TRAILERS: usize = 16 << 10;

/// How the end of a body is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    /// The head is the whole message.
    Empty,
    Length(u64),
    Chunked,
    UntilClose,
}

/// A part of a body. `Last` or `Trailers` ends it.
#[derive(Debug)]
pub enum Piece<'a> {
    Data(&'a [u8]),
    Last(&'a [u8]),
    Trailers(Box<Head>),
}

impl<'a> Piece<'a> {
    pub fn data(&self) -> &'a [u8] {
        match self {
            Self::Data(data) | Self::Last(data) => data,
            Self::Trailers(_) => &[],
        }
    }

    pub fn is_end(&self) -> bool {
        !matches!(self, Self::Data(_))
    }
}

/// What the bytes that a decoder took were.
#[derive(Debug)]
pub enum Found {
    /// It took none, and needs more.
    Nothing,
    Framing,
    Data,
    Last,
    /// The end of a chunked body.
    End(Option<Box<Head>>),
}

/// What comes next in a body.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decoder {
    Done,
    Bytes(u64),
    UntilClose,
    ChunkSize,
    ChunkData(u64),
    ChunkEnd,
    Trailers,
}

impl Decoder {
    pub fn new(framing: Framing) -> Self {
        match framing {
            Framing::Empty | Framing::Length(0) => Self::Done,
            Framing::Length(length) => Self::Bytes(length),
            Framing::Chunked => Self::ChunkSize,
            Framing::UntilClose => Self::UntilClose,
        }
    }

    /// Takes some bytes from the start of the input, and says how many. What it leaves is shown to it again.
    #[inline]
    pub fn step(&mut self, input: &[u8]) -> Result<(Found, usize), Flaw> {
        let take = |left: u64| left.min(input.len() as u64);
        let (next, found, taken) = match *self {
            Self::Done => return Ok((Found::Last, 0)),
            _ if input.is_empty() => return Ok((Found::Nothing, 0)),
            Self::UntilClose => (Self::UntilClose, Found::Data, input.len()),
            Self::Bytes(left) if take(left) == left => (Self::Done, Found::Last, left as usize),
            Self::Bytes(left) => (Self::Bytes(left - take(left)), Found::Data, input.len()),
            Self::ChunkData(left) if take(left) == left => {
                (Self::ChunkEnd, Found::Data, left as usize)
            }
            Self::ChunkData(left) => (Self::ChunkData(left - take(left)), Found::Data, input.len()),
            Self::ChunkEnd => match input {
                [b'\r'] => return Ok((Found::Nothing, 0)),
                [b'\r', b'\n', ..] => (Self::ChunkSize, Found::Framing, 2),
                _ => return Err(Flaw::Body),
            },
            Self::ChunkSize => match chunk_size(input)? {
                None => return Ok((Found::Nothing, 0)),
                Some((0, taken)) => (Self::Trailers, Found::Framing, taken),
                Some((size, taken)) => (Self::ChunkData(size), Found::Framing, taken),
            },
            Self::Trailers => match trailers_length(input)? {
                None => return Ok((Found::Nothing, 0)),
                Some(2) => (Self::Done, Found::End(None), 2),
                Some(taken) => {
                    let trailers = Box::new(parse_trailers(&input[..taken])?);
                    (Self::Done, Found::End(Some(trailers)), taken)
                }
            },
        };
        *self = next;
        Ok((found, taken))
    }

    /// Looks for a flaw in as much of a body as has come.
    pub fn check(mut self, mut input: &[u8]) -> Result<(), Flaw> {
        while let (Found::Framing | Found::Data, taken) = self.step(input)? {
            input = &input[taken..];
        }
        Ok(())
    }
}

/// A chunk's size, and the length of its line. httparse alone lets an extension hide a line feed.
fn chunk_size(input: &[u8]) -> Result<Option<(u64, usize)>, Flaw> {
    let Some(end) = memchr(b'\n', &input[..input.len().min(MAX_SIZE_LINE)]) else {
        return (input.len() < MAX_SIZE_LINE).ok_or(Flaw::Body).map(|()| None);
    };
    let line = &input[..=end];
    let text = line.strip_suffix(b"\r\n").ok_or(Flaw::Body)?;
    let is_clean = text.first().is_some_and(u8::is_ascii_hexdigit)
        && text.iter().all(|&byte| byte == b'\t' || !byte.is_ascii_control());
    match httparse::parse_chunk_size(line) {
        Ok(httparse::Status::Complete((taken, size))) if is_clean => Ok(Some((size, taken))),
        _ => Err(Flaw::Body),
    }
}

/// With their blank line. Unlike a head's lines, theirs must end in CRLF, since they decide where the next message starts.
fn trailers_length(input: &[u8]) -> Result<Option<usize>, Flaw> {
    let mut start = 0;
    for end in memchr_iter(b'\n', &input[..input.len().min(MAX_TRAILERS)]) {
        if input[start..end].strip_suffix(b"\r").ok_or(Flaw::Body)?.is_empty() {
            return Ok(Some(end + 1));
        }
        start = end + 1;
    }
    (input.len() < MAX_TRAILERS).ok_or(Flaw::Body).map(|()| None)
}

/// What is left to write of a body.
pub struct Encoder(Framing);

impl Encoder {
    pub fn new(framing: Framing) -> Self {
        Self(framing)
    }

    pub fn is_done(&self) -> bool {
        matches!(self.0, Framing::Empty | Framing::Length(0))
    }

    /// Of a body with a length.
    pub fn left(&self) -> Option<u64> {
        if let Framing::Length(left) = self.0 { Some(left) } else { None }
    }

    /// Whether a close would look like the end of the body.
    pub fn ends_by_closing(&self) -> bool {
        self.0 == Framing::UntilClose
    }

    /// Writes what goes before a piece's data, and returns what must follow: the data, and more framing.
    /// Nothing passes beyond the length that the head stated.
    #[inline]
    pub fn frame<'a>(&mut self, piece: &Piece<'a>, out: &mut Vec<u8>) -> [&'a [u8]; 2] {
        let data = piece.data();
        match &mut self.0 {
            Framing::Empty => [b"", b""],
            Framing::UntilClose => [data, b""],
            Framing::Length(left) => {
                let data = &data[..(*left).min(data.len() as u64) as usize];
                *left -= data.len() as u64;
                [data, b""]
            }
            Framing::Chunked => self.frame_chunk(piece, out),
        }
    }

    fn frame_chunk<'a>(&mut self, piece: &Piece<'a>, out: &mut Vec<u8>) -> [&'a [u8]; 2] {
        if piece.is_end() {
            self.0 = Framing::Empty;
        }
        if !piece.data().is_empty() {
            // Writing to a vector cannot fail.
            let _ = write!(out, "{:x}\r\n", piece.data().len());
        }
        match piece {
            Piece::Data([]) => [b"", b""],
            Piece::Data(data) => [data, b"\r\n"],
            Piece::Last([]) => [b"", b"0\r\n\r\n"],
            Piece::Last(data) => [data, b"\r\n0\r\n\r\n"],
            Piece::Trailers(trailers) => {
                out.extend_from_slice(b"0\r\n");
                trailers.write_fields(out);
                [b"", b"\r\n"]
            }
        }
    }
}
