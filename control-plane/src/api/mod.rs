//! The APIs. They parse, check the token, call down and format.

mod admin;
mod cache;
mod forward;
mod health;
mod json;
mod probes;
mod sessions;
mod status;
mod stream;

use std::sync::Arc;

use anyhow::Result;
use axum::{Router, middleware};
use http::StatusCode;
use sidegate_proto::{
    DESCRIPTORS, admin_server::AdminServer, cache_server::CacheServer,
    sessions_server::SessionsServer, stream_server::StreamServer,
};
use tonic::{Response, Status, service::Routes};

pub use self::{
    admin::AdminService, cache::CacheService, forward::Forwarder, health::Health, probes::Probes,
    sessions::SessionsService, status::StatusReporter, stream::StreamService,
};

/// The calls that only the active control plane answers.
pub struct Services {
    pub admin: AdminService,
    pub stream: StreamService,
    pub sessions: SessionsService,
    pub cache: CacheService,
}

/// gRPC with health and reflection, and JSON.
pub fn routes(services: Services, forwarder: Forwarder, health: &Health) -> Result<Router> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let admin = Arc::new(services.admin);
    let own = Routes::new(AdminServer::from_arc(admin.clone()))
        .add_service(StreamServer::new(services.stream))
        .add_service(SessionsServer::new(services.sessions))
        .add_service(CacheServer::new(services.cache))
        .into_axum_router()
        .merge(json::routes(admin))
        .route_layer(middleware::from_fn_with_state(Arc::new(forwarder), forward::to_active));
    let routes = Routes::from(own)
        .add_service(health.service())
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    Ok(routes.into_axum_router().fallback(async || StatusCode::NOT_FOUND))
}

type Answer<T> = Result<Response<T>, Status>;

/// For a failure of Redis or the disk, which may pass.
fn unavailable(error: anyhow::Error) -> Status {
    Status::unavailable(format!("{error:#}"))
}

/// Runs work to its end even if the caller hangs up, so that it is never left half done.
async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> Answer<T> {
    tokio::spawn(work)
        .await
        .map_err(|error| Status::internal(error.to_string()))?
        .map(Response::new)
}
