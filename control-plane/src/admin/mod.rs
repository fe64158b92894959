//! The admin API: who may call what. The work is in the modules beside this one.

mod addition;
mod bans;
pub mod change;
mod listing;
mod operate;
pub mod status;

use std::sync::Arc;

use itertools::Itertools;
use sidegate_proto::{self as pb, admin_server::Admin};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use self::{bans::Kind, change::Call};
use crate::{Plane, auth::Need, sessions, stats};

pub struct AdminService(pub Arc<Plane>);

type Answer<T> = Result<Response<T>, Status>;

impl AdminService {
    fn open<T>(&self, request: Request<T>, need: Need) -> Result<(Call, T), Status> {
        let author = self.0.tokens.check(request.metadata(), need)?;
        let is_admin = self.0.tokens.check(request.metadata(), Need::Administer).is_ok();
        Ok((Call::new(self.0.clone(), author, is_admin), request.into_inner()))
    }
}

/// For a failure of Redis or the disk, which may pass.
pub fn unavailable(error: anyhow::Error) -> Status {
    Status::unavailable(format!("{error:#}"))
}

fn not_stored(error: anyhow::Error) -> Status {
    unavailable(error.context("the change could not be stored"))
}

/// Runs work to its end even if the caller hangs up, so that it is never left half done.
pub async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> Answer<T> {
    tokio::spawn(work)
        .await
        .map_err(|error| Status::internal(error.to_string()))?
        .map(Response::new)
}

#[tonic::async_trait]
impl Admin for AdminService {
    type ExportBansStream = ReceiverStream<Result<pb::ExportResponse, Status>>;

    async fn add_bans(&self, request: Request<pb::AddRequest>) -> Answer<pb::AddResponse> {
        let (call, request) = self.open(request, Need::Ban)?;
        detached(bans::add(call, Kind::Ban, request)).await
    }

    async fn remove_bans(&self, request: Request<pb::RemoveRequest>) -> Answer<pb::RemoveResponse> {
        let (call, request) = self.open(request, Need::Ban)?;
        detached(bans::remove(call, Kind::Ban, request)).await
    }

    async fn list_bans(&self, request: Request<pb::ListRequest>) -> Answer<pb::ListResponse> {
        let (_, request) = self.open(request, Need::ReadBans)?;
        listing::list(&self.0, Kind::Ban, &request).map(Response::new)
    }

    async fn import_bans(
        &self,
        request: Request<Streaming<pb::ImportRequest>>,
    ) -> Answer<pb::AddResponse> {
        let (call, requests) = self.open(request, Need::Ban)?;
        let addition = addition::gather(&call, requests).await?;
        detached(addition.store(call)).await
    }

    async fn export_bans(
        &self,
        request: Request<pb::ExportRequest>,
    ) -> Answer<Self::ExportBansStream> {
        self.open(request, Need::ReadBans)?;
        listing::export(&self.0).map(Response::new)
    }

    async fn add_allows(&self, request: Request<pb::AddRequest>) -> Answer<pb::AddResponse> {
        let (call, request) = self.open(request, Need::Administer)?;
        detached(bans::add(call, Kind::Allow, request)).await
    }

    async fn remove_allows(
        &self,
        request: Request<pb::RemoveRequest>,
    ) -> Answer<pb::RemoveResponse> {
        let (call, request) = self.open(request, Need::Administer)?;
        detached(bans::remove(call, Kind::Allow, request)).await
    }

    async fn list_allows(&self, request: Request<pb::ListRequest>) -> Answer<pb::ListResponse> {
        let (_, request) = self.open(request, Need::ReadBans)?;
        listing::list(&self.0, Kind::Allow, &request).map(Response::new)
    }

    async fn explain(&self, request: Request<pb::ExplainRequest>) -> Answer<pb::ExplainResponse> {
        let (_, request) = self.open(request, Need::ReadBans)?;
        listing::explain(&self.0, &request.address).map(Response::new)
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
        detached(operate::set_drained(call, request, true)).await
    }

    async fn resume_upstream(
        &self,
        request: Request<pb::UpstreamRequest>,
    ) -> Answer<pb::Enforcement> {
        let (call, request) = self.open(request, Need::Administer)?;
        detached(operate::set_drained(call, request, false)).await
    }

    async fn list_sessions(
        &self,
        request: Request<pb::ListSessionsRequest>,
    ) -> Answer<pb::ListSessionsResponse> {
        let (Call { plane, .. }, request) = self.open(request, Need::ReadAll)?;
        let page_size = listing::page_size(request.page_size);
        detached(async move { sessions::operator::list(&plane, &request, page_size).await }).await
    }

    async fn revoke_sessions(
        &self,
        request: Request<pb::RevokeRequest>,
    ) -> Answer<pb::RevokeResponse> {
        let (call, request) = self.open(request, Need::Administer)?;
        detached(sessions::operator::revoke(call, request)).await
    }

    async fn get_traffic(
        &self,
        request: Request<pb::TrafficRequest>,
    ) -> Answer<pb::TrafficResponse> {
        let (_, request) = self.open(request, Need::ReadAll)?;
        let config = &self.0.engine.view().config;
        if !request.service.is_empty() && !config.services.contains_key(&request.service) {
            let names = config.services.keys().join(", ");
            return Err(Status::not_found(format!(
                "there is no service {:?}; there are: {names}",
                request.service
            )));
        }
        tokio::task::block_in_place(|| self.0.traffic.report(&request)).map(Response::new)
    }

    async fn get_cache_stats(
        &self,
        request: Request<pb::CacheStatsRequest>,
    ) -> Answer<pb::CacheStatsResponse> {
        let (_, request) = self.open(request, Need::ReadAll)?;
        stats::cache::report(&self.0, &request).await.map(Response::new)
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
        Ok(Response::new(tokio::task::block_in_place(|| status::report(&self.0))))
    }

    async fn list_audit(&self, request: Request<pb::AuditRequest>) -> Answer<pb::AuditResponse> {
        let (_, request) = self.open(request, Need::ReadAll)?;
        listing::audit(&self.0, &request).await.map(Response::new)
    }
}
