//! Keeps the ledger in memory, its local copy and the journal in Redis in step.

use std::sync::Arc;

use anyhow::Result;
use sidegate_proto::Version;
use sidegate_shared::{pardon::Pardoned, problems::Problems, time::now_ms};
use tokio::{sync::watch, task::block_in_place};

use super::{
    departures,
    view::{Touched, View},
};
use crate::{
    config::Config,
    ledger::{Ledger, List, RETENTION_MS, Record, Source, Topic},
    sets::SetNote,
    store::{
        embedded::Embedded,
        journal::{Journal, Read, Stale, Write},
    },
};

/// Called before the view in which the bans are lifted is published.
pub type OnPardon = Box<dyn Fn(&Pardoned) + Send + Sync>;

pub(super) struct State {
    pub ledger: Ledger,
    local: Embedded,
    /// The local copy missed a change, and needs writing anew.
    local_behind: bool,
    pub journal: Option<Journal>,
    /// What the ledger has and Redis lacks.
    owed: Ledger,
    view: watch::Sender<Arc<View>>,
    problems: Arc<Problems>,
    on_pardon: OnPardon,
}

impl State {
    pub fn new(
        ledger: Ledger,
        local: Embedded,
        view: watch::Sender<Arc<View>>,
        problems: Arc<Problems>,
        on_pardon: OnPardon,
    ) -> Self {
        Self {
            ledger,
            local,
            local_behind: false,
            journal: None,
            owed: Ledger::default(),
            view,
            problems,
            on_pardon,
        }
    }

    pub fn publish(&mut self, config: Option<Config>, touched: Touched<'_>) {
        let view = self.view.borrow().clone();
        let config = config.map_or_else(|| view.config.clone(), Arc::new);
        let next = view.next(&self.ledger, config, touched);
        if next.config.services.values().any(|service| !service.limits.is_empty()) {
            let pardoned = Pardoned::between(&view.blacklist, &next.blacklist, now_ms());
            if !pardoned.is_empty() {
                (self.on_pardon)(&pardoned);
            }
        }
        self.view.send_replace(Arc::new(next));
    }

    pub fn set_version(&mut self, version: Option<Version>) {
        self.view.send_modify(|view| *view = Arc::new(view.with_version(version)));
    }

    /// Merges and publishes a change, and returns the part that was news.
    fn merge(&mut self, change: &Ledger) -> Ledger {
        let news = self.ledger.merge(change);
        if !news.is_empty() {
            self.publish(None, Touched::By(&news));
        }
        news
    }

    /// Merges a change that is in force whether or not the local copy takes it.
    fn adopt(&mut self, change: &Ledger) {
        block_in_place(|| {
            let news = self.merge(change);
            if !news.is_empty() {
                let outcome = self.local.append(&news);
                self.note_local(outcome);
            }
        });
    }

    fn note_local(&mut self, outcome: Result<()>) {
        self.local_behind |= outcome.is_err();
        if outcome.is_err() || !self.local_behind {
            self.problems.track("local store", "the local copy is behind", outcome);
        }
    }

    pub async fn commit(&mut self, change: &Ledger) -> Result<()> {
        if self.journal.is_none() {
            return block_in_place(|| self.local.append(change).map(|()| drop(self.merge(change))));
        }
        for retries_left in (0..3).rev() {
            let Some(journal) = &mut self.journal else { break };
            match journal.write(change, Write::Change).await {
                Err(error) if error.is::<Stale>() && retries_left > 0 => self.catch_up().await?,
                Err(error) => return Err(error),
                Ok(()) => break,
            }
        }
        self.adopt(change);
        Ok(())
    }

    pub async fn observe(&mut self, change: &Ledger) {
        self.adopt(change);
        if self.journal.is_some() {
            block_in_place(|| self.owed.merge(change));
            self.repay().await;
        }
    }

    /// Takes in what others wrote to Redis, and writes back what Redis lacks.
    pub async fn catch_up(&mut self) -> Result<()> {
        let Some(journal) = &mut self.journal else { return Ok(()) };
        match journal.read().await? {
            Read::More(change) if change.is_empty() => {}
            Read::More(change) => self.adopt(&change),
            Read::Whole(stored) => block_in_place(|| self.reconcile(stored)),
        }
        self.repay().await;
        Ok(())
    }

    fn reconcile(&mut self, mut stored: Ledger) {
        let now = now_ms();
        let same_store = self
            .ledger
            .notes
            .get(Topic::Store, "id")
            .is_some_and(|id| stored.notes.get(Topic::Accepted, id).is_some());
        if same_store
            && stored.clock() > self.ledger.clock()
            && self.ledger.clock() / 1000 + RETENTION_MS < now
        {
            // This copy may hold bans whose removals everyone else has forgotten.
            (self.ledger, self.local_behind) = (stored.clone(), true);
            self.publish(None, Touched::All);
        }
        stored.tidy(now);
        let mut incoming = stored.clone();
        if !same_store && stored.notes.get(Topic::Store, "id").is_some() {
            // That store began from a Redis that may have lost these members, so its newer copies must not void them.
            let stamp = stored.next_stamp().max(self.ledger.next_stamp());
            let mut kept = Ledger::default();
            for (source, list) in
                self.ledger.lists.iter().filter(|(_, list)| list.live_count(now) > 0)
            {
                if let Source::Set(key) = source {
                    kept.lists.insert(
                        source.clone(),
                        List::of(list.live_targets(now), Record::plain(stamp)),
                    );
                    kept.notes.set(Topic::Set, key, stamp, SetNote::on_hold(list.live_count(now)));
                }
            }
            departures::meet(&self.ledger.notes, &stored.notes, &mut kept.notes, stamp);
            incoming.merge(&kept);
        }
        self.adopt(&incoming);
        self.ledger.tidy(now);
        self.owed = stored.merge(&self.ledger);
    }

    async fn repay(&mut self) {
        if let Some(journal) = self.journal.as_mut().filter(|_| !self.owed.is_empty()) {
            let outcome = journal.write(&self.owed, Write::Repair).await;
            if !outcome.as_ref().is_err_and(|error| error.is::<Stale>())
                && self
                    .problems
                    .track("redis write", "some changes are only in the local copy", outcome)
                    .is_some()
            {
                self.owed = Ledger::default();
            }
        }
    }

    /// Drops what has expired.
    pub fn sweep(&mut self) {
        block_in_place(|| {
            self.ledger.tidy(now_ms());
            self.publish(None, Touched::Expired);
        });
    }

    /// Rewrites each journal that has grown to twice what it holds.
    pub async fn compact(&mut self, leads: bool) {
        if self.local_behind || self.local.is_overgrown() {
            self.sweep();
            self.local_behind = false;
            let outcome = block_in_place(|| self.local.rewrite(&self.ledger));
            self.note_local(outcome);
        }
        if let Some(journal) =
            self.journal.as_mut().filter(|journal| leads && journal.is_overgrown())
        {
            block_in_place(|| self.ledger.tidy(now_ms()));
            let outcome = journal.write(&self.ledger, Write::Rewrite).await;
            self.problems.track("redis rewrite", "cannot shorten the journal", outcome);
        }
    }
}
