//! The headers that tell an upstream where a request came from, and which request it is.

use compact_str::ToCompactString;
use smallvec::SmallVec;

use super::Client;
use crate::{
    decide::client_address::{Origin, hops},
    wire::{Field, Head, Name},
    worker::Worker,
};

/// Whether a name starts like `ours` to a server that, like CGI, reads any punctuation as a dash.
fn spells(name: &[u8], ours: &[u8]) -> bool {
    let alike = |(a, &b): (&u8, &u8)| {
        a.to_ascii_lowercase() == b || (b == b'-' && !a.is_ascii_alphanumeric())
    };
    name.len() >= ours.len() && name.iter().zip(ours).all(alike)
}

/// Whether a header, or a trailer, claims what only the sidecar or a trusted proxy may say.
#[inline]
pub fn is_forged(field: Field<'_>, peer_is_trusted: bool) -> bool {
    let name = field.spelling;
    if !matches!(name, [b'x' | b'X', ..]) {
        return field.name == Name::Forwarded && !peer_is_trusted;
    }
    let forwarding =
        spells(name, b"x-forwarded-") || (name.len() == 9 && spells(name, b"x-real-ip"));
    let plainly_spelled = || name.iter().all(|&byte| byte == b'-' || byte.is_ascii_alphanumeric());
    spells(name, b"x-sidegate-") || (forwarding && !(peer_is_trusted && plainly_spelled()))
}

/// Leaves the client's own id if it is one plausible one, or else puts in a new one.
pub fn ensure_request_id(head: &mut Head, worker: &Worker) {
    let number = worker.next_request_id();
    let is_plausible =
        |id: &[u8]| (1..=128).contains(&id.len()) && id.iter().all(u8::is_ascii_graphic);
    if head.get(Name::XRequestId).is_some_and(is_plausible)
        && head.all(Name::XRequestId).count() == 1
    {
        return;
    }
    let digit = |nibble: u8| nibble + if nibble < 10 { b'0' } else { b'a' - 10 };
    let digits = number.to_be_bytes().map(|byte| [digit(byte >> 4), digit(byte & 15)]);
    head.set(Name::XRequestId, digits.as_flattened());
}

pub struct Provenance {
    /// `X-Forwarded-For` from the client to the peer, without what nobody vouches for.
    chain: SmallVec<u8, 96>,
    /// Of the client's address, which the chain starts with.
    address_length: usize,
    is_tls: bool,
}

impl Provenance {
    /// Reads the headers as the client sent them.
    #[inline]
    pub fn find(head: &Head, client: &Client, origin: Origin) -> Self {
        let mut nearest_first = SmallVec::<&[u8], 4>::new();
        nearest_first.push(client.peer_text.as_bytes());
        nearest_first.extend(hops(head).take(origin.vouched));
        let mut chain = SmallVec::<u8, 96>::new();
        match nearest_first.pop() {
            // An IPv4 address has one spelling that parses, and copying that is far cheaper than formatting.
            Some(entry)
                if origin.vouched == 0
                    || entry.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'.')) =>
            {
                chain.extend(entry)
            }
            _ => chain.extend(origin.client.to_compact_string().as_bytes()),
        }
        let address_length = chain.len();
        for hop in nearest_first.iter().rev() {
            chain.extend(b", ");
            chain.extend(*hop);
        }
        Self { chain, address_length, is_tls: client.is_tls }
    }

    /// The forged headers must be gone, since a scheme or a host that is still there stays.
    #[inline]
    pub fn write(&self, head: &mut Head) {
        head.set(Name::XForwardedFor, &self.chain);
        head.set(Name::XRealIp, &self.chain[..self.address_length]);
        if !head.has(Name::XForwardedProto) {
            head.add(Name::XForwardedProto, if self.is_tls { b"https" } else { b"http" });
        }
        if !head.has(Name::XForwardedHost) {
            head.add_copy(Name::XForwardedHost, Name::Host);
        }
    }
}
