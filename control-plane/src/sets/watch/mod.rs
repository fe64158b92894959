//! Follows one set: probes it, scans it when it changes, and records what was added, removed or lost.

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
use sidegate_shared::{table::Table, target_map::join};
use tokio::{sync::mpsc, task::block_in_place};

use super::{
    Findings, Release, SetNote, problem_topic,
    removals::Removals,
    scan::{Budget, Scan},
};
use crate::{
    Plane,
    config::SetConfig,
    engine::Turn,
    ledger::{List, Record, Source, Topic},
    redis::{
        eviction,
        link::Link,
        pushes::{Bell, Mode, Pushes},
    },
};

const PROBE_EVERY: Duration = Duration::from_millis(100);
/// A stream of pushes does not make probes more frequent than this.
const PROBE_GAP: Duration = Duration::from_millis(10);

pub struct Watcher {
    plane: Arc<Plane>,
    link: Arc<Link>,
    set: SetConfig,
    marker_key: String,
    pushes: Arc<Pushes>,
    bell: Arc<Bell>,
    budget: Budget,
    pub findings: Arc<Mutex<Findings>>,
    note: SetNote,
    removals: Removals,
    origin: Instant,
    last_now: AtomicU64,
    /// The note as this watcher last saw it stored.
    stored: Option<SetNote>,
    last_scan: Instant,
    /// Redis's count of evicted keys when it was last asked. `None` until the first scan.
    evictions: Option<u64>,
}

impl Watcher {
    pub fn new(
        plane: Arc<Plane>,
        link: Arc<Link>,
        set: SetConfig,
        pushes: Arc<Pushes>,
        bell: Arc<Bell>,
        budget: Budget,
    ) -> Self {
        let stored = SetNote::stored(&plane.engine.view().notes, &set.key);
        let note = stored.clone().unwrap_or_default();
        let origin = Instant::now();
        Self {
            marker_key: link.marker_key(&set.key),
            removals: Removals::new(set.tag_key.is_some(), note.tag),
            findings: Arc::default(),
            last_scan: origin,
            evictions: None,
            last_now: AtomicU64::new(0),
            stored,
            plane,
            link,
            set,
            pushes,
            bell,
            budget,
            note,
            origin,
        }
    }

