//! A service's sessions as sidecars hold them: a hash of each id, with its user and permissions.

mod shard;

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use compact_str::CompactString;
use itertools::{EitherOrBoth, Itertools};
use sha2::{Digest as _, Sha256};
use sidegate_proto::{SessionRecord, SessionState, SessionUpdate};
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub use self::shard::Shard;
use crate::digest::Digest;

/// Each of the map's two levels branches this many ways.
const WAYS: usize = 64;
pub const SHARDS: usize = WAYS * WAYS;
const CHUNK_BYTES: usize = 64 << 10;

/// Stands for an id wherever the id itself must not be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct IdHash(pub u64, pub u64);

impl IdHash {
    pub fn of(id: &str) -> Self {
        Self::from_bytes(Sha256::digest(id).first_chunk().copied().unwrap_or_default())
    }

    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        let number = u128::from_be_bytes(bytes);
        Self((number >> 64) as u64, number as u64)
    }

    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.0) << 64 | u128::from(self.1)).to_be_bytes()
    }

    pub fn from_hex(text: &str) -> Option<Self> {
        u128::from_str_radix(text, 16)
            .ok()
            .filter(|_| text.len() == 32)
            .map(|number| Self::from_bytes(number.to_be_bytes()))
    }

    /// One of `SHARDS`, in the order of the hashes.
    pub fn shard(self) -> usize {
        (self.0 >> 52) as usize
    }
}

impl std::fmt::Display for IdHash {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:016x}{:016x}", self.0, self.1)
    }
}

/// An id becomes part of a Redis key, so it cannot hold a colon, a brace or a space.
pub fn is_id(text: &str) -> bool {
    (1..=256).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.~+/=,!".contains(&byte))
}

#[derive(Clone, Debug, PartialEq)]
pub enum Session {
    Live(Login),
    Moved,
    Dead,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Login {
    pub user: CompactString,
    /// Shared by all who have the same.
    pub grants: Arc<Grants>,
}

#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct Grants {
    /// Separated by commas.
    pub permissions: Box<str>,
    /// Where cookies are signed, a `signature_hash` for each secret.
    pub signatures: Box<[u64]>,
}

impl Grants {
    pub fn new(permissions: String, signatures: Vec<u64>) -> Self {
        Self { permissions: permissions.into(), signatures: signatures.into() }
    }
}

/// Of `ID.SIGNATURE`. With it a sidecar can check a cookie, though it has no secret to sign one.
pub fn signature_hash(signed: &str) -> u64 {
    IdHash::of(signed).0
}

/// Makes sessions with the same permissions share them.
#[derive(Default)]
pub struct Interner {
    known: HashSet<Arc<Grants>>,
    prune_at: usize,
}

impl Interner {
    pub fn login(&mut self, user: &str, grants: Grants) -> Login {
        if !grants.signatures.is_empty() {
            return Login { user: user.into(), grants: Arc::new(grants) };
        }
        if self.known.len() > self.prune_at {
            self.known.retain(|known| Arc::strong_count(known) > 1);
            self.prune_at = self.known.len() * 2 + 64;
        }
        let grants = self.known.get(&grants).cloned().unwrap_or_else(|| Arc::new(grants));
        self.known.insert(grants.clone());
        Login { user: user.into(), grants }
    }

    pub fn read(&mut self, record: SessionRecord) -> Change {
        let hash = IdHash(record.hash_high, record.hash_low);
        match record.state() {
            SessionState::Unknown => (hash, None),
            SessionState::Live => {
                let grants = Grants::new(record.permissions, record.signatures);
                (hash, Some(Session::Live(self.login(&record.user, grants))))
            }
            SessionState::Moved => (hash, Some(Session::Moved)),
            SessionState::Dead => (hash, Some(Session::Dead)),
        }
    }
}

/// `None` removes.
pub type Change = (IdHash, Option<Session>);

/// Sorted shards under two shared levels, so a change copies a few hundred entries of a million.
#[derive(Clone)]
pub struct SessionMap {
    branches: [Arc<[Arc<Shard<Session>>; WAYS]>; WAYS],
    len: usize,
    digest: Digest,
}

impl Default for SessionMap {
    fn default() -> Self {
        let empty = Arc::new(std::array::from_fn(|_| Arc::default()));
        Self {
            branches: std::array::from_fn(|_| Arc::clone(&empty)),
            len: 0,
            digest: Digest::default(),
        }
    }
}

impl SessionMap {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn digest(&self) -> u64 {
        self.digest.0
    }

