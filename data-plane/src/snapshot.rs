//! Everything that decides a request, swapped as one value.

use std::{
    net::IpAddr,
    sync::{Arc, OnceLock},
};

use sidegate_shared::{policy::Service, update::Versioned};

use crate::{
    decide::Rules,
    sessions::Gate,
    upstream::{balance::Pool, server::Server},
};

pub struct Snapshot {
    pub bans: Versioned,
    pub policy: Arc<Policy>,
}

/// A service's config, made ready for requests.
pub struct Policy {
    pub service: Service,
    pub rules: Rules,
    pub gate: Option<Gate>,
    /// One for each route, then the service's own.
    pub pools: Vec<Pool>,
    /// Every server that a pool refers to.
    pub servers: Vec<Arc<Server>>,
    /// The first internal peer that sent `X-Forwarded-For` without being trusted.
    pub suspected_proxy: OnceLock<IpAddr>,
}
