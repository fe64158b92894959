//! Talking to Redis: the connection, the lease, and pushes.

mod aliases;
mod cluster;
pub mod eviction;
pub mod group;
pub mod lease;
pub mod link;

pub mod pushes;
mod sentinel;
