//! The start line and the fields of a message: the bytes as they came, with a table of offsets.
//!
//! A change never moves those bytes. What is added goes behind them, and what is removed only
//! leaves the table.

use std::{cell::RefCell, fmt, ops::Range};

use http::{Method, StatusCode, Version};

use super::{Flaw, Framing, Name};

const SPARE_HEADS: usize = 256;
const SPARE_BYTES: usize = 16 << 10;

thread_local! {
    static SPARE: RefCell<Vec<(Vec<u8>, Vec<Line>)>> = const { RefCell::new(Vec::new()) };
}

/// A request's, an answer's, or the trailers of either.
#[derive(Clone)]
pub struct Head {
    pub(super) bytes: Vec<u8>,
    pub(super) lines: Vec<Line>,
    /// A bit for each name that a line has.
    names: u32,
    /// A request's target, or an answer's reason phrase.
    pub(super) target: Range<u32>,
    pub method: Method,
    pub status: StatusCode,
    pub version: Version,
    pub body: Framing,
    /// Set for a request that could be read, but must be refused.
    pub flaw: Option<Flaw>,
}

/// Where a field is in the bytes. A CRLF always follows its value.
#[derive(Clone, Copy)]
pub(super) struct Line {
    pub name: Name,
    pub start: u32,
    pub colon: u32,
    pub value: u32,
    pub end: u32,
}

#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub name: Name,
    /// The name as the sender wrote it.
    pub spelling: &'a [u8],
    pub value: &'a [u8],
}

impl Line {
    #[inline]
    fn field(self, bytes: &[u8]) -> Field<'_> {
        Field {
            name: self.name,
            spelling: &bytes[self.start as usize..self.colon as usize],
            value: &bytes[self.value as usize..self.end as usize],
        }
    }
}

impl Default for Head {
    fn default() -> Self {
        let (bytes, lines) = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
        Self {
            bytes,
            lines,
            names: 0,
            target: 0..0,
            method: Method::GET,
            status: StatusCode::OK,
            version: Version::HTTP_11,
            body: Framing::Empty,
            flaw: None,
        }
    }
}

impl Drop for Head {
    fn drop(&mut self) {
        self.bytes.clear();
        self.lines.clear();
        // This fails only while the thread ends.
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() < SPARE_HEADS && self.bytes.capacity() <= SPARE_BYTES {
                spare.push((std::mem::take(&mut self.bytes), std::mem::take(&mut self.lines)));
            }
        });
    }
}

impl Head {
    pub fn request(method: Method, target: &[u8]) -> Self {
        let mut head = Self::default();
        head.method = method;
        head.set_target(target);
        head
    }

    pub fn answer(status: StatusCode) -> Self {
        let mut head = Self::default();
        head.status = status;
        head.set_target(status.canonical_reason().unwrap_or_default().as_bytes());
        head
    }

    pub fn target(&self) -> &[u8] {
        &self.bytes[self.target.start as usize..self.target.end as usize]
    }

    pub fn set_target(&mut self, target: &[u8]) {
        let start = self.bytes.len() as u32;
        self.bytes.extend_from_slice(target);
        self.target = start..self.bytes.len() as u32;
    }

    pub fn path(&self) -> &[u8] {
        let target = self.target();
        &target[..memchr::memchr(b'?', target).unwrap_or(target.len())]
    }

    pub fn query(&self) -> Option<&[u8]> {
        self.target().get(self.path().len() + 1..)
    }

    /// By its status, whatever its fields say.
    pub fn never_has_body(&self) -> bool {
        matches!(self.status.as_u16(), 100..200 | 204 | 304)
    }

    /// Another answer follows this one.
    pub fn is_interim(&self) -> bool {
        self.status.is_informational() && self.status != StatusCode::SWITCHING_PROTOCOLS
    }

