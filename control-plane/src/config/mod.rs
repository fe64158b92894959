//! The config file: its shape, and errors that give the line, the column and the cause.

mod hazards;

mod tables;
mod validate;

use std::{
    collections::BTreeMap,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use sidegate_shared::policy::Service;
use toml::de::{DeTable, DeValue};
use xxhash_rust::xxh3::xxh3_64;

pub use self::tables::Role;
pub(crate) use self::tables::*;
use self::validate::{REDIS_URL_RULE, is_redis_url};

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

    pub(crate) fn inode(&self) -> Option<u64> {
        Some(self.file.as_ref()?.metadata().ok()?.ino())
    }

    pub(crate) fn read(&self) -> Result<String> {
        let Some(file) = &self.file else { return Ok(String::new()) };
        std::fs::read_to_string(file)
            .with_context(|| format!("cannot read the config {}", file.display()))
    }

    pub(crate) fn parse(&self, text: &str) -> Result<Config> {
        let text = text.trim_start_matches('\u{feff}');
        let name = self.file.as_deref().unwrap_or(Path::new("config")).display();
        let fault = |offset: Option<usize>, cause: &str| {
            let Some(before) = offset.and_then(|offset| text.get(..offset)) else {
                return anyhow!("{name}: {cause}");
            };
            let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
            anyhow!("{name}:{}:{column}: {cause}", before.matches('\n').count() + 1)
        };
        let toml_fault = |error: toml::de::Error| {
            fault(
                error.span().map(|span| span.start),
                &in_plain_words(&without_passwords(error.message())),
            )
        };

        let mut config: Config = toml::from_str(text).map_err(toml_fault)?;
        let document: toml::Table = toml::from_str(text).map_err(toml_fault)?;
        for (name, table) in
            document.get("services").and_then(toml::Value::as_table).into_iter().flatten()
        {
            let mut table = table.clone();
            if let Some(toml::Value::Table(sessions)) = table.get_mut("sessions") {
                sessions.remove("secret_file");
            }
            config.service_tables.insert(name.clone(), toml::to_string(&table)?);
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

impl Config {
    pub fn has_redis(&self) -> bool {
        self.redis.is_some()
    }

    pub(crate) fn has_limits(&self) -> bool {
        self.services.values().any(|service| !service.limits.is_empty())
    }

    pub(crate) fn set(&self, key: &str) -> Option<&SetConfig> {
        self.blacklist.redis_sets.iter().find(|set| set.key == key)
    }

    /// The files of secrets that the control plane reads.
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        let redis = self
            .redis
            .iter()
            .flat_map(|r| [&r.password_file, &r.ca_file, &r.cert_file, &r.key_file]);
        let feeds = self.blacklist.feeds.iter().map(|feed| &feed.headers_file);
        let sessions = self.services.values().flat_map(|service| &service.sessions);
        let secrets = sessions.map(|sessions| &sessions.secret_file);
        redis
            .chain(feeds)
            .chain(secrets)
            .flatten()
            .chain(self.tokens.iter().map(|token| &token.file))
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
        let sessions = self.services.values_mut().flat_map(|service| &mut service.sessions);
        let secrets = sessions.map(|sessions| &mut sessions.secret_file);
        for file in redis
            .chain(secrets)
            .flatten()
            .chain(self.tokens.iter_mut().map(|token| &mut token.file))
        {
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

/// Says how to mend the commonest slips, which serde describes in its own terms.
fn in_plain_words(message: &str) -> String {
    let advice = match message
        .strip_prefix("invalid type: ")
        .and_then(|rest| rest.rsplit_once(", expected "))
    {
        Some(("map", "a sequence")) => {
            "there can be several of these, so write the table's name in [[double brackets]]"
        }
        Some((_, "a sequence")) => "write a list, in [square brackets]",
        Some((_, "a string")) => {
            r#"write it in quotes, with any unit that it needs, as in "30s" or "20/s""#
        }
        _ if message.contains("expected a nonzero u") => {
            "write a whole number above 0, or leave the key out"
        }
        _ if message == "missing field `upstreams`" => {
            "this service has no upstreams: add them, or correct its name"
        }
        _ => return message.to_owned(),
    };
    advice.to_owned()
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
            ("[services.shop.limits]".to_owned(), "config:3:1: there can be several of these"),
            ("trusted_proxies = \"::1\"".to_owned(), "config:3:19: write a list"),
            (format!("{limit}rate = 20"), "config:5:8: write it in quotes"),
            (
                "[redis]\nurl = \"host:1\"".to_owned(),
                "config:4:7: write a Redis URL, as in redis://127.0.0.1:6379 or",
            ),
            (format!("{limit}burst = 0"), "config:5:9: write a whole number above 0"),
            ("[services.shpo]".to_owned(), "config:3:1: this service has no upstreams"),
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
