//! gRPC's health service, which passes only on the active control plane.

use std::sync::Arc;

use sidegate_proto::{admin_server, stream_server};
use tokio::sync::watch;
use tonic_health::{
    ServingStatus,
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};

use crate::{engine::View, role::Roles};

pub struct Health(HealthReporter);

impl Health {
    pub async fn new() -> Self {
        let health = Self(HealthReporter::new());
        health.report(false).await;
        health
    }

    pub(super) fn service(&self) -> HealthServer<HealthService> {
        HealthServer::new(HealthService::from_health_reporter(self.0.clone()))
    }

    async fn report(&self, is_active: bool) {
        let status = if is_active { ServingStatus::Serving } else { ServingStatus::NotServing };
        for service in ["", admin_server::SERVICE_NAME, stream_server::SERVICE_NAME] {
            self.0.set_service_status(service, status).await;
        }
    }

    pub async fn keep_reported(self, roles: Roles, mut views: watch::Receiver<Arc<View>>) {
        loop {
            let role_changes = roles.next_change();
            let had_version = views.borrow().version.is_some();
            self.report(roles.active().is_ok()).await;
            tokio::select! {
                () = role_changes => {}
                _ = views.wait_for(|view| view.version.is_some() != had_version) => {}
            }
        }
    }
}
