//! Upstreams, routes and health checks, as the config spells them.

use std::{fmt, num::NonZeroU16, path::PathBuf, time::Duration};

use http::{
    HeaderValue,
    uri::{Authority, PathAndQuery},
};
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Visitor, value::MapAccessDeserializer},
};

use super::{Match, Period, units};
use crate::path::Prefix;

/// A route's settings, with what it leaves out taken from its service.
#[derive(Clone, Debug)]
pub struct Pool {
    pub upstreams: Vec<Upstream>,
    pub balance: Balance,
    pub timeouts: Timeouts,
    pub protocol: Protocol,
    pub tls: UpstreamTls,
    pub health: Option<Health>,
    /// Its upstreams are the service's own, which are the ones that hold sessions.
    pub is_services_own: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    host: Option<HostPattern>,
    path: Option<Prefix>,
    pub(super) upstreams: Option<Vec<Upstream>>,
    balance: Option<Balance>,
    #[serde(default)]
    timeouts: PartialTimeouts,
    protocol: Option<Protocol>,
    upstream_tls: Option<UpstreamTls>,
    health: Option<Health>,
}

impl Route {
    pub fn requests(&self) -> Match {
        Match { hosts: Vec::from_iter(self.host.clone()), ..Match::under(self.path.clone()) }
    }

    pub(super) fn pool(&self, service: &Pool) -> Pool {
        // The service's health check fits only the service's upstreams.
        let health = service.health.as_ref().filter(|_| self.upstreams.is_none());
        Pool {
            upstreams: self.upstreams.as_ref().unwrap_or(&service.upstreams).clone(),
            balance: self.balance.unwrap_or(service.balance),
            timeouts: self.timeouts.over(service.timeouts),
            protocol: self.protocol.unwrap_or(service.protocol),
            tls: self.upstream_tls.as_ref().unwrap_or(&service.tls).clone(),
            health: self.health.as_ref().or(health).cloned(),
            is_services_own: self.upstreams.is_none(),
        }
    }
}

/// A host name, or `*.` and a domain for all names below it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct HostPattern(String);

impl TryFrom<String> for HostPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let name = text.strip_prefix("*.").unwrap_or(&text);
        if name.is_empty()
            || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
        {
            return Err(format!(
                "host {text:?}: write a name such as shop.example or *.shop.example, with no port"
            ));
        }
        Ok(Self(text.trim_end_matches('.').to_ascii_lowercase()))
    }
}

