//! End-to-end tests, on the real binary and real servers.

#![expect(clippy::unwrap_used, reason = "a failed step of a test should panic")]

mod admin_api;
mod balancing;
mod bans;
mod bounds;
mod client_address;
mod command_line;
mod conformance;
mod console;
mod departures;
mod deploy;
mod differential;
mod fault_run;
mod forwarding;
mod health;
mod http2_upstreams;
mod limits;
mod lists;
mod network;
mod operation;
mod protocols;
mod redis_faults;
mod redis_topologies;
mod security;
mod sessions;
mod setup;
mod standbys;
mod stream;
mod watched_sets;