    pub fn get(&self, hash: IdHash) -> Option<&Session> {
        self.branches[hash.shard() / WAYS][hash.shard() % WAYS].get(hash)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(IdHash, Session)> {
        self.branches.iter().flat_map(|branch| branch.iter()).flat_map(|shard| shard.iter())
    }

    /// Of two changes to one id the later wins. Copies made before are not affected.
    pub fn apply(&mut self, changes: impl IntoIterator<Item = Change>) {
        let changes: BTreeMap<_, _> = changes.into_iter().collect();
        for (shard, changes) in &changes.into_iter().chunk_by(|(hash, _)| hash.shard()) {
            let slot = &mut Arc::make_mut(&mut self.branches[shard / WAYS])[shard % WAYS];
            let merged = slot
                .iter()
                .merge_join_by(changes, |old, new| old.0.cmp(&new.0))
                .filter_map(|pair| {
                    if let EitherOrBoth::Left(kept) = pair {
                        return Some(kept.clone());
                    }
                    let (old, new) = pair.left_and_right();
                    let new = new.and_then(|(hash, session)| Some((hash, session?)));
                    self.digest.replace(old.map(fingerprint), new.as_ref().map(fingerprint));
                    self.len = self.len + usize::from(new.is_some()) - usize::from(old.is_some());
                    new
                });
            *slot = Arc::new(merged.collect());
        }
    }

    /// Uses the other map's copy of each shard that is the same in both, so that a map which replaces it takes no more room.
    pub fn share_with(&mut self, other: &Self) {
        for (own, theirs) in self.branches.iter_mut().zip(&other.branches) {
            for (shard, theirs) in Arc::make_mut(own).iter_mut().zip(theirs.iter()) {
                if !Arc::ptr_eq(shard, theirs) && shard == theirs {
                    *shard = theirs.clone();
                }
            }
        }
    }

    /// The whole map in chunks, each made only when it is asked for.
    pub fn into_chunks(self) -> impl Iterator<Item = SessionUpdate> {
        let shards = self.branches.into_iter().flat_map(Arc::unwrap_or_clone);
        chunks(shards.flat_map(|shard| {
            shard.iter().map(|(hash, session)| (*hash, Some(session.clone()))).collect_vec()
        }))
    }
}

fn fingerprint((hash, session): &(IdHash, Session)) -> u64 {
    let (user, permissions) = match session {
        Session::Live(login) => (login.user.as_str(), &*login.grants.permissions),
        Session::Moved => ("\0", "moved"),
        Session::Dead => ("\0", "dead"),
    };
    xxh3_64_with_seed(permissions.as_bytes(), xxh3_64_with_seed(user.as_bytes(), hash.0 ^ hash.1))
}

pub fn chunks(changes: impl Iterator<Item = Change>) -> impl Iterator<Item = SessionUpdate> {
    let records = changes.map(|(hash, session)| {
        let record = |state: SessionState| SessionRecord {
            hash_high: hash.0,
            hash_low: hash.1,
            state: state.into(),
            ..SessionRecord::default()
        };
        match session {
            None => record(SessionState::Unknown),
            Some(Session::Moved) => record(SessionState::Moved),
            Some(Session::Dead) => record(SessionState::Dead),
            Some(Session::Live(Login { user, grants })) => SessionRecord {
                user: user.into(),
                permissions: grants.permissions.to_string(),
                signatures: grants.signatures.to_vec(),
                ..record(SessionState::Live)
            },
        }
    });
    records.batching(|records| {
        let mut size = 0;
        let fits = |record: &SessionRecord| {
            size += 32 + record.user.len() + record.permissions.len() + 8 * record.signatures.len();
            size < CHUNK_BYTES
        };
        let records = records.take_while_inclusive(fits).collect_vec();
        (!records.is_empty()).then_some(SessionUpdate { records, seal: None })
    })
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

        #[test]
        fn deltas_and_a_snapshot_both_agree_with_a_plain_map(steps in vec(vec((0..40u64, 0..5u8), 0..20), 1..8)) {
            // Crowded into two shards, so that searches within one are exercised.
            let hash = |number: u64| IdHash(IdHash::of(&number.to_string()).0 >> 11, number);
            let (mut map, mut model, mut interner) = (SessionMap::default(), BTreeMap::new(), Interner::default());
            for step in steps {
                let changes = step.into_iter().map(|(number, kind)| match kind {
                    0 => (hash(number), None),
                    1 => (hash(number), Some(Session::Dead)),
                    _ => (hash(number), Some(Session::Live(interner.login("alice", Grants::new(kind.to_string(), vec![number; usize::from(kind % 2)]))))),
                });
                let changes = changes.collect_vec();
                model.extend(changes.clone());
                map.apply(chunks(changes.into_iter()).flat_map(|chunk| chunk.records).map(|record| interner.read(record)));
            }
            let mut copy = SessionMap::default();
            map.clone().into_chunks().for_each(|chunk| copy.apply(chunk.records.into_iter().map(|record| interner.read(record))));
            prop_assert_eq!((copy.digest(), copy.len()), (map.digest(), model.values().flatten().count()));
            for hash in (0..40).map(hash) {
                let expected = model.get(&hash).and_then(Option::as_ref);
                prop_assert_eq!((map.get(hash), copy.get(hash)), (expected, expected));
            }
        }
    }
}
