//! Everything that decides a request, swapped as one value.

use std::{
    net::IpAddr,
    sync::{Arc, OnceLock},
};

use http::{HeaderMap, HeaderValue, header::HOST};
use sidegate_shared::{
    path::{Ambiguous, CanonicalPath},
    policy::Service,
    update::Versioned,
};

use crate::{
    limits::Rule,
    request::refusal::Answer,
    sessions::handover::Holdings,
    upstream::{balance::Pool, server::Server},
};

pub struct Snapshot {
    pub bans: Versioned,
    pub policy: Arc<Policy>,
}

/// A service's config, made ready for requests.
pub struct Policy {
    pub name: String,
    pub service: Service,
    /// Those that are keyed on the user come after the gate, and the others before it.
    pub limits: Vec<Rule>,
    pub user_limits: Vec<Rule>,
    pub affinity_cookie: String,
    /// Set when sessions are handed over. It outlives snapshots.
    pub holdings: Option<Arc<Holdings>>,
    pub ban_answer: Answer,
    /// One for each route, then the service's own.
    pub pools: Vec<Pool>,
    /// Every server that a pool refers to.
    pub servers: Vec<Arc<Server>>,
    /// The first internal peer that sent `X-Forwarded-For` without being trusted.
    pub suspected_proxy: OnceLock<IpAddr>,
}

impl Policy {
    /// The pool of the route with the most specific host, and then the longest path.
    pub fn route(&self, headers: &HeaderMap, path: &CanonicalPath<'_>) -> Result<usize, Ambiguous> {
        let routes = &self.service.routes;
        let host = || headers.get(HOST).map_or(&b""[..], HeaderValue::as_bytes);
        path.select(|path| {
            let ranks = routes.iter().enumerate().filter_map(|(index, route)| {
                let host_rank =
                    route.host.as_ref().map_or(Some(0), |pattern| pattern.rank(host()))?;
                let path_rank = route
                    .path
                    .as_ref()
                    .map_or(Some(0), |prefix| prefix.matches(path).then(|| prefix.specificity()))?;
                Some((host_rank, path_rank, index))
            });
            ranks.max().map_or(routes.len(), |(.., index)| index)
        })
    }
}
