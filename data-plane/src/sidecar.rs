//! What the workers and the background tasks share.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use arc_swap::ArcSwapOption;
use sidegate_proto::UpstreamState;
use sidegate_shared::{certificates::Certificates, problems::Problems, time::Clock};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use crate::{
    census::Census,
    decide::limits::Limiter,
    report::{access_log::AccessLog, metrics::Metrics},
    sessions::client::SessionClient,
    snapshot::Snapshot,
    upstream::connections::Budget,
};

pub struct Sidecar {
    pub snapshot: Arc<ArcSwapOption<Snapshot>>,
    /// Ends timed bans. It follows the control plane's.
    pub clock: Clock,
    pub limiter: Arc<Limiter>,
    pub census: Census,
    pub upstream_budget: Budget,
    /// Has the workers look through their connections: after a new snapshot, to make room, and at the end.
    pub review: watch::Sender<()>,
    pub certificates: Option<Certificates>,
    pub access_log: Option<AccessLog>,
    pub metrics: Arc<Metrics>,
    pub problems: Arc<Problems>,
    pub stages: Stages,
    pub sessions: Arc<SessionClient>,
    pub traffic: mpsc::Sender<sidegate_proto::TrafficReport>,
}

/// The stages of the process's life, in order.
#[derive(Default)]
pub struct Stages {
    /// It accepts connections.
    pub serving: CancellationToken,
    /// It is no longer ready, and asks clients to reconnect.
    pub leaving: AtomicBool,
    /// It accepts no more, and closes connections as they fall idle.
    pub closed: CancellationToken,
}

impl Stages {
    pub fn is_leaving(&self) -> bool {
        self.leaving.load(Relaxed)
    }
}

impl Sidecar {
    pub fn readiness(&self) -> Result<(), String> {
        if self.stages.is_leaving() {
            return Err("it is shutting down".to_owned());
        }
        let Some(snapshot) =
            self.snapshot.load_full().filter(|_| self.stages.serving.is_cancelled())
        else {
            return Err(["it has no snapshot yet".to_owned()]
                .into_iter()
                .chain(self.problems.list())
                .collect::<Vec<_>>()
                .join("; "));
        };
        let mut own_pool = snapshot.policy.pools.last().into_iter().flat_map(|pool| pool.members());
        if snapshot.policy.service.ready_follows_upstreams
            && !own_pool.any(|member| !member.drained && member.server.is_up())
        {
            return Err("no upstream is healthy".to_owned());
        }
        Ok(())
    }

    pub fn problems(&self) -> Vec<String> {
        let mut problems = self.problems.list();
        if let Some(peer) =
            self.snapshot.load().as_ref().and_then(|snapshot| snapshot.policy.suspected_proxy.get())
        {
            problems.push(format!(
                "{peer} sends X-Forwarded-For but is not trusted, so all its clients count as one: \
                 if it is your load balancer, add it to the service's trusted_proxies"
            ));
        }
        problems
    }

    pub fn upstream_states(&self) -> Vec<UpstreamState> {
        let Some(snapshot) = self.snapshot.load_full() else { return Vec::new() };
        let mut states = std::collections::BTreeMap::new();
        let mut counted = vec![false; snapshot.policy.servers.len()];
        for member in snapshot.policy.pools.iter().flat_map(|pool| pool.members()) {
            let server = &member.server;
            let state = states.entry((&server.upstream, &server.address)).or_insert_with(|| {
                UpstreamState {
                    upstream: server.upstream.clone(),
                    address: server.address.clone(),
                    healthy: true,
                    drained: member.drained,
                    requests_in_flight: 0,
                    failure: String::new(),
                }
            });
            if !std::mem::replace(&mut counted[member.index], true) {
                if !server.is_up() {
                    state.healthy = false;
                    state.failure = server.last_failure();
                }
                state.requests_in_flight += server.in_flight.0.load(Relaxed);
            }
        }
        states.into_values().collect()
    }
}
