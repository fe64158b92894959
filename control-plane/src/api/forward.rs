//! A standby passes API calls on to the active control plane, so any client can use any of them.

use std::sync::Arc;

use anyhow::Result;
use axum::{
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use http::HeaderValue;
use sidegate_proto::connect::ClientTls;
use tonic::Status;
use tower::ServiceExt;

use super::json;
use crate::{
    auth::Tokens,
    role::{Role, Roles},
};

/// Keeps two standbys from passing a call back and forth.
const FORWARDED: &str = "sidegate-forwarded";

pub struct Forwarder {
    pub tokens: Arc<Tokens>,
    pub roles: Roles,
    pub peer_tls: ClientTls,
    /// This control plane has TLS, so calls to it are passed on only with TLS.
    pub needs_tls: bool,
}

pub async fn to_active(
    State(forwarder): State<Arc<Forwarder>>,
    request: Request,
    next: Next,
) -> Response {
    let is_json = request.uri().path().starts_with(json::PREFIX);
    let refuse = |status: Status| if is_json { json::failure(&status) } else { status.into_http() };
    let role_changes = forwarder.roles.next_change();
    let Role::Standby(url) = forwarder.roles.now() else {
        // Checked before the body is read, so that a stranger cannot make the control plane buffer one.
        return match forwarder.tokens.identify(request.headers()) {
            Ok(_) => next.run(request).await,
            Err(status) => refuse(status),
        };
    };
    let failure = tokio::select! {
        outcome = pass_on(&forwarder, &url, request) => match outcome {
            Ok(response) => return response,
            Err(error) => error.root_cause().to_string(),
        },
        () = role_changes => "it is no longer active".to_owned(),
    };
    refuse(Status::unavailable(format!(
        "this control plane is a standby, and cannot reach the active one at {url}: {failure}"
    )))
}

/// Each call has its own connection, so that one stalled sidecar cannot hold up the others.
async fn pass_on(forwarder: &Forwarder, url: &str, mut request: Request) -> Result<Response> {
    let again = request.headers_mut().insert(FORWARDED, HeaderValue::from_static("1")).is_some();
    anyhow::ensure!(!again, "its --advertise URL leads to a standby");
    // The URL comes from Redis, and the call carries a token.
    anyhow::ensure!(!forwarder.needs_tls || url.starts_with("https://"), "it does not use TLS");
    let channel = forwarder.peer_tls.endpoint(url)?.connect().await?;
    Ok(channel.oneshot(request.map(tonic::body::Body::new)).await?.map(Body::new))
}
