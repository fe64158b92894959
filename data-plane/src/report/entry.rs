//! One line of the access log.

use std::{borrow::Cow, fmt::NumBuffer, io::Write, net::IpAddr, time::Duration};

use compact_str::CompactString;
use http::{Method, Version};
use serde::Serialize;

use super::metrics::Decision;

const MAX_FIELD_BYTES: usize = 2048;

#[derive(Clone, Copy, Debug)]
pub enum Format {
    Combined,
    Json,
}

#[derive(Default)]
pub struct Entry {
    client: Option<IpAddr>,
    /// `None` if the request was refused before it was read.
    request: Option<(Method, Version)>,
    /// Target, host, referer, user agent and request id, one after another, and the length of each.
    texts: Vec<u8>,
    lengths: [u16; 5],
    /// `None` if the client left first.
    pub decision: Option<Decision>,
    pub reason: CompactString,
    pub upstream: CompactString,
    /// 0 if there was no answer.
    pub status: u16,
    pub bytes: u64,
    pub(super) ended: jiff::Timestamp,
    pub(super) duration: Duration,
}

impl Entry {
    pub fn unread(client: IpAddr) -> Self {
        Self { client: Some(client), ..Self::default() }
    }

    /// The texts are the target, the host, the referer, the user agent and the request's id.
    pub fn new(client: IpAddr, method: Method, version: Version, texts: [&[u8]; 5]) -> Self {
        let texts = texts.map(|text| &text[..text.len().min(MAX_FIELD_BYTES)]);
        Self {
            request: Some((method, version)),
            texts: texts.concat(),
            lengths: texts.map(|text| text.len() as u16),
            ..Self::unread(client)
        }
    }

    fn texts(&self) -> [Cow<'_, str>; 5] {
        let mut rest = &self.texts[..];
        self.lengths.map(|length| {
            let text = rest.split_off(..length.into()).unwrap_or_default();
            // The lossy conversion alone is several times slower.
            str::from_utf8(text).map_or_else(|_| String::from_utf8_lossy(text), Cow::from)
        })
    }
}

#[derive(Serialize)]
struct Fields<'a> {
    time: &'a str,
    client: Option<IpAddr>,
    method: &'a str,
    host: &'a str,
    target: &'a str,
    protocol: &'a str,
    status: u16,
    bytes: u64,
    duration_ms: f64,
    referer: &'a str,
    user_agent: &'a str,
    decision: &'a str,
    reason: &'a str,
    upstream: &'a str,
    request_id: &'a str,
}

pub(super) struct Printer {
    format: Format,
    line: Vec<u8>,
    /// The last millisecond that a line ended in, and how it is written.
    time: (i64, String),
}

impl Printer {
    pub fn new(format: Format) -> Self {
        Self { format, line: Vec::new(), time: Default::default() }
    }

    pub fn print(&mut self, entry: &Entry) -> &[u8] {
        if self.time.0 != entry.ended.as_millisecond() {
            let text = match self.format {
                Format::Combined => entry.ended.strftime("%d/%b/%Y:%H:%M:%S +0000").to_string(),
                Format::Json => format!("{:.3}", entry.ended),
            };
            self.time = (entry.ended.as_millisecond(), text);
        }
        // nginx's codes for a client that left first, and for a connection that was closed on purpose.
        let (decision, status) = match (entry.decision, entry.status) {
            (None, _) => ("abandoned", 499),
            (Some(decision), 0) => (decision.name(), 444),
            (Some(decision), status) => (decision.name(), status),
        };
        let (method, protocol) = match &entry.request {
            None => ("", ""),
            Some((method, Version::HTTP_10)) => (method.as_str(), "HTTP/1.0"),
            Some((method, Version::HTTP_2)) => (method.as_str(), "HTTP/2.0"),
            Some((method, _)) => (method.as_str(), "HTTP/1.1"),
        };
        let [target, host, referer, user_agent, request_id] = &entry.texts();
        let fields = Fields {
            time: &self.time.1,
            client: entry.client,
            method,
            host,
            target: &without_session_ids(target),
            protocol,
            status,
            bytes: entry.bytes,
            duration_ms: entry.duration.as_micros() as f64 / 1000.0,
            referer: &without_session_ids(referer),
            user_agent,
            decision,
            reason: &entry.reason,
            upstream: &entry.upstream,
            request_id,
        };
        self.line.clear();
        match self.format {
            // Writing to a vector cannot fail.
            Format::Json => drop(serde_json::to_writer(&mut self.line, &fields)),
            Format::Combined => write_combined(&mut self.line, &fields),
        }
        self.line.push(b'\n');
        &self.line
    }
}

