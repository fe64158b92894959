//! The sidecars: their streams, who is among them, and what they count together.

mod auto_bans;
mod bans;
mod debts;
mod outbox;
pub mod roster;
mod sessions;
pub mod stream;
mod usage;

use std::sync::Arc;

use self::roster::Roster;
pub use self::{outbox::Outbox, usage::Usage};
use crate::metrics::Metrics;

/// What the active control plane knows of its sidecars.
pub struct Fleet {
    pub roster: Roster,
    pub usage: Usage,
}

impl Fleet {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self { roster: Roster::default(), usage: Usage::new(metrics) }
    }
}
