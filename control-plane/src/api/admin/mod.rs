//! The admin API: who may call what. The work is in the modules beside this one.

mod addition;
mod bans;
mod call;
mod export;
mod listing;
mod operate;
mod renewal;
mod sessions;

use std::{sync::Arc, time::Instant};

use itertools::Itertools;
use sidegate_proto::{self as pb, admin_server::Admin};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use self::{bans::Kind, call::Call};
use super::{Answer, StatusReporter, cache, detached, unavailable};
use crate::{
    auth::{Need, Tokens},
    engine::Engine,
    metrics::Metrics,
    role::Roles,
    stats::{self, Stats},
};

pub struct AdminService {
    pub tokens: Arc<Tokens>,
    pub roles: Roles,
    pub engine: Arc<Engine>,
    pub stats: Arc<Stats>,
    pub status: Arc<StatusReporter>,
    pub metrics: Arc<Metrics>,
    /// Held while an upstream is drained, so that two calls cannot drain the last two.
    pub draining: Arc<tokio::sync::Mutex<()>>,
}

impl AdminService {
    fn open<T>(&self, request: Request<T>, need: Need) -> Result<(Call, T), Status> {
        let call = Call {
            author: self.tokens.check(request.metadata(), need)?,
            is_admin: self.tokens.check(request.metadata(), Need::Administer).is_ok(),
            started: Instant::now(),
            roles: self.roles.clone(),
            engine: self.engine.clone(),
            metrics: self.metrics.clone(),
        };
        Ok((call, request.into_inner()))
    }
}

#[tonic::async_trait]
impl Admin for AdminService {
    type ExportBansStream = ReceiverStream<Result<pb::ExportResponse, Status>>;

    async fn add_bans(&self, request: Request<pb::AddRequest>) -> Answer<pb::AddResponse> {
        let (call, request) = self.open(request, Need::Ban)?;
        bans::add(call, Kind::Ban, request).await.map(Response::new)
    }

    async fn remove_bans(&self, request: Request<pb::RemoveRequest>) -> Answer<pb::RemoveResponse> {
        let (call, request) = self.open(request, Need::Ban)?;
        bans::remove(call, Kind::Ban, request).await.map(Response::new)
    }

    async fn list_bans(&self, request: Request<pb::ListRequest>) -> Answer<pb::ListResponse> {
        let (_, request) = self.open(request, Need::ReadBans)?;
        listing::list(&self.roles, Kind::Ban, &request).map(Response::new)
    }

    async fn import_bans(
        &self,
        request: Request<Streaming<pb::ImportRequest>>,
    ) -> Answer<pb::AddResponse> {
        let (call, requests) = self.open(request, Need::Ban)?;
        let addition = addition::gather(&call, requests).await?;
        addition.store(call).await.map(Response::new)
    }

    async fn export_bans(
        &self,
        request: Request<pb::ExportRequest>,
    ) -> Answer<Self::ExportBansStream> {
        self.open(request, Need::ReadBans)?;
        Ok(Response::new(export::start(listing::readable(&self.roles)?, self.metrics.clone())))
    }

    async fn add_allows(&self, request: Request<pb::AddRequest>) -> Answer<pb::AddResponse> {
        let (call, request) = self.open(request, Need::Administer)?;
        bans::add(call, Kind::Allow, request).await.map(Response::new)
    }

    async fn remove_allows(
        &self,
        request: Request<pb::RemoveRequest>,
    ) -> Answer<pb::RemoveResponse> {
        let (call, request) = self.open(request, Need::Administer)?;
        bans::remove(call, Kind::Allow, request).await.map(Response::new)
    }

    async fn list_allows(&self, request: Request<pb::ListRequest>) -> Answer<pb::ListResponse> {
        let (_, request) = self.open(request, Need::ReadBans)?;
        listing::list(&self.roles, Kind::Allow, &request).map(Response::new)
    }

    async fn explain(&self, request: Request<pb::ExplainRequest>) -> Answer<pb::ExplainResponse> {
        let (_, request) = self.open(request, Need::ReadBans)?;
        listing::explain(&self.roles, &self.stats.traffic, &request.address).map(Response::new)
    }

    async fn release_set(
        &self,
        request: Request<pb::ReleaseRequest>,
    ) -> Answer<pb::ReleaseResponse> {
        let (call, request) = self.open(request, Need::Administer)?;
        operate::release(call, request).await.map(Response::new)
    }

    async fn drain_upstream(
        &self,
        request: Request<pb::UpstreamRequest>,
    ) -> Answer<pb::Enforcement> {
        let (call, request) = self.open(request, Need::Administer)?;
        detached(operate::set_drained(call, self.draining.clone(), request, true)).await
    }

    async fn resume_upstream(
        &self,
        request: Request<pb::UpstreamRequest>,
    ) -> Answer<pb::Enforcement> {
        let (call, request) = self.open(request, Need::Administer)?;
        detached(operate::set_drained(call, self.draining.clone(), request, false)).await
    }

    async fn list_sessions(
        &self,
        request: Request<pb::ListSessionsRequest>,
    ) -> Answer<pb::ListSessionsResponse> {
        let (Call { roles, .. }, request) = self.open(request, Need::ReadAll)?;
        let page_size = listing::page_size(request.page_size);
        detached(async move { sessions::list(&roles, &request, page_size).await }).await
    }

    async fn revoke_sessions(
        &self,
        request: Request<pb::RevokeRequest>,
    ) -> Answer<pb::RevokeResponse> {
        let (call, request) = self.open(request, Need::Administer)?;
        detached(sessions::revoke(call, request)).await
    }

    async fn get_traffic(
        &self,
        request: Request<pb::TrafficRequest>,
    ) -> Answer<pb::TrafficResponse> {
        let (_, request) = self.open(request, Need::ReadAll)?;
        let config = &self.engine.view().config;
        if !request.service.is_empty() && !config.services.contains_key(&request.service) {
            let names = config.services.keys().join(", ");
            return Err(Status::not_found(format!(
                "there is no service {:?}; there are: {names}",
                request.service
            )));
        }
        tokio::task::block_in_place(|| self.stats.traffic.report(&request)).map(Response::new)
    }

    async fn get_cache_stats(
        &self,
        request: Request<pb::CacheStatsRequest>,
    ) -> Answer<pb::CacheStatsResponse> {
        let (_, request) = self.open(request, Need::ReadAll)?;
        let link = cache::link(&self.roles)?;
        let settings = &self.engine.view().config.stats;
        stats::cache::report(&link, settings, &request)
            .await
            .map(Response::new)
            .map_err(unavailable)
    }

    async fn accept_store(&self, request: Request<pb::AcceptRequest>) -> Answer<pb::Enforcement> {
        let (call, request) = self.open(request, Need::Administer)?;
        detached(operate::accept_store(call, request)).await
    }

    async fn await_version(&self, request: Request<pb::AwaitRequest>) -> Answer<pb::Enforcement> {
        let (call, request) = self.open(request, Need::ReadBans)?;
        operate::await_version(call, request).await.map(Response::new)
    }

    async fn get_status(&self, request: Request<pb::StatusRequest>) -> Answer<pb::StatusResponse> {
        self.open(request, Need::ReadAll)?;
        Ok(Response::new(tokio::task::block_in_place(|| self.status.report())))
    }

    async fn list_audit(&self, request: Request<pb::AuditRequest>) -> Answer<pb::AuditResponse> {
        let (_, request) = self.open(request, Need::ReadAll)?;
        listing::audit(&self.roles, &self.engine, &request).await.map(Response::new)
    }
}
