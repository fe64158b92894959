//! A table of GCRA buckets with a fixed size, shared by all workers.
//!
//! A bucket is one number: when the time that its requests took in advance is paid off.
//! A key can live in one of eight slots. When all are taken, the bucket that matters
//! least makes room, and one that has refused somebody is the last to go.

use parking_lot::Mutex;

const WAYS: usize = 8;
const SHARDS: usize = 256;
/// Kept in the lowest bit of a slot's key.
const REFUSED: u64 = 1;

/// Slots of a key and a time. Plain integers, so that pages which are never used are never resident.
type Set = [[u64; 2]; WAYS];

#[repr(align(64))]
struct Shard(Mutex<Vec<Set>>);

pub struct Buckets(Vec<Shard>);

/// What one request takes from a bucket, and how much may be taken in advance, in nanoseconds.
#[derive(Clone, Copy)]
pub struct Terms {
    pub cost: u64,
    pub credit: u64,
}

#[derive(Debug, PartialEq)]
pub enum Taken {
    Yes,
    /// Room was made by forgetting a bucket that was still in debt.
    ByEvicting,
    NotFor {
        nanos: u64,
    },
}

impl Buckets {
    pub fn new(keys: usize) -> Self {
        let sets = keys.div_ceil(SHARDS * WAYS).max(1);
        Self((0..SHARDS).map(|_| Shard(Mutex::new(vec![[[0; 2]; WAYS]; sets]))).collect())
    }

    fn with_set<T>(&self, key: u64, work: impl FnOnce(&mut Set, Option<usize>) -> T) -> T {
        // Only the upper half of a key is secret, and differs among one client's buckets.
        let mut sets = self.0[(key >> 32) as usize % SHARDS].0.lock();
        let index = (((key >> 43) * sets.len() as u64) >> 21) as usize;
        let way = ways(key).find(|&way| sets[index][way][0] | REFUSED == key | REFUSED);
        work(&mut sets[index], way)
    }

    pub fn take(&self, key: u64, terms: Terms, now: u64) -> Taken {
        self.with_set(key, |set, way| {
            let Some([held, time]) = way.map(|way| &mut set[way]) else {
                let worth =
                    |&way: &usize| (set[way][1] > now && set[way][0] & REFUSED != 0, set[way][1]);
                let slot = &mut set[ways(key).min_by_key(worth).unwrap_or(0)];
                let taken = if slot[1] > now { Taken::ByEvicting } else { Taken::Yes };
                *slot = [key & !REFUSED, now.saturating_add(terms.cost)];
                return taken;
            };
            let debt = time.saturating_sub(now).saturating_add(terms.cost);
            if debt > terms.credit {
                *held |= REFUSED;
                return Taken::NotFor { nanos: debt - terms.credit };
            }
            *time = now.saturating_add(debt);
            Taken::Yes
        })
    }

    /// Empties the buckets whose keys pass a test.
    pub fn clear(&self, test: impl Fn(u64) -> bool) {
        for shard in &self.0 {
            for slot in shard.0.lock().as_flattened_mut() {
                if slot[1] != 0 && test(slot[0]) {
                    *slot = [0; 2];
                }
            }
        }
    }

    /// Changes when a bucket is paid off, if the table has it.
    pub fn adjust(&self, key: u64, change: impl FnOnce(u64) -> u64) {
        self.with_set(key, |set, way| {
            if let Some(way) = way {
                set[way][1] = change(set[way][1]);
            }
        });
    }
}

/// Each key starts at a way of its own, so most are found in the first cache line that is read.
fn ways(key: u64) -> impl Iterator<Item = usize> {
    (0..WAYS).map(move |step| ((key >> 40) as usize + step) % WAYS)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_bucket_agrees_with_a_token_bucket(cost in 1..20u64, burst in 1..5u64, gaps in vec(0..30u64, 1..60)) {
            let (buckets, credit) = (Buckets::new(1), cost * burst);
            let (mut now, mut tokens) = (1, credit);
            for gap in gaps {
                (now, tokens) = (now + gap, (tokens + gap).min(credit));
                let expected = if tokens >= cost { Taken::Yes } else { Taken::NotFor { nanos: cost - tokens } };
                tokens = tokens.checked_sub(cost).unwrap_or(tokens);
                prop_assert_eq!(buckets.take(42, Terms { cost, credit }, now), expected);
            }
        }
    }

    #[test]
    fn a_flood_of_keys_is_served_and_does_not_free_an_offender() {
        let (buckets, terms) = (Buckets::new(2048), Terms { cost: 1 << 40, credit: 1 << 40 });
        assert_eq!(buckets.take(42, terms, 1), Taken::Yes);
        assert!(matches!(buckets.take(42, terms, 2), Taken::NotFor { .. }));
        let mut random = fastrand::Rng::with_seed(7);
        for now in 3..200_000 {
            assert!(!matches!(buckets.take(random.u64(..), terms, now), Taken::NotFor { .. }));
        }
        assert!(matches!(buckets.take(42, terms, 200_000), Taken::NotFor { .. }));
    }
}
