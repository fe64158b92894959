//! An operator's calls about sessions: list and revoke.

use std::sync::Arc;

use sidegate_proto as pb;
use sidegate_shared::{
    sessions::{IdHash, is_id},
    time::rfc3339,
};
use tonic::Status;

use super::call::{Call, Waiting};
use crate::{
    api::{sessions::has_sessions_of, unavailable},
    role::Roles,
    sessions::{SessionWatcher, gated},
};

/// The watchers that a request means.
fn chosen(roles: &Roles, service: &str) -> Result<Vec<Arc<SessionWatcher>>, Status> {
    let (active, _) = roles.active()?;
    let view = roles.view();
    let names: Vec<_> = gated(&view.config)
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
    names.into_iter().map(|name| active.sessions.of(name)).collect()
}

pub async fn list(
    roles: &Roles,
    request: &pb::ListSessionsRequest,
    page_size: usize,
) -> Result<pb::ListSessionsResponse, Status> {
    let (from_service, from) = request.page_token.split_once(' ').unwrap_or_default();
    let from = IdHash::from_hex(from);
    let mut sessions = Vec::new();
    for watcher in chosen(roles, &request.service)?
        .iter()
        .filter(|watcher| watcher.service.as_str() >= from_service)
    {
        if watcher.service != from_service {
            watcher.gather(false).await.map_err(unavailable)?;
        }
        let from = from.filter(|_| watcher.service == from_service);
        let found = tokio::task::block_in_place(|| {
            watcher.table.find(page_size + 1 - sessions.len(), |hash, login| {
                Some(hash) >= from && (request.user.is_empty() || login.user == request.user)
            })
        });
        sessions.extend(found.into_iter().map(|(hash, login, tracked)| pb::Session {
            service: watcher.service.clone(),
            handle: hash.to_string(),
            user: login.user.into(),
            permissions: login.grants.permissions.to_string(),
            expires_at: tracked.expires_ms().map(rfc3339).unwrap_or_default(),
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
    let waiting = Waiting::of(request.wait.as_ref(), &request.reason)?;
    if request.id.is_empty() == request.user.is_empty() {
        return Err(Status::invalid_argument("give either a session's id or handle, or a user"));
    }
    let watchers = chosen(&call.roles, &request.service)?;
    let handle = IdHash::from_hex(&request.id);
    let mut revoked = 0;
    for watcher in &watchers {
        if !request.user.is_empty()
            || handle.is_some_and(|handle| watcher.table.tracked(handle).is_none())
        {
            watcher.gather(!request.user.is_empty()).await.map_err(unavailable)?;
        }
        let mut ids: Vec<String> = match request.user.as_str() {
            "" => handle
                .and_then(|handle| watcher.table.tracked(handle))
                .map(|tracked| tracked.id.into())
                .into_iter()
                .collect(),
            user => watcher
                .table
                .find(usize::MAX, |_, login| login.user == user)
                .into_iter()
                .map(|(.., tracked)| tracked.id.into())
                .collect(),
        };
        ids.extend(Some(request.id.clone()).filter(|id| ids.is_empty() && is_id(id)));
        for id in ids {
            revoked += u64::from(watcher.kill(&id, false).await.map_err(unavailable)?);
        }
    }
    let tests: Vec<_> = watchers.iter().map(|watcher| has_sessions_of(watcher)).collect();
    if revoked > 0 {
        let mut turn = call.engine.turn().await;
        // What was given may be a raw id, so it is not written down.
        let subject = if request.user.is_empty() {
            "one session".to_owned()
        } else {
            format!("{revoked} of user {}", request.user)
        };
        turn.audit(&call.author, "session revoke", subject, &request.reason);
        // It has happened, whether or not Redis has room for this.
        turn.observe().await;
    }
    let (_, version) = call.roles.active()?;
    Ok(pb::RevokeResponse {
        revoked,
        enforcement: Some(
            call.wait_for(version, waiting, |member| tests.iter().all(|knows| knows(member)))
                .await?,
        ),
    })
}
