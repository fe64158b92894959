//! The headers that tell an upstream where a request came from, and which request it is.

use std::fmt::Write;

use bytes::{BufMut, BytesMut};
use http::{HeaderMap, HeaderName, HeaderValue, header};
use smallvec::SmallVec;

use super::client_address::{Origin, X_FORWARDED_FOR, hops};
use crate::connection::Client;

static X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
static X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
static X_REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");
pub static X_REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// Whether a name starts like `ours` to a server that, like CGI, reads any punctuation as a dash.
fn spells(name: &str, ours: &str) -> bool {
    name.len() >= ours.len()
        && name
            .bytes()
            .zip(ours.bytes())
            .all(|(a, b)| a == b || (b == b'-' && !a.is_ascii_alphanumeric()))
}

/// Whether a header, or a trailer, claims what only the sidecar or a trusted proxy may say.
#[inline]
pub fn is_forged(name: &str, peer_is_trusted: bool) -> bool {
    if !name.starts_with('x') {
        return name == "forwarded" && !peer_is_trusted;
    }
    let forwarding = spells(name, "x-forwarded-") || (name.len() == 9 && spells(name, "x-real-ip"));
    let plainly_spelled = || name.bytes().all(|byte| byte == b'-' || byte.is_ascii_alphanumeric());
    spells(name, "x-sidegate-") || (forwarding && !(peer_is_trusted && plainly_spelled()))
}

/// The client's own id if it is a plausible one, or a new one.
pub fn request_id(client: &Client, headers: &HeaderMap) -> HeaderValue {
    let plausible = |id: &&HeaderValue| {
        (1..=128).contains(&id.len()) && id.as_bytes().iter().all(u8::is_ascii_graphic)
    };
    client.worker.request_ids.update(|id| id.wrapping_add(1));
    headers.get(&X_REQUEST_ID).filter(plausible).cloned().unwrap_or_else(|| {
        let mut scratch = client.worker.scratch.borrow_mut();
        if scratch.capacity() < 256 {
            *scratch = BytesMut::with_capacity(4096);
        }
        let nibbles = client.worker.request_ids.get().to_be_bytes().map(|b| [b >> 4, b & 15]);
        let digit = |nibble: u8| nibble + if nibble < 10 { b'0' } else { b'a' - 10 };
        scratch.put_slice(nibbles.map(|pair| pair.map(digit)).as_flattened());
        HeaderValue::from_maybe_shared(scratch.split().freeze())
            .unwrap_or(HeaderValue::from_static("-"))
    })
}

pub struct Provenance {
    /// `X-Forwarded-For` from the client to the peer, without what nobody vouches for.
    chain: HeaderValue,
    address: HeaderValue,
    id: HeaderValue,
    tls: bool,
}

impl Provenance {
    /// Reads the headers as the client sent them.
    pub fn find(headers: &HeaderMap, client: &Client, origin: Origin, id: HeaderValue) -> Self {
        let (chain, address) = through_proxies(headers, client, origin)
            .unwrap_or_else(|| (client.peer_text.clone(), client.peer_text.clone()));
        Self { chain, address, id, tls: client.tls }
    }

    /// The forged headers must be gone, since a scheme or a host that is still there stays.
    pub fn write(self, headers: &mut HeaderMap) {
        headers.reserve(5);
        headers.insert(&X_FORWARDED_FOR, self.chain);
        headers.insert(&X_REAL_IP, self.address);
        headers.insert(&X_REQUEST_ID, self.id);
        let scheme = match self.tls {
            true => const { HeaderValue::from_static("https") },
            false => const { HeaderValue::from_static("http") },
        };
        headers.entry(&X_FORWARDED_PROTO).or_insert(scheme);
        if let Some(host) = headers.get(header::HOST).cloned() {
            headers.entry(&X_FORWARDED_HOST).or_insert(host);
        }
    }
}

/// The chain and the client's address, if the client is not the peer.
fn through_proxies(
    headers: &HeaderMap,
    client: &Client,
    origin: Origin,
) -> Option<(HeaderValue, HeaderValue)> {
    let mut scratch = (origin.vouched > 0).then(|| client.worker.scratch.borrow_mut())?;
    let mut vouched: SmallVec<&[u8], 4> = hops(headers).take(origin.vouched).collect();
    // An IPv4 address has one spelling that parses, and copying that is far cheaper than formatting.
    match vouched.pop()? {
        entry if entry.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'.')) => {
            scratch.put_slice(entry)
        }
        _ => write!(scratch, "{}", origin.client).ok()?,
    }
    let address_length = scratch.len();
    for hop in vouched.into_iter().rev().chain([client.peer_text.as_bytes()]) {
        scratch.put_slice(b", ");
        scratch.put_slice(hop);
    }
    let chain = scratch.split().freeze();
    let address = HeaderValue::from_maybe_shared(chain.slice(..address_length)).ok()?;
    Some((HeaderValue::from_maybe_shared(chain).ok()?, address))
}
