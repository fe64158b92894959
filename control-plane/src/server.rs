//! The control plane's listeners: gRPC with health and reflection, JSON, the console, and the probes.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use axum::{Router, extract::State, middleware, routing::get};
use http::{StatusCode, header::CONTENT_TYPE};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
    service::TowerToHyperService,
};
use sidegate_proto::{
    DESCRIPTORS, SILENCE,
    admin_server::{self, AdminServer},
    cache_server::CacheServer,
    sessions_server::SessionsServer,
    stream_server::{self, StreamServer},
};
use sidegate_shared::certificates::Certificates;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tonic::service::Routes;
use tonic_health::{ServingStatus, server::HealthReporter};

use crate::{
    Plane, admin::AdminService, console, fleet::stream::StreamService, forward, json, metrics,
    metrics::Bound, sessions::api::SessionsService, stats::cache_api::CacheService,
};

const MAX_CONNECTIONS: usize = 30_000;
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

pub fn probes(plane: Arc<Plane>) -> Router {
    let ready = async |State(plane): State<Arc<Plane>>| match plane.engine.active() {
        Ok(_) => (StatusCode::OK, "ready\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "not active\n"),
    };
    let scrape = async |State(plane): State<Arc<Plane>>| {
        (
            [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
            metrics::render(&plane),
        )
    };
    Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape))
        .with_state(plane)
}

pub async fn api(plane: &Arc<Plane>, tasks: &mut JoinSet<()>) -> Result<Router> {
    let (reporter, health) = tonic_health::server::health_reporter();
    report_health(&reporter, false).await;
    tasks.spawn(keep_health(plane.clone(), reporter));
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let own = Routes::new(AdminServer::new(AdminService(plane.clone())))
        .add_service(StreamServer::new(StreamService(plane.clone())))
        .add_service(SessionsServer::new(SessionsService(plane.clone())))
        .add_service(CacheServer::new(CacheService(plane.clone())))
        .into_axum_router()
        .merge(json::routes(plane.clone()))
        .route_layer(middleware::from_fn_with_state(plane.clone(), forward::to_active));
    let routes = Routes::from(own)
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    Ok(routes
        .into_axum_router()
        .merge(probes(plane.clone()))
        .merge(console::routes())
        .fallback(async || StatusCode::NOT_FOUND))
}

async fn report_health(reporter: &HealthReporter, active: bool) {
    for service in ["", admin_server::SERVICE_NAME, stream_server::SERVICE_NAME] {
        reporter
            .set_service_status(
                service,
                if active { ServingStatus::Serving } else { ServingStatus::NotServing },
            )
            .await;
    }
}

async fn keep_health(plane: Arc<Plane>, reporter: HealthReporter) {
    let (mut views, mut reported) = (plane.engine.views(), false);
    loop {
        if plane.engine.active().is_ok() != reported {
            reported = !reported;
            report_health(&reporter, reported).await;
        }
        let _ = views.changed().await;
    }
}

/// Dropping this closes every connection.
pub async fn serve(
    plane: Arc<Plane>,
    listener: TcpListener,
    router: Router,
    certificates: Option<Arc<Certificates>>,
) {
    let mut connections = JoinSet::new();
    loop {
        let accepted = listener.accept().await;
        while connections.try_join_next().is_some() {}
        match accepted {
            Ok((socket, _)) if connections.len() < MAX_CONNECTIONS => {
                let (router, certificates) = (router.clone(), certificates.clone());
                connections.spawn(async move {
                    if let Err(error) = serve_one(socket, router, certificates).await {
                        tracing::debug!("a connection ended: {error:#}");
                    }
                });
            }
            // Out of room or of file descriptors; either passes as connections close.
            _ => {
                plane.metrics.bound_reached(Bound::Connections);
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }
}

async fn serve_one(
    socket: TcpStream,
    router: Router,
    certificates: Option<Arc<Certificates>>,
) -> Result<()> {
    socket.set_nodelay(true)?;
    tokio::time::timeout(GREETING_TIMEOUT * 6, socket.readable()).await??;
    let io = match certificates {
        Some(certificates) => Either::Left(
            tokio::time::timeout(
                GREETING_TIMEOUT,
                TlsAcceptor::from(certificates.config()).accept(socket),
            )
            .await??,
        ),
        None => Either::Right(socket),
    };
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(GREETING_TIMEOUT);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(SILENCE)
        .keep_alive_timeout(GREETING_TIMEOUT)
        .max_concurrent_streams(512)
        .max_send_buf_size(128 << 10);
    builder
        .serve_connection(TokioIo::new(io), TowerToHyperService::new(router))
        .await
        .map_err(anyhow::Error::from_boxed)
}
