//! One address of an upstream, and what all workers know of its health. It outlives snapshots.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use http::HeaderValue;

use super::dial::Dialer;

/// As nginx's `fail_timeout`.
const EJECTED_MS: u64 = 10_000;
/// One slow or broken request may be the request's fault.
const FAILURES_TO_EJECT: u32 = 3;

fn clock_ms() -> u64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed().as_millis() as u64
}

pub struct Server {
    /// As the config spells it, and what that resolved to.
    pub upstream: String,
    pub address: String,
    /// For requests that name no host.
    pub host: HeaderValue,
    pub dialer: Dialer,
    pub in_flight: InFlight,
    failing_checks: AtomicBool,
    /// 0 when it is not ejected.
    ejected_until: AtomicU64,
    failures: AtomicU32,
}

/// On a cache line of its own, since every request writes it.
#[derive(Default)]
#[repr(align(64))]
pub struct InFlight(pub AtomicU64);

impl Server {
    pub fn new(upstream: String, address: String, host: HeaderValue, dialer: Dialer) -> Self {
        Self {
            upstream,
            address,
            host,
            dialer,
            in_flight: InFlight::default(),
            failing_checks: AtomicBool::new(false),
            ejected_until: AtomicU64::new(0),
            failures: AtomicU32::new(0),
        }
    }

    pub fn is_up(&self) -> bool {
        let until = self.ejected_until.load(Relaxed);
        !self.failing_checks.load(Relaxed) && (until == 0 || until <= clock_ms())
    }

    /// Once an ejection has run out, one request tries the server while the rest keep away.
    pub fn chosen(&self) {
        if self.ejected_until.load(Relaxed) != 0 {
            self.ejected_until.store(clock_ms() + EJECTED_MS, Relaxed);
        }
    }

    pub fn answered(&self) {
        if self.failures.load(Relaxed) != 0 {
            self.failures.store(0, Relaxed);
        }
        if self.ejected_until.load(Relaxed) != 0 && self.ejected_until.swap(0, Relaxed) != 0 {
            tracing::info!("upstream {} answers again", self.address);
        }
    }

    pub fn failed(&self, cause: &dyn std::fmt::Display) {
        if self.failures.fetch_add(1, Relaxed) >= FAILURES_TO_EJECT - 1 {
            self.eject(cause);
        }
    }

    pub fn eject(&self, cause: &dyn std::fmt::Display) {
        if self.ejected_until.swap(clock_ms() + EJECTED_MS, Relaxed) == 0 {
            tracing::warn!(
                "upstream {} is passed over for {}s: {cause}",
                self.address,
                EJECTED_MS / 1000
            );
        }
    }

    /// Returns whether that is news.
    pub fn set_failing_checks(&self, failing: bool) -> bool {
        self.failing_checks.swap(failing, Relaxed) != failing
    }
}
