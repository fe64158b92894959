//! How an attempt on an upstream can fail, and what that says about the upstream.

use std::io::{self, ErrorKind};

use http::Request;
use hyper::client::conn::TrySendError;
use rustix::io::Errno;

use super::{refusal::Refusal, upload::UploadBody};
use crate::{
    metrics::{Bound, Metrics},
    sessions::Misplaced,
    upstream::server::Server,
};

pub enum Failure {
    Connect(io::Error),
    /// The server did not get the request, or promises that it did nothing with it.
    Unsent,
    /// The server cancelled this one stream, as it does when a call's own deadline passes.
    Cancelled,
    Broken(String),
    TimedOut,
    Client(Refusal),
    Session(Misplaced),
}

impl From<TrySendError<Request<UploadBody>>> for Failure {
    fn from(error: TrySendError<Request<UploadBody>>) -> Self {
        let http2 = std::error::Error::source(error.error())
            .and_then(|cause| cause.downcast_ref::<h2::Error>())
            .filter(|error| error.is_remote());
        match http2.and_then(|error| Some((error.is_go_away(), error.reason()?))) {
            Some((true, h2::Reason::NO_ERROR) | (false, h2::Reason::REFUSED_STREAM)) => {
                Self::Unsent
            }
            Some((false, h2::Reason::CANCEL)) => Self::Cancelled,
            _ if error.message().is_some() => Self::Unsent,
            _ => Self::Broken(error.error().to_string()),
        }
    }
}

impl Failure {
    /// Whether the server may have acted on the request.
    pub fn was_delivered(&self) -> bool {
        matches!(self, Self::Broken(_) | Self::TimedOut | Self::Cancelled)
    }

    /// What the client is told if no other server answers.
    pub fn refusal(&self) -> Refusal {
        match self {
            Self::Connect(error) if error.kind() == ErrorKind::TimedOut => {
                Refusal::UpstreamTimedOut
            }
            Self::TimedOut => Refusal::UpstreamTimedOut,
            Self::Session(_) => Refusal::HandoverFailed,
            _ => Refusal::UpstreamFailed,
        }
    }

    /// A client can choose a version of HTTP that the server may not speak. Then only a server that cannot be reached is at fault.
    pub fn hold_against(&self, server: &Server, clients_choice: bool, metrics: &Metrics) {
        metrics.upstream_failures.inc();
        match self {
            Self::Connect(error) if is_our_shortage(error) => {
                metrics.bound_reached(Bound::FileDescriptors)
            }
            Self::Connect(error) if !clients_choice || is_unreachable(error) => server.eject(error),
            _ if clients_choice => {}
            Self::Unsent => server.failed(&"it closes new connections"),
            Self::Broken(cause) | Self::Session(Misplaced::Unreachable(cause)) => {
                server.failed(cause)
            }
            Self::TimedOut => server.failed(&"it does not answer in time"),
            Self::Connect(_) | Self::Cancelled | Self::Client(_) | Self::Session(_) => {}
        }
    }
}

fn is_unreachable(error: &io::Error) -> bool {
    use ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable, NotFound, TimedOut};
    matches!(
        error.kind(),
        ConnectionRefused | HostUnreachable | NetworkUnreachable | NotFound | TimedOut
    )
}

fn is_our_shortage(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)
    )
}
