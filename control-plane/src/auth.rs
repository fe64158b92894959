//! Tokens, their roles, and what each role may do.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwap;
use http::HeaderMap;
use itertools::Itertools;
use parking_lot::Mutex;
use sidegate_proto::connect::Secret;
use subtle::ConstantTimeEq;
use tonic::{Status, metadata::MetadataMap};

use crate::config::{Config, Role};

#[derive(Clone, Copy)]
pub(crate) enum Need {
    Administer,
    Ban,
    ReadBans,
    ReadAll,
    Follow,
    CountHits,
}

impl Need {
    fn roles(self) -> (&'static [Role], &'static str) {
        match self {
            Self::Administer => (&[Role::Admin], "admin"),
            Self::Ban => (&[Role::Admin, Role::BanOnly], "admin or ban-only"),
            Self::ReadBans => {
                (&[Role::Admin, Role::BanOnly, Role::ReadOnly], "admin, ban-only or read-only")
            }
            Self::ReadAll => (&[Role::Admin, Role::ReadOnly], "admin or read-only"),
            Self::Follow => (&[Role::Proxy], "proxy"),
            Self::CountHits => (&[Role::Cache], "cache"),
        }
    }
}

/// A named token and where its values are.
#[derive(Clone)]
pub struct Token {
    pub name: String,
    pub role: Role,
    pub secret: Secret,
}

pub(crate) struct Tokens {
    from_flags: Vec<Token>,
    min_length: usize,
    /// By name, for when a file is briefly missing while it is replaced.
    last_good: Mutex<HashMap<String, Vec<String>>>,
    accepted: ArcSwap<Vec<(String, Token)>>,
}

impl Tokens {
    /// Tokens that can be guessed at from other hosts must be long.
    pub fn load(from_flags: Vec<Token>, config: &Config, exposed: bool) -> Result<Self> {
        let min_length = if exposed { 16 } else { 1 };
        let tokens = Self {
            from_flags,
            min_length,
            last_good: Mutex::default(),
            accepted: ArcSwap::default(),
        };
        tokens.reload(config)?;
        for (role, name) in [(Role::Admin, "admin"), (Role::Proxy, "proxy")] {
            let present = tokens.accepted.load().iter().any(|(_, token)| token.role == role);
            ensure!(
                present,
                "there is no {name} token: give --{name}-token-file, or add one under [[tokens]] in the config"
            );
        }
        Ok(tokens)
    }

    /// A token that cannot be read keeps its last values, and does not hold up changes to the others.
    pub fn reload(&self, config: &Config) -> Result<()> {
        let configured = config.tokens.iter().map(|token| Token {
            name: token.name.clone(),
            role: token.role,
            secret: Secret::File(token.file.clone()),
        });
        let mut accepted = Vec::new();
        let mut outcome = Ok(());
        let mut last_good = self.last_good.lock();
        for token in self.from_flags.iter().cloned().chain(configured) {
            let values = last_good.entry(format!("{}/{:?}", token.name, token.role)).or_default();
            match self.read(&token) {
                Ok(fresh) => *values = fresh,
                Err(error) => {
                    outcome = Err(error).with_context(|| format!("token {:?}", token.name))
                }
            }
            accepted.extend(values.iter().map(|value| (value.clone(), token.clone())));
        }
        if let Some([a, b]) =
            accepted.iter().array_combinations().find(|[a, b]| a.0 == b.0 && a.1.role != b.1.role)
        {
            anyhow::bail!(
                "tokens {:?} and {:?} have different roles, so they need different values",
                a.1.name,
                b.1.name
            );
        }
        let roles = accepted.iter().map(|(_, token)| (&token.name, token.role));
        if let Some([(name, _), _]) = roles.array_combinations().find(|[a, b]| {
            a.0 == b.0
                && matches!((a.1, b.1), (Role::Admin, Role::BanOnly) | (Role::BanOnly, Role::Admin))
        }) {
            anyhow::bail!(
                "an admin token and a ban-only token are both called {name:?}; bans belong to a token's name, so rename one"
            );
        }
        self.accepted.store(Arc::new(accepted));
        outcome
    }

    fn read(&self, token: &Token) -> Result<Vec<String>> {
        let values = token.secret.values()?;
        ensure!(
            values.iter().all(|value| value.len() >= self.min_length),
            "beyond loopback a token needs {} characters or more; make one with `openssl rand -hex 32`",
            self.min_length
        );
        Ok(values)
    }

    /// The name and role of the caller's token.
    pub fn identify(&self, headers: &HeaderMap) -> Result<(String, Role), Status> {
        let presented =
            headers.get("authorization").and_then(|value| value.to_str().ok()?.split_once(' '));
        let Some((_, presented)) =
            presented.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        else {
            return Err(Status::unauthenticated(
                "no token: send the header \"authorization: Bearer TOKEN\"",
            ));
        };
        let accepted = self.accepted.load();
        let Some((_, token)) = accepted
            .iter()
            .find(|(value, _)| value.as_bytes().ct_eq(presented.trim().as_bytes()).into())
        else {
            return Err(Status::unauthenticated("the control plane does not know this token"));
        };
        Ok((token.name.clone(), token.role))
    }

    /// The name of the caller's token, if it may do this.
    pub fn check(&self, metadata: &MetadataMap, need: Need) -> Result<String, Status> {
        let (name, role) = self.identify(metadata.as_ref())?;
        let (roles, wanted) = need.roles();
        if !roles.contains(&role) {
            return Err(Status::permission_denied(format!(
                "token {name:?} may not do this: it takes the role {wanted}"
            )));
        }
        Ok(name)
    }
}
