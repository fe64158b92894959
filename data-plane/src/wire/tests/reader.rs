//! Reads one message from input that comes in parts, as a connection would, and writes it out again.

use super::super::{Decoder, Encoder, Flaw, Found, Framing, HeadReader, Name, Piece};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Request,
    Answer,
}

#[derive(Debug, PartialEq)]
pub struct Message {
    /// A request's method and target, or an answer's status.
    pub start: Vec<u8>,
    pub body: Vec<u8>,
    /// How much of the input it took.
    pub length: usize,
    /// With its body in one piece.
    pub written: Vec<u8>,
}

/// An error with no flaw is a message that the input ends in the middle of.
pub fn read<'a>(
    kind: Kind,
    parts: impl IntoIterator<Item = &'a [u8]>,
) -> Result<Message, Option<Flaw>> {
    let mut parts = parts.into_iter();
    let mut input = Vec::new();
    let mut heads = HeadReader::default();
    let (mut head, mut length) = loop {
        input.extend_from_slice(parts.next().ok_or(None)?);
        let parsed = match kind {
            Kind::Request => heads.request(&input, 64 << 10),
            Kind::Answer => heads.answer(&input, false),
        };
        if let Some(parsed) = parsed? {
            break parsed;
        }
    };
    head.flaw.map_or(Ok(()), Err)?;

    let mut decoder = Decoder::new(head.body);
    let mut body = Vec::new();
    let trailers = loop {
        let (found, taken) = decoder.step(&input[length..])?;
        if matches!(found, Found::Data | Found::Last) {
            body.extend_from_slice(&input[length..][..taken]);
        }
        length += taken;
        match found {
            Found::Last => break None,
            Found::End(trailers) => break trailers,
            Found::Data | Found::Framing => {}
            Found::Nothing => match parts.next() {
                Some(part) => input.extend_from_slice(part),
                None if head.body == Framing::UntilClose => break None,
                None => return Err(None),
            },
        }
    };

    if head.body == Framing::UntilClose {
        head.body = Framing::Chunked;
    }
    let mut written = Vec::new();
    let start = if kind == Kind::Request {
        if !head.has(Name::Host) {
            head.add(Name::Host, b"upstream");
        }
        head.write_request(&mut written);
        [head.method.as_str().as_bytes(), b" ", head.target()].concat()
    } else {
        head.write_answer(&mut written);
        head.status.as_str().into()
    };
    let mut encoder = Encoder::new(head.body);
    for piece in [Piece::Data(&body), trailers.map_or(Piece::Last(&[]), Piece::Trailers)] {
        let rest = encoder.frame(&piece, &mut written).concat();
        written.extend(rest);
    }
    Ok(Message { start, body, length, written })
}
