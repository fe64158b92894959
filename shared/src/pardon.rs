//! Lifting a client's ban also clears its counts, or its next request would earn it the same ban again.
//!
//! A bucket of a limit is known only by a hash. So the lower half of that names the client, if the bucket is one client's.

use xxhash_rust::xxh3::xxh3_64;

use crate::{
    blacklist::{Blacklist, Delta, Layer},
    target::Target,
    target_map::join,
    time::Expiry,
};

/// The lowest bit is left to the table that holds the key.
const TAG: u64 = 0xffff_fffe;

fn tag(client: Target) -> u64 {
    let hash = match client {
        Target::V4(address, _) => xxh3_64(&address.to_be_bytes()),
        Target::V6(network, _) => xxh3_64(&network.to_be_bytes()),
    };
    hash & TAG
}

pub fn bucket_key(hash: u64, client: Target) -> u64 {
    hash & !TAG | tag(client)
}

/// The clients whose bans were lifted before their time.
#[derive(Default)]
pub struct Pardoned(Vec<u32>);

impl Pardoned {
    pub fn by(delta: &Delta, old: &Blacklist, now_ms: u64) -> Self {
        let removals = delta[Layer::Ban as usize].iter().filter(|(_, expiry)| expiry.is_none());
        let bans = old.layer(Layer::Ban);
        Self::of(removals.filter_map(|(target, _)| Some((target, bans.get(target)?))), now_ms)
    }

    pub fn between(old: &Blacklist, new: &Blacklist, now_ms: u64) -> Self {
        let pairs = join(old.layer(Layer::Ban).iter(), new.layer(Layer::Ban).iter());
        let gone = pairs.filter(|(.., new)| new.is_none());
        Self::of(gone.filter_map(|(target, old, _)| Some((target, old?))), now_ms)
    }

    fn of<'a>(lifted: impl Iterator<Item = (Target, &'a Expiry)>, now_ms: u64) -> Self {
        let clients =
            lifted.filter(|(_, expiry)| expiry.is_after(now_ms)).filter_map(|(target, _)| {
                let client = Target::client(target.first());
                (client.last() >= target.last()).then(|| tag(client) as u32)
            });
        let mut tags: Vec<_> = clients.collect();
        tags.sort_unstable();
        Self(tags)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_bucket(&self, key: u64) -> bool {
        self.0.binary_search(&((key & TAG) as u32)).is_ok()
    }

    pub fn has_client(&self, client: Target) -> bool {
        self.has_bucket(tag(client))
    }
}
