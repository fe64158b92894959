//! How bans and policy reach the workers: from the control plane's stream, or from disk. None of it runs on a worker.

pub mod disk;
pub mod follow;
pub mod install;
pub mod saver;
