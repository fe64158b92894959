//! One address of an upstream, and what all workers know of its health. It outlives snapshots.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use http::HeaderValue;
use parking_lot::Mutex;
use sidegate_shared::policy::Health;
use xxhash_rust::xxh3::xxh3_64;

use super::{canary::Canary, dial::Dialer};

/// As nginx's `fail_timeout`.
const EJECTED_MS: u64 = 10_000;
/// One slow or broken request may be the request's fault.
const FAILURES_TO_EJECT: u32 = 3;

/// Milliseconds on a monotonic clock.
pub fn ms_at(time: Instant) -> u64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    let elapsed = time.saturating_duration_since(*ORIGIN);
    elapsed.as_secs() * 1000 + u64::from(elapsed.subsec_millis())
}

pub fn clock_ms() -> u64 {
    ms_at(Instant::now())
}

/// The same on every sidecar that means the same server. A local address means another one on each host and in each pod.
fn token(address: &str, dialer: &Dialer) -> u64 {
    let local = !matches!(dialer, Dialer::Tcp(socket) | Dialer::Tls(socket, _) if !socket.ip().is_loopback());
    let place =
        local.then(|| (gethostname::gethostname(), std::fs::read_link("/proc/self/ns/net").ok()));
    xxh3_64(format!("{address} {place:?}").as_bytes())
}

pub struct Server {
    /// As the config spells it, and what that resolved to.
    pub upstream: String,
    pub address: String,
    /// For requests that name no host.
    pub host: HeaderValue,
    pub dialer: Dialer,
    pub health: Option<Health>,
    pub in_flight: InFlight,
    /// Its name in the affinity cookie.
    pub token: u64,
    pub canary: Canary,
    failing_checks: AtomicBool,
    /// 0 when it is not ejected.
    ejected_until: AtomicU64,
    failures: AtomicU32,
    /// Since its last answer.
    timeouts: AtomicU32,
    last_answer_ms: AtomicU64,
    /// When it ended, and whether it was answered.
    pub last_probe: tokio::sync::Mutex<Option<(u64, bool)>>,
    last_failure: Mutex<String>,
}

/// On a cache line of its own, since every request writes it.
#[derive(Default)]
#[repr(align(64))]
pub struct InFlight(pub AtomicU64);

impl Server {
    pub fn new(
        upstream: String,
        address: String,
        host: HeaderValue,
        dialer: Dialer,
        health: Option<Health>,
    ) -> Self {
        Self {
            token: token(&address, &dialer),
            canary: Canary::default(),
            upstream,
            address,
            host,
            dialer,
            health,
            in_flight: InFlight::default(),
            failing_checks: AtomicBool::new(false),
            ejected_until: AtomicU64::new(0),
            failures: AtomicU32::new(0),
            timeouts: AtomicU32::new(0),
            last_answer_ms: AtomicU64::new(0),
            last_probe: Default::default(),
            last_failure: Mutex::default(),
        }
    }

    pub fn is_up(&self) -> bool {
        let until = self.ejected_until.load(Relaxed);
        !self.failing_checks.load(Relaxed) && (until == 0 || until <= clock_ms())
    }

    /// Once an ejection has run out, one request tries the server while the rest keep away.
    /// Returns whether this is that request.
    pub fn chosen(&self) -> bool {
        self.ejected_until.load(Relaxed) != 0 && {
            let now = clock_ms();
            self.ejected_until.swap(now + EJECTED_MS, Relaxed) <= now
        }
    }

    /// Ends an ejection. Its failures still count, so the next one ejects it again.
    pub fn reinstate(&self) {
        if self.ejected_until.load(Relaxed) != 0 && self.ejected_until.swap(0, Relaxed) != 0 {
            tracing::info!("upstream {} is in use again", self.address);
        }
    }

    pub fn answered_lately(&self) -> bool {
        self.last_answer_ms() != 0 && self.last_answer_ms() + EJECTED_MS > clock_ms()
    }

    /// It writes only what changes, since all workers read these.
    pub fn answered(&self, now_ms: u64) {
        if self.last_answer_ms() != now_ms {
            self.last_answer_ms.store(now_ms, Relaxed);
        }
        for count in [&self.failures, &self.timeouts] {
            if count.load(Relaxed) != 0 {
                count.store(0, Relaxed);
            }
        }
        self.reinstate();
    }

    pub fn last_answer_ms(&self) -> u64 {
        self.last_answer_ms.load(Relaxed)
    }

    /// Returns whether there have been enough to doubt the server.
    pub fn count_timeout(&self) -> bool {
        (self.timeouts.fetch_add(1, Relaxed) + 1).is_multiple_of(FAILURES_TO_EJECT)
    }

    pub fn failed(&self, cause: &dyn std::fmt::Display) {
        if self.failures.fetch_add(1, Relaxed) >= FAILURES_TO_EJECT - 1 {
            self.eject(cause);
        }
    }

    pub fn eject(&self, cause: &dyn std::fmt::Display) {
        *self.last_failure.lock() = cause.to_string();
        if self.ejected_until.swap(clock_ms() + EJECTED_MS, Relaxed) == 0 {
            tracing::warn!(
                "upstream {} is passed over for {}s: {cause}",
                self.address,
                EJECTED_MS / 1000
            );
        }
    }

    pub fn fail_checks(&self, cause: &anyhow::Error) {
        let failure = format!("fails its health check: {cause:#}");
        self.last_failure.lock().clone_from(&failure);
        if !self.failing_checks.swap(true, Relaxed) {
            tracing::warn!("upstream {} {failure}", self.address);
        }
    }

    /// A check that has passed all along says nothing about the requests that failed.
    pub fn pass_checks(&self) {
        if self.failing_checks.swap(false, Relaxed) {
            self.answered(clock_ms());
            tracing::info!("upstream {} passes its health check again", self.address);
        }
    }

    /// Why it was last taken out of use.
    pub fn last_failure(&self) -> String {
        self.last_failure.lock().clone()
    }
}
