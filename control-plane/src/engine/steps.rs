//! The steps from each version to the next, and what a sidecar is sent to catch up.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use sidegate_proto::{Ahead, Version};
use sidegate_shared::{
    blacklist::{Delta, LAYERS, Layer, combined},
    pardon::Pardoned,
    table::Table,
    target::Target,
    time::now_ms,
    update::{Chunks, delta_chunks, snapshot_chunks},
};

use super::View;
use crate::history::History;

/// In entries, with each step counted as `STEP_WEIGHT` more. A sidecar that falls further behind gets a snapshot.
const HISTORY_WEIGHT: usize = 4_000_000;
const STEP_WEIGHT: usize = 400;
/// The most entries of an update that a sidecar takes in no time to speak of.
const SMALL: usize = 10_000;

pub struct Step {
    /// `None` where a snapshot is less work, as when a list was swapped for another.
    delta: Option<Arc<Delta>>,
    size: usize,
    pardoned: Pardoned,
}

impl Step {
    pub(super) fn new(delta: Arc<Delta>, before: &View, after: &View) -> Self {
        let size = delta.iter().map(Table::len).sum();
        let pardoned = match after.config.has_limits() {
            true => Pardoned::by(&delta, &before.blacklist, now_ms()),
            false => Pardoned::default(),
        };
        let is_kept = size <= after.largest_delta().min(HISTORY_WEIGHT / 2);
        Self { delta: is_kept.then_some(delta), size, pardoned }
    }

    fn weight(&self) -> usize {
        STEP_WEIGHT + self.pardoned.len() + if self.delta.is_some() { self.size } else { 0 }
    }

    fn small_delta(&self) -> Option<&Delta> {
        self.delta.as_deref().filter(|_| self.size <= SMALL)
    }
}

/// By the sequence that they start from; `None` for the snapshot.
type Encoded = HashMap<Option<u64>, Arc<OnceLock<Chunks>>>;

#[derive(Clone)]
pub(super) struct Steps {
    /// Shared by all views of one epoch.
    history: Arc<Mutex<History<Arc<Step>>>>,
    /// The step that led to this version.
    last: Option<Arc<Step>>,
    /// The updates that lead to this version, which sidecars at the same place share.
    encoded: Arc<Mutex<Encoded>>,
}

impl Default for Steps {
    fn default() -> Self {
        let history = History::new(1, HISTORY_WEIGHT);
        Self { history: Arc::new(history.into()), last: None, encoded: Arc::default() }
    }
}

/// What takes a sidecar to a view's version.
pub struct Transfer {
    view: Arc<View>,
    /// `None` for a snapshot.
    deltas: Option<(u64, Vec<Arc<Delta>>)>,
    pub is_large: bool,
}

impl Transfer {
    /// `base` is what the sidecar has.
    pub fn new(view: Arc<View>, base: Option<&Version>) -> Self {
        let deltas = base.and_then(|base| {
            let steps = view.steps_since(base)?;
            let size: usize = steps.iter().map(|step| step.size).sum();
            let deltas: Option<_> = steps.iter().map(|step| step.delta.clone()).collect();
            (size <= view.largest_delta()).then_some((base.sequence, deltas?, size))
        });
        let size = deltas.as_ref().map_or_else(|| view.entries(), |(.., size)| *size);
        Self {
            view,
            deltas: deltas.map(|(base, deltas, _)| (base, deltas)),
            is_large: size > SMALL,
        }
    }

    pub fn is_snapshot(&self) -> bool {
        self.deltas.is_none()
    }

    /// Takes time in proportion to its size, unless another sidecar has had the same.
    pub fn chunks(&self) -> Chunks {
        let base = self.deltas.as_ref().map(|(base, _)| *base);
        let mut encoded = self.view.steps.encoded.lock();
        // After an outage, each sidecar may start from another version.
        let has_room = encoded.len() < 4 || base.is_none();
        let cell = if has_room {
            encoded.entry(base).or_default().clone()
        } else {
            encoded.get(&base).cloned().unwrap_or_default()
        };
        drop(encoded);
        let encode = || match self.deltas.as_ref().map(|(_, deltas)| deltas.as_slice()) {
            None => snapshot_chunks(&self.view.blacklist),
            Some([delta]) => delta_chunks(delta),
            Some(deltas) => delta_chunks(&combined(deltas.iter().map(Arc::as_ref))),
        };
        cell.get_or_init(encode).clone()
    }
}

impl View {
    fn entries(&self) -> usize {
        LAYERS.into_iter().map(|layer| self.blacklist.layer(layer).len()).sum()
    }

    fn largest_delta(&self) -> usize {
        self.entries().max(SMALL)
    }

    /// This view as the one after `current`. Its version moves only if sidecars need to hear of it.
    pub(super) fn following(
        mut self,
        current: &Self,
        steps: impl IntoIterator<Item = Step>,
    ) -> Self {
        self.version = current.version.clone();
        self.steps = current.steps.clone();
        let mut has_new_policy = self.policies != current.policies;
        for step in steps {
            if !std::mem::take(&mut has_new_policy) && step.size == 0 {
                continue;
            }
            self.steps.encoded = Arc::default();
            if let Some(version) = &mut self.version {
                let step = self.steps.last.insert(Arc::new(step));
                version.sequence = self.steps.history.lock().push(step.clone(), step.weight());
            }
        }
        self
    }

    /// The sequence of a first version is 1.
    pub(super) fn with_version(&self, version: Option<Version>) -> Self {
        Self { version, steps: Steps::default(), ..self.clone() }
    }

    fn steps_since(&self, base: &Version) -> Option<Vec<Arc<Step>>> {
        let version = self.version.as_ref().filter(|version| version.has_epoch_of(base))?;
        self.steps.history.lock().between(base.sequence, version.sequence)
    }

    /// Whether the steps since a version are all still known.
    pub fn continues(&self, base: &Version) -> bool {
        self.steps_since(base).is_some()
    }

    /// Calls `pardon` with the clients whose bans were lifted since a version.
    pub fn pardons_since(&self, base: &Version, mut pardon: impl FnMut(&Pardoned)) {
        for step in self.steps_since(base).unwrap_or_default() {
            if !step.pardoned.is_empty() {
                pardon(&step.pardoned);
            }
        }
    }

    /// The bans of the next few small steps after a version, which can overtake the large ones among them.
    pub fn bans_ahead(&self, base: &Version) -> Option<Ahead> {
        let steps = self.steps_since(base)?;
        let mut size = 0;
        let fits = |step: &&Arc<Step>| {
            size += step.small_delta().map_or(0, |_| step.size);
            size <= SMALL
        };
        let steps = &steps[..steps.iter().take_while(fits).count()];
        let [bans, ..] = combined(steps.iter().filter_map(|step| step.small_delta()));
        let bans = Table::from_sorted(bans.iter().filter(|(_, expiry)| expiry.is_some()));
        let chunks = delta_chunks(&[bans, Table::default(), Table::default()]);
        Some(Ahead {
            entries: chunks.iter().flat_map(|chunk| chunk.entries.clone()).collect(),
            version: Some(Version { sequence: base.sequence + steps.len() as u64, ..base.clone() }),
        })
    }

    /// Whether a sidecar that has the bans of this version's step ahead enforces all these.
    pub fn sends_ahead(&self, mut targets: impl Iterator<Item = Target>) -> bool {
        let delta = self.steps.last.as_ref().and_then(|step| step.small_delta());
        delta.is_some_and(|delta| {
            targets
                .all(|target| delta[Layer::Ban as usize].get(target).is_some_and(Option::is_some))
        })
    }
}
