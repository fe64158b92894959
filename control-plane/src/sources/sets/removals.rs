//! Decides when a member that is missing from a set has really been removed.
//!
//! An owner that rewrites its set makes members vanish for a while, and a scan is
//! no snapshot. Nothing here does I/O; times are milliseconds on a monotonic clock.

use std::sync::Arc;

use sidegate_shared::{table::Table, target::Target, target_map::join};

/// Writes this soon after a change of the tag count as announced by it.
const TAG_GRACE: u64 = 250;

/// How long a set must hold still before a removal applies, and how long a member
/// must stay away from a set that never holds still.
struct Waits {
    quiet: u64,
    busy: u64,
}

const ANNOUNCED: Waits = Waits { quiet: 1_000, busy: 10_000 };
const UNANNOUNCED: Waits = Waits { quiet: 600_000, busy: 600_000 };
const NO_TAG_KEY: Waits = Waits { quiet: 5_000, busy: 60_000 };

/// The start of the first scan that did not have a member.
pub type MissingSince = u64;

#[derive(Default)]
pub struct Removals {
    has_tag_key: bool,
    pub tag: Option<u64>,
    pub count: Option<usize>,
    /// When a change was last noticed, and the latest that it can have been made.
    pub changed: u64,
    written: u64,
    tag_changed: Option<u64>,
    /// The last sign of a rewrite: the set halved or doubled, or a missing member came back.
    upheaval: u64,
    peak: usize,
    last_scan: u64,
    just_scanned: bool,
    /// The scans in a row that began after the last change.
    pub still_scans: u32,
    pub missing: Arc<Table<MissingSince>>,
}

impl Removals {
    /// `tag` is the one that was stored with the known members.
    pub fn new(has_tag_key: bool, tag: Option<u64>) -> Self {
        Self { has_tag_key, tag, ..Self::default() }
    }

    /// `written` is when a push came. That may be long ago, if the watcher was waiting for the disk.
    pub fn probed(&mut self, now: u64, tag: Option<u64>, count: usize, written: Option<u64>) {
        let first_sight = self.count.is_none() && self.tag.is_none();
        let retagged = tag != self.tag && tag.is_some() && !first_sight;
        if retagged {
            self.tag_changed = Some(now);
        }
        if tag != self.tag || Some(count) != self.count {
            self.disturbed(now);
        } else if let Some(written) = written {
            self.changed = now;
            self.written = self.written.max(written);
            self.still_scans = 0;
        }
        // A refill may have brought back what the last scan missed.
        if self.count.is_some_and(|before| count > before * 2) {
            self.upheaval = now;
        }
        self.just_scanned = false;
        if count * 2 < self.peak {
            self.upheaval = now;
            self.peak = 0;
            // A set that is emptied after its tag changed is being written again.
            self.tag_changed.take_if(|_| !retagged);
        }
        self.tag = tag;
        self.count = Some(count);
        self.peak = self.peak.max(count);
    }

    pub fn disturbed(&mut self, now: u64) {
        self.changed = now;
        self.written = now;
        self.still_scans = 0;
    }

    /// For a read that may show an old state of the set, however long it stays the same.
    pub fn read_stale(&mut self, now: u64) {
        self.changed = now;
        self.still_scans = 0;
        self.upheaval = now;
    }

    /// Takes a finished scan: the known members that it did not have, in order, and whether it had new ones.
    pub fn scanned(
        &mut self,
        started: u64,
        now: u64,
        missing: impl Iterator<Item = Target>,
        added: bool,
    ) {
        let mut returned = false;
        let mut vanished = false;
        let pairs = join(self.missing.iter(), missing.map(|target| (target, ())));
        let absences = pairs.filter_map(|(target, since, still)| {
            returned |= still.is_none();
            vanished |= since.is_none();
            still.map(|()| (target, since.copied().unwrap_or(started)))
        });
        self.missing = Arc::new(Table::from_sorted(absences));
        self.last_scan = started;
        self.just_scanned = true;
        if returned {
            self.upheaval = now;
        }
        if self.still_scans > 0 && (returned || vanished || added) {
            // A swap of one member for another, which the count does not show.
            self.disturbed(now);
        } else if started >= self.changed {
            self.still_scans += 1;
        }
    }

    fn is_announced(&self) -> bool {
        self.tag_changed.is_some_and(|tagged| tagged + TAG_GRACE >= self.written)
    }

    /// Whether a second scan did not have it either.
    pub fn is_confirmed(&self, since: MissingSince) -> bool {
        since < self.last_scan
    }

