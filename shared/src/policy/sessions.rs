//! Sessions as the config spells them, and what each path asks of one.

use std::{path::PathBuf, time::Duration};

use http::{HeaderValue, uri::PathAndQuery};
use serde::Deserialize;

use super::{Effect, Invalid, Match, Period, Subject, units};
use crate::path::Prefix;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sessions {
    pub cookie: String,
    pub cookie_format: CookieFormat,
    /// What Express signs its cookies with. Only the control plane has it.
    pub secret_file: Option<PathBuf>,
    pub ids_in_url: bool,
    /// Without it there is only affinity.
    pub key: Option<String>,
    pub user_field: Option<String>,
    pub any_entry: bool,
    pub permissions_field: Option<String>,
    pub idle_timeout: Option<Period>,
    pub stale_for: Period,
    pub dead_for: Period,
    #[serde(deserialize_with = "units::optional_target")]
    pub handover_path: Option<PathAndQuery>,
    login_paths: Vec<Page>,
    logout_paths: Vec<Page>,
    public_paths: Vec<Subtree>,
    pub login_redirect: Option<Redirect>,
    pub denied_redirect: Option<Redirect>,
    rules: Vec<Rule>,
    default: Fallback,
}

impl Default for Sessions {
    fn default() -> Self {
        Self {
            cookie: "JSESSIONID".to_owned(),
            cookie_format: CookieFormat::Plain,
            secret_file: None,
            ids_in_url: false,
            key: None,
            user_field: None,
            any_entry: false,
            permissions_field: None,
            idle_timeout: None,
            stale_for: Period(Duration::from_secs(300)),
            dead_for: Period(Duration::from_secs(86_400)),
            handover_path: None,
            login_paths: Vec::new(),
            logout_paths: Vec::new(),
            public_paths: Vec::new(),
            login_redirect: None,
            denied_redirect: None,
            rules: Vec::new(),
            default: Fallback::Login,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CookieFormat {
    Plain,
    /// As Spring Session writes it.
    Base64,
    /// `s:ID.SIGNATURE`, percent-encoded.
    Express,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Fallback {
    Login,
    Deny,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    path: Subtree,
    /// Without it a login is enough.
    require: Option<String>,
}

/// A path and all below it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Prefix")]
struct Subtree(Match);

impl From<Prefix> for Subtree {
    fn from(prefix: Prefix) -> Self {
        Self(Match::under([prefix]))
    }
}

/// One exact path, for all methods or for one.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
struct Page(Match);

impl TryFrom<String> for Page {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let Some((method, path)) = text.split_once(' ').filter(|_| !text.starts_with('/')) else {
            return Ok(Self(Match::page(text.try_into()?, None)));
        };
        let method = method.to_uppercase().parse().map_err(|_| {
            format!("path {text:?}: write it as in \"/logout\" or \"POST /logout\"")
        })?;
        Ok(Self(Match::page(path.trim().to_owned().try_into()?, Some(method))))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Redirect {
    pub location: HeaderValue,
    /// Set when it leads to this service.
    page: Option<Match>,
}

impl TryFrom<String> for Redirect {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let location = text
            .parse()
            .ok()
            .filter(|_| ["/", "http://", "https://"].iter().any(|start| text.starts_with(start)));
        let location = location.ok_or_else(|| {
            format!("redirect {text:?}: write a path such as \"/login\", or a whole URL")
        })?;
        let path = text.split(['?', '#']).next().filter(|path| !path.starts_with("//"));
        let page = path.and_then(|path| path.to_owned().try_into().ok());
        Ok(Self { location, page: page.map(|page| Match::page(page, None)) })
    }
}

/// What a request needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access<'a> {
    Public,
    LoginPage,
    LogoutPage,
    AnyLogin,
    Permission(&'a str),
    /// Only a permission that names the path lets anyone in.
    Closed,
}

impl Sessions {
    pub fn access(&self, request: Subject<'_>) -> Access<'_> {
        let opens = |page: &Match| page.holds(request, Effect::Opens);
        let is_among = |pages: &[Page]| pages.iter().any(|page| opens(&page.0));
        let is_redirect = || {
            [&self.login_redirect, &self.denied_redirect]
                .into_iter()
                .flatten()
                .any(|to| to.page.as_ref().is_some_and(opens))
        };
        if is_among(&self.logout_paths) {
            return Access::LogoutPage;
        } else if is_among(&self.login_paths) {
            return Access::LoginPage;
        } else if self.key.is_none() || is_redirect() {
            return Access::Public;
        }
        let public =
            self.public_paths.iter().filter_map(|path| path.0.rank(request, Effect::Opens)).max();
        let rules = self
            .rules
            .iter()
            .filter_map(|rule| Some((rule.path.0.rank(request, Effect::Closes)?, rule)));
        match rules.max_by_key(|&(rank, _)| rank) {
            rule if public > rule.map(|(rank, _)| rank) => Access::Public,
            Some((_, rule)) => rule.require.as_deref().map_or(Access::AnyLogin, Access::Permission),
            None if self.default == Fallback::Deny => Access::Closed,
            None => Access::AnyLogin,
        }
    }

    /// What comes before and after the id in a session's Redis key.
    pub fn key_parts(&self) -> Option<(&str, &str)> {
        self.key.as_ref()?.split_once("{id}")
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        let check = |fine, key: &str, cause| Invalid::unless(fine, &[&"sessions", &key], cause);
        check(
            !self.cookie.is_empty() && http::HeaderName::from_bytes(self.cookie.as_bytes()).is_ok(),
            "cookie",
            "this cannot be a cookie's name",
        )?;
        if self.key.is_none() {
            let affinity_only = Self {
                cookie: self.cookie.clone(),
                cookie_format: self.cookie_format,
                ids_in_url: self.ids_in_url,
                ..Self::default()
            };
            return check(
                *self == affinity_only,
                "key",
                "a gate or a handover needs key, the Redis key that the app writes at login, as in \"session:{id}\"",
            );
        }
        let shaped = self
            .key_parts()
            .is_some_and(|(before, after)| !before.is_empty() && !after.contains("{id}"));
        check(shaped, "key", "write a prefix and then {id} once, as in \"session:{id}\"")?;
        check(
            self.user_field.is_some() != self.any_entry,
            "key",
            "set user_field to the field that only a logged-in entry has; or, instead, any_entry = true if the app writes no entry before login",
        )?;
        let needs_permissions = self.rules.iter().any(|rule| rule.require.is_some());
        check(
            !needs_permissions || self.permissions_field.is_some(),
            "rules",
            "rules that require a permission need permissions_field",
        )?;
        let distinct =
            self.rules.iter().enumerate().all(|(index, rule)| {
                self.rules[..index].iter().all(|other| other.path != rule.path)
            });
        check(distinct, "rules", "two rules have the same path")
    }
}

impl Access<'_> {
    pub fn needs_login(self) -> bool {
        !matches!(self, Self::Public | Self::LoginPage | Self::LogoutPage)
    }

    /// A permission that starts with a slash grants that path and what is below it.
    pub fn admits(self, permissions: &str, path: &[u8]) -> bool {
        let grants_path = |granted: &str| {
            granted.starts_with('/')
                && path
                    .strip_prefix(granted.trim_end_matches('/').as_bytes())
                    .is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
        };
        match self {
            Self::Permission(needed) => {
                permissions.split(',').any(|held| held == needed || grants_path(held))
            }
            Self::Closed => permissions.split(',').any(grants_path),
            _ => true,
        }
    }
}
