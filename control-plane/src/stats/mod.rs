//! What the control plane counts.

pub mod cache;
pub mod cache_api;
pub mod traffic;
