//! Seeded property tests of merging, tidying and storing ledgers.

use std::collections::BTreeSet;

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use sidegate_shared::{table::Table, target::Target};

use super::{
    Ledger, List, Record, Source, Topic,
    codec::{Reader, encode},
    migration::from_format_1,
};

#[derive(Clone, Copy, Debug)]
enum Action {
    Add,
    Remove,
    Replace,
}

type History = Vec<(Action, Vec<u32>)>;

fn history() -> impl Strategy<Value = History> {
    let action =
        prop_oneof![3 => Just(Action::Add), 3 => Just(Action::Remove), 1 => Just(Action::Replace)];
    vec((action, vec(0..20u32, 0..8)), 1..12)
}

/// The changes, and what a plain set holds after all of them.
fn play(source: &Source, history: &History) -> (Vec<Ledger>, BTreeSet<Target>) {
    let mut model = BTreeSet::new();
    let changes = (1..).zip(history).map(|(stamp, (action, numbers))| {
        let targets: Table<()> = numbers.iter().map(|&n| Target::V4(n, n + n % 2)).collect();
        let targets = || targets.iter().map(|(target, ())| target);
        let list = match action {
            Action::Add => List::of(targets(), Record::plain(stamp)),
            Action::Remove => List::of(targets(), Record::removal(stamp)),
            Action::Replace => List { cleared: stamp, ..List::of(targets(), Record::plain(stamp)) },
        };
        match action {
            Action::Add => model.extend(targets()),
            Action::Remove => model.retain(|target| !targets().any(|removed| removed == *target)),
            Action::Replace => model = targets().collect(),
        }
        let mut change = Ledger::default();
        change.lists.insert(source.clone(), list);
        change.notes.set(Topic::Store, "epoch", stamp, Some(stamp.to_string()));
        change
    });
    (changes.collect(), model)
}

fn merged<'a>(changes: impl IntoIterator<Item = &'a Ledger>) -> Ledger {
    let mut ledger = Ledger::default();
    changes.into_iter().for_each(|change| drop(ledger.merge(change)));
    ledger
}

