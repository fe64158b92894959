//! Turns a ledger of format 1 into one of format 2, with the same bans in force.
//!
//! Format 1 had one record for each target of a list, whoever wrote it, and took NAT64 addresses for IPv6.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;
use sidegate_shared::{
    table::Table,
    target::{NAT64, Target},
};

use super::{List, Record, Source};

pub fn from_format_1(lists: BTreeMap<Source, List>) -> BTreeMap<Source, List> {
    let mut migrated = BTreeMap::new();
    for (source, mut list) in lists {
        translate_nat64(&mut list);
        if !source.is_for_all_writers() {
            migrated.insert(source, list);
            continue;
        }
        let bans = || list.entries.iter().filter(|(_, record)| !record.removed);
        let records = list.entries.values().filter(|record| !record.removed);
        for author in records.map(|record| record.author.as_str()).unique() {
            let own = Table::from_sorted(bans().filter(|(_, record)| record.author == author));
            migrated.insert(source.by(Some(author)), List { cleared: 0, entries: own.into() });
        }
        migrated.insert(source, removals_for_all(&list));
    }
    migrated
}

/// A ban took the place of all older ones, so it stands for a removal just before it.
fn removals_for_all(list: &List) -> List {
    let mut removals = BTreeMap::new();
    let entries = list.entries.iter().filter_map(|(target, record)| {
        let stamp = record.stamp.saturating_sub(u64::from(!record.removed));
        let removal = removals.entry(stamp).or_insert_with(|| Arc::new(Record::removal(stamp)));
        (stamp >= list.cleared).then(|| (target, Arc::clone(removal)))
    });
    List { cleared: list.cleared, entries: Table::from_sorted(entries).into() }
}

fn translate_nat64(list: &mut List) {
    let inside = list.entries.overlapping(NAT64, Target::MIN);
    let translated = inside.filter(|&(target, _)| target.translated() != target).collect_vec();
    let removals = Table::from_sorted(translated.iter().map(|&(target, _)| (target, None)));
    let entries = Table::from_sorted(
        translated.iter().map(|&(target, record)| (target.translated(), record)),
    );
    list.entries = list.entries.apply(&removals);
    list.merge(&List { cleared: list.cleared, entries: entries.into() });
}
