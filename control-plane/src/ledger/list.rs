//! The entries of one source, with their reasons, authors and times.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use itertools::Itertools;
use sidegate_lists::Label;
use sidegate_shared::{
    table::{Table, TargetSet},
    target::Target,
    target_map::TargetMap,
    time::Expiry,
};

use super::{RETENTION_MS, Source, Stamp};

/// Of two records for one target, the greater wins. Targets changed together share one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    pub stamp: Stamp,
    pub removed: bool,
    pub expires: Expiry,
    pub reason: String,
    pub author: String,
    /// When the target was first banned, in Unix milliseconds, if that was by an earlier record.
    pub first_ms: Option<u64>,
    /// It took the place of a removal, so it is all that hides an older and longer ban in some other copy.
    pub hides: bool,
}

impl Record {
    /// For ever, from nobody in particular.
    pub fn plain(stamp: Stamp) -> Self {
        Self {
            stamp,
            removed: false,
            expires: Expiry::NEVER,
            reason: String::new(),
            author: String::new(),
            first_ms: None,
            hides: false,
        }
    }

    pub fn removal(stamp: Stamp) -> Self {
        Self { removed: true, ..Self::plain(stamp) }
    }

    pub fn since_ms(&self) -> u64 {
        self.first_ms.unwrap_or(self.stamp / 1000)
    }

    pub fn is_live(&self, now_ms: u64) -> bool {
        !self.removed && self.expires.is_after(now_ms)
    }
}

/// Each target of a list that was read, with the record for its label. Of two for one target, the longer is kept.
pub fn longest_of_each(
    mut groups: BTreeMap<Label, TargetSet>,
    record: impl Fn(Label) -> Record,
) -> Table<Arc<Record>> {
    let entries = groups.iter_mut().map(|(label, targets)| {
        let record = Arc::new(record(label.clone()));
        targets.sorted().map(move |target| (target, record.clone()))
    });
    Table::from_sorted(
        entries.kmerge_by(|a, b| (a.0, Reverse(a.1.expires)) < (b.0, Reverse(b.1.expires))),
    )
}

#[derive(Clone, Debug, Default)]
pub struct List {
    /// When the list was last replaced. Older records are void.
    pub cleared: Stamp,
    pub entries: TargetMap<Arc<Record>>,
}

impl List {
    /// A change that gives one record to ascending targets.
    pub fn of(targets: impl Iterator<Item = Target>, record: Record) -> Self {
        let record = Arc::new(record);
        Self {
            cleared: 0,
            entries: Table::from_sorted(targets.map(|target| (target, &record))).into(),
        }
    }

    pub fn live(&self, target: Target, now_ms: u64) -> Option<&Record> {
        self.entries.get(target).map(Arc::as_ref).filter(|record| record.is_live(now_ms))
    }

    pub fn live_targets(&self, now_ms: u64) -> impl Iterator<Item = Target> {
        self.entries
            .iter()
            .filter(move |(_, record)| record.is_live(now_ms))
            .map(|(target, _)| target)
    }

    pub fn live_count(&self, now_ms: u64) -> usize {
        self.entries.count(|record| record.is_live(now_ms))
    }

    pub(super) fn newest_stamp(&self) -> Stamp {
        self.entries.values().map(|record| record.stamp).fold(self.cleared, Stamp::max)
    }

    /// Returns the part of `other` that was news, if any.
    pub(super) fn merge(&mut self, other: &Self) -> Option<Self> {
        let replaced = other.cleared > self.cleared;
        if replaced {
            self.cleared = other.cleared;
            self.retain(|record| record.stamp >= other.cleared);
        }
        let entries = if self.entries.is_empty() && other.cleared == self.cleared {
            self.entries = other.entries.clone();
            other.entries.clone()
        } else {
            let newer = other.entries.iter().filter(|&(target, record)| {
                record.stamp >= self.cleared && self.entries.get(target) < Some(record)
            });
            let newer: Table<Arc<Record>> = Table::from_sorted(newer);
            let changes = Table::from_sorted(
                newer.iter().map(|(target, record)| (target, Some(record.clone()))),
            );
            self.entries = self.entries.apply(&changes);
            newer.into()
        };
        (replaced || !entries.is_empty())
            .then_some(Self { cleared: if replaced { other.cleared } else { 0 }, entries })
    }

    /// Whether this list, which is for all writers, has lifted a record since it was written.
    fn lifts(&self, target: Target, record: &Record) -> bool {
        record.stamp < self.cleared
            || self.entries.get(target).is_some_and(|removal| removal.stamp >= record.stamp)
    }

    /// The part of a change to one writer's list that no admin has lifted since.
    pub(super) fn unless_lifted(&self, for_all: &Self) -> Self {
        let stands = |&(target, record): &(Target, &Arc<Record>)| !for_all.lifts(target, record);
        let is_untouched = if for_all.entries.is_empty() {
            self.entries.values().all(|record| record.stamp >= for_all.cleared)
        } else {
            self.entries.iter().all(|entry| stands(&entry))
        };
        if is_untouched {
            return self.clone();
        }
        Self {
            cleared: self.cleared,
            entries: Table::from_sorted(self.entries.iter().filter(stands)).into(),
        }
    }

    /// Drops from one writer's list what a change for all writers lifts.
    pub(super) fn drop_lifted(&mut self, change: &Self) {
        if change.cleared > 0 {
            self.retain(|record| record.stamp >= change.cleared);
        }
        let is_lifted = |&target: &Target| {
            self.entries.get(target).is_some_and(|record| change.lifts(target, record))
        };
        let lifted = change.entries.targets().filter(is_lifted);
        self.entries = self.entries.apply(&Table::from_sorted(lifted.map(|target| (target, None))));
    }

    pub(super) fn tidy(&mut self, source: &Source, now_ms: u64) {
        if source.is_copy() {
            // A copy is the whole truth as of its newest change, which stands in for all its removals.
            let newest = self.newest_stamp();
            if self.cleared < newest {
                let mut restamped = BTreeMap::new();
                let live = self.entries.iter().filter(|(_, record)| record.is_live(now_ms));
                let entries = Table::from_sorted(live.map(|(target, record)| {
                    let restamp = || Arc::new(Record { stamp: newest, ..Record::clone(record) });
                    let known = restamped.entry((record.expires, &record.reason));
                    (target, Arc::clone(known.or_insert_with(restamp)))
                }));
                *self = Self { cleared: newest, entries: entries.into() };
            }
            return;
        }
        self.retain(|record| {
            let is_recent = record.stamp / 1000 + RETENTION_MS > now_ms;
            record.is_live(now_ms) || ((record.removed || record.hides) && is_recent)
        });
    }

    fn retain(&mut self, keep: impl Fn(&Record) -> bool) {
        if !self.entries.values().all(|record| keep(record)) {
            self.entries =
                Table::from_sorted(self.entries.iter().filter(|(_, record)| keep(record))).into();
        }
    }
}
