//! How an attempt on an upstream can fail, and what that says about the upstream.

use std::io::{self, ErrorKind};

use h2::Reason;
use rustix::io::Errno;

use crate::{
    decide::refusal::Refusal,
    report::metrics::{Bound, Metrics},
    sessions::Misplaced,
    transport::http2,
    upstream::{connections::OverBudget, dial::is_unreachable, server::Server},
};

pub enum Failure<'a> {
    Connect(io::Error),
    /// The server did not get the request, or promises that it did nothing with it.
    Unsent,
    /// The server cancelled this one stream, as it does when a call's own deadline passes.
    Cancelled,
    Broken(io::Error),
    TimedOut,

    Client(Refusal<'a>),
    Session(Misplaced<'a>),
}

impl From<io::Error> for Failure<'_> {
    fn from(error: io::Error) -> Self {
        let remote = http2::cause(&error).filter(|error| error.is_remote());
        match remote.and_then(|error| Some((error.is_go_away(), error.reason()?))) {
            Some((true, Reason::NO_ERROR) | (false, Reason::REFUSED_STREAM)) => Self::Unsent,
            Some((false, Reason::CANCEL)) => Self::Cancelled,
            _ if error.get_ref().is_some_and(|cause| cause.is::<http2::Unsent>()) => Self::Unsent,
            _ => {
                match error.get_ref().and_then(|cause| cause.downcast_ref::<http2::Unwritable>()) {
                    Some(unwritable) => Self::Client(Refusal::Malformed(unwritable.0)),
                    None => Self::Broken(error),
                }
            }
        }
    }
}

impl<'a> Failure<'a> {
    pub fn of_connecting(error: io::Error) -> Self {
        match error.get_ref().is_some_and(|cause| cause.is::<OverBudget>()) {
            true => Self::Client(Refusal::NoUpstreamConnection),
            false => Self::Connect(error),
        }
    }

    /// Whether the server may have acted on the request.
    pub fn was_delivered(&self) -> bool {
        matches!(self, Self::Broken(_) | Self::TimedOut | Self::Cancelled)
    }

    /// Whether the connection is in doubt, and not only this one request.
    pub fn spoils_connection(&self) -> bool {
        matches!(self, Self::Broken(_) | Self::TimedOut | Self::Unsent)
    }

    /// What the client is told if no other server answers.
    pub fn refusal(&self) -> Refusal<'a> {
        match self {
            Self::Connect(error) if error.kind() == ErrorKind::TimedOut => {
                Refusal::UpstreamTimedOut
            }
            Self::TimedOut => Refusal::UpstreamTimedOut,
            Self::Session(_) => Refusal::HandoverFailed,
            _ => Refusal::UpstreamFailed,
        }
    }

    /// A client can provoke a failure: with a version of HTTP that the server does not speak, or with an upload that
    /// it does not wait for. Where that may be so, only a server that cannot be reached is at fault.
    pub fn hold_against(&self, server: &Server, may_be_provoked: bool, metrics: &Metrics) {
        metrics.upstream_failures.inc();
        match self {
            Self::Connect(error) if is_shortage(error, server) => {
                metrics.bound_reached(Bound::FileDescriptors)
            }
            Self::Connect(error) if !may_be_provoked || is_unreachable(error) => {
                server.eject(error)
            }
            _ if may_be_provoked => {}
            Self::Unsent => server.failed(&"it closes new connections"),
            Self::Broken(error) => server.failed(error),
            Self::Session(Misplaced::Unreachable(cause)) => server.failed(cause),
            _ => {}
        }
    }
}

fn is_shortage(error: &io::Error, server: &Server) -> bool {
    match Errno::from_io_error(error) {
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS) => true,
        // No free port, or a full queue. The same errors come for a missing address family, and from a server that hangs.
        Some(Errno::ADDRNOTAVAIL | Errno::AGAIN) => server.answered_lately(),
        _ => false,
    }
}
