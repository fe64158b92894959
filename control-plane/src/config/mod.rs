//! The config file: its shape, and errors that give the line, the column and the cause.

pub mod reload;
mod tables;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use redis::IntoConnectionInfo;
use serde::Deserialize;
use sidegate_shared::{
    policy::{Invalid, NAME_RULE, Service, is_name},
    target::Target,
};
use toml::de::{DeTable, DeValue};
use xxhash_rust::xxh3::xxh3_64;

pub(crate) use self::tables::*;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) redis: Option<RedisConfig>,
    pub(crate) blacklist: BlacklistConfig,
    pub(crate) tokens: Vec<TokenConfig>,
    pub(crate) stats: StatsConfig,
    pub services: BTreeMap<String, Service>,
    /// Each service's table, as its sidecars get it.
    #[serde(skip)]
    pub(crate) service_tables: BTreeMap<String, String>,
    /// Of what all control planes on one Redis should agree on.
    #[serde(skip)]
    pub(crate) digest: u64,
}

/// Where a config comes from.
#[derive(Clone, Default)]
pub struct ConfigSource {
    pub file: Option<PathBuf>,
    /// Outranks the file's `redis.url`.
    pub redis_url: Option<String>,
    /// The upstreams of the one service to run, for a file that names none.
    pub upstreams: Vec<String>,
}

impl ConfigSource {
    pub fn load(&self) -> Result<Config> {
        self.parse(&self.read()?)
    }

    fn read(&self) -> Result<String> {
        let Some(file) = &self.file else { return Ok(String::new()) };
        std::fs::read_to_string(file)
            .with_context(|| format!("cannot read {} as UTF-8 text", file.display()))
    }

    fn parse(&self, text: &str) -> Result<Config> {
        let text = text.trim_start_matches('\u{feff}');
        let name = self.file.as_deref().unwrap_or(Path::new("config")).display();
        let fault = |offset: Option<usize>, cause: &str| {
            let cause = without_passwords(cause);
            let Some(before) = offset.and_then(|offset| text.get(..offset)) else {
                return anyhow!("{name}: {cause}");
            };
            let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
            anyhow!("{name}:{}:{column}: {cause}", before.matches('\n').count() + 1)
        };
        let toml_fault =
            |error: toml::de::Error| fault(error.span().map(|span| span.start), error.message());

        let mut config: Config = toml::from_str(text).map_err(toml_fault)?;
        let document: toml::Table = toml::from_str(text).map_err(toml_fault)?;
        for (name, table) in
            document.get("services").and_then(toml::Value::as_table).into_iter().flatten()
        {
            config.service_tables.insert(name.clone(), toml::to_string(table)?);
        }
        if !self.upstreams.is_empty() {
            anyhow::ensure!(
                config.services.is_empty(),
                "{name} names its own upstreams, so leave out --upstream"
            );
            let table = toml::to_string(&BTreeMap::from([("upstreams", &self.upstreams)]))?;
            config.services.insert("default".to_owned(), Service::from_toml(&table)?);
            config.service_tables.insert("default".to_owned(), table);
        }
        if let Some(url) = &self.redis_url {
            anyhow::ensure!(is_redis_url(url), "--redis: {REDIS_URL_RULE}");
            config.redis.get_or_insert_default().url.clone_from(url);
        }
        config.validate().map_err(|invalid| fault(locate(text, &invalid.place), &invalid.cause))?;
        config.anchor_files(self.file.as_deref().and_then(Path::parent).unwrap_or(Path::new("")));
        let shared = ["blacklist", "stats"].map(|table| document.get(table));
        config.digest =
            xxh3_64(serde_json::to_string(&(&config.service_tables, shared))?.as_bytes());
        Ok(config)
    }
}

const REDIS_URL_RULE: &str =
    "write a Redis URL, as in redis://127.0.0.1:6379 or rediss://user:password@host:6380/0";

fn is_redis_url(url: &str) -> bool {
    url.into_connection_info().is_ok()
}

impl Config {
    pub(crate) fn trusted_proxy_in(&self, target: Target) -> Option<Target> {
        self.services
            .values()
            .flat_map(|service| &service.trusted_proxies)
            .copied()
            .find(|proxy| proxy.overlaps(target))
    }