    pub fn fields(&self) -> impl Iterator<Item = Field<'_>> {
        self.lines.iter().map(|line| line.field(&self.bytes))
    }

    #[inline]
    pub fn has(&self, name: Name) -> bool {
        self.names & name.bit() != 0
    }

    #[inline]
    pub fn all(&self, name: Name) -> impl DoubleEndedIterator<Item = &[u8]> {
        let lines = if self.has(name) { &self.lines[..] } else { &[] };
        let named = lines.iter().filter(move |line| line.name == name);
        named.map(|line| &self.bytes[line.value as usize..line.end as usize])
    }

    #[inline]
    pub fn get(&self, name: Name) -> Option<&[u8]> {
        self.all(name).next()
    }

    /// For a name that only the config knows.
    pub fn find(&self, name: &str) -> Option<&[u8]> {
        let is_it = |field: &Field<'_>| field.spelling.eq_ignore_ascii_case(name.as_bytes());
        self.fields().find(is_it).map(|field| field.value)
    }

    /// The members of a comma-separated list, over all of its lines.
    #[inline]
    pub fn list(&self, name: Name) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.all(name).flat_map(|line| line.split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
    }

    #[inline]
    pub fn lists(&self, name: Name, member: &[u8]) -> bool {
        self.has(name) && self.list(name).any(|found| found.eq_ignore_ascii_case(member))
    }

    pub fn content_type_starts(&self, start: &str) -> bool {
        self.get(Name::ContentType).is_some_and(|kind| kind.starts_with(start.as_bytes()))
    }

    #[inline]
    pub fn add(&mut self, name: Name, value: &[u8]) {
        if is_value(value) {
            self.push(name, name.text(), value);
        }
    }

    /// Adds a field whose name is a valid one. Like `add`, it leaves out one whose value could end its line.
    pub fn add_spelled(&mut self, spelling: &[u8], value: &[u8]) {
        if is_value(value) {
            self.push(Name::of(spelling), spelling, value);
        }
    }

    /// Adds a field with the value that another one has.
    pub fn add_copy(&mut self, name: Name, of: Name) {
        if let Some(&line) = self.lines.iter().find(|line| line.name == of) {
            self.push_with(name, name.text(), |bytes| {
                bytes.extend_from_within(line.value as usize..line.end as usize);
            });
        }
    }

    #[inline]
    pub fn set(&mut self, name: Name, value: &[u8]) {
        self.remove(name);
        self.add(name, value);
    }

    #[inline]
    pub fn remove(&mut self, name: Name) {
        if self.has(name) {
            self.lines.retain(|line| line.name != name);
            self.names &= !name.bit();
        }
    }

    #[inline]
    pub fn retain(&mut self, mut keep: impl FnMut(Field<'_>) -> bool) {
        self.lines.retain(|line| keep(line.field(&self.bytes)));
        self.names = self.lines.iter().fold(0, |names, line| names | line.name.bit());
    }

    /// Writes `Content-Type` for `content-type`.
    pub fn capitalise_names(&mut self) {
        for line in &self.lines {
            let name = &mut self.bytes[line.start as usize..line.colon as usize];
            name.make_ascii_lowercase();
            for word in name.split_mut(|&byte| byte == b'-').filter_map(<[u8]>::first_mut) {
                word.make_ascii_uppercase();
            }
        }
    }

    #[inline]
    pub(super) fn push(&mut self, name: Name, spelling: &[u8], value: &[u8]) {
        self.push_with(name, spelling, |bytes| bytes.extend_from_slice(value));
    }

    #[inline]
    fn push_with(&mut self, name: Name, spelling: &[u8], write_value: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len() as u32;
        let colon = start + spelling.len() as u32;
        self.bytes.extend_from_slice(spelling);
        self.bytes.extend_from_slice(b": ");
        write_value(&mut self.bytes);
        self.push_line(Line { name, start, colon, value: colon + 2, end: self.bytes.len() as u32 });
        self.bytes.extend_from_slice(b"\r\n");
    }

    #[inline]
    pub(super) fn push_line(&mut self, line: Line) {
        self.names |= line.name.bit();
        self.lines.push(line);
    }
}

/// It has no early exit, so that many bytes are checked at once.
#[inline]
fn is_value(bytes: &[u8]) -> bool {
    !bytes.iter().fold(false, |bad, &byte| bad | (byte < b' ' && byte != b'\t') | (byte == 0x7f))
}

impl fmt::Debug for Head {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = Vec::new();
        self.write_fields(&mut fields);
        let target = self.target().escape_ascii();
        let fields = fields.escape_ascii();
        write!(f, "{} {} {target} {:?} {fields}", self.method, self.status.as_u16(), self.body)
    }
}
