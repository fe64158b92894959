//! Bans and allow entries as sidecars hold them: only targets and expiry.

use std::net::IpAddr;

pub use sidegate_proto::Layer;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{
    target::Target,
    target_map::{Changes, TargetMap},
    time::Expiry,
};

/// In the order of their numbers, which index every per-layer array.
pub const LAYERS: [Layer; 3] = [Layer::Ban, Layer::Allow, Layer::DryRun];

/// What changes in each layer. A snapshot is a delta to the empty blacklist.
pub type Delta = [Changes<Expiry>; 3];

#[derive(Clone, Debug, Default)]
pub struct Blacklist {
    layers: [TargetMap<Expiry>; 3],
    digest: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Served, and exempt from limits.
    Allowed,
    Banned,
    /// Banned only by a source in dry run.
    WouldBan,
    Unlisted,
}

impl Blacklist {
    pub fn layer(&self, layer: Layer) -> &TargetMap<Expiry> {
        &self.layers[layer as usize]
    }

    /// A sum of entry hashes, so it does not depend on the order in which they came.
    pub fn digest(&self) -> u64 {
        self.digest
    }

    /// The clock is read only when an entry that can expire covers the address.
    pub fn verdict(&self, address: IpAddr, now_ms: impl Fn() -> u64) -> Verdict {
        let covers = |layer| {
            let entries = self.layer(layer);
            !entries.is_empty()
                && entries
                    .covering(address)
                    .any(|(_, &expiry)| expiry == Expiry::NEVER || expiry.is_after(now_ms()))
        };
        [
            (Layer::Allow, Verdict::Allowed),
            (Layer::Ban, Verdict::Banned),
            (Layer::DryRun, Verdict::WouldBan),
        ]
        .into_iter()
        .find_map(|(layer, verdict)| covers(layer).then_some(verdict))
        .unwrap_or(Verdict::Unlisted)
    }

    #[must_use]
    pub fn apply(&self, delta: &Delta) -> Self {
        let mut digest = self.digest;
        let layers = LAYERS.map(|layer| {
            let (entries, changes) = (self.layer(layer), &delta[layer as usize]);
            changes.iter().for_each(|(target, new)| {
                let hash = |expiry: Option<&Expiry>| {
                    expiry.map_or(0, |&expiry| hash(layer, target, expiry))
                };
                digest =
                    digest.wrapping_sub(hash(entries.get(target))).wrapping_add(hash(new.as_ref()));
            });
            entries.apply(changes)
        });
        Self { layers, digest }
    }
}

/// Part of the stream's and the stored snapshot's format.
fn hash(layer: Layer, target: Target, expiry: Expiry) -> u64 {
    let mut bytes = [0; 34];
    bytes[33] = layer as u8;
    target.pack(&mut bytes.as_mut_slice());
    xxh3_64_with_seed(&bytes, expiry.0)
}
