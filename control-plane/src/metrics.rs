//! What the control plane counts for Prometheus.

use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use strum::{EnumIter, IntoEnumIterator, IntoStaticStr};

/// A table or a queue that can be full.
#[derive(Clone, Copy, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Bound {
    AutoBans,
    ChangeQueue,
    Connections,
    ExportTimeout,
    FleetLimitBuckets,
    ListEntries,
    NamedLists,
    Offenders,
    Scenes,
    SeenClients,
    SessionPushes,
    SessionReads,
    SessionTombstones,
    Sessions,
    Sidecars,
    Traffic,
}

#[derive(Default)]
pub struct Metrics {
    pub snapshots_sent: Counter,
    pub update_bytes_sent: Counter,
    pub auto_bans: Counter,
    pub session_lookups: Counter,
    bounds: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Metrics {
    fn bound(&self, bound: Bound) -> Counter {
        self.bounds.get_or_create_owned(&[("bound", bound.into())])
    }

    pub fn bound_reached(&self, bound: Bound) {
        self.bound(bound).inc();
    }

    pub fn register(&self, registry: &mut Registry) {
        registry.register(
            "snapshots_sent",
            "Whole snapshots sent to sidecars",
            self.snapshots_sent.clone(),
        );
        registry.register(
            "update_bytes_sent",
            "Bytes of snapshots and deltas sent to sidecars",
            self.update_bytes_sent.clone(),
        );
        registry.register("auto_bans", "Automatic bans imposed", self.auto_bans.clone());
        registry.register(
            "session_lookups",
            "Ids that sidecars asked about",
            self.session_lookups.clone(),
        );
        // Prometheus sees no increase in a series that begins at its first count.
        Bound::iter().for_each(|bound| drop(self.bound(bound)));
        registry.register("bound_reached", "Times that a table was full", self.bounds.clone());
    }
}
