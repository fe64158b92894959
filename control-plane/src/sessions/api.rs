//! The calls about sessions: the sidecars' slow path, and an operator's list and revoke.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use sidegate_proto::{self as pb, SessionState, sessions_server::Sessions};
use sidegate_shared::{
    sessions::{IdHash, Session, is_id},
    time::rfc3339,
};
use tonic::{Request, Response, Status};

use super::{Keeper, moves::Resolved};
use crate::{
    Plane,
    admin::{
        change::{Call, Patience},
        detached,
    },
    auth::Need,
    fleet::roster::Member,
    redis::pushes::Mode,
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

fn unavailable(error: anyhow::Error) -> Status {
    Status::unavailable(format!("{error:#}"))
}

fn standing(Resolved { session, pointer, .. }: Resolved) -> pb::Standing {
    match session {
        Some(Session::Live(login)) => pb::Standing {
            state: SessionState::Live.into(),
            user: login.user.into(),
            permissions: login.permissions.to_string(),
            moved: pointer,
        },
        None if pointer.is_none() => pb::Standing::default(),
        _ => pb::Standing { state: SessionState::Dead.into(), ..Default::default() },
    }
}

impl Keeper {
    /// A test of whether a sidecar has all that this keeper knows now. Other services' sidecars pass it.
    fn is_known_to(&self) -> impl Fn(&Member) -> bool + use<> {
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
        detached(
            async move { keeper.resolve(&request.id).await.map(standing).map_err(unavailable) },
        )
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

/// The keepers that a request means, each with every session in its table.
async fn chosen(
    plane: &Plane,
    service: &str,
    always_scan: bool,
) -> Result<Vec<Arc<Keeper>>, Status> {
    let (view, _) = plane.engine.active()?;
    let names: Vec<_> = super::gated(&view.config)
        .map(|(name, _)| name)
        .filter(|name| service.is_empty() || *name == service)
        .collect();
    if names.is_empty() {
        let which = if service.is_empty() {
            "no service has".to_owned()
        } else {
            format!("there is no service {service:?} with")
        };
        return Err(Status::not_found(format!("{which} a sessions table with a key")));
    }
    let keepers =
        names.into_iter().map(|name| plane.keeper(name)).collect::<Result<Vec<_>, _>>()?;
    for keeper in &keepers {
        if always_scan || keeper.watch_mode() == Mode::Polling || !keeper.table.is_complete() {
            keeper.scan(false).await.map_err(unavailable)?;
        }
    }
    Ok(keepers)
}

pub async fn list(
    plane: &Plane,
    request: &pb::ListSessionsRequest,
    page_size: usize,
) -> Result<pb::ListSessionsResponse, Status> {
    let (from_service, from) = request.page_token.split_once(' ').unwrap_or_default();
    let (mut sessions, from) = (Vec::new(), IdHash::from_hex(from));
    for keeper in chosen(plane, &request.service, false)
        .await?
        .iter()
        .filter(|keeper| keeper.service.as_str() >= from_service)
    {
        let from = from.filter(|_| keeper.service == from_service);
        let found = tokio::task::block_in_place(|| {
            keeper.table.find(page_size + 1 - sessions.len(), |hash, login| {
                Some(hash) >= from && (request.user.is_empty() || login.user == request.user)
            })
        });
        sessions.extend(found.into_iter().map(|(hash, login, tracked)| pb::Session {
            service: keeper.service.clone(),
            handle: hash.to_string(),
            user: login.user.into(),
            permissions: login.permissions.to_string(),
            expires_at: tracked.expires_ms.map(rfc3339).unwrap_or_default(),
        }));
    }
    let next = sessions.drain(page_size.min(sessions.len())..).next();
    Ok(pb::ListSessionsResponse {
        sessions,
        next_page_token: next
            .map(|next| format!("{} {}", next.service, next.handle))
            .unwrap_or_default(),
    })
}

pub async fn revoke(call: Call, request: pb::RevokeRequest) -> Result<pb::RevokeResponse, Status> {
    let patience = Patience::of(request.wait.as_ref(), &request.reason)?;
    if request.id.is_empty() == request.user.is_empty() {
        return Err(Status::invalid_argument("give either a session's id or handle, or a user"));
    }
    let (keepers, handle, mut revoked) = (
        chosen(&call.plane, &request.service, !request.user.is_empty()).await?,
        IdHash::from_hex(&request.id),
        0,
    );
    for keeper in &keepers {
        let mut ids: Vec<String> = match request.user.as_str() {
            "" => handle
                .and_then(|handle| keeper.table.tracked(handle))
                .map(|tracked| tracked.id.into())
                .into_iter()
                .collect(),
            user => keeper
                .table
                .find(usize::MAX, |_, login| login.user == user)
                .into_iter()
                .map(|(.., tracked)| tracked.id.into())
                .collect(),
        };
        ids.extend(Some(request.id.clone()).filter(|id| ids.is_empty() && is_id(id)));
        for id in ids {
            revoked += u64::from(keeper.kill(&id, false).await.map_err(unavailable)?);
        }
    }
    let tests: Vec<_> = keepers.iter().map(|keeper| keeper.is_known_to()).collect();
    let (mut turn, _) = call.turn().await?;
    if revoked > 0 {
        // What was given may be a raw id, so it is not written down.
        let subject = if request.user.is_empty() {
            "one session".to_owned()
        } else {
            format!("{revoked} of user {}", request.user)
        };
        turn.audit(&call.author, "session revoke", subject, &request.reason);
    }
    let version = call.commit(turn).await?;
    Ok(pb::RevokeResponse {
        revoked,
        enforcement: Some(
            call.wait_for(version, patience, |member| tests.iter().all(|knows| knows(member)))
                .await,
        ),
    })
}
