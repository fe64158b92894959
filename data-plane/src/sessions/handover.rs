//! Finds out whether a server holds a session, and whether it has restarted since.
//!
//! A restart makes a server forget its sessions without a word. So the sidecar keeps one
//! session of its own there, a canary. When that is forgotten, so are all the others.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use http::{HeaderMap, HeaderValue, header};
use sidegate_shared::{policy::Sessions, sessions::IdHash};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::cookies::{Issued, Ticket};
use crate::upstream::{
    checks::fetch,
    server::{Server, clock_ms},
};

/// A redeploy leaves connections open, so the canary is also checked this often.
const CANARY_MS: u64 = 2000;
/// A server may time a session out by itself, so what is known of one lapses after this.
const HELD_MS: u64 = 5 * 60 * 1000;
const WAYS: usize = 8;
const SETS: usize = 1 << 17;

#[derive(Default)]
pub struct Canary {
    /// How many connections were opened to the server, and how many of them before the last check began.
    pub connections: AtomicU64,
    checked_connections: AtomicU64,
    checked_ms: AtomicU64,
    /// Rises with each restart; 0 until the server has issued a canary.
    life: AtomicU64,
    /// Its cookie, and the headers that it was issued under.
    session: tokio::sync::Mutex<Option<(Ticket, HeaderMap)>>,
}

pub enum Probed {
    Known,
    Issued(Ticket, String),
}

pub enum Trouble {
    Unreachable(String),
    /// It answered, but not as a handover page should.
    Misbehaves(String),
}

/// Asks the handover page whether the server knows a ticket.
pub async fn probe(
    server: &Server,
    settings: &Sessions,
    http2: bool,
    context: &HeaderMap,
    ticket: Option<&Ticket>,
    timeout: Duration,
) -> Result<Probed, Trouble> {
    let Some(path) = &settings.handover_path else { return Ok(Probed::Known) };
    let mut headers = context.clone();
    headers.extend(
        ticket
            .and_then(|ticket| {
                HeaderValue::try_from(format!("{}={}", settings.cookie, ticket.value)).ok()
            })
            .map(|line| (header::COOKIE, line)),
    );
    let answer = fetch(server, path, headers, http2, timeout)
        .await
        .map_err(|error| Trouble::Unreachable(format!("{error:#}")))?;
    match Issued::find(&answer.headers, settings) {
        _ if !answer.status.is_success() => {
            Err(Trouble::Misbehaves(format!("{path} answered {}", answer.status)))
        }
        Some(Issued::Id(issued, line))
            if ticket.is_none_or(|ticket| ticket.hash != issued.hash) =>
        {
            Ok(Probed::Issued(issued, line))
        }
        Some(Issued::Expiry(_)) => Err(Trouble::Misbehaves(format!("{path} ends the session"))),
        _ if ticket.is_none() => Err(Trouble::Misbehaves(format!(
            "{path} creates no session: it must set the cookie {}",
            settings.cookie
        ))),
        _ => Ok(Probed::Known),
    }
}

impl Canary {
    fn has_new_connections(&self) -> bool {
        self.checked_connections.load(Relaxed) < self.connections.load(Relaxed)
    }

    pub fn is_due(&self, now_ms: u64) -> bool {
        self.has_new_connections() || self.checked_ms.load(Relaxed) + CANARY_MS < now_ms
    }

    pub fn life(&self) -> u64 {
        self.life.load(Relaxed)
    }

    /// Returns once a check that began after every connection that is open now has ended.
    pub async fn check(
        &self,
        server: &Server,
        settings: &Sessions,
        http2: bool,
        context: &HeaderMap,
        timeout: Duration,
    ) -> Result<(), Trouble> {
        let needed = self.connections.load(Relaxed);
        let mut session = match self.session.try_lock() {
            Ok(session) => session,
            Err(_) if !self.has_new_connections() => return Ok(()),
            Err(_) => tokio::time::timeout(timeout, self.session.lock())
                .await
                .map_err(|_| Trouble::Unreachable("no answer in time".to_owned()))?,
        };
        if self.checked_connections.load(Relaxed) >= needed
            && self.checked_ms.load(Relaxed) + CANARY_MS >= clock_ms()
        {
            return Ok(());
        }
        let (connections, (ticket, context)) = (
            self.connections.load(Relaxed),
            session.as_ref().map_or((None, context), |(ticket, own)| (Some(ticket), own)),
        );
        if let Probed::Issued(ticket, _) =
            probe(server, settings, http2, context, ticket, timeout).await?
        {
            if self.life.fetch_add(1, Relaxed) > 0 {
                tracing::info!("upstream {} has forgotten its sessions", server.address);
            }
            *session = Some((ticket, context.clone()));
        }
        self.checked_connections.store(connections, Relaxed);
        self.checked_ms.store(clock_ms(), Relaxed);
        Ok(())
    }
}

/// Which servers are known to hold which sessions, in fixed space. What it forgets is asked again.
pub struct Holdings(Vec<AtomicU64>);

/// One session on one life of one server.
#[derive(Clone, Copy)]
pub struct Holding {
    set: usize,
    fingerprint: u64,
}

impl Holding {
    pub fn new(session: IdHash, server: &Server, now_ms: u64) -> Self {
        let period = (now_ms + session.0 % HELD_MS) / HELD_MS;
        let seed = server.token ^ server.canary.life().rotate_left(32) ^ period;
        Self {
            set: session.1 as usize % SETS,
            fingerprint: xxh3_64_with_seed(&session.to_bytes(), seed),
        }
    }
}

impl Default for Holdings {
    fn default() -> Self {
        Self((0..WAYS * SETS).map(|_| AtomicU64::new(0)).collect())
    }
}

impl Holdings {
    fn set(&self, holding: Holding) -> &[AtomicU64] {
        &self.0[holding.set * WAYS..][..WAYS]
    }

    pub fn has(&self, holding: Holding) -> bool {
        self.set(holding).iter().any(|slot| slot.load(Relaxed) == holding.fingerprint)
    }

    /// The oldest in the set makes room.
    pub fn add(&self, holding: Holding) {
        self.set(holding).iter().fold(holding.fingerprint, |newer, slot| slot.swap(newer, Relaxed));
    }
}
