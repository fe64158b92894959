//! Rate limits, as the config spells them.

use std::num::NonZeroU32;

use http::HeaderName;
use serde::Deserialize;

use super::{Match, Period, Refusal};
use crate::{path::Prefix, time::parse_duration};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limit {
    pub name: String,
    /// Empty means one bucket for all clients.
    #[serde(default = "by_address")]
    pub key: Vec<KeyPart>,
    pub rate: Rate,
    burst: Option<NonZeroU32>,
    /// Empty means every path.
    #[serde(default)]
    paths: Vec<Prefix>,
    #[serde(default)]
    pub scope: Scope,
    pub ban: Option<AutoBan>,
    #[serde(default)]
    pub dry_run: bool,
    #[serde(default)]
    pub refusal: Refusal,
}

fn by_address() -> Vec<KeyPart> {
    vec![KeyPart::Ip]
}

impl Limit {
    pub fn requests(&self) -> Match {
        Match::under(self.paths.clone())
    }

    /// The requests that pass back to back: by default the 100 of "100/m".
    pub fn burst(&self) -> u32 {
        self.burst.unwrap_or(self.rate.count).get()
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum KeyPart {
    Ip,
    Path,
    User,
    Header(HeaderName),
}

impl TryFrom<String> for KeyPart {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match (
            text.as_str(),
            text.strip_prefix("header:").and_then(|name| name.trim().parse().ok()),
        ) {
            ("ip", _) => Ok(Self::Ip),
            ("path", _) => Ok(Self::Path),
            ("user", _) => Ok(Self::User),
            (_, Some(name)) => Ok(Self::Header(name)),
            _ => Err(format!("key {text:?}: it must be ip, path, user or header:NAME")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Rate {
    count: NonZeroU32,
    /// The time that one request takes from a bucket.
    pub interval_nanos: u64,
}

impl TryFrom<String> for Rate {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let fault = |cause| format!("rate {text:?}: {cause}");
        let (count, period) =
            text.split_once('/').ok_or_else(|| fault("write it as in 10/s, 100/m or 1/5s"))?;
        let count: NonZeroU32 = count
            .trim()
            .parse()
            .map_err(|_| fault("the count must be a whole number above 0, as in 20/s"))?;
        let period = period.trim();
        let one = if period.starts_with(|c: char| c.is_ascii_digit()) { "" } else { "1" };
        let period = parse_duration(&format!("{one}{period}"))
            .map_err(|_| fault("the unit must be s, m, h or d"))?;
        if period.as_secs() > 31 * 86_400 {
            return Err(fault("the period must be at most 31 days"));
        }
        Ok(Self {
            count,
            interval_nanos: (period.as_nanos() as u64 / u64::from(count.get())).max(1),
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    #[default]
    Local,
    Fleet,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AutoBan {
    pub after: NonZeroU32,
    pub within: Period,
    #[serde(rename = "for")]
    pub duration: Period,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_read_as_intervals() {
        let millis = |text: &str| {
            Rate::try_from(text.to_owned()).map(|rate| rate.interval_nanos / 1_000_000).ok()
        };
        assert_eq!(
            [millis("1/s"), millis("100/m"), millis("1/5s"), millis("2 / h")],
            [1000, 600, 5000, 1_800_000].map(Some)
        );
        assert_eq!(
            [millis("10/x"), millis("0/s"), millis("10"), millis("1/0s"), millis("1/M")],
            [None; 5]
        );
    }
}
