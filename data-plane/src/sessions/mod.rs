//! A request's session. `LocalSessions::admit` is the gate before it is forwarded, and `RequestSession::observe`
//! takes in what its answer changes. In between, the session says which server should get it.

pub mod client;
mod cookies;
mod gate;
pub mod handover;
mod local;
mod outcome;
mod placement;

use std::{net::IpAddr, sync::Arc};

use sidegate_shared::{policy::Sessions, sessions::Login};

use self::{cookies::SessionCookie, handover::Holdings};
pub use self::{local::LocalSessions, placement::Misplaced};

/// A service's session settings, made ready for requests.
pub struct Gate {
    service: String,
    settings: Sessions,
    affinity_cookie: String,
    /// Set when sessions are handed over. It outlives snapshots.
    holdings: Option<Arc<Holdings>>,
}

impl Gate {
    pub fn new(
        service: &str,
        settings: Sessions,
        holdings: impl FnOnce() -> Arc<Holdings>,
    ) -> Self {
        Self {
            service: service.to_owned(),
            affinity_cookie: format!("SIDEGATE_{service}"),
            holdings: settings.handover_path.is_some().then(holdings),
            settings,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Page {
    Public,
    Login,
    Logout,
    Gated,
}

/// One request's session, from the gate to the answer.
pub struct RequestSession<'a> {
    local: &'a LocalSessions,
    gate: &'a Gate,
    client: IpAddr,
    page: Page,
    /// The id that the upstream gets.
    cookie: Option<SessionCookie>,
    login: Option<Login>,
    in_url: bool,
    /// The request carries this cookie and no other, so it needs no rewriting.
    is_plain: bool,
    /// The token of the server that holds the session.
    affinity: Option<u64>,
    /// The `Set-Cookie` that the client is owed after a handover.
    new_cookie: Option<String>,
    /// The app has yet to be shown the new id, to reload its attributes.
    needs_reload: bool,
    /// A logout is under way, and must hold even if the client leaves before the answer.
    owes_logout: bool,
}
