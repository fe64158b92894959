//! The fleet's side of fleet-wide limits: for each bucket, when the time that all sidecars took is paid off.

use std::time::Instant;

use lru::LruCache;

use sidegate_proto::{Debts, Spent};
use sidegate_shared::pardon::Pardoned;

use crate::metrics::{Bound, Metrics};

const MAX_BUCKETS: usize = 500_000;

pub struct Buckets {
    origin: Instant,
    paid_off_at: LruCache<u64, u64>,
}

impl Default for Buckets {
    fn default() -> Self {
        Self { origin: Instant::now(), paid_off_at: LruCache::unbounded() }
    }
}

impl Buckets {
    pub fn pardon(&mut self, clients: &Pardoned) {
        for (&key, paid_off_at) in self.paid_off_at.iter_mut() {
            if clients.has_bucket(key) {
                *paid_off_at = 0;
            }
        }
    }

    /// Adds one sidecar's use, and answers with the fleet's debt in the same buckets.
    pub fn add(&mut self, mut spent: Vec<Spent>, metrics: &Metrics) -> Debts {
        let now = self.origin.elapsed().as_nanos() as u64;
        let buckets = &mut self.paid_off_at;
        for Spent { key, nanos } in &mut spent {
            let paid_off_at = buckets.get_or_insert_mut(*key, || now);
            *paid_off_at = now.max(*paid_off_at).saturating_add(*nanos);
            *nanos = *paid_off_at - now;
        }
        while let Some((_, &oldest)) = buckets.peek_lru()
            && (oldest <= now || buckets.len() > MAX_BUCKETS)
        {
            buckets.pop_lru();
            if oldest > now {
                metrics.bound_reached(Bound::FleetLimitBuckets);
            }
        }
        Debts { debts: spent }
    }
}
