//! The entries of sets and feeds that are not enforced, because they would do harm.

use itertools::Itertools;
use sidegate_shared::target::{SPECIAL, Target};

use super::View;
use crate::ledger::{List, Source};

impl View {
    /// Nobody is there to force the entries of a set or a feed, so the hazardous ones are not enforced.
    pub(crate) fn holds_back(&self, source: &Source, target: Target) -> Option<String> {
        let config = &self.config;
        match source {
            Source::Set(_) => config.hazard(target),
            Source::Feed(_) if self.copies.get(source)?.include_private => {
                target.is_very_wide().then(|| config.hazard(target))?
            }
            Source::Feed(_) => {
                config.privacy(target).map(str::to_owned).or_else(|| config.hazard(target))
            }
            _ => None,
        }
    }

    /// Found without a walk over the IPv4 entries, since a very wide one must contain the start of a /8.
    pub(crate) fn held_back(&self, source: &Source, list: &List) -> Vec<Target> {
        let v4 = (0..256).map(|block| Target::V4(block << 24, block << 24));
        let special = SPECIAL.into_iter().filter(|_| matches!(source, Source::Feed(_)));
        let v6_entries = list.entries.iter_from(Target::V6(0, 0)).map(|(target, _)| target);
        let proxies = self.config.trusted_proxies();
        let touching = v4
            .chain(special)
            .chain(proxies)
            .flat_map(|probe| list.entries.overlapping(probe, Target::MIN))
            .map(|(target, _)| target);
        let suspects = touching.chain(v6_entries.filter(|target| target.is_very_wide()));
        suspects
            .filter(|&target| {
                list.live(target, 0).is_some() && self.holds_back(source, target).is_some()
            })
            .sorted()
            .dedup()
            .collect()
    }
}
