//! What a ban or an allow entry names: an address, a network or a range.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
};

use bytes::{Buf, BufMut};
use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};
use itertools::Either;

/// The first and last address of a range, in that order. IPv4-mapped and NAT64 addresses are IPv4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Deserialize)]
#[serde(try_from = "String")]
pub enum Target {
    V4(u32, u32),
    V6(u128, u128),
}

#[derive(Debug, thiserror::Error)]
#[error("{text:?} is not an address, network or range: {cause}")]
pub struct TargetError {
    text: String,
    cause: &'static str,
}

#[derive(Debug, thiserror::Error)]
#[error("packed targets are malformed or out of order")]
pub struct Malformed;

const fn v4(a: u8, b: u8, length: u32) -> Target {
    let first = u32::from_be_bytes([a, b, 0, 0]);
    Target::V4(first, first | u32::MAX >> length)
}

const fn v6(start: u128, length: u32) -> Target {
    Target::V6(start << 112, start << 112 | u128::MAX >> length)
}

/// The well-known prefix under which IPv4 clients reach an IPv6 network (RFC 6052).
pub const NAT64: Target = Target::V6(0x64_ff9b << 96, 0x64_ff9b << 96 | u32::MAX as u128);

/// The one address that stands for a client, however it was reached.
pub fn canonical(address: IpAddr) -> IpAddr {
    Target::from(address).first()
}

pub const SPECIAL: [Target; 15] = [
    v4(0, 0, 8),
    v4(10, 0, 8),
    v4(100, 64, 10),
    v4(127, 0, 8),
    v4(169, 254, 16),
    v4(172, 16, 12),
    v4(192, 0, 24),
    v4(192, 168, 16),
    v4(198, 18, 15),
    v4(224, 0, 3),
    v6(0, 96),
    v6(0x100, 64),
    v6(0xfc00, 7),
    v6(0xfe80, 9),
    v6(0xff00, 8),
];

impl Target {
    /// Sorts before every other target.
    pub const MIN: Self = Self::V4(0, 0);

