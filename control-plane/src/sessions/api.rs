//! The sidecars' slow path: looking a session up, moving it, and settling logins and logouts.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use sidegate_proto::{self as pb, SessionState, sessions_server::Sessions};
use sidegate_shared::sessions::{Session, is_id};
use tonic::{Request, Response, Status};

use super::{Keeper, moves::Resolved};
use crate::{
    Plane,
    admin::{detached, unavailable},
    auth::Need,
    fleet::roster::Member,
};

/// How long a login or a logout waits for the other sidecars.
const SETTLE_WAIT: Duration = Duration::from_millis(500);

pub struct SessionsService(pub Arc<Plane>);

impl SessionsService {
    fn open<T>(
        &self,
        request: Request<T>,
        parts: impl Fn(&T) -> (&String, Vec<&String>),
    ) -> Result<(Arc<Keeper>, T), Status> {
        self.0.tokens.check(request.metadata(), Need::Follow)?;
        let (service, ids) = parts(request.get_ref());
        if !ids.iter().all(|id| is_id(id)) {
            return Err(Status::invalid_argument("that cannot be a session's id"));
        }
        Ok((self.0.keeper(service)?, request.into_inner()))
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

impl Keeper {
    /// A test of whether a sidecar has all that this keeper knows now. Other services' sidecars pass it.
    pub(super) fn is_known_to(&self) -> impl Fn(&Member) -> bool + use<> {
        let (service, sequence) = (self.service.clone(), *self.table.sequence.borrow());
        move |member| member.service != service || member.sessions >= Some(sequence)
    }
}

#[tonic::async_trait]
impl Sessions for SessionsService {
    async fn look_up(
        &self,
        request: Request<pb::LookUpRequest>,
    ) -> Result<Response<pb::Standing>, Status> {
        let (keeper, request) =
            self.open(request, |request| (&request.service, vec![&request.id]))?;
        self.0.metrics.session_lookups.inc();
        detached(async move {
            let resolved = keeper.resolve(&request.id).await.map_err(unavailable)?;
            Ok(pb::Standing {
                signatures: keeper.signer.signatures(&request.id),
                ..standing(resolved)
            })
        })
        .await
    }

    async fn r#move(
        &self,
        request: Request<pb::MoveRequest>,
    ) -> Result<Response<pb::Standing>, Status> {
        let (keeper, request) = self.open(request, |request| {
            (&request.service, request.to.iter().map(|to| &to.id).chain([&request.id]).collect())
        })?;
        let to = request.to.ok_or_else(|| Status::invalid_argument("a move needs a new id"))?;
        detached(
            async move { keeper.move_to(&request.id, to).await.map(standing).map_err(unavailable) },
        )
        .await
    }

    async fn settle(
        &self,
        request: Request<pb::SettleRequest>,
    ) -> Result<Response<pb::SettleResponse>, Status> {
        let (keeper, request) = self.open(request, |request| {
            (
                &request.service,
                [&request.old_id, &request.new_id]
                    .into_iter()
                    .filter(|id| !id.is_empty())
                    .collect(),
            )
        })?;
        let plane = self.0.clone();
        detached(async move {
            let [old, new] = [&request.old_id, &request.new_id]
                .map(|id| Some(id.as_str()).filter(|id| !id.is_empty()));
            let superseded = keeper
                .settle(request.occasion(), old, new, request.was_live)
                .await
                .map_err(unavailable)?;
            let knows = keeper.is_known_to();
            plane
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