impl HostPattern {
    /// How well a `Host` header matches: an exact name best, then the longest wildcard.
    pub fn rank(&self, host: &[u8]) -> Option<usize> {
        let host = host.split(|&byte| byte == b':').next()?;
        let host = host.strip_suffix(b".").unwrap_or(host);
        match self.0.strip_prefix('*') {
            None => host.eq_ignore_ascii_case(self.0.as_bytes()).then_some(usize::MAX),
            Some(suffix) => {
                let tail = &host[host.len().checked_sub(suffix.len())?..];
                tail.eq_ignore_ascii_case(suffix.as_bytes()).then_some(suffix.len())
            }
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct Upstream {
    pub address: Address,
    #[serde(default = "one")]
    pub weight: NonZeroU16,
    /// Used only while no other upstream is healthy.
    #[serde(default)]
    pub backup: bool,
}

fn one() -> NonZeroU16 {
    NonZeroU16::MIN
}

// By hand, because an untagged enum would hide the cause of an error.
impl<'de> Deserialize<'de> for Upstream {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct StringOrTable;

        impl<'de> Visitor<'de> for StringOrTable {
            type Value = Upstream;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("\"host:port\" or { address = \"host:port\", weight = 2 }")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Upstream, E> {
                Ok(Upstream {
                    address: text.to_owned().try_into().map_err(E::custom)?,
                    weight: one(),
                    backup: false,
                })
            }

            fn visit_map<M: MapAccess<'de>>(self, table: M) -> Result<Upstream, M::Error> {
                Upstream::deserialize(MapAccessDeserializer::new(table))
            }
        }

        input.deserialize_any(StringOrTable)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub enum Address {
    Tcp { host: String, port: u16, tls: bool },
    Unix(PathBuf),
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if let Some(path) = text.strip_prefix("unix:").filter(|path| path.starts_with('/')) {
            return Ok(Self::Unix(path.into()));
        }
        if text.contains('@') {
            return Err("an upstream's address cannot hold a user or a password".to_owned());
        }
        let (tls, default_port, rest) = match text.split_once("://") {
            Some(("http", rest)) => (false, Some(80), rest),
            Some(("https", rest)) => (true, Some(443), rest),
            _ => (false, None, text.as_str()),
        };
        let parsed = rest.strip_suffix('/').unwrap_or(rest).parse::<Authority>().ok().and_then(
            |authority| {
                let has_port = authority.as_str() != authority.host();
                let port = if has_port {
                    authority.port_u16().filter(|&port| port != 0)?
                } else {
                    default_port?
                };
                let host = authority.host().trim_matches(['[', ']']).to_ascii_lowercase();
                // No name is all digits and dots, so that is a mistyped address.
                let is_name = host.contains(|c: char| !c.is_ascii_digit() && c != '.');
                (is_name || host.parse::<std::net::Ipv4Addr>().is_ok()).then_some(Self::Tcp {
                    host,
                    port,
                    tls,
                })
            },
        );
        parsed.ok_or_else(|| {
            format!("upstream {text:?}: write host:port, https://host[:port] or unix:/path")
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Tcp { host, port, tls } => {
                let scheme = if *tls { "https://" } else { "" };
                if host.contains(':') {
                    write!(f, "{scheme}[{host}]:{port}")
                } else {
                    write!(f, "{scheme}{host}:{port}")
                }
            }
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Balance {
    #[default]
    IpHash,
    ConsistentHash,
    RoundRobin,
    LeastRequests,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    /// HTTP/2 for gRPC, and HTTP/1.1 for the rest.
    #[default]
    Auto,
    Http1,
    Http2,
}

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    pub connect: Duration,
    /// The longest that an upstream may stop taking a request.
    pub send: Duration,
    /// The longest that an upstream may stay silent.
    pub read: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            connect: Duration::from_secs(3),
            send: Duration::from_secs(30),
            read: Duration::from_secs(30),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PartialTimeouts {
    connect: Option<Period>,
    send: Option<Period>,
    read: Option<Period>,
}

impl PartialTimeouts {
    pub(super) fn over(self, base: Timeouts) -> Timeouts {
        let pick = |own: Option<Period>, base| own.map_or(base, |period| period.0);
        Timeouts {
            connect: pick(self.connect, base.connect),
            send: pick(self.send, base.send),
            read: pick(self.read, base.read),
        }
    }
}

/// How `https://` upstreams are verified.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UpstreamTls {
    /// On the sidecar's host. Trusted instead of the system's authorities.
    pub ca_file: Option<PathBuf>,
    /// Sent and verified instead of the upstream's host.
    pub server_name: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Health {
    #[serde(deserialize_with = "units::request_target")]
    pub path: PathAndQuery,
    #[serde(deserialize_with = "units::header_value")]
    pub host: Option<HeaderValue>,
    pub every: Period,
    pub timeout: Period,
    /// Failures in a row that take an upstream out.
    pub fall: NonZeroU16,
    /// Successes in a row that bring it back.
    pub rise: NonZeroU16,
}

impl Default for Health {
    fn default() -> Self {
        let two_seconds = Period(Duration::from_secs(2));
        let twice = one().saturating_add(1);
        Self {
            path: PathAndQuery::from_static("/"),
            host: None,
            every: two_seconds,
            timeout: two_seconds,
            fall: twice,
            rise: twice,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_have_one_spelling() {
        let read =
            |text: &str| Address::try_from(text.to_owned()).ok().map(|address| address.to_string());
        for (text, canonical) in [
            ("http://App/", "app:80"),
            ("https://app", "https://app:443"),
            ("[::1]:80", "[::1]:80"),
            ("unix:/run/app.sock", "unix:/run/app.sock"),
        ] {
            assert_eq!(read(text).as_deref(), Some(canonical));
        }
        for text in [
            "app",
            ":80",
            "app:0",
            "127.0.0.256:80",
            "127.0.1:80",
            "http://app:99999",
            "http://app/path",
            "ftp://app",
            "http://u:p@app",
        ] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
