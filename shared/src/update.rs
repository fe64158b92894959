//! Cuts snapshots and deltas into chunks for the stream and the disk, and joins them again.

use std::{collections::BTreeSet, sync::Arc};

use itertools::Itertools;
use sidegate_proto::{Entries, Seal, Update, Version};

use crate::{
    blacklist::{Blacklist, Delta, LAYERS, Layer},
    table::{TableBuilder, pack_runs},
    target::{Malformed, Target},
    time::Expiry,
};

/// A chunk holds about this many bytes, and never twice as many.
const CHUNK_BYTES: usize = if cfg!(test) { 64 } else { 64 << 10 };
/// What the fields around a run's targets take at most.
const RUN_OVERHEAD: usize = 24;

/// Encoded once, and shared by every sidecar that needs them.
pub type Chunks = Arc<[Update]>;

pub fn snapshot_chunks(blacklist: &Blacklist) -> Chunks {
    chunks(|layer| blacklist.layer(layer).iter().map(|(target, &expiry)| (target, Some(expiry))))
}

pub fn delta_chunks(delta: &Delta) -> Chunks {
    chunks(|layer| delta[layer as usize].iter().map(|(target, &expiry)| (target, expiry)))
}

fn chunks<I: Iterator<Item = (Target, Option<Expiry>)>>(entries_of: impl Fn(Layer) -> I) -> Chunks {
    let runs = LAYERS.into_iter().flat_map(|layer| {
        pack_runs(entries_of(layer), CHUNK_BYTES / 2).map(move |(expiry, targets)| Entries {
            layer: layer.into(),
            removed: expiry.is_none(),
            expires_ms: expiry.map_or(0, Expiry::to_wire),
            targets: targets.into(),
        })
    });
    runs.batching(|runs| {
        let mut size = 0;
        let entries = runs
            .take_while_inclusive(|run| {
                size += run.targets.len() + RUN_OVERHEAD;
                size < CHUNK_BYTES
            })
            .collect_vec();
        (!entries.is_empty()).then_some(Update { entries, seal: None })
    })
    .collect()
}

/// The chunks as they are sent: at least one, with the seal on the last.
pub fn sealed(chunks: Chunks, seal: Seal) -> impl Iterator<Item = Update> {
    let last = Update { seal: Some(seal), ..chunks.last().cloned().unwrap_or_default() };
    (1..chunks.len()).map(move |next| chunks[next - 1].clone()).chain([last])
}

#[derive(Debug, thiserror::Error)]
pub enum UpdateError {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("the update has no version")]
    NoVersion,
    #[error("the delta is based on version {0}, which is not the one in force")]
    WrongBase(Version),
    #[error("version {0} is older than the one in force")]
    Older(Version),
    #[error("version {0} is from another store, which no operator has accepted")]
    OtherStore(Version),
    #[error("the entries of version {0} do not match their digest")]
    Digest(Version),
}

/// A blacklist at a version.
#[derive(Clone, Debug)]
pub struct Versioned {
    pub version: Version,
    pub blacklist: Blacklist,
}

/// Gathers the chunks of one update.
#[derive(Debug, Default)]
pub struct Assembly {
    layers: [TableBuilder<Option<Expiry>>; 3],
    /// The layers of a later release, whose entries were left out.
    pub unknown_layers: BTreeSet<i32>,
}

impl Assembly {
    pub fn push(&mut self, entries: &[Entries]) -> Result<(), Malformed> {
        for run in entries {
            let Ok(layer) = Layer::try_from(run.layer) else {
                self.unknown_layers.insert(run.layer);
                continue;
            };
            let expiry = (!run.removed).then(|| Expiry::from_wire(run.expires_ms));
            self.layers[layer as usize].push_packed(&run.targets, &expiry)?;
        }
        Ok(())
    }

    pub fn finish(self) -> Delta {
        self.layers.map(TableBuilder::finish)
    }
}

impl Versioned {
    /// Applies a whole update to what is `held`, or none of it.
    pub fn updated(held: Option<&Self>, delta: &Delta, seal: &Seal) -> Result<Self, UpdateError> {
        let version = seal.version.clone().ok_or(UpdateError::NoVersion)?;
        match held.map(|held| &held.version) {
            Some(held) if held.store != version.store && held.store != seal.accepted_store => {
                return Err(UpdateError::OtherStore(version));
            }
            Some(held) if held.store == version.store && !version.includes(held) => {
                return Err(UpdateError::Older(version));
            }
            _ => {}
        }
        let base = match (&seal.base, held) {
            (None, _) => &Blacklist::default(),
            (Some(base), Some(held)) if *base == held.version => &held.blacklist,
            (Some(base), _) => return Err(UpdateError::WrongBase(base.clone())),
        };
        let blacklist = base.apply(delta);
        if blacklist.digest() != seal.digest {
            return Err(UpdateError::Digest(version));
        }
        Ok(Self { version, blacklist })
    }
}