    pub fn is_due(&self, since: MissingSince, now: u64) -> bool {
        let waits = match self.has_tag_key {
            false => NO_TAG_KEY,
            true if self.is_announced() => ANNOUNCED,
            true => UNANNOUNCED,
        };
        let quiet = self.still_scans >= 2 && now >= self.changed + waits.quiet;
        let long_gone =
            self.just_scanned && self.last_scan >= since.max(self.upheaval) + waits.busy;
        quiet || long_gone
    }

    pub fn has_due(&self, now: u64) -> bool {
        self.missing.values().any(|&since| self.is_due(since, now))
    }

    /// Whether removals are due from a set that is empty, with no change of the tag to say that its owner meant it.
    pub fn is_emptied_unannounced(&self, now: u64) -> bool {
        self.count == Some(0) && !self.is_announced() && self.has_due(now)
    }

    /// Stops waiting for the members that pass the test, and returns them.
    pub fn take(&mut self, test: impl Fn(&Self, MissingSince) -> bool) -> Table<()> {
        if !self.missing.values().any(|&since| test(self, since)) {
            return Table::default();
        }
        let taken = self.missing.iter().filter(|&(_, &since)| test(self, since));
        let taken = Table::from_sorted(taken.map(|(target, _)| (target, ())));
        self.missing = Arc::new(Table::from_sorted(
            self.missing.iter().filter(|&(_, &since)| !test(self, since)),
        ));
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KNOWN: u32 = 100;

    /// Plays a set's states, one every 100 ms with a scan each, and returns when each member was first removed.
    fn removed_at(
        has_tag_key: bool,
        until: u64,
        state: impl Fn(u64) -> (u64, Vec<u32>),
    ) -> Vec<(u32, u64)> {
        let mut removals = Removals::new(has_tag_key, has_tag_key.then_some(0));
        let (mut known, mut removed) = ((0..KNOWN).collect::<Vec<_>>(), Vec::new());
        for now in (0..until).step_by(100) {
            let (tag, members) = state(now);
            removals.probed(now, has_tag_key.then_some(tag), members.len(), None);
            removals.scanned(
                now,
                now,
                known.iter().filter(|n| !members.contains(n)).map(|&n| Target::V4(n, n)),
                false,
            );
            let due = removals.take(|removals, since| removals.is_due(since, now));
            removed.extend(
                known.extract_if(.., |n| due.get(Target::V4(*n, *n)).is_some()).map(|n| (n, now)),
            );
        }
        removed
    }

    #[test]
    fn a_removal_waits_for_the_tag_or_for_quiet() {
        let without_first = |now| (u32::from(now >= 1000)..KNOWN).collect::<Vec<_>>();
        assert_eq!(
            removed_at(true, 9000, |now| (u64::from(now >= 4000), without_first(now))),
            [(0, 5000)]
        );
        assert_eq!(removed_at(true, 602_000, |now| (0, without_first(now))), [(0, 601_000)]);
        assert_eq!(removed_at(false, 9000, |now| (0, without_first(now))), [(0, 6000)]);
    }

    #[test]
    fn rewrites_at_any_pace_remove_nobody() {
        for (batch_ms, pause_ms) in
            [(10, 0), (70, 0), (300, 0), (300, 2000), (900, 100), (4000, 1000)]
        {
            let cycle = batch_ms * 10 + pause_ms;
            let state = |now: u64| {
                (
                    (now + pause_ms) / cycle,
                    (0..(now % cycle / batch_ms * 10 + 10).min(100) as u32).collect(),
                )
            };
            assert_eq!(
                removed_at(true, 120_000, |now| state(now * 7 / 5)),
                [],
                "{batch_ms} ms batches"
            );
        }
    }

    #[test]
    fn a_rewrite_that_starts_right_after_a_tag_was_seen_is_not_announced_by_it() {
        let members = |now| (0..if now < 1100 { KNOWN } else { 0 }).collect();
        assert_eq!(removed_at(true, 30_000, |now| (u64::from(now >= 1000), members(now))), []);
    }

    #[test]
    fn old_scans_decide_nothing_once_the_set_is_refilled() {
        let mut removals = Removals::new(true, Some(0));
        for now in (0..30_000).step_by(1000) {
            removals.probed(now, Some(0), 0, None);
            removals.scanned(now, now, [Target::MIN].into_iter(), false);
        }
        removals.probed(30_000, Some(1), 1, None);
        assert!(removals.take(|removals, since| removals.is_due(since, 35_000)).is_empty());
    }

    #[test]
    fn a_set_that_never_holds_still_gets_its_removals_too() {
        let busy = |now: u64| {
            (now / 100, (u32::from(now >= 1000)..KNOWN + (now / 100 % 2) as u32).collect())
        };
        assert_eq!(removed_at(true, 70_000, busy), [(0, 11_000)]);
        assert_eq!(removed_at(false, 70_000, busy), [(0, 61_000)]);
    }
}
