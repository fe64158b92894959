//! The headers that concern one connection: what is dropped at each hop, and what is said anew for the next.

use http::{Method, StatusCode, Version};

use super::{
    Client,
    provenance::{Provenance, is_forged},
};
use crate::{
    decide::client_address::Origin,
    wire::{Field, Framing, Head, Name},
};

/// Removes the headers that concern only one connection, and those that `is_unwanted` picks.
#[inline]
fn remove_hop_by_hop(
    head: &mut Head,
    keeps_upgrade: bool,
    is_unwanted: impl Fn(Field<'_>) -> bool,
) {
    let is_usual = |option: &[u8]| {
        option.eq_ignore_ascii_case(b"keep-alive") || option.eq_ignore_ascii_case(b"close")
    };
    let mut named = Vec::new();
    if !head.all(Name::Connection).all(is_usual) {
        named.extend(head.list(Name::Connection).map(<[u8]>::to_vec));
    }
    head.retain(|field| match field.name {
        Name::Upgrade => keeps_upgrade,
        name if name.is_hop_by_hop() || is_unwanted(field) => false,
        Name::Host | Name::ContentLength | Name::XRequestId => true,
        _ => !named.iter().any(|name| name.eq_ignore_ascii_case(field.spelling)),
    });
    if head.has(Name::Upgrade) {
        head.add(Name::Connection, b"upgrade");
    }
}

/// Turns the client's headers into the upstream's. `Upgrade` is left only if the offer is passed on.
pub fn for_upstream(head: &mut Head, client: &Client, origin: Origin) {
    // A tunnel that carried HTTP itself would let requests past the limits unseen.
    let is_http = |protocol: &[u8]| {
        [&b"h2"[..], b"http", b"tls"]
            .iter()
            .any(|start| protocol.to_ascii_lowercase().starts_with(start))
    };
    let offers_upgrade = head.has(Name::Upgrade)
        && head.version == Version::HTTP_11
        && head.lists(Name::Connection, b"upgrade")
        && !head.list(Name::Upgrade).any(is_http);
    let takes_trailers = head.lists(Name::Te, b"trailers");
    let provenance = Provenance::find(head, client, origin);
    remove_hop_by_hop(head, offers_upgrade, |field| {
        matches!(field.name, Name::Expect | Name::Http2Settings | Name::XForwardedFor)
            || is_forged(field, origin.peer_is_trusted)
    });
    provenance.write(head);
    if takes_trailers && !offers_upgrade {
        head.add(Name::Connection, b"te");
        head.add(Name::Te, b"trailers");
    }
    // Some servers answer 411 to these without a length.
    if head.body == Framing::Empty
        && matches!(head.method, Method::POST | Method::PUT | Method::PATCH)
        && !head.has(Name::ContentLength)
    {
        head.set_length(0);
    }
}

/// Turns the upstream's headers into the client's. Returns false for a switch that the request did not offer.
pub fn for_client(answer: &mut Head, request: &Head) -> bool {
    let switches = answer.status == StatusCode::SWITCHING_PROTOCOLS;
    remove_hop_by_hop(answer, switches || answer.status == StatusCode::UPGRADE_REQUIRED, |_| false);
    answer.ensure_date();
    let was_offered = |protocol| request.lists(Name::Upgrade, protocol);
    !switches || (request.has(Name::Upgrade) && answer.list(Name::Upgrade).all(was_offered))
}

pub fn clean_interim(answer: &mut Head) {
    remove_hop_by_hop(answer, false, |_| false);
}

/// Some servers merge trailers into the headers, where these would pass unchecked.
pub fn clean_request_trailers(trailers: &mut Head) {
    // Nothing bounds the names that it lists here.
    trailers.remove(Name::Connection);
    remove_hop_by_hop(trailers, false, |field| {
        field.name != Name::Other || is_forged(field, false)
    });
}

pub fn clean_answer_trailers(trailers: &mut Head) {
    trailers.remove(Name::Connection);
    remove_hop_by_hop(trailers, false, |field| {
        matches!(field.name, Name::ContentLength | Name::SetCookie)
    });
}