    pub async fn run(mut self, mut releases: mpsc::Receiver<Release>) {
        let mut release = None;
        loop {
            let outcome = self.round(&mut release).await;
            let state = match self.stored {
                Some(_) => "cannot be read, so its last members stay banned",
                None => "has never been read",
            };
            let summary = format!("the set {:?} {state}", self.set.key);
            if self.plane.problems.track(&problem_topic(&self.set.key), &summary, outcome).is_none()
            {
                // What was not seen may have been anything.
                self.removals.disturbed(self.now());
            }
            tokio::time::sleep(PROBE_GAP).await;
            tokio::select! {
                () = tokio::time::sleep(PROBE_EVERY - PROBE_GAP) => {}
                () = self.bell.rung.notified() => {}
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
        self.plane.engine.view().lists.get(&self.source()).cloned().unwrap_or_default()
    }

    fn source(&self) -> Source {
        Source::Set(self.set.key.clone())
    }

    async fn round(&mut self, release: &mut Option<Release>) -> Result<()> {
        release.take_if(|order| order.done.is_closed());
        let stored = SetNote::stored(&self.plane.engine.view().notes, &self.set.key);
        if stored != self.stored {
            // Another control plane has brought back members that Redis had lost.
            (self.note, self.stored) = (stored.clone().unwrap_or_default(), stored);
            self.removals.disturbed(self.now());
        }
        self.probe().await?;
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

    fn wants_scan(&self) -> bool {
        let (ended, cost) = (self.last_scan, self.budget.last_cost());
        if self.removals.still_scans == 0 {
            // Scans that can wait leave this credit unused, so a change after a quiet spell is read at once.
            return self.budget.allows(cost);
        }
        let unconfirmed = self.removals.still_scans < 2 && !self.removals.missing.is_empty();
        let least_gap =
            Duration::from_secs(if self.pushes.mode() == Mode::Polling { 1 } else { 60 });
        let routine = ended.elapsed() >= least_gap.max(self.budget.price(cost) * 2);
        (unconfirmed || routine || self.bell.doubtful.load(Relaxed))
            && self.budget.allows(Duration::ZERO)
    }

    async fn scan(&mut self) -> Result<()> {
        self.bell.doubtful.store(false, Relaxed);
        let first_read = self.stored.is_none();
        let earlier_evictions = match self.evictions {
            None => eviction::ask(&self.link).await.map(|eviction| eviction.count),
            Some(_) => None,
        };
        let mut scan = Scan::start(self.link.clone(), self.set.key.clone(), self.now());
        let (mut known, mut probed, mut recorded) = (self.known(), Instant::now(), None::<Instant>);
        loop {
            let done = scan.step(&known, &mut self.budget).await?;
            // A lone addition applies at once, and a flood of them a few times a second.
            let due = !first_read
                && recorded.is_none_or(|recorded| recorded.elapsed() >= PROBE_EVERY * 2);
            if (scan.additions.inserted() > 0 && (done || due)) || (done && self.note.marker == 0) {
                let additions = block_in_place(|| std::mem::take(&mut scan.additions).into_table());
                self.mark().await;
                self.record(&additions, false).await;
                (known, recorded) = (self.known(), Some(Instant::now()));
            }
            if done || probed.elapsed() >= PROBE_EVERY {
                self.probe().await?;
                probed = Instant::now();
            }
            if done {
                break;
            }
        }
        let (started, added, now) = (scan.started_ms, scan.added, self.now());
        self.last_scan = Instant::now();
        let missing_before = self.removals.missing.len();
        block_in_place(|| {
            let (seen, oddities) = scan.finish();
            let pairs = join(known.live_targets(0).map(|target| (target, ())), seen.iter());
            self.removals.scanned(
                started,
                now,
                pairs.filter(|(_, _, seen)| seen.is_none()).map(|(target, ..)| target),
                added,
            );
            let mut findings = self.findings.lock();
            (findings.missing, findings.oddities) =
                (self.removals.missing.clone(), Arc::new(oddities));
        });
        if self.removals.missing.len() > missing_before {
            self.check_eviction(&known).await;
        }
        // Evictions from before this watcher began have been ruled out or held against the set by now.
        self.evictions.get_or_insert(earlier_evictions.unwrap_or(0));
        Ok(())
    }

    /// Applies the removals that are due, and ends a hold once the owner has written the set again.
    async fn settle(&mut self) {
        let now = self.now();
        if self.note.hold.is_none() && self.removals.is_emptied_unannounced(now) {
            self.check_silence().await;
        }
        let removals = &mut self.removals;
        if let Some(lost) = self.note.hold {
            // Half of what was lost must be back, since an owner that only adds one more member has rewritten nothing.
            let lost = lost.max(removals.missing.len());
            let rewritten = removals.still_scans > 0
                && removals.missing.len() * 2 <= lost
                && removals.missing.values().all(|absence| removals.is_due(absence, now));
            self.note.hold = (!rewritten).then_some(lost);
        }
        let due = match self.note.hold {
            None => removals.take(|removals, absence| removals.is_due(absence, now)),
            Some(_) => Table::default(),
        };
        if removals.missing.is_empty() && removals.still_scans > 0 {
            self.note.tag = removals.tag;
        }
        // Until the first scan there is no note, and the set counts as unread.
        if self.stored.is_some() {
            self.record(&due, true).await;
        }
    }

    /// An operator's decision, so it happens only if it can be stored.
    async fn release(&mut self, order: &Release) -> Result<usize> {
        let missing = self.removals.missing.iter().filter(|(_, absence)| absence.confirmed);
        let (lifted, note) = (
            Table::from_sorted(missing.map(|(target, _)| (target, ()))),
            SetNote { hold: None, ..self.note.clone() },
        );
        let mut turn = self.plane.engine.turn().await;
        self.stage(&mut turn, &lifted, true, &note);
        turn.audit(&order.author, "ban release", self.set.key.clone(), &order.reason);
        turn.commit().await?;
        self.removals.take(|_, absence| absence.confirmed);
        self.findings.lock().missing = self.removals.missing.clone();
        (self.note, self.stored) = (note.clone(), Some(note));
        Ok(lifted.len())
    }

    /// Stores changed members and the note together, if either is new.
    async fn record(&mut self, targets: &Table<()>, removed: bool) {
        if targets.is_empty() && self.stored.as_ref() == Some(&self.note) {
            return;
        }
        let mut turn = self.plane.engine.turn().await;
        if SetNote::stored(&turn.ledger().notes, &self.set.key) != self.stored {
            return;
        }
        self.stage(&mut turn, targets, removed, &self.note);
        turn.observe().await;
        self.findings.lock().missing = self.removals.missing.clone();
        if self.stored.replace(self.note.clone()).is_none() {
            self.plane.chores.notify_one();
        }
    }

    fn stage(&self, turn: &mut Turn<'_>, targets: &Table<()>, removed: bool, note: &SetNote) {
        let record = Record { removed, ..Record::plain(turn.stamp) };
        turn.change.lists.insert(
            self.source(),
            block_in_place(|| List::of(targets.iter().map(|(target, ())| target), record)),
        );
        turn.change.notes.set(
            Topic::Set,
            &self.set.key,
            turn.stamp,
            serde_json::to_string(note).ok(),
        );
    }
}
