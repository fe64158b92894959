//! What only the control plane knows of each live session: its id, and when it needs another look. There can be millions, so it is kept tight.

use itertools::Itertools;
use sidegate_shared::sessions::{IdHash, SHARDS, Shard};

#[derive(Clone)]
pub struct Tracked {
    pub id: Box<str>,
    pub read_ms: u64,
    /// Twice the time at which the entry expires, and one more if use may extend it.
    expiry: u64,
}

const NEVER: u64 = u64::MAX / 2;

impl Tracked {
    pub fn new(id: &str, read_ms: u64, expires_ms: Option<u64>, is_extensible: bool) -> Self {
        let expiry = expires_ms.unwrap_or(NEVER).min(NEVER) * 2 + u64::from(is_extensible);
        Self { id: id.into(), read_ms, expiry }
    }

    pub fn expires_ms(&self) -> Option<u64> {
        Some(self.expiry / 2).filter(|&at| at < NEVER)
    }

    pub fn is_extensible(&self) -> bool {
        self.expiry % 2 == 1
    }
}

#[derive(Clone, Default)]
struct TimedShard {
    sessions: Shard<Tracked>,
    /// None of them expires before this.
    quiet_until_ms: u64,
}

pub struct Tracking {
    shards: Vec<TimedShard>,
    len: usize,
}

impl Default for Tracking {
    fn default() -> Self {
        Self { shards: vec![TimedShard::default(); SHARDS], len: 0 }
    }
}

impl Tracking {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, hash: IdHash) -> Option<&Tracked> {
        self.shards[hash.shard()].sessions.get(hash)
    }

    pub fn insert(&mut self, hash: IdHash, tracked: Tracked) {
        let shard = &mut self.shards[hash.shard()];
        shard.quiet_until_ms = shard.quiet_until_ms.min(tracked.expiry / 2);
        if let Some(known) = shard.sessions.get_mut(hash) {
            *known = tracked;
            return;
        }
        let others = std::mem::take(&mut shard.sessions).into_entries();
        shard.sessions = others.merge_by([(hash, tracked)], |a, b| a.0 < b.0).collect();
        self.len += 1;
    }

    pub fn remove(&mut self, hash: IdHash) {
        let sessions = &mut self.shards[hash.shard()].sessions;
        if sessions.get(hash).is_some() {
            *sessions =
                std::mem::take(sessions).into_entries().filter(|entry| entry.0 != hash).collect();
            self.len -= 1;
        }
    }

    /// About `limit` of the ids whose entries should have expired.
    pub fn expired(&mut self, now_ms: u64, limit: usize) -> Vec<String> {
        let mut ids = Vec::new();
        for shard in self.shards.iter_mut().filter(|shard| shard.quiet_until_ms <= now_ms) {
            if ids.len() >= limit {
                break;
            }
            let sessions = shard.sessions.iter().map(|(_, tracked)| tracked);
            shard.quiet_until_ms =
                sessions.clone().map(|tracked| tracked.expiry / 2).min().unwrap_or(NEVER);
            let due = sessions.filter(|tracked| tracked.expiry / 2 <= now_ms);
            ids.extend(due.map(|tracked| tracked.id.to_string()));
        }
        ids
    }

    /// About `limit` of the ids that were last read at or before a time, from the shard at `cursor` on. None means that there are no more.
    pub fn read_before(&self, time_ms: u64, cursor: &mut usize, limit: usize) -> Vec<String> {
        let mut ids = Vec::new();
        while ids.len() < limit
            && let Some(shard) = self.shards.get(*cursor)
        {
            let old = shard.sessions.iter().filter(|(_, tracked)| tracked.read_ms <= time_ms);
            ids.extend(old.map(|(_, tracked)| tracked.id.to_string()));
            *cursor += 1;
        }
        ids
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn what_is_due_agrees_with_a_plain_map() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut tracking = Tracking::default();
        let mut model = BTreeMap::new();
        for now in 0..2000 {
            let id = random.u8(..60).to_string();
            // Crowded into two shards.
            let hash = IdHash(IdHash::of(&id).0 >> 11, IdHash::of(&id).1);
            if random.u8(..4) == 0 {
                tracking.remove(hash);
                model.remove(&id);
            } else {
                let expires_ms = random.bool().then(|| now + random.u64(..100));
                tracking.insert(hash, Tracked::new(&id, now, expires_ms, random.bool()));
                assert_eq!(tracking.get(hash).unwrap().expires_ms(), expires_ms);
                model.insert(id, expires_ms);
            }
            let due =
                model.iter().filter(|(_, at)| at.is_some_and(|at| at <= now)).map(|(id, _)| id);
            assert!(tracking.expired(now, 100).iter().sorted().eq(due));
            assert_eq!(tracking.len(), model.len());
        }
    }
}