    pub(crate) fn set(&self, key: &str) -> Option<&SetConfig> {
        self.blacklist.redis_sets.iter().find(|set| set.key == key)
    }

    pub(crate) fn feed(&self, name: &str) -> Option<&FeedConfig> {
        self.blacklist.feeds.iter().find(|feed| feed.name == name)
    }

    fn validate(&self) -> Result<(), Invalid> {
        // An editor that truncates the file before it writes must not unconfigure the fleet.
        Invalid::unless(
            !self.services.is_empty(),
            &[],
            "there is no service: add [services.NAME] with its upstreams",
        )?;
        for (name, service) in &self.services {
            Invalid::unless(is_name(name), &[&"services", name], NAME_RULE)?;
            let gated = service.sessions.as_ref().is_some_and(|sessions| sessions.key.is_some());
            let cause = "sessions need Redis, because that is where apps write them: add [redis] with its url";
            Invalid::unless(
                !gated || self.redis.is_some(),
                &[&"services", name, &"sessions", &"key"],
                cause,
            )?;
            service.validate().map_err(|mut invalid| {
                invalid.place.splice(..0, ["services".to_owned(), name.clone()]);
                invalid
            })?;
        }
        if let Some(redis) = &self.redis {
            Invalid::unless(is_redis_url(&redis.url), &[&"redis", &"url"], REDIS_URL_RULE)?;
            for (key, urls) in [("seeds", &redis.seeds), ("sentinels", &redis.sentinels)] {
                Invalid::unless(
                    urls.iter().all(|url| is_redis_url(url)),
                    &[&"redis", &key],
                    REDIS_URL_RULE,
                )?;
            }
            let plain = !redis.prefix.is_empty() && !redis.prefix.contains(['{', '}']);
            Invalid::unless(
                plain,
                &[&"redis", &"prefix"],
                "the prefix cannot be empty or hold braces",
            )?;
            let paired = redis.cert_file.is_some() == redis.key_file.is_some();
            Invalid::unless(paired, &[&"redis"], "cert_file and key_file go together")?;
            let encrypted = redis.url.starts_with("rediss://")
                || redis.ca_file.as_ref().or(redis.cert_file.as_ref()).is_none();
            Invalid::unless(
                encrypted,
                &[&"redis", &"url"],
                "certificates are used only with a rediss:// URL",
            )?;
        }
        for (index, set) in self.blacklist.redis_sets.iter().enumerate() {
            let place: [&dyn ToString; 4] = [&"blacklist", &"redis_sets", &index, &"key"];
            Invalid::unless(
                self.redis.is_some(),
                &place,
                "a watched set needs Redis: add [redis] with its url",
            )?;
            let unique =
                self.blacklist.redis_sets[..index].iter().all(|other| other.key != set.key);
            Invalid::unless(unique, &place, "this set is already watched")?;
            Invalid::unless(!set.key.is_empty(), &place, "the key is empty")?;
        }
        for (index, feed) in self.blacklist.feeds.iter().enumerate() {
            let check = |fine, key: &str, cause| {
                Invalid::unless(fine, &[&"blacklist", &"feeds", &index, &key], cause)
            };
            check(is_name(&feed.name), "name", NAME_RULE)?;
            check(
                self.blacklist.feeds[..index].iter().all(|other| other.name != feed.name),
                "name",
                "an earlier feed has the same name",
            )?;
            let fetchable = reqwest::Url::parse(&feed.url)
                .is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
            check(
                fetchable || (feed.path().is_some() && !feed.url.is_empty()),
                "url",
                "write an http:// or https:// URL, or a file's path",
            )?;
        }
        let sample = self.stats.sample_percent;
        Invalid::unless(
            (0.01..=100.0).contains(&sample),
            &[&"stats", &"sample_percent"],
            "it must be from 0.01 to 100",
        )?;
        let sessions = self
            .services
            .values()
            .filter_map(|service| Some(service.sessions.as_ref()?.key_parts()?.0));
        let private: Vec<_> =
            sessions.chain(self.redis.as_ref().map(|redis| redis.prefix.as_str())).collect();
        for (index, prefix) in self.stats.key_prefixes.iter().enumerate() {
            let apart = !prefix.is_empty()
                && !private
                    .iter()
                    .any(|other| other.starts_with(prefix) || prefix.starts_with(other));
            Invalid::unless(
                apart,
                &[&"stats", &"key_prefixes", &index],
                "this prefix would let a cache token read sessions or Sidegate's own keys",
            )?;
        }
        for (index, token) in self.tokens.iter().enumerate() {
            Invalid::unless(is_name(&token.name), &[&"tokens", &index, &"name"], NAME_RULE)?;
        }
        Ok(())
    }

