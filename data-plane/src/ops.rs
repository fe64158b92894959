//! The ops listener: probes and metrics, away from the traffic port.

use std::sync::Arc;

use axum::{Router, extract::State, routing::get};
use http::{StatusCode, header::CONTENT_TYPE};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::{Sidecar, metrics};

pub async fn serve(sidecar: Arc<Sidecar>, listener: TcpListener, stop: CancellationToken) {
    let ready = async |State(sidecar): State<Arc<Sidecar>>| match sidecar.readiness() {
        Ok(()) => (StatusCode::OK, "ready\n".to_owned()),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {why}\n")),
    };
    let scrape = async |State(sidecar): State<Arc<Sidecar>>| {
        (
            [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
            metrics::render(&sidecar),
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
