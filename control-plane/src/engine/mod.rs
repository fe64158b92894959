//! The one writer. It stores all changes that are waiting with one commit, and publishes them as one version.
//!
//! A change is made in a turn. Short turns run side by side. Long ones, such as an import or a reload,
//! run one at a time, and do their work beside the writer, so that they hold up no short one.

pub mod departures;
mod draft;
mod held_back;
mod long;
mod queue;
mod reconcile;
mod state;
mod steps;
mod turn;
pub mod upkeep;
mod view;

use std::sync::Arc;

use anyhow::{Result, anyhow};
use sidegate_proto::Version;
use sidegate_shared::problems::Problems;
use tokio::sync::{Mutex, Notify, oneshot, watch};

use self::{
    draft::Touched,
    long::Work,
    queue::{Place, Queue},
    state::State,
};
pub use self::{
    queue::{Busy, FEW, Reservation, Scope},
    steps::Transfer,
    turn::Turn,
    view::View,
};
use crate::{
    config::Config,
    ledger::{Audit, Ledger, Stamp, stamp_after},
    store::{embedded::Embedded, journal::Journal},
};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// What cannot be stored does not happen.
    Decision,
    /// Seen elsewhere, such as a set's members: in force at once, and stored as soon as possible.
    Fact,
}

/// A short turn's change, waiting for the next commit.
struct Waiting {
    change: Ledger,
    kind: Kind,
    done: oneshot::Sender<Result<Arc<View>>>,
    _place: Place,
}

pub struct Engine {
    state: Mutex<State>,
    view: watch::Receiver<Arc<View>>,
    /// The last that was given out. No turn starts while it is locked.
    stamp: Arc<Mutex<Stamp>>,
    queue: Queue,
    waiting: parking_lot::Mutex<Vec<Waiting>>,
    wake: Notify,
}

impl Engine {
    pub fn new(config: Config, local: Embedded, ledger: Ledger, problems: &Arc<Problems>) -> Self {
        let first = View::default().draft(&ledger, Arc::new(config), Touched::All).view;
        let (publisher, view) = watch::channel(Arc::new(first));
        let stamp = Arc::<Mutex<Stamp>>::default();
        Self {
            state: Mutex::new(State::new(ledger, local, publisher, stamp.clone(), problems)),
            view,
            stamp,
            queue: Queue::default(),
            waiting: parking_lot::Mutex::default(),
            wake: Notify::new(),
        }
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    pub fn views(&self) -> watch::Receiver<Arc<View>> {
        self.view.clone()
    }

    /// For a part of the control plane that makes one change at a time, to at most `FEW` targets.
    pub async fn turn(self: &Arc<Self>) -> Turn {
        self.start_turn(self.queue.short_place().await).await
    }

    /// For a change of any size, and for one that empties a list.
    pub async fn long_turn(self: &Arc<Self>) -> Turn {
        self.start_turn(self.queue.long_place().await).await
    }

    pub async fn turn_for(self: &Arc<Self>, targets: usize) -> Turn {
        if targets <= FEW { self.turn().await } else { self.long_turn().await }
    }

    /// For a call with this token. A caller that hangs up leaves the queue.
    pub async fn caller_turn(self: &Arc<Self>, token: &str, scope: Scope) -> Result<Turn, Busy> {
        Ok(self.start_turn(self.queue.caller_place(token, scope).await?).await)
    }

    async fn start_turn(self: &Arc<Self>, place: Place) -> Turn {
        // A long turn sees every change that has an earlier stamp.
        let _alone = if place.is_long { Some(self.queue.pause_short_turns().await) } else { None };
        let mut stamp = self.stamp.lock().await;
        let view = self.view();
        *stamp = stamp_after(view.clock.max(*stamp));
        Turn { engine: self.clone(), place, view, stamp: *stamp, change: Ledger::default() }
    }

    /// Once this is first polled, the change is made even if the caller goes away.
    async fn submit(
        self: Arc<Self>,
        change: Ledger,
        kind: Kind,
        place: Place,
    ) -> Result<Arc<View>> {
        if change.is_empty() {
            return Ok(self.view());
        }
        if place.is_long {
            return self.run_long(Work::Change(change, kind), place).await;
        }
        let (done, outcome) = oneshot::channel();
        self.waiting.lock().push(Waiting { change, kind, done, _place: place });
        self.wake.notify_one();
        outcome.await.map_err(|_| anyhow!("the control plane is stopping"))?
    }

    /// Commits the changes of short turns, for as long as the control plane runs.
    pub async fn write(self: Arc<Self>) {
        loop {
            self.wake.notified().await;
            let mut state = self.state.lock().await;
            let batch = std::mem::take(&mut *self.waiting.lock());
            let (facts, decisions): (Vec<_>, Vec<_>) =
                batch.into_iter().partition(|waiting| waiting.kind == Kind::Fact);
            for (kind, group) in [(Kind::Fact, facts), (Kind::Decision, decisions)] {
                if group.is_empty() {
                    continue;
                }
                let mut change = Ledger::default();
                for waiting in &group {
                    change.merge(&waiting.change);
                }
                let outcome = state.commit(&change, kind).await.map(|()| self.view());
                for waiting in group {
                    let outcome = outcome.as_ref().cloned().map_err(|error| anyhow!("{error:#}"));
                    let _ = waiting.done.send(outcome);
                }
            }
        }
    }

    pub async fn reconfigure(self: &Arc<Self>, config: Config) {
        let place = self.queue.long_place().await;
        let is_new = config.digest != self.view().config.digest;
        let _ = self.clone().run_long(Work::Reconfigure(Arc::new(config)), place).await;
        if is_new {
            tracing::info!("config reloaded");
            let mut turn = self.turn().await;
            if turn.view.version.is_some() {
                turn.audit("config file", "config reload", String::new(), "");
                turn.observe().await;
            }
        }
    }

    /// `None` leaves the embedded store as the only one.
    pub async fn set_journal(&self, journal: Option<Journal>) {
        let _place = self.queue.long_place().await;
        self.state.lock().await.set_journal(journal);
    }

    /// Takes in what others wrote to Redis, and writes back what Redis lacks.
    pub async fn catch_up(&self) -> Result<()> {
        self.state.lock().await.catch_up().await
    }

    /// `None` stops the publishing of versions.
    pub async fn set_version(&self, version: Option<Version>) {
        self.state.lock().await.set_version(version);
    }

    /// From `newest` backwards.
    pub async fn audit(&self, newest: Stamp, count: usize) -> Vec<(Stamp, Audit)> {
        let state = self.state.lock().await;
        let trail = state.ledger.audit.range(..=newest).rev();
        trail.take(count).map(|(&stamp, entry)| (stamp, entry.clone())).collect()
    }
}