    /// Makes the control plane's own files relative to the config's folder.
    fn anchor_files(&mut self, folder: &Path) {
        for feed in &mut self.blacklist.feeds {
            feed.headers_file = feed.headers_file.take().map(|file| folder.join(file));
            feed.url = feed
                .path()
                .map_or(feed.url.clone(), |path| folder.join(path).display().to_string());
        }
        let redis = self.redis.iter_mut().flat_map(|r| {
            [&mut r.password_file, &mut r.ca_file, &mut r.cert_file, &mut r.key_file]
        });
        for file in redis.flatten().chain(self.tokens.iter_mut().map(|token| &mut token.file)) {
            *file = folder.join(&file);
        }
    }
}

/// The offset of the deepest part of `place` that the file has.
fn locate(text: &str, place: &[String]) -> Option<usize> {
    let root = DeValue::Table(DeTable::parse(text).ok()?.into_inner());
    let found = place.iter().scan(&root, |value, step| {
        let next = match step.parse::<usize>() {
            Ok(index) if value.is_array() => value.get(index),
            _ => value.get(step.as_str()),
        }?;
        *value = next.get_ref();
        Some(next.span().start)
    });
    found.last()
}

/// The parser quotes a value of the wrong type, which may be a URL with a password.
fn without_passwords(message: &str) -> String {
    match (message.find("://"), message.rfind('@')) {
        (Some(scheme), Some(at)) if scheme < at => {
            format!("{}://…{}", &message[..scheme], &message[at..])
        }
        _ => message.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHOP: &str = "[services.shop]\nupstreams = [\"127.0.0.1:8060\"]\n";

    fn error(text: &str) -> String {
        ConfigSource::default().parse(text).err().unwrap().to_string()
    }

    #[test]
    fn an_error_gives_line_column_and_cause() {
        let limit = "[[services.shop.limits]]\nname = \"a\"\n";
        for (rest, expected) in [
            (format!("{limit}rate = \"10/x\""), "config:5:8: rate \"10/x\": the unit must be"),
            ("balanse = \"ip_hash\"".to_owned(), "config:3:1: unknown field `balanse`"),
            ("timeouts = { read = \"30\" }".to_owned(), "config:3:21: duration \"30\""),
            (
                format!("{limit}rate = \"1/s\"\n{limit}rate = \"1/s\""),
                "config:7:8: an earlier limit has the same name",
            ),
            (
                "[[blacklist.redis_sets]]\nkey = \"deny\"".to_owned(),
                "config:4:7: a watched set needs Redis",
            ),
            ("trusted_proxies = [\"0.0.0.0/0\"]".to_owned(), "config:3:19: so wide a network"),
            (
                "[services.b]\nupstreams = [{ address = \"a:1\", wieght = 2 }]".to_owned(),
                "config:4:33: unknown field `wieght`",
            ),
        ] {
            let error = error(&format!("{SHOP}{rest}"));
            assert!(error.starts_with(expected), "{error}");
        }
        assert!(error("").contains("there is no service"));
    }

    #[test]
    fn an_error_never_quotes_a_password() {
        for redis in
            ["redis = \"redis://:hunter2@host\"", "[redis]\nurl = \"reddis://:hunter2@host\""]
        {
            assert!(!error(&format!("{redis}\n{SHOP}")).contains("hunter2"));
        }
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let digest = |text: &str| ConfigSource::default().parse(text).unwrap().digest;
        assert_eq!(digest(&format!("\u{feff}{}", SHOP.replace('\n', "\r\n"))), digest(SHOP));
    }
}
