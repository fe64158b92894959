//! The right to make one change.

use std::sync::Arc;

use anyhow::Result;
use tokio::task::block_in_place;

use super::{Engine, Kind, View, queue::Place};
use crate::ledger::{Audit, Ledger, Stamp};

pub struct Turn {
    pub(super) engine: Arc<Engine>,
    pub(super) place: Place,
    /// The state that the change is made to.
    pub view: Arc<View>,
    pub stamp: Stamp,
    pub change: Ledger,
}

impl Turn {
    pub fn is_long(&self) -> bool {
        self.place.is_long
    }

    /// Runs work whose time grows with the change.
    pub fn compute<T>(&self, work: impl FnOnce() -> T) -> T {
        if self.is_long() { block_in_place(work) } else { work() }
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

    /// For decisions: what cannot be stored does not happen. Returns the first view that has the change.
    pub async fn commit(self) -> Result<Arc<View>> {
        self.engine.submit(self.change, Kind::Decision, self.place).await
    }

    /// For facts seen elsewhere, such as a set's members: in force at once, and stored as soon as possible.
    pub async fn observe(self) {
        let _ = self.engine.submit(self.change, Kind::Fact, self.place).await;
    }
}
