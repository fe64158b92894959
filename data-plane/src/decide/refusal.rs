//! Every way in which a request can end without an upstream's answer.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, StatusCode};
use sidegate_shared::{path::Ambiguous, policy};

use crate::{
    report::metrics::{Bound, Decision},
    wire::Flaw,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal<'a> {
    NotReady,
    Banned(&'a Page),
    Limited {
        page: &'a Page,
        limit: &'a str,
        retry_after: Duration,
    },
    TooManyInFlight,
    /// These two redirect if they have a location.
    NoSession(Option<&'a HeaderValue>),
    Denied(Option<&'a HeaderValue>),
    SessionUnknowable,
    HandoverFailed,
    Malformed(Flaw),
    AmbiguousPath,
    BodyTooLarge,
    SlowHeader,
    SlowBody,
    NoUpstream,
    NoUpstreamConnection,
    UpstreamFailed,
    UpstreamTimedOut,
    /// The client left first.
    Abandoned,
}

impl From<Ambiguous> for Refusal<'_> {
    fn from(_: Ambiguous) -> Self {
        Self::AmbiguousPath
    }
}

/// An answer that the config can change.
#[derive(Debug, PartialEq)]
pub struct Page {
    /// With none, the connection is closed instead.
    pub status: Option<StatusCode>,
    pub content_type: Option<HeaderValue>,
    pub body: Bytes,
}

impl Page {
    pub fn configured(settings: &policy::Refusal, default: StatusCode) -> Self {
        let status = settings.status.unwrap_or(default);
        let plain = || format!("{}\n", status.canonical_reason().unwrap_or("Refused"));
        Self {
            status: (!settings.close).then_some(status),
            content_type: settings.content_type.clone(),
            body: settings.body.clone().unwrap_or_else(plain).into(),
        }
    }
}

impl<'a> Refusal<'a> {
    pub fn decision(self) -> Option<Decision> {
        Some(match self {
            Self::NotReady => Decision::NotReady,
            Self::Banned(_) => Decision::Banned,
            Self::Limited { .. } | Self::TooManyInFlight => Decision::Limited,
            Self::Malformed(_)
            | Self::AmbiguousPath
            | Self::BodyTooLarge
            | Self::SlowHeader
            | Self::SlowBody => Decision::Invalid,
            Self::NoSession(_) => Decision::NoSession,
            Self::Denied(_) => Decision::Denied,
            Self::SessionUnknowable
            | Self::HandoverFailed
            | Self::NoUpstream
            | Self::NoUpstreamConnection
            | Self::UpstreamFailed
            | Self::UpstreamTimedOut => Decision::Failed,
            Self::Abandoned => return None,
        })
    }

    /// For the access log, and as the body of answers that cannot be configured.
    pub fn reason(self) -> &'a str {
        match self {
            Self::NotReady => "the sidecar has no snapshot yet",
            Self::Banned(_) => "blacklist",
            Self::Limited { limit, .. } => limit,
            Self::TooManyInFlight => "this address has too many requests in flight",
            Self::NoSession(_) => "this needs a login",
            Self::Denied(_) => "this needs a permission",
            Self::SessionUnknowable => "the session cannot be checked now",
            Self::HandoverFailed => "the session could not be handed over",
            Self::Malformed(flaw) => flaw.text(),
            Self::AmbiguousPath => "servers read this path in different ways",
            Self::BodyTooLarge => "the request's body is too large",
            Self::SlowHeader => "the request's header came too slowly",
            Self::SlowBody => "the request's body came too slowly",
            Self::NoUpstream => "no upstream is available",
            Self::NoUpstreamConnection => "the sidecar has too many upstream connections",
            Self::UpstreamFailed => "the upstream failed",
            Self::UpstreamTimedOut => "the upstream did not answer in time",
            Self::Abandoned => "",
        }
    }

    /// `None` closes the connection, or resets the stream, with no answer.
    pub fn status(self) -> Option<StatusCode> {
        Some(match self {
            Self::Banned(page) | Self::Limited { page, .. } => page.status?,
            Self::TooManyInFlight => StatusCode::TOO_MANY_REQUESTS,
            Self::NoSession(Some(_)) | Self::Denied(Some(_)) => StatusCode::FOUND,
            Self::NoSession(None) => StatusCode::UNAUTHORIZED,
            Self::Denied(None) => StatusCode::FORBIDDEN,
            Self::Malformed(Flaw::Coding) => StatusCode::NOT_IMPLEMENTED,
            Self::Malformed(Flaw::TooLarge) => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::Malformed(_) | Self::AmbiguousPath => StatusCode::BAD_REQUEST,
            Self::BodyTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::SlowHeader | Self::SlowBody => StatusCode::REQUEST_TIMEOUT,
            Self::NotReady
            | Self::NoUpstream
            | Self::NoUpstreamConnection
            | Self::SessionUnknowable
            | Self::HandoverFailed => StatusCode::SERVICE_UNAVAILABLE,
            Self::UpstreamFailed => StatusCode::BAD_GATEWAY,
            Self::UpstreamTimedOut => StatusCode::GATEWAY_TIMEOUT,
            Self::Abandoned => return None,
        })
    }

    /// The bound that the request reached.
    pub fn bound(self) -> Option<Bound> {
        Some(match self {
            Self::Malformed(Flaw::TooLarge) => Bound::HeaderSize,
            Self::BodyTooLarge => Bound::BodySize,
            Self::SlowHeader => Bound::HeaderTimeout,
            Self::SlowBody => Bound::ClientTimeout,
            Self::TooManyInFlight => Bound::RequestsPerAddress,
            Self::NoUpstreamConnection => Bound::UpstreamConnections,
            _ => return None,
        })
    }
}