fn write_combined(line: &mut Vec<u8>, fields: &Fields<'_>) {
    let add = |line: &mut Vec<u8>, parts: &[&str]| {
        for part in parts {
            line.extend_from_slice(part.as_bytes());
        }
    };
    if let Some(client) = fields.client {
        let _ = write!(line, "{client}");
    }
    add(line, &[" - - [", fields.time, "] \""]);
    if fields.method.is_empty() {
        line.push(b'-');
    } else {
        add(line, &[fields.method, " "]);
        write_escaped(line, fields.target);
        add(line, &[" ", fields.protocol]);
    }
    add(line, &["\" ", fields.status.format_into(&mut NumBuffer::new()), " "]);
    add(line, &[fields.bytes.format_into(&mut NumBuffer::new()), " \""]);
    write_escaped(line, fields.referer);
    add(line, &["\" \""]);
    write_escaped(line, fields.user_agent);
    add(line, &["\" ", fields.decision, " \""]);
    write_escaped(line, fields.reason);
    add(line, &["\" \""]);
    write_escaped(line, fields.request_id);
    line.push(b'"');
}

/// As nginx escapes a field, so that a client cannot end it or start a line.
fn write_escaped(line: &mut Vec<u8>, text: &str) {
    let is_odd = |byte: u8| !matches!(byte, b' '..=b'~') | (byte == b'"') | (byte == b'\\');
    if text.is_empty() {
        line.push(b'-');
    } else if !text.bytes().fold(false, |found, byte| found | is_odd(byte)) {
        line.extend_from_slice(text.as_bytes());
    } else {
        for byte in text.bytes() {
            match byte {
                odd if is_odd(odd) => drop(write!(line, "\\x{odd:02X}")),
                plain => line.push(plain),
            }
        }
    }
}

/// Blanks each path or query parameter whose name suggests a session id, also inside an encoded URL.
fn without_session_ids(url: &str) -> Cow<'_, str> {
    let starts_hint = |at: usize| {
        let rest = &url.as_bytes()[at..];
        [&b"sess"[..], b"sid"].iter().any(|hint| {
            rest.get(..hint.len()).is_some_and(|start| start.eq_ignore_ascii_case(hint))
        })
    };
    if !memchr::memchr2_iter(b's', b'S', url.as_bytes()).any(starts_hint) {
        return url.into();
    }

    let mut out = String::with_capacity(url.len());
    for part in url.split_inclusive([';', '?', '&', '#', '/']) {
        let lower = part.to_ascii_lowercase();
        let hint = lower.find("sess");
        let equals_signs = lower.match_indices('=').chain(lower.match_indices("%3d"));
        let secret_from = equals_signs
            .filter(|&(at, _)| hint.is_some_and(|hint| hint < at) || lower[..at].ends_with("sid"))
            .map(|(at, sign)| at + sign.len())
            .min();
        match secret_from {
            Some(at) => out.extend([
                &part[..at],
                "-",
                part.matches([';', '?', '&', '#', '/']).next().unwrap_or_default(),
            ]),
            None => out.push_str(part),
        }
    }
    out.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn session_ids_are_blanked_and_the_rest_is_kept() {
        for (url, logged) in [
            ("/a;jsessionid=SECRET/b?x=1", "/a;jsessionid=-/b?x=1"),
            ("/a?PHPSESSID=SECRET&x=1&sid=SECRET", "/a?PHPSESSID=-&x=1&sid=-"),
            ("/login?next=%2Fa%3Bjsessionid%3DSECRET&y=é", "/login?next=%2Fa%3Bjsessionid%3D-&y=é"),
            ("/sessions/list?q=session", "/sessions/list?q=session"),
        ] {
            assert_eq!(without_session_ids(url), logged);
        }
    }
}
