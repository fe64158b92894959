//! The headers that concern one connection: what is dropped at each hop, and what is said anew for the next.

use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, Version,
    header::{self, Entry},
    request::Parts,
};
use smallvec::SmallVec;

use super::{
    provenance::{Provenance, is_forged},
    refusal::Refusal,
    validation::{BAD_HOST, is_chunked},
};
use crate::upstream::server::Server;

pub const MAX_HEADER_LINES: usize = 500;

fn split(line: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    line.as_bytes().split(|&byte| byte == b',').map(<[u8]>::trim_ascii)
}

fn tokens<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    headers.get_all(name).into_iter().flat_map(split)
}

fn has_token(line: &HeaderValue, token: &[u8]) -> bool {
    split(line).any(|found| found.eq_ignore_ascii_case(token))
}

pub fn content_type_starts(headers: &HeaderMap, start: &str) -> bool {
    headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(start.as_bytes()))
}

/// What the headers that were dropped had said.
#[derive(Default)]
struct Dropped {
    upgrade: Option<HeaderValue>,
    upgrade_announced: bool,
    takes_trailers: bool,
    /// A transfer coding that hyper does not undo.
    coded: bool,
}

fn is_number(text: &[u8]) -> bool {
    !text.is_empty() && text.iter().all(u8::is_ascii_digit)
}

/// Removes the headers that concern only one connection and those that `unwanted` picks, and leaves at most one length.
fn remove_hop_by_hop(headers: &mut HeaderMap, unwanted: impl Fn(&str) -> bool) -> Dropped {
    let (mut doomed, mut dropped) = (SmallVec::<HeaderName, 4>::new(), Dropped::default());
    let (mut lengths, mut odd_length, mut codings) = (0, false, 0);
    for (name, value) in &*headers {
        match name.as_str() {
            "connection" if value.as_bytes().eq_ignore_ascii_case(b"keep-alive") => {}
            "connection" => {
                dropped.upgrade_announced |= has_token(value, b"upgrade");
                let listed = split(value).filter_map(|token| HeaderName::from_bytes(token).ok());
                doomed.extend(
                    listed.filter(|name| name != header::HOST && name != header::CONTENT_LENGTH),
                );
            }
            "transfer-encoding" => {
                codings += 1;
                dropped.coded |= codings > 1 || !is_chunked(value);
                doomed.push(header::CONTENT_LENGTH);
            }
            "upgrade" => drop(dropped.upgrade.get_or_insert_with(|| value.clone())),
            "te" => dropped.takes_trailers |= has_token(value, b"trailers"),
            "keep-alive" | "proxy-connection" => {}
            name if unwanted(name) => {}
            "content-length" => {
                lengths += 1;
                odd_length |= lengths > 1 || !is_number(value.as_bytes());
                continue;
            }
            _ => continue,
        }
        doomed.push(name.clone());
    }
    if odd_length {
        match agreed_length(headers) {
            Some(length) => drop(headers.insert(header::CONTENT_LENGTH, length)),
            None => doomed.push(header::CONTENT_LENGTH),
        }
    }
    for name in doomed {
        headers.remove(name);
    }
    dropped
}

fn agreed_length(headers: &HeaderMap) -> Option<HeaderValue> {
    let mut lengths = tokens(headers, &header::CONTENT_LENGTH);
    let first = lengths.next().filter(|first| is_number(first))?;
    lengths.all(|other| other == first).then(|| HeaderValue::from_bytes(first).ok())?
}

/// Turns the client's headers into the upstream's, and returns the protocols that it offers to switch to.
pub fn for_upstream(
    head: &mut Parts,
    provenance: Provenance,
    peer_is_trusted: bool,
) -> Option<HeaderValue> {
    let headers = &mut head.headers;
    let dropped = remove_hop_by_hop(headers, |name| {
        matches!(name, "expect" | "http2-settings") || is_forged(name, peer_is_trusted)
    });
    if head.version == Version::HTTP_2 {
        join_cookies(headers);
    }
    provenance.write(headers);
    // A tunnel that carried HTTP itself would let requests past the limits unseen.
    let is_http = |token: &[u8]| {
        [&b"h2"[..], b"http", b"tls"]
            .iter()
            .any(|start| token.to_ascii_lowercase().starts_with(start))
    };
    let offered = dropped.upgrade.filter(|offered| {
        head.version == Version::HTTP_11
            && dropped.upgrade_announced
            && !split(offered).any(is_http)
    });
    if let Some(offered) = &offered {
        announce_upgrade(headers, offered.clone());
    } else if dropped.takes_trailers {
        headers.insert(header::CONNECTION, HeaderValue::from_static("te"));
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    offered
}

/// HTTP/2 clients may send each cookie as a field of its own, and HTTP/1 servers read only one.
fn join_cookies(headers: &mut HeaderMap) {
    if let Entry::Occupied(mut cookies) = headers.entry(header::COOKIE)
        && cookies.iter().nth(1).is_some()
        && let Ok(joined) = cookies
            .iter()
            .map(HeaderValue::as_bytes)
            .collect::<Vec<_>>()
            .join(&b"; "[..])
            .try_into()
    {
        cookies.insert(joined);
    }
}

fn announce_upgrade(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, protocol);
}

/// Spells the host and the framing the way that the upstream's version of HTTP wants them.
pub fn address_to(
    head: &mut Parts,
    server: &Server,
    http2: bool,
    has_body: bool,
) -> Result<(), Refusal> {
    if http2 {
        head.headers.remove(header::CONNECTION);
        let host = head.headers.remove(header::HOST).unwrap_or_else(|| server.host.clone());
        let uri = Uri::builder()
            .scheme(server.dialer.scheme())
            .authority(host.as_bytes())
            .path_and_query(head.uri.path_and_query().map_or("/", |target| target.as_str()));
        (head.uri, head.version) = (uri.build().map_err(|_| BAD_HOST)?, Version::HTTP_2);
        return Ok(());
    }
    if std::mem::replace(&mut head.version, Version::HTTP_11) == Version::HTTP_10 {
        head.headers.entry(header::HOST).or_insert_with(|| server.host.clone());
    }
    // Said outright, since hyper would drop the body of a GET whose length is unknown.
    if has_body && !head.headers.contains_key(header::CONTENT_LENGTH) {
        head.headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    Ok(())
}

/// Turns the upstream's headers into the client's, unless the client could not read what follows them.
pub fn for_client(
    headers: &mut HeaderMap,
    status: StatusCode,
    offered: Option<&HeaderValue>,
) -> Result<(), Refusal> {
    let dropped = remove_hop_by_hop(headers, |name| {
        status == StatusCode::NO_CONTENT && name == "content-length"
    });
    let was_offered = |protocol: &[u8]| offered.is_some_and(|offered| has_token(offered, protocol));
    let unasked = status == StatusCode::SWITCHING_PROTOCOLS
        && (offered.is_none() || !dropped.upgrade.iter().flat_map(split).all(was_offered));
    if dropped.coded || unasked {
        return Err(Refusal::UpstreamFailed);
    }
    if let Some(protocol) = dropped.upgrade
        && matches!(status, StatusCode::SWITCHING_PROTOCOLS | StatusCode::UPGRADE_REQUIRED)
    {
        announce_upgrade(headers, protocol);
    }
    Ok(())
}

/// HTTP/2 refuses trailers that concern a connection, and nobody vouches for a client's.
pub fn clean_trailers(trailers: &mut HeaderMap, from_client: bool) {
    remove_hop_by_hop(trailers, |name| from_client && is_forged(name, false));
}
