//! Finds out whether a server holds a session, and whether it has restarted since.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use sidegate_shared::{policy::Sessions, sessions::IdHash};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::cookies::{Issued, SessionCookie};
use crate::{
    upstream::{
        checks::fetch,
        server::{Server, clock_ms},
    },
    wire::{Head, Name},
};

/// A server may time a session out by itself, so what is known of one lapses after this.
const HELD_MS: u64 = 5 * 60 * 1000;
const WAYS: usize = 8;
const SETS: usize = 1 << 17;

pub enum Probed {
    Known,
    Issued(SessionCookie, String),
}

pub enum Trouble {
    Unreachable(String),
    /// It answered, but not as a handover page should.
    Misbehaves(String),
}

/// Asks the handover page whether the server knows a cookie.
pub async fn probe(
    server: &Server,
    settings: &Sessions,
    http2: bool,
    context: &Head,
    cookie: Option<&SessionCookie>,
    timeout: Duration,
) -> Result<Probed, Trouble> {
    let Some(path) = &settings.handover_path else { return Ok(Probed::Known) };
    let mut request = context.clone();
    request.set_target(path.as_str().as_bytes());
    if let Some(cookie) = cookie {
        request.add(Name::Cookie, format!("{}={}", settings.cookie, cookie.value).as_bytes());
    }
    let answer = fetch(server, request, http2, timeout)
        .await
        .map_err(|error| Trouble::Unreachable(format!("{error:#}")))?;
    match Issued::find(&answer, settings) {
        _ if !answer.status.is_success() => {
            Err(Trouble::Misbehaves(format!("{path} answered {}", answer.status)))
        }
        Some(Issued::Id(issued, line))
            if cookie.is_none_or(|cookie| cookie.hash != issued.hash) =>
        {
            Ok(Probed::Issued(issued, line))
        }
        Some(Issued::Expiry(_)) => Err(Trouble::Misbehaves(format!("{path} ends the session"))),
        _ if cookie.is_none() => Err(Trouble::Misbehaves(format!(
            "{path} creates no session: it must set the cookie {}",
            settings.cookie
        ))),
        _ => Ok(Probed::Known),
    }
}

/// Returns once a check of the server's canary that began after every connection that is open now has ended.
pub async fn check_canary(
    server: &Server,
    settings: &Sessions,
    http2: bool,
    context: &Head,
    timeout: Duration,
) -> Result<(), Trouble> {
    let canary = &server.canary;
    let needed = canary.connections();
    let mut session = match canary.session.try_lock() {
        Ok(session) => session,
        Err(_) if canary.covers(needed) => return Ok(()),
        Err(_) => tokio::time::timeout(timeout, canary.session.lock())
            .await
            .map_err(|_| Trouble::Unreachable("no answer in time".to_owned()))?,
    };
    if !canary.is_due(needed, clock_ms()) {
        return Ok(());
    }
    let connections = canary.connections();
    let cookie = session
        .as_ref()
        .and_then(|(value, _)| SessionCookie::parse(value.as_bytes(), settings.cookie_format));
    let context = session.as_ref().map_or(context, |(_, own)| own);
    if let Probed::Issued(cookie, _) =
        probe(server, settings, http2, context, cookie.as_ref(), timeout).await?
    {
        if canary.begin_life() {
            tracing::info!("upstream {} has forgotten its sessions", server.address);
        }
        *session = Some((cookie.value, context.clone()));
    }
    canary.checked(connections, clock_ms());
    Ok(())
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
