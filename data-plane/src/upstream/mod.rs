//! The servers behind the sidecar: finding them, choosing one, connecting, and watching their health.

pub mod balance;
pub mod canary;
pub mod checks;
pub mod connections;
pub mod dial;
pub mod directory;
pub mod link;
pub mod names;
pub mod private;
pub mod server;
