//! One worker's connections to one server.

use std::{
    cell::RefCell,
    io,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::sync::Semaphore;

use super::{
    link::{Http1Connection, Http2Connection, Link},
    server::Server,
};

pub const SWEEP_EVERY: Duration = Duration::from_millis(500);
const MAX_IDLE: usize = 512;
const IDLE_SWEEPS: u32 = 60;
/// Servers close idle connections after 2 s at the soonest. A request that cannot be
/// sent twice only takes a connection that is younger, so it never races that close.
const FRESH_SWEEPS: u32 = 2;

/// The bound on a sidecar's connections to all of its servers.
#[derive(Clone)]
pub struct Budget {
    permits: Arc<Semaphore>,
    reserve: usize,
}

#[derive(Debug, thiserror::Error)]
#[error("the sidecar has too many upstream connections")]
pub struct OverBudget;

impl Budget {
    pub fn new(connections: usize) -> Self {
        Self { permits: Arc::new(Semaphore::new(connections)), reserve: connections / 10 }
    }

    /// Idle connections then give way.
    fn is_low(&self) -> bool {
        self.permits.available_permits() < self.reserve
    }
}

pub struct Connections {
    pub server: Arc<Server>,
    budget: Budget,
    max_idle: usize,
    /// The most recently used is last.
    #[expect(
        clippy::vec_box,
        reason = "a connection is large, and moves in and out for every request"
    )]
    idle: RefCell<Vec<Box<Http1Connection>>>,
    /// With how many sweeps have found each idle. The lock makes requests share a connection that is being opened.
    http2: tokio::sync::Mutex<Vec<(Arc<Http2Connection>, u32)>>,
}

/// Counts a request against its server for as long as it lives.
pub struct Lease(Rc<Connections>);

impl Lease {
    pub fn new(connections: Rc<Connections>) -> Self {
        connections.server.in_flight.0.fetch_add(1, Relaxed);
        Self(connections)
    }
}

impl std::ops::Deref for Lease {
    type Target = Connections;

    fn deref(&self) -> &Connections {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.server.in_flight.0.fetch_sub(1, Relaxed);
    }
}

impl Connections {
    pub fn new(server: Arc<Server>, budget: Budget) -> Self {
        Self {
            server,
            budget,
            max_idle: MAX_IDLE,
            idle: RefCell::default(),
            http2: Default::default(),
        }
    }

    /// A pool for one client's connection, to the same server.
    pub fn private(&self) -> Self {
        Self { max_idle: 1, ..Self::new(self.server.clone(), self.budget.clone()) }
    }

    pub fn reuse(&self, http2: bool, repeatable: bool) -> Option<Link> {
        if http2 {
            return with_room(&mut self.http2.try_lock().ok()?);
        }
        loop {
            let mut connection = self.idle.borrow_mut().pop()?;
            if !repeatable && connection.idle_sweeps > FRESH_SWEEPS {
                return None;
            }
            if connection.http1.is_quiet() {
                return Some(Link::Http1(connection));
            }
        }
    }

    /// Also says whether the connection is one that was open already, as an HTTP/2 one may be.
    pub async fn open(&self, http2: bool) -> io::Result<(Link, bool)> {
        if !http2 {
            return Ok((self.dial(false).await?, false));
        }
        let mut open = self.http2.lock().await;
        if let Some(link) = with_room(&mut open) {
            return Ok((link, true));
        }
        open.retain(|(connection, _)| connection.is_usable());
        let link = self.dial(true).await?;
        if let Link::Http2(_, connection) = &link
            && open.len() < self.max_idle
        {
            open.push((connection.clone(), 0));
        }
        Ok((link, false))
    }

    async fn dial(&self, http2: bool) -> io::Result<Link> {
        let permit = self.budget.permits.clone().try_acquire_owned();
        let permit = permit.map_err(|_| io::Error::other(OverBudget))?;
        let link = Link::open(&self.server.dialer, http2, Some(permit)).await?;
        self.server.canary.connection_opened();
        Ok(link)
    }

    pub fn give_back(&self, link: Link) {
        let mut idle = self.idle.borrow_mut();
        if let Link::Http1(mut connection) = link
            && connection.http1.is_reusable()
            && idle.len() < self.max_idle
            && !self.budget.is_low()
        {
            connection.idle_sweeps = 0;
            idle.push(connection);
        }
    }

    /// Drops connections that were closed, or have long been idle.
    pub fn sweep(&self) {
        let patience = if self.budget.is_low() { 1 } else { IDLE_SWEEPS };
        self.idle.borrow_mut().retain_mut(|connection| {
            connection.idle_sweeps += 1;
            connection.idle_sweeps < patience && connection.http1.is_quiet()
        });
        if let Ok(mut open) = self.http2.try_lock() {
            open.retain_mut(|(connection, sweeps)| {
                *sweeps = if Arc::strong_count(connection) > 1 { 0 } else { *sweeps + 1 };
                *sweeps < patience && connection.is_usable()
            });
        }
    }
}

fn with_room(open: &mut [(Arc<Http2Connection>, u32)]) -> Option<Link> {
    let (connection, idle_sweeps) = open.iter_mut().find(|(connection, _)| {
        Arc::strong_count(connection) <= connection.max_streams() && connection.is_usable()
    })?;
    *idle_sweeps = 0;
    Some(connection.clone().stream())
}
