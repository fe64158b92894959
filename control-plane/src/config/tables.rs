//! The tables of the config file that only the control plane reads.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::{fmt::temporal::DateTimeParser, tz::TimeZone};
use serde::Deserialize;
use sidegate_lists::Format;
use sidegate_shared::policy::Period;

#[derive(Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct RedisConfig {
    pub url: String,
    /// More nodes to find a cluster by.
    pub seeds: Vec<String>,
    /// When given, the host of `url` is the name that they know the primary by.
    pub sentinels: Vec<String>,
    pub password_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub prefix: String,
}

impl Default for RedisConfig {
    fn default() -> Self {
        Self {
            url: String::new(),
            seeds: Vec::new(),
            sentinels: Vec::new(),
            password_file: None,
            ca_file: None,
            cert_file: None,
            key_file: None,
            prefix: "sidegate".to_owned(),
        }
    }
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct BlacklistConfig {
    pub redis_sets: Vec<SetConfig>,
    pub feeds: Vec<FeedConfig>,
    pub dry_run_lists: Vec<String>,
    pub max_auto_bans: usize,
}

impl Default for BlacklistConfig {
    fn default() -> Self {
        Self {
            redis_sets: Vec::new(),
            feeds: Vec::new(),
            dry_run_lists: Vec::new(),
            max_auto_bans: 100_000,
        }
    }
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SetConfig {
    pub key: String,
    pub tag_key: Option<String>,
    #[serde(default)]
    pub dry_run: bool,
}

/// What a token may do.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Admin,
    BanOnly,
    ReadOnly,
    Proxy,
    Cache,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TokenConfig {
    pub name: String,
    pub role: Role,
    pub file: PathBuf,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct StatsConfig {
    /// Where a day begins and ends.
    pub time_zone: Zone,
    pub sample_percent: f64,
    /// What apps may read through the cache API.
    pub key_prefixes: Vec<String>,
}

impl Default for StatsConfig {
    fn default() -> Self {
        Self { time_zone: Zone(TimeZone::UTC), sample_percent: 100.0, key_prefixes: Vec::new() }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Zone(pub TimeZone);

impl TryFrom<String> for Zone {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let zone = DateTimeParser::new().parse_time_zone(&text);
        zone.map(Self).map_err(|_| format!("time zone {text:?}: write a name such as Asia/Shanghai, or an offset such as +08:00"))
    }
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct FeedConfig {
    pub name: String,
    /// Or a file's path.
    pub url: String,
    #[serde(default = "hourly")]
    pub every: Period,
    pub headers_file: Option<PathBuf>,
    pub encoding: Option<String>,
    pub format: Option<Format>,
    pub column: Option<String>,
    #[serde(default)]
    pub ignore: Vec<String>,
    #[serde(default)]
    pub include_private: bool,
    #[serde(default)]
    pub dry_run: bool,
}

fn hourly() -> Period {
    Period(Duration::from_secs(3600))
}

impl FeedConfig {
    pub fn path(&self) -> Option<&Path> {
        self.url
            .strip_prefix("file://")
            .or((!self.url.contains("://")).then_some(&self.url))
            .map(Path::new)
    }
}
