//! What the control plane counts.

pub mod cache;
