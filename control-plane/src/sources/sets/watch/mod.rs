//! Follows one set: probes it, scans it when it changes, and records what was added, removed or lost.

mod look_up;
mod probe;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use parking_lot::Mutex;
use sidegate_shared::{problems::Problem, table::Table, target_map::join};
use tokio::{sync::mpsc, task::block_in_place};

use self::look_up::LookUps;
use super::{
    Context, Findings, Release,
    budget::{Budget, Work},
    problem_topic,
    removals::Removals,
    scan::{PAGE, Scan},
};
use crate::{
    config::SetConfig,
    engine::Turn,
    ledger::{List, Record, SetNote, Source},
    redis::{
        eviction,
        pushes::{Mode, Pushes, Subscription},
    },
};

/// While pushes tell of changes and there are none, the sets take turns to be probed this often.
const IDLE_PROBE_EVERY: Duration = Duration::from_secs(2);
/// Probes stay frequent for this long after a change, since a push can be sooner than a replica.
const WATCHFUL_MS: u64 = 3000;
const PROBE_EVERY: Duration = Duration::from_millis(100);
/// A stream of pushes does not make probes more frequent than this.
const PROBE_GAP: Duration = Duration::from_millis(10);

pub struct Watcher {
    context: Context,
    set: SetConfig,
    marker_key: String,
    pushes: Arc<Pushes>,
    subscription: Arc<Subscription>,
    budget: Budget,
    pub findings: Arc<Mutex<Findings>>,
    note: SetNote,
    removals: Removals,
    origin: Instant,
    last_now: AtomicU64,
    /// The note as this watcher last saw it stored.
    stored: Option<SetNote>,
    last_scan: Instant,
    last_probe: Instant,
    /// The oldest marker that the primary has and reads did not show, and since when.
    unseen_marker: Option<(u64, u64)>,
    look_ups: LookUps,
    marker_problem: Problem,
    /// Redis's count of evicted keys when it was last asked. `None` until the first scan.
    evictions: Option<u64>,
}

impl Watcher {
    pub fn new(
        context: &Context,
        set: SetConfig,
        pushes: Arc<Pushes>,
        subscription: Arc<Subscription>,
        budget: Budget,
    ) -> Self {
        let stored = SetNote::stored(&context.engine.view().notes, &set.key);
        let note = stored.clone().unwrap_or_default();
        let origin = Instant::now();
        Self {
            marker_key: context.link.marker_key(&set.key),
            look_ups: LookUps::new(
                context.stats.seen.inbox(),
                context.problems.guard(format!("look-ups in {}", set.key)),
            ),
            marker_problem: context.problems.guard(format!("redis marker of {}", set.key)),
            last_probe: origin,
            unseen_marker: None,
            removals: Removals::new(set.tag_key.is_some(), note.tag),
            findings: Arc::default(),
            last_scan: origin,
            evictions: None,
            last_now: AtomicU64::new(0),
            stored,
            context: context.clone(),
            set,
            pushes,
            subscription,
            budget,
            note,
            origin,
        }
    }

    pub async fn run(mut self, mut releases: mpsc::Receiver<Release>) {
        let problem = self.context.problems.guard(problem_topic(&self.set.key));
        let mut release = None;
        loop {
            let outcome = self.round(&mut release).await;
            let state = match self.stored {
                Some(_) => "cannot be read, so its last members stay banned",
                None => "has never been read",
            };
            let summary = format!("the set {:?} {state}", self.set.key);
            if problem.track(&summary, outcome).is_none() {
                // What was not seen may have been anything.
                self.removals.disturbed(self.now());
            }
            tokio::time::sleep_until((self.last_probe + PROBE_GAP).into()).await;
            tokio::select! {
                () = tokio::time::sleep(PROBE_EVERY - PROBE_GAP) => {}
                () = self.subscription.wake.notified() => {}
                Some(order) = releases.recv(), if release.is_none() => release = Some(order),
            }
        }
    }

    /// Never the same twice, so that a change is always either before a scan's start or after it.
    fn now(&self) -> u64 {
        let now = (self.origin.elapsed().as_millis() as u64).max(self.last_now.load(Relaxed) + 1);
        self.last_now.store(now, Relaxed);
        now
    }

