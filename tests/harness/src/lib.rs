//! Starts real processes for the tests and the benchmark. Everything listens on loopback, and ends when it is dropped.

pub mod apps;
pub mod certificates;
pub mod chromium;
pub mod fleet;
pub mod grpc;
pub mod http;
pub mod nginx;
pub mod process;
pub mod redis;
pub mod relay;
pub mod tomcat;
pub mod upstream;
pub mod wait;
