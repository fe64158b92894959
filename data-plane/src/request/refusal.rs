//! Every way in which a request can end without an upstream's answer, and what the client is then told.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use sidegate_shared::{path::Ambiguous, policy};

use crate::metrics::Decision;

pub enum Refusal {
    NotReady,
    Banned(Answer),
    Limited {
        answer: Answer,
        limit: Arc<str>,
        retry_after: Duration,
    },
    /// These two redirect if they have a location.
    NoSession(Option<HeaderValue>),
    Denied(Option<HeaderValue>),
    SessionUnknowable,
    HandoverFailed,
    Malformed(&'static str),
    UnknownCoding,
    BodyTooLarge,
    SlowBody,
    NoUpstream,
    UpstreamFailed,
    UpstreamTimedOut,
}

impl From<Ambiguous> for Refusal {
    fn from(_: Ambiguous) -> Self {
        Self::Malformed("servers read this path in different ways")
    }
}

/// An answer of the sidecar's own; with no status, the connection is closed instead.
#[derive(Clone)]
pub struct Answer {
    status: Option<StatusCode>,
    content_type: HeaderValue,
    body: Bytes,
}

impl Answer {
    fn text(status: StatusCode, body: Bytes) -> Self {
        Self {
            status: Some(status),
            content_type: HeaderValue::from_static("text/plain; charset=utf-8"),
            body,
        }
    }

    pub fn configured(settings: &policy::Refusal, default: StatusCode) -> Self {
        let status = settings.status.unwrap_or(default);
        let body = settings
            .body
            .clone()
            .unwrap_or_else(|| format!("{}\n", status.canonical_reason().unwrap_or("Refused")));
        let plain = Self::text(status, body.into());
        Self {
            status: plain.status.filter(|_| !settings.close),
            content_type: settings.content_type.clone().unwrap_or(plain.content_type),
            body: plain.body,
        }
    }

    pub fn closes(&self) -> bool {
        self.status.is_none()
    }
}

impl Refusal {
    pub fn decision(&self) -> Decision {
        match self {
            Self::NotReady => Decision::NotReady,
            Self::Banned(_) => Decision::Banned,
            Self::Limited { .. } => Decision::Limited,
            Self::Malformed(_) | Self::UnknownCoding | Self::BodyTooLarge | Self::SlowBody => {
                Decision::Invalid
            }
            Self::NoSession(_) => Decision::NoSession,
            Self::Denied(_) => Decision::Denied,
            Self::SessionUnknowable
            | Self::HandoverFailed
            | Self::NoUpstream
            | Self::UpstreamFailed
            | Self::UpstreamTimedOut => Decision::Failed,
        }
    }

    /// For the access log, and as the body of answers that cannot be configured.
    pub fn reason(&self) -> &str {
        match self {
            Self::NotReady => "the sidecar has no snapshot yet",
            Self::Banned(_) => "blacklist",
            Self::Limited { limit, .. } => limit,
            Self::NoSession(_) => "this needs a login",
            Self::Denied(_) => "this needs a permission",
            Self::SessionUnknowable => "the session cannot be checked now",
            Self::HandoverFailed => "the session could not be handed over",
            Self::Malformed(cause) => cause,
            Self::UnknownCoding => "the only transfer coding that is supported is chunked",
            Self::BodyTooLarge => "the request's body is too large",
            Self::SlowBody => "the request's body came too slowly",
            Self::NoUpstream => "no upstream is available",
            Self::UpstreamFailed => "the upstream failed",
            Self::UpstreamTimedOut => "the upstream did not answer in time",
        }
    }

    /// `None` closes the connection.
    pub fn into_response(self) -> Option<Response<Bytes>> {
        let explained =
            |status, refusal: &Self| Answer::text(status, format!("{}\n", refusal.reason()).into());
        let mut extra = None;
        let answer = match self {
            Self::Banned(answer) => answer,
            Self::Limited { answer, retry_after: wait, .. } => {
                extra = Some((
                    header::RETRY_AFTER,
                    (wait.as_secs() + u64::from(wait.subsec_nanos() > 0)).into(),
                ));
                answer
            }
            Self::NoSession(Some(ref location)) | Self::Denied(Some(ref location)) => {
                extra = Some((header::LOCATION, location.clone()));
                explained(StatusCode::FOUND, &self)
            }
            Self::NoSession(None) => {
                extra = Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Cookie")));
                explained(StatusCode::UNAUTHORIZED, &self)
            }
            Self::UnknownCoding => explained(StatusCode::NOT_IMPLEMENTED, &self),
            Self::Denied(None) => explained(StatusCode::FORBIDDEN, &self),
            Self::Malformed(_) => explained(StatusCode::BAD_REQUEST, &self),
            Self::BodyTooLarge => explained(StatusCode::PAYLOAD_TOO_LARGE, &self),
            Self::SlowBody => explained(StatusCode::REQUEST_TIMEOUT, &self),
            Self::NotReady | Self::NoUpstream | Self::SessionUnknowable | Self::HandoverFailed => {
                explained(StatusCode::SERVICE_UNAVAILABLE, &self)
            }
            Self::UpstreamFailed => explained(StatusCode::BAD_GATEWAY, &self),
            Self::UpstreamTimedOut => explained(StatusCode::GATEWAY_TIMEOUT, &self),
        };
        let mut response = Response::new(answer.body);
        *response.status_mut() = answer.status?;
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, answer.content_type);
        // A cache in front must not show one client's refusal to the next.
        headers.insert(header::CACHE_CONTROL, const { HeaderValue::from_static("no-store") });
        headers.extend(extra);
        Some(response)
    }
}