    fn known(&self) -> List {
        self.context.engine.view().list(&self.source())
    }

    fn source(&self) -> Source {
        Source::Set(self.set.key.clone())
    }

    async fn round(&mut self, release: &mut Option<Release>) -> Result<()> {
        release.take_if(|order| order.done.is_closed());
        let stored = SetNote::stored(&self.context.engine.view().notes, &self.set.key);
        if stored != self.stored {
            // Another control plane has brought back members that Redis had lost.
            self.note = stored.clone().unwrap_or_default();
            self.stored = stored;
            self.removals.disturbed(self.now());
        }
        self.look_ups.gather();
        if self.wants_probe() || release.is_some() {
            self.probe().await?;
        }
        self.look_up_clients().await;
        if let Some(order) = release.take() {
            self.scan().await?;
            self.scan().await?;
            let outcome = self.release(&order).await;
            let _ = order.done.send(outcome);
            return Ok(());
        }
        if self.wants_scan() {
            self.scan().await?;
        }
        self.settle().await;
        Ok(())
    }

    fn wants_probe(&self) -> bool {
        let now = self.now();
        self.pushes.mode() == Mode::Polling
            || self.subscription.was_written()
            || self.subscription.doubtful.load(Relaxed)
            || self.removals.still_scans == 0
            || now < self.removals.changed + WATCHFUL_MS
            || (self.removals.has_due(now)
                && self.note.hold.is_none_or(|lost| self.removals.missing.len() * 2 <= lost))
            || self.last_probe.elapsed() >= IDLE_PROBE_EVERY * self.budget.sets()
    }

    fn wants_scan(&self) -> bool {
        let cost = self.budget.scan_cost();
        if self.removals.still_scans == 0 {
            // Scans that can wait leave this credit unused, so a change after a quiet spell is read at once.
            return self.budget.allows(Work::Scan, cost);
        }
        let unconfirmed = self.removals.still_scans < 2 && !self.removals.missing.is_empty();
        // With pushes, routine scans average at most one call a second.
        let pages = self.removals.count.unwrap_or(0) / PAGE;
        let seconds = if self.pushes.mode() == Mode::Polling { 1 } else { pages.max(60) };
        let gap = Duration::from_secs(seconds as u64).max(self.budget.price(Work::Scan, cost) * 2);
        (unconfirmed || self.last_scan.elapsed() >= gap || self.subscription.doubtful.load(Relaxed))
            && self.budget.allows(Work::Scan, Duration::ZERO)
    }

    async fn scan(&mut self) -> Result<()> {
        self.subscription.doubtful.store(false, Relaxed);
        let first_read = self.stored.is_none();
        let earlier_evictions = match self.evictions {
            None => eviction::ask(&self.context.link).await.map(|eviction| eviction.count),
            Some(_) => None,
        };
        let mut scan = Scan::start(self.context.link.clone(), self.set.key.clone(), self.now());
        let mut known = self.known();
        let mut recorded = None::<Instant>;
        loop {
            let done = scan.step(&known, &mut self.budget).await?;
            // A lone addition applies at once, and a flood of them a few times a second.
            let due = !first_read
                && recorded.is_none_or(|recorded| recorded.elapsed() >= PROBE_EVERY * 2);
            if (scan.additions.inserted() > 0 && (done || due)) || (done && self.note.marker == 0) {
                let additions = block_in_place(|| std::mem::take(&mut scan.additions).into_table());
                self.mark().await;
                self.record(&additions, false).await;
                known = self.known();
                recorded = Some(Instant::now());
            }
            let gap = if self.subscription.was_written() { PROBE_GAP } else { PROBE_EVERY };
            if done || self.last_probe.elapsed() >= gap {
                self.look_ups.gather();
                self.probe().await?;
                for (target, ()) in self.look_up_clients().await.iter() {
                    scan.count_as_seen(target);
                }
                known = self.known();
            }
            if done {
                break;
            }
        }
        let started = scan.started_ms;
        let added = scan.added;
        let now = self.now();
        self.last_scan = Instant::now();
        let missing_before = self.removals.missing.len();
        block_in_place(|| {
            let (seen, spellings) = scan.finish();
            let pairs = join(known.live_targets(0).map(|target| (target, ())), seen.iter());
            self.removals.scanned(
                started,
                now,
                pairs.filter(|(_, _, seen)| seen.is_none()).map(|(target, ..)| target),
                added,
            );
            let mut findings = self.findings.lock();
            findings.missing = self.removals.missing.clone();
            findings.spellings = Arc::new(spellings.or_forms_of(&findings.spellings));
        });
        if self.removals.missing.len() > missing_before {
            self.check_eviction().await;
        }
        // Evictions from before this watcher began have been ruled out or held against the set by now.
        self.evictions.get_or_insert(earlier_evictions.unwrap_or(0));
        Ok(())
    }

