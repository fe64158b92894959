//! Lists that others keep: watched Redis sets, and feeds.

pub mod feeds;
pub mod sets;
