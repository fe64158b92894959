//! Upstream connections that belong to one client's connection.
//!
//! NTLM and Negotiate log in a connection, not a request. Whoever got it next would get that user's pages.

use std::{cell::RefCell, net::IpAddr, rc::Rc, sync::Arc};

use super::{connections::Connections, server::Server};
use crate::wire::{Head, Name};

pub fn logs_in_connection(head: &Head) -> bool {
    head.all(Name::Authorization).chain(head.all(Name::ProxyAuthorization)).any(|value| {
        let starts = |scheme: &&[u8]| {
            value.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme))
        };
        [&b"ntlm"[..], b"negotiate", b"kerberos"].iter().any(starts)
    })
}

/// A load balancer's connection carries many clients, so each is kept with the address that logged in.
/// `Share` counts a pool against its owner for as long as it lasts.
pub struct Private<Share>(RefCell<Vec<(IpAddr, Rc<Connections>, Share)>>);

impl<Share> Private<Share> {
    pub fn new() -> Self {
        Self(RefCell::default())
    }

    pub fn get(&self, client: IpAddr, server: &Arc<Server>) -> Option<Rc<Connections>> {
        let all = self.0.borrow();
        let found =
            all.iter().find(|(owner, own, _)| *owner == client && Arc::ptr_eq(&own.server, server));
        found.map(|(_, own, _)| own.clone())
    }

    pub fn add(&self, client: IpAddr, shared: &Connections, share: Share) -> Rc<Connections> {
        let mut all = self.0.borrow_mut();
        all.retain(|(owner, ..)| *owner == client);
        all.push_mut((client, Rc::new(shared.private()), share)).1.clone()
    }
}
