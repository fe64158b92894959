//! What becomes of the bans of a set or a feed that leaves the config.
//!
//! They are lifted, unless others came in its place. Then they stay until each of those has an entry,
//! so that neither a new name nor a mistyped one lifts a ban.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Engine, View};
use crate::{
    config::Config,
    ledger::{Ledger, List, Notes, Source, Stamp, Topic},
};

/// What the config says of a set or a feed. It is stored, since the next config may not say it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub dry_run: bool,
    pub include_private: bool,
    /// The sources that came in its place and have no entry yet.
    pub awaited: BTreeSet<String>,
}

pub type Copies = BTreeMap<Source, Terms>;

pub fn configured(config: &Config) -> Copies {
    let terms = |dry_run, include_private| Terms { dry_run, include_private, ..Terms::default() };
    let sets = config.blacklist.redis_sets.iter();
    let feeds = config.blacklist.feeds.iter();
    let sets = sets.map(|set| (Source::Set(set.key.clone()), terms(set.dry_run, false)));
    let feeds = feeds
        .map(|feed| (Source::Feed(feed.name.clone()), terms(feed.dry_run, feed.include_private)));
    sets.chain(feeds).collect()
}

pub fn stored(notes: &Notes) -> Copies {
    let read = |(source, terms): (&str, &str)| {
        Some((source.parse().ok()?, serde_json::from_str(terms).ok()?))
    };
    notes.all(Topic::Terms).filter_map(read).collect()
}

fn store(notes: &mut Notes, source: &Source, terms: &Terms, stamp: Stamp) {
    notes.set(Topic::Terms, &source.to_string(), stamp, serde_json::to_string(terms).ok());
}

/// Stores the terms of a config, and drops the copies that nothing keeps in force.
///
/// The sources of that config must be the ones that run, or an old one could bring its entries back.
pub async fn settle(engine: &Arc<Engine>, config: &Arc<Config>) {
    let needed = settlement(&engine.view(), 0);
    if needed.is_empty() {
        return;
    }
    let mut turn =
        if needed.lists.is_empty() { engine.turn().await } else { engine.long_turn().await };
    turn.change = settlement(&turn.view, turn.stamp);
    if Arc::ptr_eq(&turn.view.config, config) && (turn.is_long() || turn.change.lists.is_empty()) {
        for source in turn.change.lists.keys() {
            tracing::warn!("{source} has left the config, so its bans are lifted");
        }
        turn.observe().await;
    }
}

fn settlement(view: &View, stamp: Stamp) -> Ledger {
    let mut change = Ledger::default();
    let mut wanted = configured(&view.config);
    let stored = stored(&view.notes);
    let is_empty = |source: &Source| {
        let mut targets = view.lists.get(source).into_iter().flat_map(|list| list.live_targets(0));
        targets.all(|target| view.holds_back(source, target).is_some())
    };
    let configured = wanted.keys().cloned().collect_vec();
    for (source, terms) in view.departed().filter(|(source, _)| !is_empty(source)) {
        let awaited: BTreeSet<_> = configured
            .iter()
            .filter(|new| !stored.contains_key(new) || terms.awaited.contains(&new.to_string()))
            .filter(|new| is_empty(new))
            .map(Source::to_string)
            .collect();
        if !awaited.is_empty() && !terms.dry_run {
            wanted.insert(source.clone(), Terms { awaited, ..terms.clone() });
        }
    }
    for (source, terms) in wanted.iter().filter(|(source, terms)| stored.get(source) != Some(terms))
    {
        store(&mut change.notes, source, terms, stamp);
    }
    let sets = view.notes.all(Topic::Set).map(|(key, _)| Source::Set(key.to_owned()));
    let feeds = view.notes.all(Topic::Feed).map(|(name, _)| Source::Feed(name.to_owned()));
    let known: BTreeSet<_> = stored.into_keys().chain(sets).chain(feeds).collect();
    for source in known.iter().filter(|source| !wanted.contains_key(source)) {
        drop_copy(&mut change, source, stamp);
    }
    change
}

/// When two stores merge, the sources of the one in Redis count as having come in the place of our own.
pub(super) fn meet(ours: &Notes, theirs: &Notes, change: &mut Notes, stamp: Stamp) {
    let ours = stored(ours);
    let theirs = stored(theirs);
    let new = theirs.keys().filter(|source| !ours.contains_key(source)).collect_vec();
    for (source, terms) in ours.iter().filter(|(source, _)| !theirs.contains_key(source)) {
        let mut terms = terms.clone();
        terms.awaited.extend(new.iter().map(ToString::to_string));
        store(change, source, &terms, stamp);
    }
}

/// Takes a long turn. It leaves no trace, or a source that is configured again one day would bring back its old entries.
pub fn drop_copy(change: &mut Ledger, source: &Source, stamp: Stamp) {
    let notes = &mut change.notes;
    match source {
        Source::Set(key) => notes.set(Topic::Set, key, stamp, None),
        Source::Feed(name) => notes.set(Topic::Feed, name, stamp, None),
        _ => return,
    }
    notes.set(Topic::Terms, &source.to_string(), stamp, None);
    change.lists.insert(source.clone(), List { cleared: stamp, ..List::default() });
}
