//! Reaches a cluster's node at the IP address that it announces, but checks its certificate against the name in the URL.
//!
//! The client takes both from one host name. So such a node is dialled by that name, with a port that stands for its address.

use std::{collections::HashMap, net::SocketAddr};

use redis::{RedisFuture, io::AsyncDNSResolver};

#[derive(Clone)]
pub struct Aliases {
    pub name: String,
    addresses: HashMap<u16, SocketAddr>,
}

impl Aliases {
    /// No alias has one of the `taken` ports, with which the name means what it always does.
    pub fn new(name: &str, nodes: impl Iterator<Item = SocketAddr>, taken: &[u16]) -> Self {
        let ports = (1..=u16::MAX).filter(|port| !taken.contains(port));
        Self { name: name.to_owned(), addresses: ports.zip(nodes).collect() }
    }

    pub fn all(&self) -> impl Iterator<Item = (u16, SocketAddr)> {
        self.addresses.iter().map(|(&port, &address)| (port, address))
    }
}

impl AsyncDNSResolver for Aliases {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        host: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move {
            let addresses = match self.addresses.get(&port).filter(|_| host == self.name) {
                Some(&address) => vec![address],
                None => tokio::net::lookup_host((host, port)).await?.collect(),
            };
            Ok(Box::new(addresses.into_iter()) as Box<dyn Iterator<Item = _> + Send>)
        })
    }
}
