//! The ops listener: probes and metrics, away from the traffic port.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use axum::{Router, extract::State, routing::get};
use http::{StatusCode, header::CONTENT_TYPE};
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
};
use sidegate_shared::{blacklist::Layer, time::now_ms};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::sidecar::Sidecar;

pub async fn serve(sidecar: Arc<Sidecar>, listener: TcpListener, stop: CancellationToken) {
    let ready = async |State(sidecar): State<Arc<Sidecar>>| match sidecar.readiness() {
        Ok(()) => (StatusCode::OK, "ready\n".to_owned()),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {why}\n")),
    };
    let scrape = async |State(sidecar): State<Arc<Sidecar>>| {
        (
            [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
            render_metrics(&sidecar),
        )
    };
    let router = Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape));
    // axum retries a failed accept, so this never returns an error.
    let _ = axum::serve(listener, router.with_state(sidecar))
        .with_graceful_shutdown(stop.cancelled_owned())
        .await;
}

fn render_metrics(sidecar: &Sidecar) -> String {
    let metrics = &sidecar.metrics;
    let mut registry = metrics.registry();
    let mut gauge = |name, help, value: u64| registry.register(name, help, ConstGauge::new(value));
    gauge("ready", "Whether /readyz says yes", sidecar.readiness().is_ok().into());
    gauge("connections", "Open client connections", sidecar.census.open.load(Relaxed) as u64);
    gauge(
        "sessions",
        "Live, moved and dead sessions in the snapshot",
        sidecar.sessions.map.load().len() as u64,
    );
    gauge(
        "control_connected",
        "Whether the stream from the control plane is up",
        metrics.connected.load(Relaxed).into(),
    );
    gauge(
        "problems",
        "Faults that `sidegate status` shows for this sidecar",
        sidecar.problems().len() as u64,
    );
    if let Some(snapshot) = sidecar.snapshot.load_full() {
        gauge("snapshot_epoch", "The epoch of the version in force", snapshot.bans.version.epoch);
        gauge(
            "snapshot_sequence",
            "The sequence of the version in force",
            snapshot.bans.version.sequence,
        );
        let age = now_ms().saturating_sub(metrics.confirmed_ms.load(Relaxed)) / 1000;
        gauge("snapshot_age_seconds", "Since the snapshot was last known to be current", age);
        gauge("bans", "Banned targets", snapshot.bans.blacklist.layer(Layer::Ban).len() as u64);
        let up = Family::<_, Gauge>::default();
        for server in &snapshot.policy.servers {
            up.get_or_create(&[("upstream", server.address.replace(['"', '\\', '\n'], "_"))])
                .set(server.is_up().into());
        }
        registry.register("upstream_up", "Whether each upstream address is healthy", up);
    }
    if let Some(certificates) = &sidecar.certificates {
        certificates.register_expiries(&mut registry);
    }
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = encode(&mut text, &registry);
    text
}
