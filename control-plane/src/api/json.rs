//! The admin API as JSON over HTTP. Each route calls the gRPC method of the same job, with the same messages.

use std::sync::Arc;

use axum::{
    Router,
    body::Bytes,
    extract::{State, rejection::BytesRejection},
    response::{IntoResponse, Response},
    routing::{any, on},
};
use http::{HeaderMap, Method, StatusCode, Uri, header};
use serde::{Serialize, de::DeserializeOwned};
use sidegate_proto::admin_server::Admin;
use tonic::{Code, Request, Status, metadata::MetadataMap};

use super::AdminService;

pub const PREFIX: &str = "/api/v1";

pub fn routes(admin: Arc<AdminService>) -> Router {
    let mut router = Router::new();
    macro_rules! routes {
        ($($verb:ident $path:literal $method:ident,)*) => {$(
            let handler = async |State(admin): State<Arc<AdminService>>, method: Method, uri: Uri, headers: HeaderMap, body: Result<Bytes, BytesRejection>| {
                let body = match body {
                    Ok(body) => body,
                    Err(rejection) if rejection.status() == StatusCode::PAYLOAD_TOO_LARGE => {
                        return error(rejection.status(), "a body can have 2 MB: send the targets in parts, or use `sidegate ban import`");
                    }
                    Err(rejection) => return error(rejection.status(), &rejection.body_text()),
                };
                answer(async { admin.$method(request(&method, &uri, headers, &body)?).await }.await)
            };
            router = router.route(&format!("{PREFIX}{}", $path), on(axum::routing::MethodFilter::$verb, handler));
        )*};
    }
    routes! {
        GET "/bans" list_bans,
        POST "/bans" add_bans,
        DELETE "/bans" remove_bans,
        GET "/allows" list_allows,
        POST "/allows" add_allows,
        DELETE "/allows" remove_allows,
        GET "/why" explain,
        GET "/status" get_status,
        GET "/audit" list_audit,
        GET "/traffic" get_traffic,
        GET "/cache-stats" get_cache_stats,
        GET "/sessions" list_sessions,
        DELETE "/sessions" revoke_sessions,
        POST "/drains" drain_upstream,
        DELETE "/drains" resume_upstream,
        POST "/release" release_set,
        POST "/accept-store" accept_store,
        POST "/await" await_version,
    }
    router
        .method_not_allowed_fallback(async || {
            error(StatusCode::METHOD_NOT_ALLOWED, "this path does not take this method")
        })
        .route(
            &format!("{PREFIX}/{{*path}}"),
            any(async || error(StatusCode::NOT_FOUND, "the API has no such path")),
        )
        .with_state(admin)
}

/// Only the `Authorization` header authenticates, and no other site can make a browser send that.
fn request<T: DeserializeOwned>(
    method: &Method,
    uri: &Uri,
    headers: HeaderMap,
    body: &[u8],
) -> Result<Request<T>, Status> {
    let message = match (method, uri.query()) {
        (&Method::GET | &Method::HEAD, query) => {
            serde_urlencoded::from_str(query.unwrap_or_default())
                .map_err(|error| format!("the query: {error}"))
        }
        (_, None) => {
            serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body))
                .map_err(|error| format!("the JSON body: {error}"))
        }
        (_, Some(_)) => Err("a change takes its fields in a JSON body, and no query".to_owned()),
    };
    Ok(Request::from_parts(
        MetadataMap::from_headers(headers),
        Default::default(),
        message.map_err(Status::invalid_argument)?,
    ))
}

fn answer(outcome: Result<tonic::Response<impl Serialize>, Status>) -> Response {
    outcome.map_or_else(
        |status| failure(&status),
        |response| reply(StatusCode::OK, response.get_ref()),
    )
}

pub fn failure(status: &Status) -> Response {
    let code = match status.code() {
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::FailedPrecondition | Code::ResourceExhausted => StatusCode::CONFLICT,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    error(code, status.message())
}

fn error(code: StatusCode, message: &str) -> Response {
    let challenge =
        (code == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
    (challenge, reply(code, &serde_json::json!({ "error": message }))).into_response()
}

fn reply(code: StatusCode, value: &impl Serialize) -> Response {
    let headers = [
        (header::CONTENT_TYPE, "application/json"),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (code, headers, serde_json::to_string(value).unwrap_or_default() + "\n").into_response()
}
