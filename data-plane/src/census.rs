//! Counts what clients hold, in all and for each address, so that none can take it all.

use std::{
    collections::hash_map::Entry,
    hash::BuildHasher,
    net::IpAddr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use foldhash::{HashMap, fast::RandomState};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use sidegate_shared::{policy::Bounds, target::Target};
use tokio::sync::{Semaphore, SemaphorePermit};

const SHARDS: usize = 64;
/// File descriptors for listeners, files, the control plane and health checks.
const OWN_DESCRIPTORS: usize = 64;
const WIDE_WINDOWS: usize = 512;
const WIDE_WINDOWS_PER_ADDRESS: usize = 32;
const SHARE: usize = 4096;

pub struct Census {
    pub open: AtomicUsize,
    connections: PerClient,
    requests: PerClient,
    /// One for each HTTP/2 connection that may send much of its uploads ahead.
    wide_windows: Semaphore,
    wide_windows_held: PerClient,
    /// Half of the file descriptors are for clients, and half for upstreams.
    pub descriptor_room: usize,
}

/// What gives way, as the sidecar nears its bound on connections.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Crowding {
    None,
    Banned,
    Idle,
    Newcomers,
}

impl Default for Census {
    fn default() -> Self {
        let descriptors =
            getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(u32::MAX.into());
        Self {
            open: AtomicUsize::new(0),
            connections: PerClient::default(),
            requests: PerClient::default(),
            wide_windows: Semaphore::new(WIDE_WINDOWS),
            wide_windows_held: PerClient::default(),
            descriptor_room: ((descriptors as usize).saturating_sub(OWN_DESCRIPTORS) / 2).max(4),
        }
    }
}

impl Census {
    fn max_connections(&self, bounds: &Bounds) -> usize {
        (bounds.connections.get() as usize).min(self.descriptor_room)
    }

    pub fn crowding(&self, bounds: &Bounds) -> Crowding {
        match (self.open.load(Relaxed) * 100).div_ceil(self.max_connections(bounds)) {
            ..=80 => Crowding::None,
            81..=90 => Crowding::Banned,
            91..=100 => Crowding::Idle,
            _ => Crowding::Newcomers,
        }
    }

    /// How many idle connections should give way.
    pub fn excess(&self, bounds: &Bounds) -> usize {
        self.open.load(Relaxed).saturating_sub(self.max_connections(bounds) * 9 / 10)
    }

    fn usual_share(&self, bounds: &Bounds) -> usize {
        SHARE.min(self.max_connections(bounds).div_ceil(2))
    }

    /// Returns false if the address has its share already. Otherwise `connection_closed` must follow.
    pub fn connection_opened(&self, peer: IpAddr, bounds: &Bounds) -> bool {
        self.connections.enter(
            peer,
            bounds
                .connections_per_address
                .map_or(self.usual_share(bounds), |share| share.get() as usize),
        )
    }

    pub fn connection_closed(&self, peer: IpAddr) {
        self.connections.leave(peer);
    }

    /// Returns false if the address has its share already. Otherwise `request_ended` must follow.
    pub fn request_began(&self, client: IpAddr, bounds: &Bounds) -> bool {
        let chosen = bounds.requests_per_address.or(bounds.connections_per_address);
        let usual = SHARE.min(self.descriptor_room / 4);
        self.requests.enter(client, chosen.map_or(usual, |share| share.get() as usize))
    }

    pub fn request_ended(&self, client: IpAddr) {
        self.requests.leave(client);
    }

    /// `None` if there is none left, in all or for a peer that has a share.
    pub fn wide_window(&self, peer: Option<IpAddr>) -> Option<WideWindow<'_>> {
        let permit = self.wide_windows.try_acquire().ok()?;
        let has_room =
            peer.is_none_or(|peer| self.wide_windows_held.enter(peer, WIDE_WINDOWS_PER_ADDRESS));
        has_room.then(|| WideWindow { census: self, peer, _permit: permit })
    }
}

/// A window that a client was given cannot be taken back, so this lasts as long as its connection.
pub struct WideWindow<'a> {
    census: &'a Census,
    peer: Option<IpAddr>,
    _permit: SemaphorePermit<'a>,
}

impl Drop for WideWindow<'_> {
    fn drop(&mut self) {
        if let Some(peer) = self.peer {
            self.census.wide_windows_held.leave(peer);
        }
    }
}

#[derive(Default)]
#[repr(align(64))]
struct Shard(Mutex<HashMap<u64, u32>>);

/// A count for each client that holds anything. An IPv6 /64 is one client.
struct PerClient {
    shards: Box<[Shard; SHARDS]>,
    keys: RandomState,
}

impl Default for PerClient {
    fn default() -> Self {
        Self {
            shards: Box::new(std::array::from_fn(|_| Shard::default())),
            keys: RandomState::default(),
        }
    }
}

impl PerClient {
    fn with_entry<T>(&self, address: IpAddr, work: impl FnOnce(Entry<'_, u64, u32>) -> T) -> T {
        // No client has a /64 that starts with 32 bits of ones, so the two families share one number.
        let key = match Target::client(address) {
            Target::V4(address, _) => u64::MAX << 32 | u64::from(address),
            Target::V6(network, _) => (network >> 64) as u64,
        };
        work(self.shards[self.keys.hash_one(key) as usize % SHARDS].0.lock().entry(key))
    }

    fn enter(&self, address: IpAddr, share: usize) -> bool {
        self.with_entry(address, |entry| {
            let count = entry.or_default();
            let has_room = (*count as usize) < share;
            *count += u32::from(has_room);
            has_room
        })
    }

    fn leave(&self, address: IpAddr) {
        self.with_entry(address, |entry| match entry {
            Entry::Occupied(mut count) if *count.get() > 1 => *count.get_mut() -= 1,
            Entry::Occupied(count) => drop(count.remove()),
            Entry::Vacant(_) => {}
        });
    }
}
