//! What is checked, removed and added in the headers that pass through.

use std::fmt::Write;

use bytes::{BufMut, BytesMut};
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Uri, Version,
    header::{self, Entry},
    request::Parts,
    uri::Scheme,
};
use smallvec::SmallVec;

use super::{
    client_address::{Origin, X_FORWARDED_FOR, hops},
    refusal::Refusal,
};
use crate::{connection::Client, upstream::server::Server};

pub const MAX_HEADER_LINES: usize = 500;

static X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
static X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
static X_REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");
pub static X_REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// Refuses what upstreams could read in two ways, and leaves the target in origin form with the host in `Host`.
pub fn normalise(head: &mut Parts) -> Result<(), Refusal> {
    if head.method == Method::CONNECT || !head.uri.path().starts_with('/') {
        return Err(Refusal::Malformed("the request's target must be a path"));
    }
    let mut hosts = head.headers.get_all(header::HOST).iter();
    let (host, another) = (hosts.next(), hosts.next());
    let odd =
        |byte: &u8| !byte.is_ascii_graphic() || matches!(byte, b'/' | b'\\' | b'@' | b'?' | b'#');
    if another.is_some()
        || host.is_some_and(|host| host.is_empty() || host.as_bytes().iter().any(odd))
    {
        return Err(Refusal::Malformed("the request must have one valid Host"));
    }
    if let Some(authority) = head.uri.authority() {
        let host =
            authority.as_str().rsplit('@').next().and_then(|host| HeaderValue::from_str(host).ok());
        head.headers.insert(
            header::HOST,
            host.ok_or(Refusal::Malformed("the request must have one valid Host"))?,
        );
        let target = head.uri.path_and_query().filter(|target| target.as_str().starts_with('/'));
        head.uri = match target {
            Some(target) => target.clone().into(),
            None => {
                format!("/?{}", head.uri.query().unwrap_or_default()).parse().unwrap_or_default()
            }
        };
    } else if host.is_none() && head.version != Version::HTTP_10 {
        return Err(Refusal::Malformed("the request must have one valid Host"));
    }
    let mut codings = head.headers.get_all(header::TRANSFER_ENCODING).iter();
    if codings.next().is_some_and(|coding| {
        !coding.as_bytes().eq_ignore_ascii_case(b"chunked") || codings.next().is_some()
    }) {
        return Err(Refusal::Malformed("the only transfer coding that is supported is chunked"));
    }
    Ok(())
}

fn tokens<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
}

fn has_token(headers: &HeaderMap, name: &HeaderName, token: &[u8]) -> bool {
    tokens(headers, name).any(|found| found.eq_ignore_ascii_case(token))
}

pub fn content_type_starts(headers: &HeaderMap, start: &str) -> bool {
    headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(start.as_bytes()))
}

/// The protocol to switch to. A tunnel that carried HTTP itself would let requests past the limits unseen.
pub fn upgrade(head: &Parts) -> Option<HeaderValue> {
    let protocol =
        head.headers.get(header::UPGRADE).filter(|_| head.version == Version::HTTP_11)?;
    let is_http = |token: &[u8]| {
        [&b"h2"[..], b"http", b"tls"]
            .iter()
            .any(|start| token.to_ascii_lowercase().starts_with(start))
    };
    (has_token(&head.headers, &header::CONNECTION, b"upgrade")
        && !tokens(&head.headers, &header::UPGRADE).any(is_http))
    .then(|| protocol.clone())
}

/// Removes the headers that concern only one connection, and those that `unwanted` picks.
fn remove_hop_by_hop(headers: &mut HeaderMap, unwanted: impl Fn(&str) -> bool) {
    let mut doomed = SmallVec::<[HeaderName; 4]>::new();
    for name in headers.keys() {
        match name.as_str() {
            "connection" => {
                let listed = tokens(headers, name)
                    .filter(|token| !token.eq_ignore_ascii_case(b"keep-alive"));
                let listed = listed.filter_map(|token| HeaderName::from_bytes(token).ok());
                doomed.extend(
                    listed.filter(|name| name != header::HOST && name != header::CONTENT_LENGTH),
                );
            }
            "transfer-encoding" => doomed.push(header::CONTENT_LENGTH),
            "keep-alive" | "proxy-connection" | "upgrade" => {}
            name if unwanted(name) => {}
            _ => continue,
        }
        doomed.push(name.clone());
    }
    for name in doomed {
        headers.remove(name);
    }
}

/// Whether a name starts like `ours` to a server that, like CGI, reads any punctuation as a dash.
fn spells(name: &str, ours: &str) -> bool {
    name.len() >= ours.len()
        && name
            .bytes()
            .zip(ours.bytes())
            .all(|(a, b)| a == b || (b == b'-' && !a.is_ascii_alphanumeric()))
}

