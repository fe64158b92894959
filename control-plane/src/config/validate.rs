//! What makes a config that parses wrong all the same.

use redis::IntoConnectionInfo;
use sidegate_shared::policy::{CookieFormat, Invalid, NAME_RULE, is_name};

use super::Config;

pub(super) const REDIS_URL_RULE: &str = "write a Redis URL, as in redis://127.0.0.1:6379 or rediss://user:password@host:6380/0, with any / # ? or @ in the password percent-encoded";

pub(super) fn is_redis_url(url: &str) -> bool {
    url.into_connection_info().is_ok()
}

impl Config {
    pub(super) fn validate(&self) -> Result<(), Invalid> {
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
            if let Some(sessions) = service.sessions.as_ref().filter(|_| gated) {
                let is_signed = sessions.cookie_format == CookieFormat::Express;
                Invalid::unless(
                    !is_signed || sessions.secret_file.is_some(),
                    &[&"services", name, &"sessions", &"cookie_format"],
                    "these cookies are signed: add secret_file, a file with each of express-session's secrets on a line",
                )?;
                Invalid::unless(
                    is_signed || sessions.secret_file.is_none(),
                    &[&"services", name, &"sessions", &"secret_file"],
                    "it is only for cookie_format = \"express\"",
                )?;
            }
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
}
