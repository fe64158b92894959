//! What the control plane publishes: the ledger, and what it boils down to for sidecars.

use std::{collections::BTreeMap, sync::Arc};

use sidegate_proto::{Policy, Version};
use sidegate_shared::blacklist::{Blacklist, Layer};

use super::{
    departures::{Copies, Terms},
    steps::Steps,
};
use crate::{
    config::Config,
    ledger::{List, Notes, Source, Stamp, Topic},
};

/// One consistent state. Readers hold it for as long as they like.
#[derive(Clone, Default)]
pub struct View {
    pub config: Arc<Config>,
    pub lists: BTreeMap<Source, List>,
    pub notes: Notes,
    /// The ledger's newest stamp.
    pub(super) clock: Stamp,
    /// The sets and feeds that count.
    pub copies: Arc<Copies>,
    pub blacklist: Blacklist,
    pub policies: Arc<BTreeMap<String, Policy>>,
    /// `None` unless this control plane is active.
    pub version: Option<Version>,
    pub(super) steps: Steps,
}

impl View {
    /// Empty if there is none.
    pub fn list(&self, source: &Source) -> List {
        self.lists.get(source).cloned().unwrap_or_default()
    }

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

    pub fn drained(&self, service: &str) -> impl Iterator<Item = &str> {
        self.notes
            .all(Topic::Drained)
            .filter_map(move |(key, _)| key.strip_prefix(service)?.strip_prefix(' '))
    }
}
