//! Sessions: what apps write to Redis, kept in memory for the sidecars, and moved or killed at their word.

pub mod entry;
mod lifetime;
pub mod moves;
mod running;
mod scan;
mod signing;
pub mod table;
mod tombstones;
mod tracking;
mod watch;
mod watcher;

pub use self::{
    running::{SessionRunner, SessionWatchers, gated},
    watcher::SessionWatcher,
};
