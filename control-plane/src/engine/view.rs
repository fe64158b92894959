//! What the control plane publishes: the ledger boiled down to what sidecars enforce.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, OnceLock},
};

use itertools::Itertools;
use prost::Message;
use sidegate_proto::{Policy, Version};
use sidegate_shared::{
    blacklist::{Blacklist, Delta, LAYERS, Layer},
    table::{Table, TableBuilder},
    target::Target,
    time::{Expiry, now_ms},
    update::{Chunks, delta_chunks, snapshot_chunks},
};

use super::departures::{self, Copies, Terms};
use crate::{
    config::Config,
    ledger::{Ledger, List, Notes, Source, Topic},
};

/// A sidecar that falls further behind than this gets a snapshot.
const HISTORY_STEPS: usize = 1024;
const HISTORY_BYTES: usize = 16 << 20;
const SMALL_DELTA: usize = 10_000;

/// One consistent state. Readers hold it for as long as they like.
#[derive(Clone, Default)]
pub struct View {
    pub config: Arc<Config>,
    pub lists: BTreeMap<Source, List>,
    pub notes: Notes,
    /// The sets and feeds that count.
    pub copies: Arc<Copies>,
    pub blacklist: Blacklist,
    pub policies: Arc<BTreeMap<String, Policy>>,
    /// `None` unless this control plane is active.
    pub version: Option<Version>,
    /// The deltas that led to `version`, oldest first.
    history: VecDeque<Arc<Step>>,
    snapshot: Arc<OnceLock<Chunks>>,
}

pub struct Step {
    pub chunks: Chunks,
    pub digest: u64,
    bytes: usize,
}

/// Which targets to work out again.
pub enum Touched<'a> {
    /// Those of a change that was just merged.
    By(&'a Ledger),
    Expired,
    All,
}

impl View {
    /// `None` for the copy of a set or a feed that no longer counts.
    pub fn layer_of(&self, source: &Source) -> Option<Layer> {
        let dry_run = match source {
            Source::Allow => return Some(Layer::Allow),
            Source::Manual(_) | Source::Auto => false,
            Source::List(name, _) => self.config.blacklist.dry_run_lists.contains(name),
            Source::Set(_) | Source::Feed(_) => self.copies.get(source)?.dry_run,
        };
        Some(if dry_run { Layer::DryRun } else { Layer::Ban })
    }

    /// Whether it is a set or a feed that the config does not name.
    pub fn has_left(&self, source: &Source) -> bool {
        match source {
            Source::Set(key) => self.config.set(key).is_none(),
            Source::Feed(name) => self.config.blacklist.feeds.iter().all(|feed| feed.name != *name),
            _ => false,
        }
    }

    /// The sets and feeds that have left the config, and still count.
    pub fn departed(&self) -> impl Iterator<Item = (&Source, &Terms)> {
        self.copies.iter().filter(|(source, _)| self.has_left(source))
    }

    /// Until then nothing may be published, or the members of a set would be served.
    pub fn has_read_every_set(&self) -> bool {
        self.config
            .blacklist
            .redis_sets
            .iter()
            .all(|set| set.dry_run || self.notes.get(Topic::Set, &set.key).is_some())
    }

    /// The lists that count, each with the layer that it feeds.
    pub fn sources(&self) -> impl Iterator<Item = (&Source, &List, Layer)> {
        let lists = self.lists.iter().filter(|(source, _)| !source.is_for_all_writers());
        lists.filter_map(|(source, list)| Some((source, list, self.layer_of(source)?)))
    }

