//! The one writer. Each change is stored, then merged, then published, one at a time.

pub mod departures;
pub mod duties;
mod held_back;
mod state;
pub mod view;

use std::{sync::Arc, time::Instant};

use anyhow::Result;
use sidegate_proto::Version;
use sidegate_shared::problems::Problems;
use tokio::{
    sync::{Mutex, MutexGuard, watch},
    task::block_in_place,
};
use tonic::Status;

use self::{
    state::{OnPardon, State},
    view::{Touched, View},
};
use crate::{
    config::Config,
    ledger::{Audit, Ledger, Stamp},
    store::embedded::Embedded,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    /// Until its lease runs out; without Redis, for good.
    Leader(Option<Instant>),
    /// Of the control plane at this URL.
    Standby(String),
    /// Knows of no leader, for this reason.
    CutOff(String),
}

impl Role {
    pub fn leads(&self) -> bool {
        matches!(self, Self::Leader(until) if until.is_none_or(|until| Instant::now() < until))
    }
}

pub struct Engine {
    state: Mutex<State>,
    view: watch::Sender<Arc<View>>,
    role: watch::Sender<Role>,
}

impl Engine {
    pub fn new(
        config: Config,
        local: Embedded,
        ledger: Ledger,
        problems: Arc<Problems>,
        on_pardon: OnPardon,
    ) -> Self {
        let view = watch::Sender::new(Arc::new(View::default().next(
            &ledger,
            Arc::new(config),
            Touched::All,
        )));
        let role = watch::Sender::new(Role::CutOff("it is starting".to_owned()));
        Self {
            state: Mutex::new(State::new(ledger, local, view.clone(), problems, on_pardon)),
            view,
            role,
        }
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    pub fn views(&self) -> watch::Receiver<Arc<View>> {
        self.view.subscribe()
    }

    pub fn role(&self) -> Role {
        self.role.borrow().clone()
    }

    pub fn roles(&self) -> watch::Receiver<Role> {
        self.role.subscribe()
    }

    /// Those who watch the role are not woken by a mere renewal.
    pub fn set_role(&self, new: Role) {
        self.role.send_if_modified(|role| {
            let changed = *role != new && !(role.leads() && new.leads());
            if let (true, Role::Standby(url)) = (changed, &new) {
                tracing::info!("standing by for {url}");
            }
            *role = new;
            changed
        });
    }

    /// The current view and its version, if this control plane is the active one.
    pub fn active(&self) -> Result<(Arc<View>, Version), Status> {
        let (view, role) = (self.view(), self.role());
        let why = match (&role, view.version.clone()) {
            (role, Some(version)) if role.leads() => return Ok((view, version)),
            (Role::Standby(url), _) => format!("it is a standby of {url}"),
            (Role::CutOff(why), _) => why.clone(),
            (role, _) if role.leads() => {
                "it has not yet read every source; `sidegate status` says which".to_owned()
            }
            _ => "it cannot renew its lease in Redis".to_owned(),
        };
        Err(Status::unavailable(format!("this control plane is not active: {why}")))
    }

    /// Waits for the writer's turn. The view cannot change until the turn is dropped.
    pub async fn turn(&self) -> Turn<'_> {
        let state = self.state.lock().await;
        Turn { stamp: state.ledger.next_stamp(), change: Ledger::default(), state }
    }

    pub async fn reconfigure(&self, config: Config) {
        let mut turn = self.turn().await;
        let changed = config.digest != self.view().config.digest;
        block_in_place(|| {
            turn.state.publish(Some(config), if changed { Touched::All } else { Touched::Expired })
        });
        if changed {
            tracing::info!("config reloaded");
            if self.active().is_ok() {
                turn.audit("config file", "config reload", String::new(), "");
                turn.observe().await;
            }
        }
    }
}

/// The right to make one change.
pub struct Turn<'a> {
    state: MutexGuard<'a, State>,
    pub stamp: Stamp,
    pub change: Ledger,
}

impl Turn<'_> {
    pub fn ledger(&self) -> &Ledger {
        &self.state.ledger
    }

    pub fn audit(&mut self, author: &str, action: &str, subject: String, reason: &str) {
        let entry = Audit {
            author: author.to_owned(),
            action: action.to_owned(),
            subject,
            reason: reason.to_owned(),
        };
        self.change.audit.insert(self.stamp, entry);
    }

    /// For decisions: what cannot be stored does not happen. Do not cancel it.
    pub async fn commit(mut self) -> Result<()> {
        self.state.commit(&self.change).await
    }

    /// For facts seen elsewhere, such as a set's members: in force at once, and stored as soon as possible.
    pub async fn observe(mut self) {
        self.state.observe(&self.change).await;
    }
}
