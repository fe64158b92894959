//! What tells whether a server has restarted, which makes it forget its sessions without a word.
//!
//! The sidecar keeps one session of its own there, a canary. When that is forgotten, so are all the others.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::wire::Head;

/// A redeploy leaves connections open, so the canary is also checked this often.
const CHECK_EVERY_MS: u64 = 2000;

#[derive(Default)]
pub struct Canary {
    /// How many connections were opened to the server, and how many of them before the last check began.
    connections: AtomicU64,
    checked_connections: AtomicU64,
    checked_ms: AtomicU64,
    /// Rises with each restart; 0 until the server has issued a canary.
    life: AtomicU64,
    /// Its cookie's value, and the fields that it was issued under. A check holds the lock.
    pub session: tokio::sync::Mutex<Option<(String, Head)>>,
}

impl Canary {
    pub fn connection_opened(&self) {
        self.connections.fetch_add(1, Relaxed);
    }

    pub fn connections(&self) -> u64 {
        self.connections.load(Relaxed)
    }

    /// Whether a check began after that many connections were open.
    pub fn covers(&self, connections: u64) -> bool {
        self.checked_connections.load(Relaxed) >= connections
    }

    pub fn is_due(&self, connections: u64, now_ms: u64) -> bool {
        !self.covers(connections) || self.checked_ms.load(Relaxed) + CHECK_EVERY_MS < now_ms
    }

    pub fn checked(&self, connections: u64, now_ms: u64) {
        self.checked_connections.store(connections, Relaxed);
        self.checked_ms.store(now_ms, Relaxed);
    }

    pub fn life(&self) -> u64 {
        self.life.load(Relaxed)
    }

    /// Returns whether there was an earlier life.
    pub fn begin_life(&self) -> bool {
        self.life.fetch_add(1, Relaxed) > 0
    }
}
