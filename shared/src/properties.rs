//! Seeded property tests that hold the compact structures against naive models.

use std::{collections::BTreeMap, net::IpAddr};

use itertools::Itertools;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use sidegate_proto::{Seal, Update, Version};

use crate::{
    blacklist::{Blacklist, Delta, LAYERS, Layer, Verdict, combined},
    pardon::Pardoned,
    path::CanonicalPath,
    table::Table,
    target::Target,
    time::Expiry,
    update::{Assembly, UpdateError, Versioned, delta_chunks, sealed, snapshot_chunks},
};

type Model = [BTreeMap<Target, Expiry>; 3];
type Step = Vec<(usize, Target, Option<Expiry>)>;

/// Few addresses, so that targets nest, overlap and repeat.
fn crowded_target() -> impl Strategy<Value = Target> {
    (any::<bool>(), 0..24u32, prop_oneof![Just(0u32), 0..16u32]).prop_map(|(v4, first, extra)| {
        match v4 {
            true => Target::V4(first, first + extra),
            false => Target::V6(first.into(), (first + extra).into()),
        }
    })
}

fn any_target() -> impl Strategy<Value = Target> {
    prop_oneof![
        (any::<u32>(), any::<u32>(), 0..32u32)
            .prop_map(|(a, b, shift)| Target::V4(a, a.saturating_add(b >> shift))),
        (any::<u128>(), any::<u128>(), 0..128u32)
            .prop_map(|(a, b, shift)| Target::V6(a, a.saturating_add(b >> shift))),
    ]
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let expiry = prop_oneof![
        Just(None),
        Just(Some(Expiry::NEVER)),
        (1..4u64).prop_map(|ms| Some(Expiry(ms)))
    ];
    vec(
        vec((prop_oneof![4 => Just(0usize), 1 => 1..3usize], crowded_target(), expiry), 0..14),
        1..12,
    )
}

fn take(step: Step, model: &mut Model) -> Delta {
    let mut changes: [BTreeMap<_, _>; 3] = Default::default();
    for (layer, target, expiry) in step {
        changes[layer].insert(target, expiry);
        model[layer].remove(&target);
        model[layer].extend(expiry.map(|expiry| (target, expiry)));
    }
    changes.map(Table::from_sorted)
}

fn contents(blacklist: &Blacklist) -> Model {
    LAYERS.map(|layer| {
        blacklist.layer(layer).iter().map(|(target, &expiry)| (target, expiry)).collect()
    })
}

fn receive(
    chunks: &[Update],
    seal: &Seal,
    held: Option<&Versioned>,
) -> Result<Versioned, UpdateError> {
    let mut assembly = Assembly::default();
    sealed(chunks.into(), seal.clone()).try_for_each(|chunk| assembly.push(&chunk.entries))?;
    Versioned::updated(held, &assembly.finish(), seal)
}

