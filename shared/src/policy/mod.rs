//! One service's table of the config file. The control plane validates it, and
//! sends it to the service's sidecars, which read it with the same types.

mod limit;
mod matching;
mod sessions;
mod units;
mod upstream;

use std::{net::IpAddr, num::NonZeroU32, time::Duration};

use http::{HeaderValue, StatusCode};
use itertools::Itertools;
use serde::Deserialize;

use self::upstream::PartialTimeouts;
pub use self::{
    limit::{AutoBan, KeyPart, Limit, Rate, Scope},
    matching::{Effect, Match, Rank, Subject},
    sessions::{Access, CookieFormat, Sessions},
    units::{Period, Size},
    upstream::{
        Address, Balance, Health, HostPattern, Pool, Protocol, Route, Timeouts, Upstream,
        UpstreamTls,
    },
};
use crate::target::{Target, is_internal};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    upstreams: Vec<Upstream>,
    #[serde(default)]
    balance: Balance,
    #[serde(default)]
    timeouts: PartialTimeouts,
    #[serde(default)]
    protocol: Protocol,
    #[serde(default)]
    upstream_tls: UpstreamTls,
    health: Option<Health>,
    #[serde(default)]
    pub routes: Vec<Route>,
    #[serde(default)]
    pub trusted_proxies: Vec<Target>,
    /// Trusted proxies open each connection with a PROXY protocol header.
    #[serde(default)]
    pub proxy_protocol: bool,
    #[serde(default)]
    pub ready_follows_upstreams: bool,
    /// Over HTTP/1, for programs that cannot read lower-case header names.
    #[serde(default)]
    pub title_case_headers: bool,
    #[serde(default)]
    pub limits: Vec<Limit>,
    /// How a banned client is answered.
    #[serde(default)]
    pub refusal: Refusal,
    #[serde(default)]
    pub bounds: Bounds,
    pub sessions: Option<Sessions>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Refusal {
    #[serde(deserialize_with = "units::status")]
    pub status: Option<StatusCode>,
    pub body: Option<String>,
    #[serde(deserialize_with = "units::header_value")]
    pub content_type: Option<HeaderValue>,
    /// Closes the connection with no answer.
    pub close: bool,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Bounds {
    pub header_size: Size,
    pub header_timeout: Period,
    pub idle_timeout: Period,
    /// The longest pause while a client sends a body or takes a response.
    pub client_timeout: Period,
    pub http2_streams: NonZeroU32,
    pub http2_resets: NonZeroU32,
    pub connections: NonZeroU32,
    /// Without these two, a sidecar takes shares that fit its limits.
    pub connections_per_address: Option<NonZeroU32>,
    pub requests_per_address: Option<NonZeroU32>,
    pub body_size: Option<Size>,
}

impl Default for Bounds {
    fn default() -> Self {
        let count = |count| NonZeroU32::new(count).unwrap_or(NonZeroU32::MIN);
        Self {
            header_size: Size(64 << 10),
            header_timeout: Period(Duration::from_secs(30)),
            // Above the 600 s of cloud load balancers, so that they close first.
            idle_timeout: Period(Duration::from_secs(620)),
            client_timeout: Period(Duration::from_secs(60)),
            http2_streams: count(256),
            http2_resets: count(256),
            connections: count(100_000),
            connections_per_address: None,
            requests_per_address: None,
            body_size: None,
        }
    }
}

/// A fault that spans keys, and the keys and indices that lead to it.
#[derive(Debug)]
pub struct Invalid {
    pub place: Vec<String>,
    pub cause: String,
}

impl Invalid {
    pub fn unless(fine: bool, place: &[&dyn ToString], cause: &str) -> Result<(), Self> {
        if fine {
            return Ok(());
        }
        Err(Self {
            place: place.iter().map(|step| step.to_string()).collect(),
            cause: cause.to_owned(),
        })
    }
}

impl Service {
    pub fn from_toml(text: &str) -> anyhow::Result<Self> {
        let service: Self =
            toml::from_str(text).map_err(|error| anyhow::anyhow!("{}", error.message()))?;
        service
            .validate()
            .map_err(|invalid| anyhow::anyhow!("{}: {}", invalid.place.join("."), invalid.cause))?;
        Ok(service)
    }

    pub fn trusts(&self, address: IpAddr) -> bool {
        self.trusted_proxies.iter().any(|proxy| proxy.overlaps(address.into()))
    }

    /// The pool of each route in order, then the service's own.
    pub fn pools(&self) -> Vec<Pool> {
        let own = Pool {
            upstreams: self.upstreams.clone(),
            balance: self.balance,
            timeouts: self.timeouts.over(Timeouts::default()),
            protocol: self.protocol,
            tls: self.upstream_tls.clone(),
            health: self.health.clone(),
            is_services_own: true,
        };
        let mut pools = self.routes.iter().map(|route| route.pool(&own)).collect_vec();
        pools.push(own);
        pools
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        const NO_UPSTREAM: &str = "name at least one upstream that is not a backup";
        let has_primary =
            |upstreams: &[Upstream]| upstreams.iter().any(|upstream| !upstream.backup);
        Invalid::unless(has_primary(&self.upstreams), &[&"upstreams"], NO_UPSTREAM)?;
        Invalid::unless(
            !self.proxy_protocol || !self.trusted_proxies.is_empty(),
            &[&"proxy_protocol"],
            "the PROXY protocol is read only from trusted_proxies, and there are none",
        )?;
        Invalid::unless(
            self.trusted_proxies
                .iter()
                .all(|proxy| !proxy.is_very_wide() || is_internal(proxy.first())),
            &[&"trusted_proxies"],
            "so wide a network lets visitors forge their address: name only your own load balancers",
        )?;
        Invalid::unless(
            (1 << 10..=1 << 20).contains(&self.bounds.header_size.0),
            &[&"bounds", &"header_size"],
            "it must be from 1KiB to 1MiB",
        )?;
        for (index, route) in self.routes.iter().enumerate() {
            let place: [&dyn ToString; 2] = [&"routes", &index];
            Invalid::unless(
                route.upstreams.as_deref().is_none_or(has_primary),
                &place,
                NO_UPSTREAM,
            )?;
            Invalid::unless(
                route.requests() != Match::default(),
                &place,
                "a route needs a host or a path",
            )?;
            let unique =
                self.routes[..index].iter().all(|other| other.requests() != route.requests());
            Invalid::unless(unique, &place, "an earlier route has the same host and path")?;
        }
        self.sessions.iter().try_for_each(Sessions::validate)?;
        let knows_users =
            self.sessions.as_ref().is_some_and(|sessions| sessions.user_field.is_some());
        for (index, limit) in self.limits.iter().enumerate() {
            Invalid::unless(
                knows_users || !limit.key.contains(&KeyPart::User),
                &[&"limits", &index, &"key"],
                "a limit on user needs sessions with a user_field",
            )?;
            let unique = self.limits[..index].iter().all(|other| other.name != limit.name);
            Invalid::unless(
                unique,
                &[&"limits", &index, &"name"],
                "an earlier limit has the same name",
            )?;
            Invalid::unless(is_name(&limit.name), &[&"limits", &index, &"name"], NAME_RULE)?;
            Invalid::unless(
                limit.ban.is_none() || limit.key.contains(&KeyPart::Ip),
                &[&"limits", &index, &"ban"],
                "a limit that bans needs \"ip\" in its key, or one client could get others banned",
            )?;
        }
        Ok(())
    }
}

pub const NAME_RULE: &str = "a name is 1 to 64 letters, digits, dots, dashes or underscores";

/// Names go into metric labels, logs and file names as they are.
pub fn is_name(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}
