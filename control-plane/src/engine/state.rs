//! Keeps the ledger in memory, its local copy and the journal in Redis in step.

use std::sync::Arc;

use anyhow::Result;
use sidegate_proto::Version;
use sidegate_shared::problems::{Problem, Problems};
use tokio::{
    sync::{Mutex, watch},
    task::block_in_place,
};

use super::{Kind, View, draft::Touched, steps::Step};
use crate::{
    ledger::{Ledger, Stamp, codec},
    store::{
        embedded::Embedded,
        journal::{Journal, Read, Stale, Write},
    },
};

/// How often a write to Redis is tried, while others keep writing in between.
pub const ATTEMPTS: usize = 3;

pub(super) struct State {
    pub ledger: Ledger,
    pub local: Embedded,
    /// The local copy missed a change, and needs writing anew.
    pub local_behind: bool,
    pub journal: Option<Journal>,
    /// What the ledger has and Redis lacks.
    pub owed: Ledger,
    /// While a long turn works on a copy of the ledger, the short changes since. Any other change sets it to `None`.
    pub since_copy: Option<Ledger>,
    view: watch::Sender<Arc<View>>,
    stamp: Arc<Mutex<Stamp>>,
    local_problem: Problem,
    owed_problem: Problem,
}

impl State {
    pub fn new(
        ledger: Ledger,
        local: Embedded,
        view: watch::Sender<Arc<View>>,
        stamp: Arc<Mutex<Stamp>>,
        problems: &Arc<Problems>,
    ) -> Self {
        Self {
            ledger,
            local,
            local_behind: false,
            journal: None,
            owed: Ledger::default(),
            since_copy: None,
            view,
            stamp,
            local_problem: problems.guard("local store"),
            owed_problem: problems.guard("redis write"),
        }
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    /// The one point that every change passes, once it is in the ledger.
    pub fn publish(&mut self, view: View, steps: impl IntoIterator<Item = Step>) {
        let next = view.following(&self.view(), steps);
        self.view.send_replace(Arc::new(next));
    }

    pub fn recheck(&mut self, touched: Touched<'_>) {
        let view = self.view();
        let draft = view.draft(&self.ledger, view.config.clone(), touched);
        self.publish(draft.view, [draft.step]);
    }

    pub fn set_version(&mut self, version: Option<Version>) {
        self.view.send_replace(Arc::new(self.view().with_version(version)));
    }

    pub fn set_journal(&mut self, journal: Option<Journal>) {
        self.journal = journal;
        self.owed = Ledger::default();
        self.owed_problem.set(None);
    }

    /// Merges and publishes a change, and returns the part that was news.
    fn merge(&mut self, change: &Ledger) -> Ledger {
        let news = self.ledger.merge(change);
        if !news.is_empty() {
            self.recheck(Touched::By(&news));
        }
        if let Some(since) = &mut self.since_copy {
            since.merge(&news.without_audit());
        }
        news
    }

    /// Merges a change that is in force whether or not the local copy takes it.
    pub fn adopt(&mut self, change: &Ledger) {
        let news = self.merge(change);
        if !news.is_empty() {
            let outcome = self.local.append(&codec::encode(&news), None);
            self.note_local(outcome);
        }
    }

    pub fn note_local(&mut self, outcome: Result<()>) {
        self.local_behind |= outcome.is_err();
        if outcome.is_err() || !self.local_behind {
            self.local_problem.track("the local copy is behind", outcome);
        }
    }

    /// For a decision that has only the embedded store. If it fails, the copy is not behind, since it did not happen.
    pub fn note_decision(&mut self, outcome: Result<()>) -> Result<()> {
        if !self.local_behind {
            self.local_problem.track("the last change was refused", outcome.as_ref());
        }
        outcome
    }

    /// Fails only for a decision.
    pub async fn commit(&mut self, change: &Ledger, kind: Kind) -> Result<()> {
        if kind == Kind::Fact {
            block_in_place(|| self.adopt(change));
            self.owe(change).await;
        } else if self.journal.is_some() {
            self.write_to_redis(&codec::encode(change)).await?;
            block_in_place(|| self.adopt(change));
        } else {
            block_in_place(|| {
                let outcome = self.local.append(&codec::encode(change), None);
                self.note_decision(outcome)?;
                anyhow::Ok(self.merge(change))
            })?;
        }
        Ok(())
    }

    async fn write_to_redis(&mut self, pieces: &[Vec<u8>]) -> Result<()> {
        for _ in 0..ATTEMPTS {
            let Some(journal) = &mut self.journal else { break };
            match journal.write(pieces, Write::Change).await {
                Err(error) if error.is::<Stale>() => self.catch_up().await?,
                outcome => return outcome,
            }
        }
        Err(Stale.into())
    }

    pub async fn catch_up(&mut self) -> Result<()> {
        let Some(journal) = &mut self.journal else { return Ok(()) };
        match journal.read().await? {
            Read::More(change) if change.is_empty() => {}
            Read::More(change) => {
                self.since_copy = None;
                block_in_place(|| self.adopt(&change));
            }
            Read::Whole(stored) => {
                self.since_copy = None;
                // No turn starts from a state that this is about to correct.
                let stamp = self.stamp.clone();
                block_in_place(|| self.reconcile(stored, &mut stamp.blocking_lock()));
            }
        }
        self.repay().await;
        Ok(())
    }

    /// For a change that is in the ledger, and not in Redis.
    pub async fn owe(&mut self, change: &Ledger) {
        if self.journal.is_some() {
            block_in_place(|| self.owed.merge(change));
            self.repay().await;
        }
    }

    async fn repay(&mut self) {
        let Some(journal) = self.journal.as_mut().filter(|_| !self.owed.is_empty()) else { return };
        let pieces = block_in_place(|| codec::encode(&self.owed));
        let outcome = journal.write(&pieces, Write::Repair).await;
        if outcome.as_ref().is_err_and(|error| error.is::<Stale>()) {
            return;
        }
        if self.owed_problem.track("some changes are only in the local copy", outcome).is_some() {
            self.owed = Ledger::default();
        }
    }
}
