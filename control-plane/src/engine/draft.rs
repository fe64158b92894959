//! Works out the view that follows from a ledger and a config. Nothing here does I/O or has an effect.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;
use sidegate_proto::Policy;
use sidegate_shared::{
    blacklist::{Delta, LAYERS},
    table::TableBuilder,
    target::Target,
    time::{Expiry, now_ms},
};

use super::{View, departures, steps::Step};
use crate::{
    config::Config,
    ledger::{Ledger, List, Source},
};

/// Which targets to work out again, besides those of sources that now count differently.
#[derive(Clone, Copy)]
pub enum Touched<'a> {
    /// Those of a change that was just merged.
    By(&'a Ledger),
    Expired,
    All,
}

/// A view that has no version yet, and what leads to it.
pub struct Draft {
    pub view: View,
    pub delta: Arc<Delta>,
    pub step: Step,
}

impl View {
    pub(super) fn draft(
        &self,
        ledger: &Ledger,
        config: Arc<Config>,
        touched: Touched<'_>,
    ) -> Draft {
        let mut next = Self {
            config,
            lists: ledger.lists.clone(),
            notes: ledger.notes.clone(),
            clock: ledger.clock(),
            ..self.clone()
        };
        let has_same_notes = matches!(touched, Touched::By(change) if change.notes.is_empty());
        if !has_same_notes || !Arc::ptr_eq(&next.config, &self.config) {
            let mut copies = departures::stored(&next.notes);
            copies.extend(departures::configured(&next.config));
            next.copies = Arc::new(copies);
            let policies = next.build_policies();
            if policies != *self.policies {
                next.policies = Arc::new(policies);
            }
        }
        let now = now_ms();
        let only_change = match touched {
            Touched::By(change) if self.treated_differently(&next).next().is_none() => Some(change),
            _ => None,
        };
        let targets = self.targets_to_check(&next, touched, now);
        let delta = Arc::new(next.difference(targets, only_change, now));
        next.blacklist = self.blacklist.apply(&delta);
        Draft { step: Step::new(delta.clone(), self, &next), view: next, delta }
    }

    /// All that decides which of a source's entries are enforced, and how.
    fn treatment(&self, source: &Source) -> impl PartialEq + use<> {
        let terms = self.copies.get(source);
        let proxies = terms.map(|_| self.config.trusted_proxies().sorted().dedup().collect_vec());
        (self.layer_of(source), terms.map(|terms| terms.include_private), proxies)
    }

    fn treated_differently<'a>(&'a self, next: &'a Self) -> impl Iterator<Item = &'a List> {
        // A new config has new copies too.
        let lists =
            (!Arc::ptr_eq(&self.copies, &next.copies)).then_some(&self.lists).into_iter().flatten();
        lists
            .filter(|(source, _)| self.treatment(source) != next.treatment(source))
            .map(|(_, list)| list)
    }

    pub(super) fn targets_to_check<'a>(
        &'a self,
        next: &'a Self,
        touched: Touched<'a>,
        now: u64,
    ) -> impl Iterator<Item = Target> + use<'a> {
        let mut sorted: Vec<Box<dyn Iterator<Item = Target>>> = Vec::new();
        let layers = LAYERS.map(|layer| self.blacklist.layer(layer));
        match touched {
            Touched::By(change) => {
                for (source, list) in &change.lists {
                    sorted.push(Box::new(list.entries.targets()));
                    for (_, replaced) in self.parts_of(source).filter(|_| list.cleared > 0) {
                        sorted.push(Box::new(replaced.entries.targets()));
                    }
                }
            }
            Touched::Expired => {
                let has_ended = move |expiry: &Expiry| !expiry.is_after(now);
                for layer in layers.into_iter().filter(|layer| layer.values().any(has_ended)) {
                    let ended = layer.iter().filter(move |(_, expiry)| has_ended(expiry));
                    sorted.push(Box::new(ended.map(|(target, _)| target)));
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
        for list in self.treated_differently(next) {
            sorted.push(Box::new(list.entries.targets()));
        }
        sorted.into_iter().kmerge().dedup()
    }

    /// Where the blacklist differs from the lists. A target lasts as long as its longest entry.
    ///
    /// After `only_change`, a target that the blacklist lacks can be in none but the lists of that change.
    fn difference(
        &self,
        targets: impl Iterator<Item = Target>,
        only_change: Option<&Ledger>,
        now: u64,
    ) -> Delta {
        let all = self.sources().collect_vec();
        let is_changed =
            |source| only_change.is_none_or(|change| change.lists.contains_key(source));
        let changed = all.iter().copied().filter(|(source, ..)| is_changed(source)).collect_vec();
        let mut delta: [TableBuilder<Option<Expiry>>; 3] = Default::default();
        for target in targets {
            let had = LAYERS.map(|layer| self.blacklist.layer(layer).get(target).copied());
            let mut wanted = [None; 3];
            for &(source, list, layer) in if had == [None; 3] { &changed } else { &all } {
                let record =
                    list.live(target, now).filter(|_| self.holds_back(source, target).is_none());
                wanted[layer as usize] =
                    wanted[layer as usize].max(record.map(|record| record.expires));
            }
            for layer in LAYERS {
                if had[layer as usize] != wanted[layer as usize] {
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
}
