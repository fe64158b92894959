//! Clients send bytes in a target that nginx passes on and hyper refuses. They are percent-encoded before hyper sees them.

use bytes::Bytes;

/// hyper refuses a longer target anyway.
const MAX_HELD: usize = 64 << 10;

/// The start of a request whose first line has not come whole.
#[derive(Default)]
pub struct RequestLine(Vec<u8>);

impl RequestLine {
    pub fn is_unfinished(&self) -> bool {
        !self.0.is_empty()
    }

    /// `bytes` start a request, or continue an unfinished line. Returns what hyper gets in their place, if anything else.
    pub fn take(&mut self, bytes: &[u8]) -> Option<Bytes> {
        let is_odd = |byte: &u8| is_refused(*byte) || !byte.is_ascii();
        if self.0.is_empty() && first_line(bytes).is_some_and(|line| !line.iter().any(is_odd)) {
            return None;
        }
        self.0.extend_from_slice(bytes);
        let mut method = self.0.iter().take_while(|&&byte| byte != b' ').peekable();
        let is_request = method.peek().is_some() && method.take(32).all(u8::is_ascii_uppercase);
        if is_request
            && !bytes.is_empty()
            && self.0.len() < MAX_HELD
            && first_line(&self.0).is_none()
        {
            return Some(Bytes::new());
        }
        let whole = std::mem::take(&mut self.0);
        Some(escaped(&whole).unwrap_or(whole).into())
    }
}

/// Some clients send one after a body (RFC 9112, 2.2).
pub fn skip_blank_lines(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count()..]
}

fn first_line(bytes: &[u8]) -> Option<&[u8]> {
    Some(&bytes[..memchr::memchr(b'\n', bytes)?])
}

fn is_refused(byte: u8) -> bool {
    matches!(byte, b'"' | b'<' | b'>' | b'`')
}

/// `None` unless the bytes start with a request line.
fn escaped(bytes: &[u8]) -> Option<Vec<u8>> {
    let line = first_line(bytes)?;
    let [method, target, version] = line.split(|&byte| byte == b' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    if !method.iter().all(u8::is_ascii_uppercase) || !version.starts_with(b"HTTP/1.") {
        return None;
    }
    let start = method.len() + 1;
    let (mut out, is_utf8) = (bytes[..start].to_vec(), str::from_utf8(target).is_ok());
    for &byte in target {
        if is_refused(byte) || !(is_utf8 || byte.is_ascii()) {
            out.extend(percent_encoding::percent_encode_byte(byte).bytes());
        } else {
            out.push(byte);
        }
    }
    out.extend_from_slice(&bytes[start + target.len()..]);
    Some(out)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

        #[test]
        fn only_the_target_changes_however_the_line_is_split(target in "/[a<>\"`é]{0,8}", size in 1..30usize) {
            let request = |target: &str| format!("GET {target} HTTP/1.1\r\nA: <b>\r\n\r\n").into_bytes();
            let (mut line, mut passed) = (RequestLine::default(), Vec::<u8>::new());
            for piece in request(&target).chunks(size) {
                let instead = passed.is_empty().then(|| line.take(piece)).flatten();
                passed.extend(instead.as_deref().unwrap_or(piece));
            }
            let encoded = target.replace('<', "%3C").replace('>', "%3E").replace('"', "%22").replace('`', "%60");
            prop_assert_eq!(passed, request(&encoded));
        }
    }
}