    fn between(first: IpAddr, last: IpAddr) -> Result<Self, &'static str> {
        let target = match ((first.to_canonical(), last.to_canonical()), (first, last)) {
            ((IpAddr::V4(first), IpAddr::V4(last)), _) => Self::V4(first.into(), last.into()),
            (_, (IpAddr::V6(first), IpAddr::V6(last))) => Self::V6(first.into(), last.into()),
            _ => return Err("it mixes IPv4 and IPv6"),
        };
        if target.first() > target.last() {
            Err("it ends before it starts")
        } else {
            Ok(target.translated())
        }
    }

    /// The IPv4 target behind one under the NAT64 prefix. That prefix never carries a private
    /// address, so it is no way to pass for a trusted proxy.
    pub fn translated(self) -> Self {
        let Self::V6(first, last) = self else { return self };
        let v4 = Self::V4(first as u32, last as u32);
        let is_inside = [first, last].iter().all(|&end| NAT64.overlaps(Self::V6(end, end)));
        if is_inside && !v4.is_special() { v4 } else { self }
    }

    /// What counts as one client: an IPv4 address, or the /64 around an IPv6 one.
    pub fn client(address: IpAddr) -> Self {
        const HOST: u128 = u64::MAX as u128;
        match Self::from(address) {
            Self::V6(address, _) => Self::V6(address & !HOST, address | HOST),
            v4 => v4,
        }
    }

    pub fn first(self) -> IpAddr {
        match self {
            Self::V4(first, _) => Ipv4Addr::from(first).into(),
            Self::V6(first, _) => Ipv6Addr::from(first).into(),
        }
    }

    pub fn last(self) -> IpAddr {
        match self {
            Self::V4(_, last) => Ipv4Addr::from(last).into(),
            Self::V6(_, last) => Ipv6Addr::from(last).into(),
        }
    }

    pub fn overlaps(self, other: Self) -> bool {
        match (self, other) {
            (Self::V4(a, b), Self::V4(c, d)) => a <= d && c <= b,
            (Self::V6(a, b), Self::V6(c, d)) => a <= d && c <= b,
            _ => false,
        }
    }

    /// Wider than an IPv4 /8 or an IPv6 /19, which is more likely a slip than a wish.
    pub fn is_very_wide(self) -> bool {
        match self {
            Self::V4(first, last) => last - first >= 1 << (32 - 8),
            Self::V6(first, last) => last - first >= 1 << (128 - 19),
        }
    }

    /// Overlaps a loopback, private, link-local, carrier-NAT, multicast or reserved network. Those for documentation count as public.
    pub fn is_special(self) -> bool {
        SPECIAL.iter().any(|special| special.overlaps(self))
    }

    /// The fewest CIDR networks that cover exactly this target.
    pub fn networks(self) -> impl Iterator<Item = Self> {
        match self {
            Self::V4(first, last) => Either::Left(
                Ipv4Subnets::new(first.into(), last.into(), 0)
                    .map(|net| Self::V4(net.network().into(), net.broadcast().into())),
            ),
            Self::V6(first, last) => Either::Right(
                Ipv6Subnets::new(first.into(), last.into(), 0)
                    // No client has such an address, and the network would read back as IPv4.
                    .filter(|net| net.network().to_ipv4_mapped().is_none())
                    .map(|net| Self::V6(net.network().into(), net.broadcast().into()))
                    .filter(|&network| network.translated() == network),
            ),
        }
    }

    fn prefix_length(self) -> Option<u32> {
        let (first, last, bits) = match self {
            Self::V4(first, last) => (first.into(), last.into(), 32),
            Self::V6(first, last) => (first, last, 128),
        };
        let host: u128 = first ^ last;
        (host & host.wrapping_add(1) == 0 && first & host == 0).then(|| bits - host.count_ones())
    }

    /// Writes the packed form that `Entries.targets` describes: 33 bytes at most.
    pub fn pack(self, out: &mut impl BufMut) {
        match self {
            Self::V4(first, last) => {
                out.put_u8(u8::from(first != last));
                out.put_u32(first);
                if first != last {
                    out.put_u32(last);
                }
            }
            Self::V6(first, last) => {
                out.put_u8(2 + u8::from(first != last));
                out.put_u128(first);
                if first != last {
                    out.put_u128(last);
                }
            }
        }
    }

    pub fn unpack_all(mut packed: &[u8]) -> impl Iterator<Item = Result<Self, Malformed>> {
        std::iter::from_fn(move || {
            (!packed.is_empty()).then(|| Self::unpack(&mut packed).ok_or(Malformed))
        })
    }

    fn unpack(packed: &mut &[u8]) -> Option<Self> {
        match packed.try_get_u8().ok()? {
            0 => packed.try_get_u32().ok().map(|address| Self::V4(address, address)),
            2 => packed.try_get_u128().ok().map(|address| Self::V6(address, address)),
            1 => {
                let (first, last) = (packed.try_get_u32().ok()?, packed.try_get_u32().ok()?);
                (first < last).then_some(Self::V4(first, last))
            }
            3 => {
                let (first, last) = (packed.try_get_u128().ok()?, packed.try_get_u128().ok()?);
                (first < last).then_some(Self::V6(first, last))
            }
            _ => None,
        }
    }
}

impl From<IpAddr> for Target {
    fn from(address: IpAddr) -> Self {
        match address.to_canonical() {
            IpAddr::V4(address) => Self::V4(address.into(), address.into()),
            IpAddr::V6(address) => Self::V6(address.into(), address.into()).translated(),
        }
    }
}

impl FromStr for Target {
    type Err = TargetError;

    /// Takes what people and serializers write: spaces or quotes around it, host
    /// bits in a network, a dotted mask, and zero-padded octets, which are decimal.
    fn from_str(text: &str) -> Result<Self, TargetError> {
        let bare =
            text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\'' | '\u{feff}'));
        parse(bare).map_err(|cause| TargetError { text: text.chars().take(100).collect(), cause })
    }
}

impl TryFrom<String> for Target {
    type Error = TargetError;

    fn try_from(text: String) -> Result<Self, TargetError> {
        text.parse()
    }
}

fn parse(text: &str) -> Result<Target, &'static str> {
    if let Ok(address) = text.parse::<IpAddr>() {
        Ok(address.into())
    } else if let Some((first, last)) = text.split_once(['-', '–']) {
        Target::between(parse_address(first)?, parse_address(last)?)
    } else if let Some((address, length)) = text.split_once('/') {
        let address = parse_address(address)?;
        let length = match length.parse::<Ipv4Addr>() {
            Ok(mask) if address.is_ipv4() => ipnet::ipv4_mask_to_prefix(mask).ok(),
            _ => decimal(length),
        };
        let network = length.and_then(|length| IpNet::new(address, length).ok());
        let network =
            network.ok_or("the prefix length must be 0 to 32 for IPv4, or 0 to 128 for IPv6")?;
        Target::between(network.network(), network.broadcast())
    } else {
        parse_address(text).map(Target::from)
    }
}

