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
use tonic::Status;
use tower::ServiceExt;

use crate::{Plane, engine::Role, json};

/// Keeps two standbys from passing a call back and forth.
const FORWARDED: &str = "sidegate-forwarded";

pub async fn to_active(State(plane): State<Arc<Plane>>, request: Request, next: Next) -> Response {
    let is_json = request.uri().path().starts_with(json::PREFIX);
    let refuse = |status: Status| if is_json { json::failure(&status) } else { status.into_http() };
    let mut roles = plane.engine.roles();
    let role = roles.borrow_and_update().clone();
    let Role::Standby(url) = role else {
        // Checked before the body is read, so that a stranger cannot make the control plane buffer one.
        return match plane.tokens.identify(request.headers()) {
            Ok(_) => next.run(request).await,
            Err(status) => refuse(status),
        };
    };
    let failure = tokio::select! {
        outcome = pass_on(&plane, &url, request) => match outcome {
            Ok(response) => return response,
            Err(error) => error.root_cause().to_string(),
        },
        _ = roles.changed() => "it is no longer active".to_owned(),
    };
    refuse(Status::unavailable(format!(
        "this control plane is a standby, and cannot reach the active one at {url}: {failure}"
    )))
}

/// Each call has its own connection, so that one stalled sidecar cannot hold up the others.
async fn pass_on(plane: &Plane, url: &str, mut request: Request) -> Result<Response> {
    let again = request.headers_mut().insert(FORWARDED, HeaderValue::from_static("1")).is_some();
    anyhow::ensure!(!again, "its --advertise URL leads to a standby");
    // The URL comes from Redis, and the call carries a token.
    anyhow::ensure!(
        plane.certificates.is_none() || url.starts_with("https://"),
        "it does not use TLS"
    );
    let channel = plane.peer_tls.endpoint(url)?.connect().await?;
    Ok(channel.oneshot(request.map(tonic::body::Body::new)).await?.map(Body::new))
}
