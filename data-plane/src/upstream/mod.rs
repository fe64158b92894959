//! The servers behind the sidecar: finding them, choosing one, connecting, and watching their health.

pub mod balance;
pub mod checks;
pub mod connections;
pub mod dial;
pub mod directory;
pub mod http1;
pub mod private;
pub mod server;
