//! The `sidegate.v1` gRPC API, and the way to connect to it.

use std::{fmt, time::Duration};

pub mod connect;

tonic::include_proto!("sidegate.v1");

/// The encoded file descriptors, for server reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// How often each end of the stream speaks when it has nothing to say.
pub const HEARTBEAT: Duration = Duration::from_secs(1);

/// How long each end of the stream bears silence.
pub const SILENCE: Duration = Duration::from_secs(4);

impl Version {
    /// Whether only their sequences can differ.
    pub fn has_epoch_of(&self, other: &Self) -> bool {
        self.store == other.store && self.epoch == other.epoch
    }

    /// Whether this version holds everything that `other` does.
    pub fn includes(&self, other: &Self) -> bool {
        self.store == other.store && (self.epoch, self.sequence) >= (other.epoch, other.sequence)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}.{}", self.store, self.epoch, self.sequence)
    }
}
