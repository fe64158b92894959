//! Whether a request may pass: bans, then the route, then limits. Nothing here waits, or reads a socket or a clock.

pub mod client_address;
mod facts;
pub mod limits;
pub mod refusal;

use http::StatusCode;
use sidegate_shared::{
    blacklist::{Blacklist, Verdict},
    policy::{Effect, KeyPart, Match, Service},
};

pub use self::facts::{Facts, Moment};
use self::{
    limits::{Limit, Limiter, Outcome},
    refusal::{Page, Refusal},
};
use crate::wire::Framing;

/// The part of a service's config that decides, made ready for requests.
pub struct Rules {
    pub ban_page: Page,
    max_body_bytes: u64,
    routes: Vec<Match>,
    /// Those that are keyed on the user come after the gate, and the others before it.
    limits: Vec<Limit>,
    user_limits: Vec<Limit>,
}

#[derive(Debug, PartialEq)]
pub struct Permit<'a> {
    /// Among the service's pools: one for each route, then its own.
    pub pool: usize,
    /// The client is allowed, so no limit applies.
    pub is_exempt: bool,
    /// The limit, or the blacklist, that would have refused it but for a dry run.
    pub would_refuse: Option<&'a str>,
}

impl Rules {
    pub fn new(
        service: &Service,
        prepare: impl Fn(&sidegate_shared::policy::Limit) -> Limit,
    ) -> Self {
        let on_user = |wanted: bool| {
            let limits = service.limits.iter();
            limits
                .filter(|limit| limit.key.contains(&KeyPart::User) == wanted)
                .map(&prepare)
                .collect()
        };
        Self {
            ban_page: Page::configured(&service.refusal, StatusCode::FORBIDDEN),
            max_body_bytes: service.bounds.body_size.map_or(u64::MAX, |size| size.0),
            routes: service.routes.iter().map(|route| route.requests()).collect(),
            limits: on_user(false),
            user_limits: on_user(true),
        }
    }

    pub fn max_body_bytes(&self) -> u64 {
        self.max_body_bytes
    }
}

pub fn decide<'a>(
    blacklist: &Blacklist,
    rules: &'a Rules,
    limiter: &Limiter,
    facts: &Facts<'_>,
) -> Result<Permit<'a>, Refusal<'a>> {
    let verdict = blacklist.verdict(facts.origin.client, facts.time.unix_ms);
    if verdict == Verdict::Banned {
        return Err(Refusal::Banned(&rules.ban_page));
    }
    if let Some(flaw) = facts.head.flaw {
        return Err(Refusal::Malformed(flaw));
    }
    if matches!(facts.head.body, Framing::Length(length) if length > rules.max_body_bytes) {
        return Err(Refusal::BodyTooLarge);
    }
    let pool = facts.select(|request| {
        let routes = rules.routes.iter().enumerate();
        let ranks =
            routes.filter_map(|(index, route)| Some((route.rank(request, Effect::Opens)?, index)));
        ranks.max().map_or(rules.routes.len(), |(_, index)| index)
    })?;
    let permit = Permit {
        pool,
        is_exempt: verdict == Verdict::Allowed,
        would_refuse: (verdict == Verdict::WouldBan).then_some("blacklist"),
    };
    limit(permit, &rules.limits, limiter, facts, None)
}

/// The rest of the decision, once the gate has said who the user is.
pub fn limit_user<'a>(
    permit: Permit<'a>,
    rules: &'a Rules,
    limiter: &Limiter,
    facts: &Facts<'_>,
    user: Option<&str>,
) -> Result<Permit<'a>, Refusal<'a>> {
    limit(permit, &rules.user_limits, limiter, facts, user)
}

fn limit<'a>(
    permit: Permit<'a>,
    limits: &'a [Limit],
    limiter: &Limiter,
    facts: &Facts<'_>,
    user: Option<&str>,
) -> Result<Permit<'a>, Refusal<'a>> {
    if permit.is_exempt || limits.is_empty() {
        return Ok(permit);
    }
    match limiter.admit(limits, facts, user)? {
        Outcome::Within => Ok(permit),
        Outcome::WouldExceed(limit) => Ok(Permit { would_refuse: Some(&limit.name), ..permit }),
        Outcome::Exceeded(limit, retry_after) => {
            Err(Refusal::Limited { page: &limit.page, limit: &limit.name, retry_after })
        }
    }
}

#[cfg(test)]
mod tests;