    /// Applies the removals that are due, and ends a hold once the owner has written the set again.
    async fn settle(&mut self) {
        let now = self.now();
        if self.removals.has_due(now) {
            // Redis may not have answered when the members went missing.
            self.check_eviction().await;
        }
        if self.note.hold.is_none() && self.removals.is_emptied_unannounced(now) {
            self.check_silence().await;
        }
        let removals = &mut self.removals;
        if let Some(lost) = self.note.hold {
            // Half of what was lost must be back, since an owner that only adds one more member has rewritten nothing.
            let lost = lost.max(removals.missing.len());
            let rewritten = removals.still_scans > 0
                && removals.missing.len() * 2 <= lost
                && removals.missing.values().all(|&since| removals.is_due(since, now));
            self.note.hold = (!rewritten).then_some(lost);
        }
        let due = match self.note.hold {
            None => removals.take(|removals, since| removals.is_due(since, now)),
            Some(_) => Table::default(),
        };
        if removals.missing.is_empty() && removals.still_scans > 0 {
            self.note.tag = removals.tag;
        }
        // Until the first scan there is no note, and the set counts as unread.
        if self.stored.is_some() {
            let due = self.without_members(due).await;
            self.record(&due, true).await;
        }
        self.findings.lock().missing = self.removals.missing.clone();
    }

    /// An operator's decision, so it happens only if it can be stored.
    async fn release(&mut self, order: &Release) -> Result<usize> {
        let missing =
            self.removals.missing.iter().filter(|&(_, &since)| self.removals.is_confirmed(since));
        let lifted = Table::from_sorted(missing.map(|(target, _)| (target, ())));
        let note = SetNote { hold: None, ..self.note.clone() };
        let mut turn = self.context.engine.turn_for(lifted.len()).await;
        self.stage(&mut turn, &lifted, true, &note);
        turn.audit(&order.author, "ban release", self.set.key.clone(), &order.reason);
        turn.commit().await?;
        self.removals.take(Removals::is_confirmed);
        self.findings.lock().missing = self.removals.missing.clone();
        self.note = note.clone();
        self.stored = Some(note);
        Ok(lifted.len())
    }

    async fn add(&mut self, members: &Table<()>) {
        if !members.is_empty() {
            self.mark().await;
            self.record(members, false).await;
        }
    }

    /// Stores changed members and the note together, if either is new.
    async fn record(&mut self, targets: &Table<()>, removed: bool) {
        if targets.is_empty() && self.stored.as_ref() == Some(&self.note) {
            return;
        }
        let mut turn = self.context.engine.turn_for(targets.len()).await;
        if SetNote::stored(&turn.view.notes, &self.set.key) != self.stored {
            return;
        }
        self.stage(&mut turn, targets, removed, &self.note);
        turn.observe().await;
        self.stored = Some(self.note.clone());
    }

    fn stage(&self, turn: &mut Turn, targets: &Table<()>, removed: bool, note: &SetNote) {
        let record = Record { removed, ..Record::plain(turn.stamp) };
        let list = turn.compute(|| List::of(targets.iter().map(|(target, ())| target), record));
        turn.change.lists.insert(self.source(), list);
        note.store(&mut turn.change.notes, &self.set.key, turn.stamp);
    }
}
