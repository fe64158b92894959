//! Finds how a message's body is framed, and leaves its head with one reading, in any version of HTTP.

use std::net::Ipv6Addr;

use http::{Method, StatusCode, Version};

use super::{Flaw, Framing, Head, Name};

/// Each is compared with every field.
const MAX_CONNECTION_OPTIONS: usize = 32;

/// Leaves the target in origin form and the host in `Host`, or else notes the flaw.
pub fn request(head: &mut Head) {
    let framing = declared_framing(head);
    // What follows a head with no clear length is never read as a request.
    head.body = framing.map_or(Framing::UntilClose, |framing| framing.unwrap_or(Framing::Empty));
    head.flaw = framing.and_then(|_| origin_form(head)).and_then(|()| check_options(head)).err();
}

pub fn answer(head: &mut Head, to_head_request: bool) -> Result<(), Flaw> {
    if head.never_has_body() && head.status != StatusCode::NOT_MODIFIED {
        head.remove(Name::ContentLength);
    }
    let framing = declared_framing(head)?.unwrap_or(Framing::UntilClose);
    head.body = if to_head_request || head.never_has_body() { Framing::Empty } else { framing };
    check_options(head)
}

fn declared_framing(head: &mut Head) -> Result<Option<Framing>, Flaw> {
    match (head.has(Name::ContentLength), head.has(Name::TransferEncoding)) {
        (false, false) => Ok(None),
        (true, false) => Ok(Some(match agreed_length(head).ok_or(Flaw::Length)? {
            0 => Framing::Empty,
            length => Framing::Length(length),
        })),
        (false, true) if head.version == Version::HTTP_11 => {
            let is_chunked = |coding: &[u8]| coding.eq_ignore_ascii_case(b"chunked");
            let mut codings = head.list(Name::TransferEncoding);
            if !codings.next_back().is_some_and(is_chunked) {
                return Err(Flaw::Length);
            }
            if codings.next().is_some() {
                return Err(Flaw::Coding);
            }
            drop(codings);
            head.remove(Name::TransferEncoding);
            Ok(Some(Framing::Chunked))
        }
        _ => Err(Flaw::Length),
    }
}

/// A length may be repeated. It is left as one plain number, since some servers read `010` as eight.
fn agreed_length(head: &mut Head) -> Option<u64> {
    let mut lengths = head.list(Name::ContentLength);
    let first = lengths.next()?;
    let length = number(first)?;
    let mut is_plain = first == b"0" || !first.starts_with(b"0");
    for other in lengths {
        (number(other)? == length).then_some(())?;
        is_plain = false;
    }
    if !is_plain {
        head.set_length(length);
    }
    Some(length)
}

fn number(digits: &[u8]) -> Option<u64> {
    let value = digits.iter().try_fold(0i64, |value, digit| {
        value.checked_mul(10)?.checked_add(char::from(*digit).to_digit(10)?.into())
    })?;
    (!digits.is_empty()).then_some(value.unsigned_abs())
}

fn check_options(head: &Head) -> Result<(), Flaw> {
    // Each option but the last takes a byte for its comma.
    let bytes: usize = head.all(Name::Connection).map(|line| line.len() + 1).sum();
    let is_short = bytes <= MAX_CONNECTION_OPTIONS;
    (is_short || head.list(Name::Connection).count() <= MAX_CONNECTION_OPTIONS)
        .ok_or(Flaw::TooLarge)
}

fn origin_form(head: &mut Head) -> Result<(), Flaw> {
    if head.method == Method::CONNECT {
        return Err(Flaw::Target);
    }
    // Servers disagree about whether a fragment is part of the path.
    if let Some(at) = memchr::memchr(b'#', head.target()) {
        head.target.end = head.target.start + at as u32;
    }
    let mut hosts = head.all(Name::Host);
    if !hosts.next().is_none_or(is_host) || hosts.next().is_some() {
        return Err(Flaw::Host);
    }
    drop(hosts);
    if !head.target().starts_with(b"/") {
        split_url(head)?;
    }
    (head.has(Name::Host) || head.version == Version::HTTP_10).ok_or(Flaw::Host)
}

/// The host in a target that is a whole URL outranks `Host`.
#[cold]
fn split_url(head: &mut Head) -> Result<(), Flaw> {
    let url = head.target().to_vec();
    let after = |scheme: &[u8]| {
        let (start, rest) = url.split_at_checked(scheme.len())?;
        start.eq_ignore_ascii_case(scheme).then_some(rest)
    };
    let rest = after(b"http://").or_else(|| after(b"https://")).ok_or(Flaw::Target)?;
    let (authority, target) =
        rest.split_at(memchr::memchr2(b'/', b'?', rest).unwrap_or(rest.len()));
    let host = without_user(authority);
    is_host(host).ok_or(Flaw::Host)?;
    head.set(Name::Host, host);
    head.set_target(&[b"/", target.trim_prefix(b"/")].concat());
    Ok(())
}

pub fn without_user(authority: &[u8]) -> &[u8] {
    &authority[memchr::memrchr(b'@', authority).map_or(0, |at| at + 1)..]
}

/// A name or a bracketed IPv6 address, and perhaps a port (RFC 3986, 3.2.2).
fn is_host(host: &[u8]) -> bool {
    let digits = host.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    let in_name = |byte: &u8| {
        byte.is_ascii_alphanumeric()
            || matches!(byte, b'!' | b'$'..=b'.' | b';' | b'=' | b'_' | b'~')
    };
    match host[..host.len() - digits].strip_suffix(b":").unwrap_or(host) {
        [] => false,
        [b'[', address @ .., b']'] => {
            str::from_utf8(address).is_ok_and(|address| address.parse::<Ipv6Addr>().is_ok())
        }
        name => name.iter().all(in_name),
    }
}

#[cfg(test)]
mod tests {
    use super::is_host;

    #[test]
    fn a_host_is_a_name_or_an_address_with_at_most_a_port() {
        for host in ["a", "a_b.example.", "192.0.2.1", "192.0.2.1:80", "a:", "[::1]", "[::1]:80"] {
            assert!(is_host(host.as_bytes()), "{host}");
        }
        for host in
            ["", ":80", "a:x.b", "a:80:90", "::1", "[::1", "[a]", "<a>", "a/b", "a@b", "a b"]
        {
            assert!(!is_host(host.as_bytes()), "{host}");
        }
    }
}