fn parse_address(text: &str) -> Result<IpAddr, &'static str> {
    let text = text.trim();
    if text.contains(':') {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        return bare
            .parse::<Ipv6Addr>()
            .map(IpAddr::V6)
            .map_err(|_| "expected an address with no port or zone");
    }
    let mut octets = text.split('.').map(decimal);
    match std::array::from_fn(|_| octets.next()) {
        [Some(Some(a)), Some(Some(b)), Some(Some(c)), Some(Some(d)), None] => {
            Ok([a, b, c, d].into())
        }
        _ => Err("expected four numbers from 0 to 255, as in 192.0.2.7"),
    }
}

fn decimal(text: &str) -> Option<u8> {
    (text.len() <= 3 && !text.starts_with('+')).then(|| text.parse().ok())?
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (first, last) = (self.first(), self.last());
        match self.prefix_length() {
            // Lists are mostly these, and the standard library's way is slower.
            _ if let IpAddr::V4(address) = first
                && first == last =>
            {
                let mut digits = core::fmt::NumBuffer::new();
                let [a, rest @ ..] = address.octets();
                f.write_str(a.format_into(&mut digits))?;
                rest.iter().try_for_each(|octet| {
                    f.write_str(".")?;
                    f.write_str(octet.format_into(&mut digits))
                })
            }
            _ if first == last => write!(f, "{first}"),
            Some(length) => write!(f, "{first}/{length}"),
            None => write!(f, "{first}-{last}"),
        }
    }
}

/// Loopback, private, link-local or carrier-NAT: more likely a load balancer than a visitor.
pub fn is_internal(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(v4) => {
            let carrier_nat = matches!(v4.octets(), [100, 64..128, ..]);
            v4.is_loopback() || v4.is_private() || v4.is_link_local() || carrier_nat
        }
        IpAddr::V6(v6) => v6.is_loopback() || v6.is_unique_local() || v6.is_unicast_link_local(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_target_read_the_same() {
        for (text, canonical) in [
            (" 192.0.2.1 ", "192.0.2.1"),
            ("\"192.0.2.2\"", "192.0.2.2"),
            ("192.0.2.77/24", "192.0.2.0/24"),
            ("192.0.2.0/255.255.255.0", "192.0.2.0/24"),
            ("192.000.002.010", "192.0.2.10"),
            ("192.0.2.0 - 192.0.2.255", "192.0.2.0/24"),
            ("192.0.2.1-192.0.2.9", "192.0.2.1-192.0.2.9"),
            ("::ffff:192.0.2.1", "192.0.2.1"),
            ("::ffff:192.0.2.0/120", "192.0.2.0/24"),
            ("64:ff9b::192.0.2.1", "192.0.2.1"),
            ("64:ff9b::c000:200/120", "192.0.2.0/24"),
            ("64:ff9b::127.0.0.1", "64:ff9b::7f00:1"),
            ("64:ff9b::/96", "64:ff9b::/96"),
            ("[2001:DB8::]/32", "2001:db8::/32"),
            ("::/0", "::/0"),
            ("0.0.0.0/0", "0.0.0.0/0"),
        ] {
            assert_eq!(text.parse::<Target>().unwrap().to_string(), canonical);
        }
    }

    #[test]
    fn near_misses_are_refused() {
        for text in [
            "",
            "oops",
            "192.0.2",
            "192.0.2.300",
            "192.0.2.1.5",
            "192.0.2.1/33",
            "192.0.2.1/",
            "192.0.2.1:80",
            "192.0.2.9-192.0.2.1",
            "192.0.2.1-2001:db8::1",
            "192.0.2.0/255.0.255.0",
            "192.0.2.+1",
        ] {
            assert!(text.parse::<Target>().is_err(), "{text}");
        }
    }

    #[test]
    fn very_wide_starts_past_slash_8_and_slash_19() {
        let wide = |text: &str| text.parse::<Target>().unwrap().is_very_wide();
        assert!(
            !wide("11.0.0.0/8") && wide("10.0.0.0/7") && !wide("2001::/19") && wide("2001::/18")
        );
    }

    #[test]
    fn an_ipv6_range_is_never_exported_as_ipv4() {
        for range in ["::-::ffff:192.0.2.1", "::fffe:ffff:ffff-::1:0:0:0"] {
            for network in range.parse::<Target>().unwrap().networks() {
                assert_eq!(network.to_string().parse::<Target>().unwrap(), network, "{range}");
            }
        }
    }
}