    /// The list of one source, or of each writer of it.
    pub fn parts_of<'a>(
        &'a self,
        whole: &'a Source,
    ) -> impl Iterator<Item = (&'a Source, &'a List)> {
        self.lists.iter().filter(|(source, _)| source.is_part_of(whole))
    }

    /// Takes time in proportion to the list on the first call.
    pub fn snapshot(&self) -> Chunks {
        self.snapshot.get_or_init(|| snapshot_chunks(&self.blacklist)).clone()
    }

    /// The delta from `base` to the next version, if it is still kept.
    pub fn step_from(&self, base: &Version) -> Option<&Step> {
        let version = self
            .version
            .as_ref()
            .filter(|version| (&version.store, version.epoch) == (&base.store, base.epoch))?;
        let behind = usize::try_from(version.sequence.checked_sub(base.sequence)?).ok()?;
        self.history.get(self.history.len().checked_sub(behind)?).map(Arc::as_ref)
    }

    pub(super) fn with_version(&self, version: Option<Version>) -> Self {
        Self { version, history: VecDeque::new(), ..self.clone() }
    }

    /// The view that follows this one. Its version moves only if sidecars need to hear of it.
    pub(super) fn next(&self, ledger: &Ledger, config: Arc<Config>, touched: Touched<'_>) -> Self {
        let mut next = Self {
            config,
            lists: ledger.lists.clone(),
            notes: ledger.notes.clone(),
            ..self.clone()
        };
        if !matches!(touched, Touched::By(change) if change.notes == Notes::default()) {
            let mut copies = departures::stored(&next.notes);
            copies.extend(departures::configured(&next.config));
            next.copies = Arc::new(copies);
            let policies = next.build_policies();
            if policies != *self.policies {
                next.policies = Arc::new(policies);
            }
        }
        let now = now_ms();
        let delta = next.difference(self.targets_to_check(&next, &touched, now), now);
        let entries_changed = delta.iter().any(|changes| !changes.is_empty());
        if entries_changed {
            next.blacklist = self.blacklist.apply(&delta);
            next.snapshot = Arc::default();
        }
        if let Some(version) = &mut next.version
            && (entries_changed || !Arc::ptr_eq(&next.policies, &self.policies))
        {
            version.sequence += 1;
            next.remember(&delta);
        }
        next
    }

    fn targets_to_check<'a>(
        &'a self,
        next: &'a Self,
        touched: &Touched<'a>,
        now: u64,
    ) -> impl Iterator<Item = Target> + use<'a> {
        let mut sorted: Vec<Box<dyn Iterator<Item = Target>>> = Vec::new();
        let layers = LAYERS.map(|layer| self.blacklist.layer(layer));
        match *touched {
            Touched::By(change) => {
                for (source, list) in &change.lists {
                    sorted.push(Box::new(list.entries.targets()));
                    for (_, replaced) in self.parts_of(source).filter(|_| list.cleared > 0) {
                        sorted.push(Box::new(replaced.entries.targets()));
                    }
                }
                // A standby hears in this way of a source that is not in its own config.
                for (source, list) in &next.lists {
                    if self.copies.get(source) != next.copies.get(source) {
                        sorted.push(Box::new(list.entries.targets()));
                    }
                }
            }
            Touched::Expired => {
                for layer in layers
                    .into_iter()
                    .filter(|layer| layer.values().any(|expiry| !expiry.is_after(now)))
                {
                    sorted.push(Box::new(
                        layer
                            .iter()
                            .filter(move |(_, expiry)| !expiry.is_after(now))
                            .map(|(target, _)| target),
                    ));
                }
            }
            Touched::All => {
                for list in next.lists.values() {
                    sorted.push(Box::new(list.entries.targets()));
                }
                for layer in layers {
                    sorted.push(Box::new(layer.targets()));
                }
            }
        }
        sorted.into_iter().kmerge().dedup()
    }

    /// Where the blacklist differs from the lists. A target lasts as long as its longest entry.
    fn difference(&self, targets: impl Iterator<Item = Target>, now: u64) -> Delta {
        let sources = self.sources().collect_vec();
        let mut delta: [TableBuilder<Option<Expiry>>; 3] = Default::default();
        for target in targets {
            let mut wanted = [None; 3];
            for &(source, list, layer) in &sources {
                let record =
                    list.live(target, now).filter(|_| self.holds_back(source, target).is_none());
                wanted[layer as usize] =
                    wanted[layer as usize].max(record.map(|record| record.expires));
            }
            for layer in LAYERS {
                if self.blacklist.layer(layer).get(target) != wanted[layer as usize].as_ref() {
                    delta[layer as usize].push(target, &wanted[layer as usize]);
                }
            }
        }
        delta.map(TableBuilder::finish)
    }

    fn build_policies(&self) -> BTreeMap<String, Policy> {
        let policies = self.config.service_tables.iter().map(|(service, toml)| {
            let drained = self.drained(service).map(str::to_owned).collect();
            (service.clone(), Policy { service: service.clone(), toml: toml.clone(), drained })
        });
        policies.collect()
    }

    pub fn drained(&self, service: &str) -> impl Iterator<Item = &str> {
        self.notes
            .all(Topic::Drained)
            .filter_map(move |(key, _)| key.strip_prefix(service)?.strip_prefix(' '))
    }

    fn remember(&mut self, delta: &Delta) {
        let entries: usize =
            LAYERS.into_iter().map(|layer| self.blacklist.layer(layer).len()).sum();
        // A list that was swapped for another is less work for a sidecar as a snapshot.
        if delta.iter().map(Table::len).sum::<usize>() > entries.max(SMALL_DELTA) {
            return self.history.clear();
        }
        let chunks = delta_chunks(delta);
        let mut bytes = chunks.iter().map(Message::encoded_len).sum();
        let step = Step { chunks, digest: self.blacklist.digest(), bytes };
        bytes += self.history.iter().map(|step| step.bytes).sum::<usize>();
        while (bytes > HISTORY_BYTES || self.history.len() >= HISTORY_STEPS)
            && let Some(oldest) = self.history.pop_front()
        {
            bytes -= oldest.bytes;
        }
        self.history.push_back(Arc::new(step));
    }
}
