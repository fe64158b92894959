//! What only the control plane knows of each live session: its id, and when it needs another look. There can be millions, so it is kept tight.

use sidegate_shared::sessions::{IdHash, SHARDS};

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
struct Shard {
    /// In the order of their hashes.
    sessions: Vec<(IdHash, Tracked)>,
    /// None of them expires before this.
    quiet_until_ms: u64,
}

impl Shard {
    fn find(&self, hash: IdHash) -> Result<usize, usize> {
        self.sessions.binary_search_by_key(&hash, |(hash, _)| *hash)
    }
}

pub struct Tracking {
    shards: Vec<Shard>,
    len: usize,
}

impl Default for Tracking {
    fn default() -> Self {
        Self { shards: vec![Shard::default(); SHARDS], len: 0 }
    }
}

impl Tracking {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, hash: IdHash) -> Option<&Tracked> {
        let shard = &self.shards[hash.shard()];
        shard.find(hash).ok().map(|at| &shard.sessions[at].1)
    }

    pub fn insert(&mut self, hash: IdHash, tracked: Tracked) {
        let shard = &mut self.shards[hash.shard()];
        shard.quiet_until_ms = shard.quiet_until_ms.min(tracked.expiry / 2);
        match shard.find(hash) {
            Ok(at) => shard.sessions[at].1 = tracked,
            Err(at) => {
                if shard.sessions.len() == shard.sessions.capacity() {
                    shard.sessions.reserve_exact(1 + shard.sessions.len() / 8);
                }
                shard.sessions.insert(at, (hash, tracked));
                self.len += 1;
            }
        }
    }

    pub fn remove(&mut self, hash: IdHash) {
        let shard = &mut self.shards[hash.shard()];
        if let Ok(at) = shard.find(hash) {
            shard.sessions.remove(at);
            self.len -= 1;
            if shard.sessions.len() < shard.sessions.capacity() / 2 {
                shard.sessions.shrink_to_fit();
            }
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

    use itertools::Itertools;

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
