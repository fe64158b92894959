//! Talking to Redis: the connection, the lease, and pushes.

pub mod eviction;
pub mod lease;
pub mod link;
pub mod nodes;
pub mod pushes;
mod sentinel;
