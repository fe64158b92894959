//! `session list` and `session revoke`.

use anyhow::Result;
use sidegate_proto as pb;
use sidegate_shared::plural::count;

use crate::{
    client::{call, pages},
    flags::{Common, Session},
    output::{Text, require_enforced},
};

pub async fn run(common: &Common, command: Session) -> Result<()> {
    match command {
        Session::List { user, service, limit } => {
            let [user, service] = [user, service].map(Option::unwrap_or_default);
            list(common, pb::ListSessionsRequest { service, user, ..Default::default() }, limit)
                .await
        }
        Session::Revoke { id, user, service, change } => {
            let [id, user, service] = [id, user, service].map(Option::unwrap_or_default);
            let request = pb::RevokeRequest {
                service,
                id,
                user,
                reason: change.reason(),
                wait: change.wait(),
            };
            let done = call(common, async |mut admin| admin.revoke_sessions(request.clone()).await)
                .await?;
            Text::done(
                &format!("Revoked {}", count(done.revoked, "session", "sessions")),
                done.enforcement.as_ref(),
            )
            .print(common, &done)?;
            require_enforced(done.enforcement.as_ref())
        }
    }
}

async fn list(common: &Common, filter: pb::ListSessionsRequest, limit: usize) -> Result<()> {
    let (sessions, more) = pages(limit, async |page_size, page_token| {
        let request = pb::ListSessionsRequest { page_size, page_token, ..filter.clone() };
        call(common, async |mut admin| admin.list_sessions(request.clone()).await)
            .await
            .map(|page| (page.sessions, page.next_page_token))
    })
    .await?;
    let mut text = Text::default();
    let rows = sessions.iter().cloned().map(|session| {
        [session.handle, session.service, session.user, session.permissions, session.expires_at]
    });
    text.table(["HANDLE", "SERVICE", "USER", "PERMISSIONS", "ENDS"], rows);
    if more {
        text.line("There are more: raise --limit, or give --user.");
    } else if sessions.is_empty() {
        text.line("0 sessions.");
    }
    text.print(common, &serde_json::json!({ "sessions": sessions, "more": more }))
}
