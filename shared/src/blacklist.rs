//! Bans and allow entries as sidecars hold them: only targets and expiry.

use std::{borrow::Cow, net::IpAddr};

use itertools::Itertools;

pub use sidegate_proto::Layer;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{
    digest::Digest,
    target::Target,
    target_map::{Changes, TargetMap},
    time::Expiry,
};

/// In the order of their numbers, which index every per-layer array.
pub const LAYERS: [Layer; 3] = [Layer::Ban, Layer::Allow, Layer::DryRun];

/// What changes in each layer. A snapshot is a delta to the empty blacklist.
pub type Delta = [Changes<Expiry>; 3];

/// The one delta that does what these do in turn.
pub fn combined<'a>(deltas: impl Iterator<Item = &'a Delta> + Clone) -> Delta {
    LAYERS.map(|layer| {
        let changes = deltas.clone().map(|delta| Cow::Borrowed(&delta[layer as usize]));
        let both = changes.tree_reduce(|earlier, later| Cow::Owned(earlier.patched(&later, Some)));
        both.map_or_default(Cow::into_owned)
    })
}

#[derive(Clone, Debug, Default)]
pub struct Blacklist {
    layers: [TargetMap<Expiry>; 3],
    digest: Digest,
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

    pub fn digest(&self) -> u64 {
        self.digest.0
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
            for (target, new) in changes.iter() {
                let hash = |&expiry: &Expiry| hash(layer, target, expiry);
                digest.replace(entries.get(target).map(hash), new.as_ref().map(hash));
            }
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
