//! Upstream connections that belong to one client's connection.
//!
//! NTLM and Negotiate log in a connection, not a request. Whoever got it next would get that user's pages.

use std::{cell::RefCell, net::IpAddr, rc::Rc, sync::Arc};

use http::{HeaderMap, header};

use super::{connections::Connections, server::Server};

pub fn logs_in_connection(headers: &HeaderMap) -> bool {
    let names = [header::AUTHORIZATION, header::PROXY_AUTHORIZATION];
    names.iter().flat_map(|name| headers.get_all(name)).any(|value| {
        let starts = |scheme: &&[u8]| {
            value
                .as_bytes()
                .get(..scheme.len())
                .is_some_and(|start| start.eq_ignore_ascii_case(scheme))
        };
        [&b"ntlm"[..], b"negotiate", b"kerberos"].iter().any(starts)
    })
}

/// A load balancer's connection carries many clients, so each is kept with the address that logged in.
#[derive(Default)]
pub struct Private(RefCell<Vec<(IpAddr, Rc<Connections>)>>);

impl Private {
    pub fn get(&self, client: IpAddr, server: &Arc<Server>) -> Option<Rc<Connections>> {
        let all = self.0.borrow();
        let found =
            all.iter().find(|(owner, own)| *owner == client && Arc::ptr_eq(&own.server, server));
        found.map(|(_, own)| own.clone())
    }

    pub fn add(&self, client: IpAddr, server: &Arc<Server>) -> Rc<Connections> {
        let mut all = self.0.borrow_mut();
        all.retain(|(owner, _)| *owner == client);
        all.push_mut((client, Rc::new(Connections::new(server.clone())))).1.clone()
    }
}
