//! What is counted and written down about requests: metrics, traffic statistics and the access log.

pub mod access_log;
pub mod entry;
pub mod metrics;
pub mod traffic;
