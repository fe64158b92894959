//! An operator's calls about sessions: list and revoke.

use std::sync::Arc;

use sidegate_proto as pb;
use sidegate_shared::{
    sessions::{IdHash, is_id},
    time::rfc3339,
};
use tonic::Status;

use super::Keeper;
use crate::{
    Plane,
    admin::{
        change::{Call, Patience},
        unavailable,
    },
};

/// The keepers that a request means.
fn chosen(plane: &Plane, service: &str) -> Result<Vec<Arc<Keeper>>, Status> {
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
    names.into_iter().map(|name| plane.keeper(name)).collect()
}

pub async fn list(
    plane: &Plane,
    request: &pb::ListSessionsRequest,
    page_size: usize,
) -> Result<pb::ListSessionsResponse, Status> {
    let (from_service, from) = request.page_token.split_once(' ').unwrap_or_default();
    let (mut sessions, from) = (Vec::new(), IdHash::from_hex(from));
    for keeper in chosen(plane, &request.service)?
        .iter()
        .filter(|keeper| keeper.service.as_str() >= from_service)
    {
        if keeper.service != from_service {
            keeper.gather(plane, false).await.map_err(unavailable)?;
        }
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
            permissions: login.grants.permissions.to_string(),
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
    let (keepers, handle, mut revoked) =
        (chosen(&call.plane, &request.service)?, IdHash::from_hex(&request.id), 0);
    for keeper in &keepers {
        if !request.user.is_empty()
            || handle.is_some_and(|handle| keeper.table.tracked(handle).is_none())
        {
            keeper.gather(&call.plane, !request.user.is_empty()).await.map_err(unavailable)?;
        }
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
        // It has happened, whether or not Redis has room for this.
        turn.observe().await;
    } else {
        drop(turn);
    }
    let (_, version) = call.plane.engine.active()?;
    Ok(pb::RevokeResponse {
        revoked,
        enforcement: Some(
            call.wait_for(version, patience, |member| tests.iter().all(|knows| knows(member)))
                .await,
        ),
    })
}
