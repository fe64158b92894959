//! The sidecars' slow path: looking a session up, moving it, and settling logins and logouts.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use sidegate_proto::{self as pb, SessionState, sessions_server::Sessions};
use sidegate_shared::sessions::{Session, is_id};
use tonic::{Request, Response, Status};

use super::{detached, unavailable};
use crate::{
    auth::{Need, Tokens},
    fleet::roster::Member,
    metrics::Metrics,
    role::Roles,
    sessions::{SessionWatcher, moves::Resolved},
};

/// How long a login or a logout waits for the other sidecars.
const SETTLE_WAIT: Duration = Duration::from_millis(500);

pub struct SessionsService {
    pub tokens: Arc<Tokens>,
    pub roles: Roles,
    pub metrics: Arc<Metrics>,
}

impl SessionsService {
    fn open<T>(
        &self,
        request: Request<T>,
        parts: impl Fn(&T) -> (&String, Vec<&String>),
    ) -> Result<(Arc<SessionWatcher>, T), Status> {
        self.tokens.check(request.metadata(), Need::Follow)?;
        let (service, ids) = parts(request.get_ref());
        if !ids.iter().all(|id| is_id(id)) {
            return Err(Status::invalid_argument("that cannot be a session's id"));
        }
        Ok((self.roles.active()?.0.sessions.of(service)?, request.into_inner()))
    }
}

fn standing(Resolved { session, pointer, .. }: Resolved) -> pb::Standing {
    match session {
        Some(Session::Live(login)) => pb::Standing {
            state: SessionState::Live.into(),
            user: login.user.into(),
            permissions: login.grants.permissions.to_string(),
            moved: pointer,
            signatures: Vec::new(),
        },
        None if pointer.is_none() => pb::Standing::default(),
        _ => pb::Standing { state: SessionState::Dead.into(), ..Default::default() },
    }
}

/// A test of whether a sidecar has all that a watcher knows now. Other services' sidecars pass it.
pub fn has_sessions_of(watcher: &SessionWatcher) -> impl Fn(&Member) -> bool + use<> {
    let service = watcher.service.clone();
    let sequence = *watcher.table.sequence.borrow();
    move |member| member.service != service || member.sessions >= Some(sequence)
}

#[tonic::async_trait]
impl Sessions for SessionsService {
    async fn look_up(
        &self,
        request: Request<pb::LookUpRequest>,
    ) -> Result<Response<pb::Standing>, Status> {
        let (watcher, request) =
            self.open(request, |request| (&request.service, vec![&request.id]))?;
        self.metrics.session_lookups.inc();
        detached(async move {
            let resolved = watcher.resolve(&request.id).await.map_err(unavailable)?;
            Ok(pb::Standing {
                signatures: watcher.signer.signatures(&request.id),
                ..standing(resolved)
            })
        })
        .await
    }

    async fn r#move(
        &self,
        request: Request<pb::MoveRequest>,
    ) -> Result<Response<pb::Standing>, Status> {
        let (watcher, request) = self.open(request, |request| {
            (&request.service, request.to.iter().map(|to| &to.id).chain([&request.id]).collect())
        })?;
        let to = request.to.ok_or_else(|| Status::invalid_argument("a move needs a new id"))?;
        detached(async move {
            watcher.move_to(&request.id, to).await.map(standing).map_err(unavailable)
        })
        .await
    }

    async fn settle(
        &self,
        request: Request<pb::SettleRequest>,
    ) -> Result<Response<pb::SettleResponse>, Status> {
        let (watcher, request) = self.open(request, |request| {
            (
                &request.service,
                [&request.old_id, &request.new_id]
                    .into_iter()
                    .filter(|id| !id.is_empty())
                    .collect(),
            )
        })?;
        let (active, _) = self.roles.active()?;
        detached(async move {
            let [old, new] = [&request.old_id, &request.new_id]
                .map(|id| Some(id.as_str()).filter(|id| !id.is_empty()));
            let superseded = watcher
                .settle(request.occasion(), old, new, request.was_live)
                .await
                .map_err(unavailable)?;
            let knows = has_sessions_of(&watcher);
            active
                .fleet
                .roster
                .await_all(
                    |member| !member.is_connected() || knows(member),
                    Instant::now(),
                    SETTLE_WAIT,
                )
                .await;
            Ok(pb::SettleResponse { superseded })
        })
        .await
    }
}
