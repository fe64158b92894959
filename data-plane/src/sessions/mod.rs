//! A request's session: the gate before it is forwarded, the handover on its way, and what its answer changes.

mod cookies;
pub mod desk;
mod gate;
pub mod handover;
mod outcome;
mod placement;

use std::{net::IpAddr, rc::Rc};

use sidegate_shared::{policy::Sessions, sessions::Login};

use self::cookies::Ticket;
pub use self::placement::Misplaced;
use crate::{snapshot::Policy, worker::Worker};

#[derive(Clone, Copy, PartialEq)]
enum Page {
    Public,
    Login,
    Logout,
    Gated,
}

/// One request's session, from the gate to the answer.
pub struct Guest<'a> {
    worker: &'a Rc<Worker>,
    policy: &'a Policy,
    settings: &'a Sessions,
    client: IpAddr,
    page: Page,
    /// The id that the upstream gets.
    ticket: Option<Ticket>,
    login: Option<Login>,
    in_url: bool,
    /// The request carries this ticket and no other, so it needs no rewriting.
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
