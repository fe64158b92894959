//! Counts client connections, in all and for each address.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use sidegate_shared::{policy::Bounds, target::Target};

type ByClient = Arc<Mutex<HashMap<Target, u32>>>;

pub struct Census {
    pub open: AtomicUsize,
    by_client: ByClient,
    /// Each connection may need a second file descriptor, for its upstream.
    descriptor_room: usize,
}

impl Default for Census {
    fn default() -> Self {
        let descriptors =
            getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
        Self {
            open: AtomicUsize::new(0),
            by_client: Arc::default(),
            descriptor_room: descriptors.saturating_sub(64) / 2,
        }
    }
}

/// One connection's place in its client's count.
pub struct Counted(ByClient, Target);

impl Census {
    /// How full the sidecar is, in percent of its bound.
    pub fn fullness(&self, bounds: &Bounds) -> usize {
        (self.open.load(Relaxed) * 100)
            .div_ceil((bounds.connections.get() as usize).min(self.descriptor_room).max(1))
    }

    pub fn count(&self, peer: IpAddr, bounds: &Bounds) -> Option<Counted> {
        let (client, mut counts) = (Target::client(peer), self.by_client.lock());
        let count = counts.entry(client).or_default();
        (*count < bounds.connections_per_address.get()).then(|| {
            *count += 1;
            Counted(self.by_client.clone(), client)
        })
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        if let std::collections::hash_map::Entry::Occupied(mut count) = self.0.lock().entry(self.1)
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
