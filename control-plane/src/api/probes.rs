//! The probes and the metrics, which need no token.

use std::sync::Arc;

use axum::{Router, extract::State, routing::get};
use http::{StatusCode, header::CONTENT_TYPE};
use prometheus_client::{encoding::text::encode, metrics::gauge::ConstGauge, registry::Registry};
use sidegate_shared::{blacklist::Layer, certificates::Certificates};

use super::status::StatusReporter;
use crate::{ledger::SetNote, metrics::Metrics};

pub struct Probes {
    pub status: Arc<StatusReporter>,
    pub metrics: Arc<Metrics>,
    pub certificates: Option<Arc<Certificates>>,
}

impl Probes {
    pub fn routes(self) -> Router {
        let ready = async |State(probes): State<Arc<Self>>| match probes.status.roles.active() {
            Ok(_) => (StatusCode::OK, "ready\n"),
            Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "not active\n"),
        };
        let scrape = async |State(probes): State<Arc<Self>>| {
            let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
            ([(CONTENT_TYPE, kind)], probes.render())
        };
        Router::new()
            .route("/healthz", get("ok\n"))
            .route("/readyz", get(ready))
            .route("/metrics", get(scrape))
            .with_state(Arc::new(self))
    }

    fn render(&self) -> String {
        let view = self.status.roles.view();
        let members = self.status.members();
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
                usize::from(self.status.roles.active().is_ok()),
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
            (
                "sets_on_hold",
                "Watched sets that are on hold because Redis lost data",
                on_hold.count(),
            ),
            (
                "problems",
                "Faults of the config, tokens, certificates, stores, sets, feeds or fleet",
                self.status.problems(&view, &members).len(),
            ),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }

        self.metrics.register(&mut registry);
        if let Some(certificates) = &self.certificates {
            certificates.register_expiries(&mut registry);
        }
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &registry);
        text
    }
}
