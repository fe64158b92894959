//! What becomes of the bans of a set or a feed that leaves the config.
//!
//! They are lifted, unless others came in its place. Then they stay until each of those has an entry,
//! so that neither a new name nor a mistyped one lifts a ban.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Turn, view::View};
use crate::{
    config::Config,
    ledger::{List, Notes, Source, Stamp, Topic},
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
    let (sets, feeds) = (config.blacklist.redis_sets.iter(), config.blacklist.feeds.iter());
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

/// Stores the terms of the config in `view`, and drops the copies that nothing keeps in force.
pub(super) async fn settle(mut turn: Turn<'_>, view: &View) {
    let (mut wanted, stored) = (configured(&view.config), stored(&view.notes));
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
        store(&mut turn.change.notes, source, terms, turn.stamp);
    }
    let sets = view.notes.all(Topic::Set).map(|(key, _)| Source::Set(key.to_owned()));
    let feeds = view.notes.all(Topic::Feed).map(|(name, _)| Source::Feed(name.to_owned()));
    let known: BTreeSet<_> = stored.into_keys().chain(sets).chain(feeds).collect();
    for source in known.iter().filter(|source| !wanted.contains_key(source)) {
        tracing::warn!("{source} has left the config, so its bans are lifted");
        drop_copy(&mut turn, source);
    }
    if !turn.change.is_empty() {
        turn.observe().await;
    }
}

/// When two stores merge, the sources of the one in Redis count as having come in the place of our own.
pub(super) fn meet(ours: &Notes, theirs: &Notes, change: &mut Notes, stamp: Stamp) {
    let (ours, theirs) = (stored(ours), stored(theirs));
    let new = theirs.keys().filter(|source| !ours.contains_key(source)).collect_vec();
    for (source, terms) in ours.iter().filter(|(source, _)| !theirs.contains_key(source)) {
        let mut terms = terms.clone();
        terms.awaited.extend(new.iter().map(ToString::to_string));
        store(change, source, &terms, stamp);
    }
}

/// Leaves no trace, or a source that is configured again one day would bring back its old entries.
pub fn drop_copy(turn: &mut Turn<'_>, source: &Source) {
    let (notes, stamp) = (&mut turn.change.notes, turn.stamp);
    match source {
        Source::Set(key) => notes.set(Topic::Set, key, stamp, None),
        Source::Feed(name) => notes.set(Topic::Feed, name, stamp, None),
        _ => return,
    }
    notes.set(Topic::Terms, &source.to_string(), stamp, None);
    turn.change.lists.insert(source.clone(), List { cleared: stamp, ..List::default() });
}
