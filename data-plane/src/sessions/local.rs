//! One worker's view of the sessions, and its count of their use.

use std::{cell::RefCell, sync::Arc};

use sidegate_proto::SessionUse;
use sidegate_shared::{
    problems::Problems,
    sessions::{IdHash, Session},
};

use super::client::SessionClient;
use crate::{
    decide::limits::Limiter,
    report::metrics::{Bound, Metrics},
};

pub struct LocalSessions {
    pub(super) client: Arc<SessionClient>,
    pub(super) limiter: Arc<Limiter>,
    pub(super) metrics: Arc<Metrics>,
    pub(super) problems: Arc<Problems>,

    unreported: RefCell<Uses>,
}

#[derive(Default)]
struct Uses {
    sessions: Vec<IdHash>,
    hits: u64,
    misses: u64,
}

impl LocalSessions {
    pub fn new(
        client: Arc<SessionClient>,
        limiter: Arc<Limiter>,
        metrics: Arc<Metrics>,
        problems: Arc<Problems>,
    ) -> Self {
        Self { client, limiter, metrics, problems, unreported: RefCell::default() }
    }

    pub(super) fn get(&self, hash: IdHash) -> Option<Session> {
        // A map that a worker held on to would be a second copy of every shard that changes meanwhile.
        self.client.map.load().get(hash).cloned()
    }

    pub(super) fn count(&self, is_hit: bool, used: Option<IdHash>) {
        let mut uses = self.unreported.borrow_mut();
        uses.sessions.extend(used);
        uses.hits += u64::from(is_hit);
        uses.misses += u64::from(!is_hit);
    }

    pub fn report(&self) {
        let Uses { mut sessions, hits, misses } = self.unreported.take();
        sessions.sort_unstable();
        sessions.dedup();
        let hashes = sessions.into_iter().flat_map(IdHash::to_bytes).collect();
        if hits + misses > 0 && !self.client.report(SessionUse { hashes, hits, misses }) {
            self.metrics.bound_reached(Bound::SessionReport);
        }
    }
}
