//! Writes heads as HTTP/1.1. Fields that are still neighbours go out in one copy.

use std::{
    cell::RefCell,
    fmt::NumBuffer,
    time::{SystemTime, UNIX_EPOCH},
};

use jiff::{Timestamp, fmt::rfc2822::DateTimePrinter};

use super::{Framing, Head, Name};

thread_local! {
    /// A second of Unix time, and how HTTP spells it.
    static DATE: RefCell<(u64, String)> = const { RefCell::new((0, String::new())) };
}

impl Head {
    pub fn set_length(&mut self, length: u64) {
        self.set(Name::ContentLength, length.format_into(&mut NumBuffer::new()).as_bytes());
    }

    /// Whoever passes on an answer with no date must add one (RFC 9110, 6.6.1).
    pub fn ensure_date(&mut self) {
        if self.has(Name::Date) {
            return;
        }
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        DATE.with_borrow_mut(|(second, text)| {
            if std::mem::replace(second, now) != now {
                let time = Timestamp::from_second(now as i64).unwrap_or_default();
                *text =
                    DateTimePrinter::new().timestamp_to_rfc9110_string(&time).unwrap_or_default();
            }
            self.push(Name::Date, Name::Date.text(), text.as_bytes());
        });
    }

    pub fn write_request(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.method.as_str().as_bytes());
        out.push(b' ');
        out.extend_from_slice(self.target());
        out.extend_from_slice(b" HTTP/1.1\r\n");
        self.write_rest(out);
    }

    pub fn write_answer(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(b"HTTP/1.1 ");
        out.extend_from_slice(self.status.as_str().as_bytes());
        out.push(b' ');
        out.extend_from_slice(self.target());
        out.extend_from_slice(b"\r\n");
        self.write_rest(out);
    }

    fn write_rest(&self, out: &mut Vec<u8>) {
        self.write_fields(out);
        if self.body == Framing::Chunked {
            out.extend_from_slice(b"Transfer-Encoding: chunked\r\n");
        }
        out.extend_from_slice(b"\r\n");
    }

    pub(super) fn write_fields(&self, out: &mut Vec<u8>) {
        for run in self.lines.chunk_by(|line, next| line.end + 2 == next.start) {
            if let (Some(first), Some(last)) = (run.first(), run.last()) {
                out.extend_from_slice(&self.bytes[first.start as usize..last.end as usize + 2]);
            }
        }
    }
}