fn live(ledger: &Ledger) -> BTreeSet<Target> {
    ledger.lists.values().flat_map(|list| list.live_targets(0)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn changes_merge_to_one_state_in_any_order(history in history(), seed: u64) {
        let (mut changes, model) = play(&Source::Manual(Some("admin".into())), &history);
        changes.extend(changes.clone());
        fastrand::Rng::with_seed(seed).shuffle(&mut changes);
        let ledger = merged(&changes);
        prop_assert_eq!(live(&ledger), model);
        prop_assert_eq!(ledger.notes.get(Topic::Store, "epoch").unwrap(), history.len().to_string());
    }

    #[test]
    fn each_writer_keeps_its_own_bans_in_any_order_until_they_are_lifted_for_all(history in history(), writers in vec(0..3usize, 12), seed: u64) {
        let source = |writer: usize| Source::Manual([None, Some("a"), Some("b")][writer].map(str::to_owned));
        let mut model = [BTreeSet::new(), BTreeSet::new(), BTreeSet::new()];
        let mut changes = Vec::new();
        for ((stamp, (action, numbers)), &writer) in (1..).zip(&history).zip(&writers) {
            let targets: BTreeSet<_> = numbers.iter().map(|&n| Target::V4(n, n)).collect();
            let adds = writer > 0 && !matches!(action, Action::Remove);
            let replaces = matches!(action, Action::Replace);
            for (_, own) in model.iter_mut().enumerate().filter(|&(owner, _)| writer == 0 || writer == owner) {
                own.retain(|target| !replaces && !targets.contains(target));
                own.extend(targets.iter().filter(|_| adds));
            }
            let list = List::of(targets.into_iter(), Record { removed: !adds, ..Record::plain(stamp) });
            let mut change = Ledger::default();
            change.lists.insert(source(writer), List { cleared: if replaces { stamp } else { 0 }, ..list });
            changes.push(change);
        }
        changes.extend(changes.clone());
        fastrand::Rng::with_seed(seed).shuffle(&mut changes);
        let (first, second) = changes.split_at(changes.len() / 3);
        let ledger = merged([&merged(second), &merged(first)]);
        let held = [0, 1, 2].map(|writer| ledger.lists.get(&source(writer)).map_or_default(|list| list.live_targets(0).collect::<BTreeSet<_>>()));
        prop_assert_eq!(held, model);
    }

    #[test]
    fn migrated_copies_of_format_1_merge_to_the_bans_that_it_had(history in history(), cuts in vec(0..12usize, 3)) {
        let (mut changes, model) = play(&Source::Manual(None), &history);
        // As format 1 merged them: one record for each target, whoever wrote it.
        let mut copies = Vec::new();
        let mut whole = List::default();
        for (index, change) in changes.iter_mut().enumerate() {
            let list = change.lists.pop_first().unwrap().1;
            let signed = |record: &Record| std::sync::Arc::new(Record { author: (index % 3).to_string(), ..record.clone() });
            let entries = Table::from_sorted(list.entries.iter().map(|(target, record)| (target, signed(record))));
            whole.merge(&List { cleared: list.cleared, entries: entries.into() });
            if cuts.contains(&index) || index + 1 == history.len() {
                let lists = from_format_1([(Source::Manual(None), whole.clone())].into());
                copies.push(Ledger { lists, ..Ledger::default() });
            }
        }
        prop_assert_eq!(&live(&merged(&copies)), &model);
        prop_assert_eq!(&live(&merged(copies.iter().rev())), &model);
    }

    #[test]
    fn the_news_of_a_merge_repairs_an_older_copy(history in history(), cut in 0..12usize) {
        let (changes, model) = play(&Source::Manual(Some("admin".into())), &history);
        let older = merged(changes.iter().take(cut));
        let whole = merged(&changes);
        let news = older.clone().merge(&whole);
        prop_assert_eq!(live(&merged([&older, &news])), model);
        prop_assert!(whole.clone().merge(&older).is_empty());
    }

    #[test]
    fn an_older_copy_revives_nothing_in_a_tidied_ledger(history in history(), cut in 0..12usize, set: bool) {
        let (changes, model) = play(&if set { Source::Set("k".into()) } else { Source::Manual(Some("admin".into())) }, &history);
        let older = merged(changes.iter().take(cut));
        let mut whole = merged(&changes);
        whole.tidy(1000);
        prop_assert_eq!(&live(&merged([&whole, &older])), &model);
        prop_assert_eq!(&live(&merged([&older, &whole])), &model);
    }

    #[test]
    fn ledgers_whose_pieces_are_interleaved_all_read_back(history in history(), seed: u64) {
        let (changes, model) = play(&Source::Manual(Some("admin".into())), &history);
        let mut writers: Vec<_> = changes.iter().map(|change| encode(change).into_iter()).collect();
        let mut random = fastrand::Rng::with_seed(seed);
        let mut reader = Reader::default();
        let mut read = Vec::new();
        while !writers.is_empty() {
            let index = random.usize(..writers.len());
            match writers[index].next() {
                Some(piece) => read.extend(reader.push(&piece).unwrap()),
                None => drop(writers.swap_remove(index)),
            }
        }
        prop_assert_eq!(read.len(), changes.len());
        prop_assert_eq!(live(&merged(&read)), model);
    }

    #[test]
    fn a_stored_ledger_reads_back_whole_and_an_unfinished_one_not_at_all(history in history()) {
        let (changes, model) = play(&Source::List("a".into(), Some("admin".into())), &history);
        let ledger = merged(&changes);
        let mut reader = Reader::default();
        let mut pieces = encode(&ledger);
        pieces.pop();
        pieces.extend(encode(&ledger));
        let read: Vec<_> = pieces.iter().filter_map(|piece| reader.push(piece).unwrap()).collect();
        prop_assert_eq!(read.len(), 1);
        prop_assert_eq!(live(&read[0]), model);
        prop_assert!(merged(&read).merge(&ledger).is_empty());
    }
}
