//! Reads HTTP/1 heads.

use std::mem::MaybeUninit;

use http::{Method, StatusCode, Version};
use httparse::{Error, Header, ParserConfig, Status};
use memchr::{memchr, memchr_iter};

use super::{Flaw, Head, Name, head::Line, normalise};

const MAX_LINES: usize = 500;
const MAX_ANSWER_BYTES: usize = 256 << 10;

/// A head and the number of bytes that it took, or `None` until all of it has come.
type Parsed = Result<Option<(Head, usize)>, Flaw>;

/// Is shown the same input, with more behind it, until that holds a head.
#[derive(Default)]
pub struct HeadReader {
    /// How much input it has seen. A head that comes byte by byte is not parsed for each.
    seen: u32,
}

impl HeadReader {
    pub fn request(&mut self, input: &[u8], max_bytes: usize) -> Parsed {
        let mut parsed = self.read(input, max_bytes, parse_request);
        if let Ok(Some((head, _))) = &mut parsed {
            normalise::request(head);
        }
        parsed
    }

    pub fn answer(&mut self, input: &[u8], to_head_request: bool) -> Parsed {
        let mut parsed = self.read(input, MAX_ANSWER_BYTES, parse_answer);
        if let Ok(Some((head, _))) = &mut parsed {
            normalise::answer(head, to_head_request)?;
        }
        parsed
    }

    #[inline]
    fn read(&mut self, input: &[u8], max_bytes: usize, parse: impl Fn(&[u8]) -> Parsed) -> Parsed {
        let input = &input[..input.len().min(max_bytes)];
        let seen = std::mem::take(&mut self.seen) as usize;
        if seen == 0 || has_blank_line(input.get(seen.saturating_sub(2)..).unwrap_or_default()) {
            let parsed = parse(input);
            if !matches!(parsed, Ok(None)) {
                return parsed;
            }
        }
        self.seen = input.len() as u32;
        if input.len() == max_bytes { Err(Flaw::TooLarge) } else { Ok(None) }
    }
}

fn has_blank_line(bytes: &[u8]) -> bool {
    memchr_iter(b'\n', bytes).any(|at| matches!(bytes[at + 1..], [b'\n', ..] | [b'\r', b'\n', ..]))
}

fn parse_request(input: &[u8]) -> Parsed {
    match parse_request_as(input, input) {
        Err(Flaw::Syntax) => parse_request_as(input, &with_ascii_target(input)),
        parsed => parsed,
    }
}

/// httparse wants a target to be UTF-8, and old clients send other encodings. It is shown this copy instead.
#[cold]
fn with_ascii_target(input: &[u8]) -> Vec<u8> {
    let mut copy = input.to_vec();
    let start = memchr(b' ', input).map_or(input.len(), |space| space + 1);
    for byte in copy[start..].iter_mut().take_while(|byte| **byte > b' ') {
        *byte = if byte.is_ascii() { *byte } else { b'_' };
    }
    copy
}

/// Takes the offsets from `shown`, and the bytes from `input`.
fn parse_request_as(input: &[u8], shown: &[u8]) -> Parsed {
    let mut fields = [const { MaybeUninit::uninit() }; MAX_LINES];
    let mut request = httparse::Request::new(&mut []);
    let Status::Complete(length) = request.parse_with_uninit_headers(shown, &mut fields)? else {
        return Ok(None);
    };
    let mut head = copy_head(&input[..length], shown, request.headers, request.path);
    head.method = Method::from_bytes(request.method.unwrap_or_default().as_bytes())
        .map_err(|_| Flaw::Syntax)?;
    head.version = version(request.version);
    Ok(Some((head, length)))
}

fn parse_answer(input: &[u8]) -> Parsed {
    let mut fields = [const { MaybeUninit::uninit() }; MAX_LINES];
    let mut answer = httparse::Response::new(&mut []);
    let parser = ParserConfig::default();
    let Status::Complete(length) =
        parser.parse_response_with_uninit_headers(&mut answer, input, &mut fields)?
    else {
        return Ok(None);
    };
    let mut head = copy_head(&input[..length], input, answer.headers, answer.reason);
    head.status = StatusCode::from_u16(answer.code.unwrap_or(0)).map_err(|_| Flaw::Syntax)?;
    head.version = version(answer.version);
    Ok(Some((head, length)))
}

/// `section` ends with its first blank line.
pub(super) fn parse_trailers(section: &[u8]) -> Result<Head, Flaw> {
    let mut fields =
        vec![httparse::EMPTY_HEADER; memchr_iter(b'\n', section).take(MAX_LINES).count()];
    match httparse::parse_headers(section, &mut fields) {
        Ok(Status::Complete((_, fields))) => Ok(copy_head(section, section, fields, None)),
        _ => Err(Flaw::Body),
    }
}

fn version(minor: Option<u8>) -> Version {
    if minor == Some(0) { Version::HTTP_10 } else { Version::HTTP_11 }
}

/// The fields and the target are slices of `parsed`, which has them in the same places as `bytes`.
fn copy_head(bytes: &[u8], parsed: &[u8], fields: &[Header<'_>], target: Option<&str>) -> Head {
    let mut head = Head::default();
    head.bytes.extend_from_slice(bytes);
    if let Some(place) = target.and_then(|target| parsed.subslice_range(target.as_bytes())) {
        head.target = place.start as u32..place.end as u32;
    }
    for field in fields {
        let spelling = field.name.as_bytes();
        let name = Name::of(spelling);
        match (parsed.subslice_range(spelling), parsed.subslice_range(field.value)) {
            (Some(spelled), Some(value)) if parsed[value.end..].starts_with(b"\r\n") => {
                head.push_line(Line {
                    name,
                    start: spelled.start as u32,
                    colon: spelled.end as u32,
                    value: value.start as u32,
                    end: value.end as u32,
                });
            }
            // The line ends in spaces or in a bare line feed, so it is written anew.
            _ => head.push(name, spelling, field.value),
        }
    }
    head
}

impl From<Error> for Flaw {
    fn from(error: Error) -> Self {
        if error == Error::TooManyHeaders { Self::TooLarge } else { Self::Syntax }
    }
}
