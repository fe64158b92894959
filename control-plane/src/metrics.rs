//! The control plane's Prometheus metrics.

use prometheus_client::{
    encoding::text::encode,
    metrics::{counter::Counter, family::Family, gauge::ConstGauge},
    registry::Registry,
};
use sidegate_shared::blacklist::Layer;
use strum::{EnumIter, IntoEnumIterator, IntoStaticStr};

use crate::{Plane, admin::status::problems, sets::SetNote};

/// A table or a queue that can be full.
#[derive(Clone, Copy, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Bound {
    AutoBans,
    Connections,
    FleetLimitBuckets,
    ListEntries,
    NamedLists,
    Offenders,
    Scenes,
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
}

pub fn render(plane: &Plane) -> String {
    let (view, members, metrics) = (plane.engine.view(), plane.roster.members(), &plane.metrics);
    let mut registry = Registry::with_prefix("sidegate_control");
    let lagging = members.iter().filter(|(_, member)| {
        view.version.as_ref().is_some_and(|version| !member.enforces(version, true))
    });
    let on_hold = view
        .config
        .blacklist
        .redis_sets
        .iter()
        .filter_map(|set| SetNote::stored(&view.notes, &set.key)?.hold);
    for (name, help, value) in [
        (
            "active",
            "Whether this control plane is the active one",
            usize::from(plane.engine.active().is_ok()),
        ),
        ("bans", "Banned targets", view.blacklist.layer(Layer::Ban).len()),
        ("allows", "Allowed targets", view.blacklist.layer(Layer::Allow).len()),
        (
            "sidecars",
            "Sidecars that are connected",
            members.iter().filter(|(_, member)| member.is_connected()).count(),
        ),
        (
            "sidecars_lagging",
            "Sidecars on the roster that do not enforce the current version",
            lagging.count(),
        ),
        ("sets_on_hold", "Watched sets that are on hold because Redis lost data", on_hold.count()),
        (
            "problems",
            "Faults of the config, tokens, certificates, stores, sets, feeds or fleet",
            problems(plane, &view, &members).len(),
        ),
    ] {
        registry.register(name, help, ConstGauge::new(value as i64));
    }
    registry.register(
        "snapshots_sent",
        "Whole snapshots sent to sidecars",
        metrics.snapshots_sent.clone(),
    );
    registry.register(
        "update_bytes_sent",
        "Bytes of snapshots and deltas sent to sidecars",
        metrics.update_bytes_sent.clone(),
    );
    registry.register("auto_bans", "Automatic bans imposed", metrics.auto_bans.clone());
    registry.register(
        "session_lookups",
        "Ids that sidecars asked about",
        metrics.session_lookups.clone(),
    );
    // Prometheus sees no increase in a series that begins at its first count.
    Bound::iter().for_each(|bound| drop(metrics.bound(bound)));
    registry.register("bound_reached", "Times that a table was full", metrics.bounds.clone());
    if let Some(certificates) = &plane.certificates {
        certificates.register_expiries(&mut registry);
    }
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = encode(&mut text, &registry);
    text
}
