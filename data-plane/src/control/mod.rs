//! How bans and policy reach the workers: from the control plane's stream, or from disk. None of it runs on a worker.

mod ahead;
pub mod disk;
pub mod follow;
pub mod install;
mod receive;
pub mod saver;
