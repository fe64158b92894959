//! What becomes of an entry whose target its writer has already listed.

use std::{collections::HashMap, sync::Arc};

use sidegate_shared::table::Table;

use crate::ledger::{List, Record};

type Records = Table<Arc<Record>>;

/// Gives each new record the part that it inherits from the old one. Targets with the same pair of records share the result.
fn inheriting(
    records: Records,
    old: &List,
    mut inherit: impl FnMut(&Record, &Record) -> Option<Record>,
    mut count: impl FnMut(&Record, &Record),
) -> Records {
    if old.entries.is_empty() {
        return records;
    }
    let mut made = HashMap::new();
    Table::from_sorted(records.iter().map(|(target, new)| {
        let Some(old) = old.entries.get(target) else { return (target, new.clone()) };
        count(new, old);
        let pair = [new, old].map(|record| Arc::as_ptr(record).addr());
        let record = made
            .entry(pair)
            .or_insert_with(|| inherit(new, old).map_or_else(|| new.clone(), Arc::new));
        (target, record.clone())
    }))
}

/// Also returns how many were already listed for at least as long.
///
/// A shorter entry never cuts a longer one short. That one is stamped anew, so that no older removal undoes this call.
pub fn added(records: Records, old: &List, now: u64) -> (Records, usize) {
    let stays = |new: &Record, old: &Record| old.is_live(now) && old.expires >= new.expires;
    let inherit = |new: &Record, old: &Record| {
        let hides = old.removed || old.hides;
        if !old.is_live(now) {
            return hides.then(|| Record { hides, ..new.clone() });
        }
        let mut record = if stays(new, old) { old.clone() } else { new.clone() };
        if record.reason.is_empty() {
            record.reason.clone_from(&old.reason);
        }
        Some(Record { stamp: new.stamp, first_ms: Some(old.since_ms()), hides, ..record })
    };
    let mut unchanged = 0;
    let records =
        inheriting(records, old, inherit, |new, old| unchanged += usize::from(stays(new, old)));
    (records, unchanged)
}

/// For a list that takes the place of the old one.
pub fn replacing(records: Records, old: &List, now: u64) -> Records {
    let inherit = |new: &Record, old: &Record| {
        old.is_live(now).then(|| Record { first_ms: Some(old.since_ms()), ..new.clone() })
    };
    inheriting(records, old, inherit, |_, _| {})
}

#[cfg(test)]
mod tests {
    use sidegate_shared::{target::Target, time::Expiry};

    use super::*;
    use crate::ledger::{Ledger, Source, Stamp};

    const ONE: Target = Target::V4(1, 1);

    fn ban(stamp: Stamp, until: u64) -> List {
        List::of([ONE].into_iter(), Record { expires: Expiry(until), ..Record::plain(stamp) })
    }

    fn add(old: &List, new: &List, now: u64) -> List {
        let (entries, _) = added(Table::from_sorted(new.entries.iter()), old, now);
        List { cleared: 0, entries: entries.into() }
    }

    fn ledger(list: List) -> Ledger {
        let mut ledger = Ledger::default();
        ledger.lists.insert(Source::Allow, list);
        ledger
    }

    #[test]
    fn the_first_time_stays_for_as_long_as_the_ban_does() {
        let first = ban(1000, 50);
        for (until, now, expected) in [(40, 10, (1, 50)), (60, 10, (1, 60)), (90, 50, (7, 90))] {
            let list = add(&add(&first, &ban(7000, until), now), &ban(8000, until), now);
            let record = list.live(ONE, 0).unwrap();
            assert_eq!((record.since_ms(), record.expires.0), expected);
        }
    }

    #[test]
    fn a_ban_that_has_ended_is_forgotten_unless_it_hides_a_longer_one() {
        let mut plain = ledger(ban(1000, 50));
        plain.tidy(50);
        assert!(plain.lists[&Source::Allow].entries.is_empty());

        let lifted = List::of([ONE].into_iter(), Record::removal(2000));
        let mut hiding = ledger(add(&add(&lifted, &ban(3000, 40), 10), &ban(4000, 50), 45));
        hiding.tidy(50);
        hiding.merge(&ledger(ban(1000, u64::MAX)));
        assert_eq!(hiding.lists[&Source::Allow].live_count(50), 0);
    }
}