/// Whether a header, or a trailer, claims what only the sidecar or a trusted proxy may say.
pub fn is_forged(name: &str, peer_is_trusted: bool) -> bool {
    let forwarding = name == "forwarded"
        || spells(name, "x-forwarded-")
        || (name.len() == 9 && spells(name, "x-real-ip"));
    let plainly_spelled = || name.bytes().all(|byte| byte == b'-' || byte.is_ascii_alphanumeric());
    spells(name, "x-sidegate-") || (forwarding && !(peer_is_trusted && plainly_spelled()))
}

fn cut(scratch: &mut BytesMut) -> Option<HeaderValue> {
    HeaderValue::from_maybe_shared(scratch.split().freeze()).ok()
}

/// The client's own id if it is a plausible one, or a new one.
pub fn request_id(client: &Client, headers: &HeaderMap) -> HeaderValue {
    let plausible = |id: &&HeaderValue| {
        (1..=128).contains(&id.len()) && id.as_bytes().iter().all(u8::is_ascii_graphic)
    };
    client.worker.request_ids.update(|id| id.wrapping_add(1));
    headers.get(&X_REQUEST_ID).filter(plausible).cloned().unwrap_or_else(|| {
        let (id, mut scratch) =
            (client.worker.request_ids.get(), client.worker.scratch.borrow_mut());
        if scratch.capacity() < 256 {
            *scratch = BytesMut::with_capacity(4096);
        }
        scratch.put_slice(&std::array::from_fn::<u8, 32, _>(|digit| {
            b"0123456789abcdef"[(id >> (124 - 4 * digit)) as usize & 15]
        }));
        cut(&mut scratch).unwrap_or(HeaderValue::from_static("-"))
    })
}

/// Turns the client's headers into the upstream's.
pub fn for_upstream(
    head: &mut Parts,
    client: &Client,
    origin: Origin,
    id: HeaderValue,
    upgrade: Option<HeaderValue>,
) {
    let headers = &mut head.headers;
    let (chain, address) = forwarding_chain(headers, client, origin)
        .unwrap_or_else(|| (client.peer_text.clone(), client.peer_text.clone()));
    let takes_trailers = has_token(headers, &header::TE, b"trailers");
    remove_hop_by_hop(headers, |name| {
        matches!(name, "te" | "expect" | "http2-settings")
            || is_forged(name, origin.peer_is_trusted)
    });
    if head.version == Version::HTTP_2 {
        join_cookies(headers);
    }
    headers.insert(&X_FORWARDED_FOR, chain);
    headers.insert(&X_REAL_IP, address);
    headers.insert(&X_REQUEST_ID, id);
    headers.entry(&X_FORWARDED_PROTO).or_insert(HeaderValue::from_static(if client.tls {
        "https"
    } else {
        "http"
    }));
    if let Some(host) = headers.get(header::HOST).cloned() {
        headers.entry(&X_FORWARDED_HOST).or_insert(host);
    }
    if takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    if let Some(protocol) = upgrade {
        announce_upgrade(headers, protocol);
    }
}

/// `X-Forwarded-For` from the client to the peer, without what nobody vouches for, and the client's address.
fn forwarding_chain(
    headers: &HeaderMap,
    client: &Client,
    origin: Origin,
) -> Option<(HeaderValue, HeaderValue)> {
    let mut scratch = (origin.vouched > 0).then(|| client.worker.scratch.borrow_mut())?;
    write!(scratch, "{}", origin.client).ok()?;
    let address_length = scratch.len();
    let proxies: SmallVec<[&[u8]; 4]> = hops(headers).take(origin.vouched - 1).collect();
    for hop in proxies.into_iter().rev().chain([client.peer_text.as_bytes()]) {
        scratch.put_slice(b", ");
        scratch.put_slice(hop);
    }
    let chain = scratch.split().freeze();
    let address = HeaderValue::from_maybe_shared(chain.slice(..address_length)).ok()?;
    Some((HeaderValue::from_maybe_shared(chain).ok()?, address))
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
        let host = head.headers.remove(header::HOST).unwrap_or_else(|| server.host.clone());
        let scheme: Scheme = server.dialer.scheme();
        let uri = Uri::builder()
            .scheme(scheme)
            .authority(host.as_bytes())
            .path_and_query(head.uri.path_and_query().map_or("/", |target| target.as_str()));
        (head.uri, head.version) = (
            uri.build().map_err(|_| Refusal::Malformed("the request must have one valid Host"))?,
            Version::HTTP_2,
        );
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

/// Turns the upstream's headers into the client's.
pub fn for_client(headers: &mut HeaderMap, upgraded: bool) {
    let protocol = upgraded.then(|| headers.get(header::UPGRADE).cloned()).flatten();
    remove_hop_by_hop(headers, |_| false);
    if let Some(protocol) = protocol {
        announce_upgrade(headers, protocol);
    }
}
