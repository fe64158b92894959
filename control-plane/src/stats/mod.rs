//! What the control plane counts.

pub mod cache;
pub mod traffic;
