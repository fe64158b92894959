//! Who a request is from. Bans, limits, hashing and logs all use this one address.

use std::net::{IpAddr, SocketAddr};

use sidegate_shared::{
    policy::Service,
    target::{canonical, is_internal},
};

use crate::wire::{Head, Name};

/// The other end of a connection.
#[derive(Clone, Copy)]
pub struct Peer {
    pub address: IpAddr,
    /// False if a PROXY header named the address.
    pub is_direct: bool,
}

#[derive(Clone, Copy)]
pub struct Origin {
    pub client: IpAddr,
    pub peer_is_trusted: bool,
    /// How many entries of `X-Forwarded-For`, from the right, trusted proxies vouch for.
    pub vouched: usize,
    /// The client is the socket's own peer, and on an internal network.
    pub is_probably_a_proxy: bool,
}

/// The entries of all `X-Forwarded-For` lines, nearest first.
pub fn hops(head: &Head) -> impl Iterator<Item = &[u8]> {
    head.list(Name::XForwardedFor).rev()
}

impl Origin {
    pub fn of_peer(peer: Peer) -> Self {
        Self {
            client: peer.address,
            peer_is_trusted: false,
            vouched: 0,
            is_probably_a_proxy: false,
        }
    }

    /// Walks left for as long as the last address is a trusted proxy's. Junk ends the walk, since anyone may have written what is left of it.
    pub fn find(peer: Peer, head: &Head, service: &Service) -> Self {
        let mut origin =
            Self { peer_is_trusted: service.trusts(peer.address), ..Self::of_peer(peer) };
        if origin.peer_is_trusted {
            for address in hops(head).map_while(parse) {
                origin.client = address;
                origin.vouched += 1;
                if !service.trusts(address) {
                    break;
                }
            }
        }
        origin.is_probably_a_proxy =
            peer.is_direct && origin.vouched == 0 && is_internal(peer.address);
        origin
    }
}

fn parse(entry: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(entry).ok()?;
    let with_port = || text.parse::<SocketAddr>().ok().map(|address| address.ip());
    let in_brackets = || text.strip_prefix('[')?.strip_suffix(']')?.parse().ok();
    text.parse().ok().or_else(with_port).or_else(in_brackets).map(canonical)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

        #[test]
        fn nothing_that_a_client_writes_changes_its_address(forged in vec("[ -~]{0,20}|127\\.0\\.0\\.1|192\\.0\\.2\\.9", 0..4), own_line: bool) {
            let service = Service::from_toml("upstreams = ['a:1']\ntrusted_proxies = ['127.0.0.0/24']").unwrap();
            let mut head = Head::default();
            let (forged, real) = (forged.join(","), "198.51.100.7:5050, 127.0.0.2");
            for line in if own_line { vec![forged, real.to_owned()] } else { vec![format!("{forged},{real}")] } {
                head.add(Name::XForwardedFor, line.as_bytes());
            }
            let client = |peer: &str| Origin::find(Peer { address: peer.parse().unwrap(), is_direct: true }, &head, &service).client.to_string();
            prop_assert_eq!(client("127.0.0.1"), "198.51.100.7");
            prop_assert_eq!(client("203.0.113.1"), "203.0.113.1");
        }
    }
}
