//! Clients send bytes in a target that nginx passes on and hyper refuses. They are percent-encoded before hyper sees them.

use bytes::Bytes;

fn is_refused(byte: u8) -> bool {
    matches!(byte, b'"' | b'<' | b'>' | b'`')
}

/// `bytes` start a request. `None` means that they can stay as they are.
pub fn escaped(bytes: &[u8]) -> Option<Bytes> {
    let first_odd =
        bytes.iter().position(|&byte| byte == b'\n' || is_refused(byte) || !byte.is_ascii())?;
    let end = first_odd
        + bytes[first_odd..].iter().position(|&byte| byte == b'\n').filter(|&after| after > 0)?;
    let (line, rest) = bytes.split_at(end);
    let [method, target, version] = line.split(|&byte| byte == b' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    if !method.iter().all(u8::is_ascii_uppercase) || !version.starts_with(b"HTTP/1.") {
        return None;
    }
    let (mut out, is_utf8) = ([method, b" "].concat(), str::from_utf8(target).is_ok());
    for &byte in target {
        if is_refused(byte) || !(is_utf8 || byte.is_ascii()) {
            out.extend(percent_encoding::percent_encode_byte(byte).bytes());
        } else {
            out.push(byte);
        }
    }
    Some([&out, &b" "[..], version, rest].concat().into())
}