fn seal(sequence: u64, base: Option<Version>, blacklist: &Blacklist) -> Seal {
    let version = Version { store: "a".into(), epoch: 1, sequence };
    Seal { version: Some(version), base, digest: blacklist.digest(), ..Seal::default() }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_blacklist_agrees_with_a_naive_model(steps in steps(), within in crowded_target(), from in crowded_target()) {
        let (mut blacklist, mut model) = (Blacklist::default(), Model::default());
        for step in steps {
            let before = blacklist.clone();
            let delta = take(step, &mut model);
            blacklist = blacklist.apply(&delta);
            let pardons = [Pardoned::by(&delta, &before, 0), Pardoned::between(&before, &blacklist, 0)];
            prop_assert_eq!(pardons[0].len(), pardons[1].len());
            prop_assert_eq!(&contents(&blacklist), &model);
            let bans = blacklist.layer(Layer::Ban);
            prop_assert_eq!(bans.len(), model[0].len());
            prop_assert_eq!(
                bans.overlapping(within, from).map(|(target, _)| target).collect_vec(),
                model[0].keys().copied().filter(|target| *target >= from && target.overlaps(within)).collect_vec()
            );
            for address in (0..42u32).flat_map(|n| [Target::V4(n, n), Target::V6(n.into(), n.into())]) {
                let covers = |layer: Layer| {
                    model[layer as usize].iter().any(|(target, expiry)| target.overlaps(address) && expiry.0 > 2)
                };
                let expected = match (covers(Layer::Allow), covers(Layer::Ban), covers(Layer::DryRun)) {
                    (true, ..) => Verdict::Allowed,
                    (_, true, _) => Verdict::Banned,
                    (.., true) => Verdict::WouldBan,
                    _ => Verdict::Unlisted,
                };
                prop_assert_eq!(blacklist.verdict(address.first(), || 2), expected);
            }
        }
    }

    #[test]
    fn deltas_that_are_combined_do_what_they_do_in_turn(steps in steps(), cut in 0..4usize) {
        let mut model = Model::default();
        let deltas = steps.into_iter().map(|step| take(step, &mut model)).collect_vec();
        let (earlier, later) = deltas.split_at(cut.min(deltas.len()));
        let blacklist = Blacklist::default().apply(&combined(earlier.iter())).apply(&combined(later.iter()));
        prop_assert_eq!(contents(&blacklist), model);
    }

    #[test]
    fn a_snapshot_plus_deltas_equals_the_later_snapshot(steps in steps()) {
        let (mut sender, mut model, mut held) = (Blacklist::default(), Model::default(), None::<Versioned>);
        for (sequence, step) in (1..).zip(steps) {
            let delta = take(step, &mut model);
            sender = sender.apply(&delta);
            let fresh = receive(&snapshot_chunks(&sender), &seal(sequence, None, &sender), None).unwrap();
            let followed = match &held {
                None => fresh.clone(),
                Some(held) => {
                    let seal = seal(sequence, Some(held.version.clone()), &sender);
                    receive(&delta_chunks(&delta), &seal, Some(held)).unwrap()
                }
            };
            prop_assert_eq!(&contents(&fresh.blacklist), &model);
            prop_assert_eq!(&contents(&followed.blacklist), &model);
            held = Some(followed);
        }
    }

    #[test]
    fn an_update_that_is_partial_older_foreign_or_misplaced_is_refused(steps in steps()) {
        let blacklist = Blacklist::default().apply(&take(steps.concat(), &mut Model::default()));
        let chunks = snapshot_chunks(&blacklist);
        prop_assume!(!chunks.is_empty());
        let held = receive(&chunks, &seal(5, None, &blacklist), None).unwrap();
        let partial = receive(&chunks[1..], &seal(6, None, &blacklist), Some(&held));
        prop_assert!(matches!(partial, Err(UpdateError::Digest(_))));
        let older = receive(&chunks, &seal(4, None, &blacklist), Some(&held));
        prop_assert!(matches!(older, Err(UpdateError::Older(_))));
        let mut foreign = seal(6, None, &blacklist);
        foreign.version.as_mut().unwrap().store = "b".into();
        prop_assert!(matches!(receive(&chunks, &foreign, Some(&held)), Err(UpdateError::OtherStore(_))));
        foreign.accepted_store = "a".into();
        prop_assert!(receive(&chunks, &foreign, Some(&held)).is_ok());
        let misplaced = receive(&[], &seal(7, seal(6, None, &blacklist).version, &blacklist), Some(&held));
        prop_assert!(matches!(misplaced, Err(UpdateError::WrongBase(_))));
    }

    #[test]
    fn a_table_finds_every_address_that_it_has_and_no_other(numbers in vec(any::<u32>(), 0..200), other: u32) {
        let both = |n: u32| [Target::V4(n, n), Target::V6(u128::from(n) << 96, u128::from(n) << 96)];
        let table: Table<()> = numbers.iter().chain(&[0, u32::MAX]).copied().flat_map(both).collect();
        prop_assert!(numbers.iter().chain(&[0, u32::MAX]).copied().flat_map(both).all(|target| table.get(target).is_some()));
        prop_assert_eq!(both(other).map(|target| table.get(target).is_some()), [numbers.contains(&other); 2]);
    }

    #[test]
    fn a_target_survives_printing_packing_and_splitting(target in any_target()) {
        prop_assert_eq!(target.to_string().parse::<Target>().unwrap(), target);
        let mut packed = Vec::new();
        target.pack(&mut packed);
        prop_assert_eq!(Target::unpack_all(&packed).map(Result::unwrap).collect_vec(), [target]);
        let number = |address| match address {
            IpAddr::V4(v4) => u32::from(v4).into(),
            IpAddr::V6(v6) => u128::from(v6),
        };
        let networks = target.networks().collect_vec();
        prop_assert_eq!((networks[0].first(), networks[networks.len() - 1].last()), (target.first(), target.last()));
        prop_assert!(networks.windows(2).all(|pair| number(pair[0].last()) + 1 == number(pair[1].first())));
        prop_assert!(networks.iter().all(|network| !network.to_string().contains('-')));
    }

    #[test]
    fn text_that_reads_as_a_target_prints_as_the_same_target(text in "[0-9a-f:./\\[\\] -]{0,20}|[0-9]{1,3}(\\.[0-9]{1,3}){3}(/[0-9]{1,2})?") {
        if let Ok(target) = text.parse::<Target>() {
            prop_assert!(target.first() <= target.last());
            prop_assert_eq!(target.to_string().parse::<Target>().unwrap(), target);
        }
    }

    #[test]
    fn a_canonical_path_has_no_empty_or_dot_segment(path in "/(/|a|\\.|\\.\\.|;|%2e|%2f|%|\\\\){0,12}") {
        let canonical = CanonicalPath::parse(path.as_bytes());
        let mut segments = canonical.as_bytes().split(|&byte| byte == b'/');
        prop_assert_eq!(segments.next(), Some(&b""[..]));
        prop_assert!(segments.all(|segment| !matches!(segment, b"" | b"." | b"..")));
    }
}
