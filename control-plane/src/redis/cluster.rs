//! The part of a link that finds a cluster and its nodes.

use std::{collections::BTreeSet, net::SocketAddr, sync::atomic::Ordering::Relaxed};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, future::select_ok, stream::FuturesUnordered};
use redis::{
    ConnectionAddr, ConnectionInfo, IntoConnectionInfo, Value,
    cluster::{ClusterClient, NodeAddress},
    cluster_async::ClusterConnection,
};

use super::{
    aliases::Aliases,
    link::{Link, TIMEOUT, host_of, moved_to, timeouts},
};

type Node = (String, u16);

/// The answer to `CLUSTER SLOTS`.
type Slots = Vec<Vec<Value>>;

/// A range's primary, and then its replicas.
fn nodes_of(range: Vec<Value>, asked: &str) -> impl Iterator<Item = Node> {
    range.into_iter().skip(2).filter_map(move |node| {
        let mut node = node.into_sequence().ok()?.into_iter();
        // A node that does not know its own address is on the host that was asked.
        let host: Option<String> = redis::from_redis_value(node.next()?).ok()?;
        let host = host.filter(|host| !host.is_empty()).unwrap_or_else(|| asked.to_owned());
        Some((host, redis::from_redis_value(node.next()?).ok()?))
    })
}

fn slots_command() -> redis::Cmd {
    let mut command = redis::cmd("CLUSTER");
    command.arg("SLOTS");
    command
}

impl Link {
    pub(super) async fn connect_to_cluster(&self) -> Result<ClusterConnection> {
        let first = self.settings()?;
        let mut seeds = vec![first.clone()];
        for seed in &self.config.seeds {
            seeds
                .push(first.clone().set_addr(seed.as_str().into_connection_info()?.addr().clone()));
        }
        let aliases = self.aliases(&first, &seeds).await;
        self.checks_nodes_by_name.store(aliases.is_some(), Relaxed);
        let mut builder = ClusterClient::builder(seeds)
            .tcp_settings(first.tcp_settings().clone())
            .connection_timeout(TIMEOUT / 2)
            .response_timeout(TIMEOUT)
            .retries(4)
            .min_retry_wait(20)
            .max_retry_wait(100);
        if let Some(certificates) = self.certificates(&first)? {
            builder = builder.certs(certificates);
        }
        // A node that joins later has no alias. The failure to reach it makes the link connect again.
        if let Some(aliases) = aliases {
            let map = aliases.all().map(|(port, node)| {
                (
                    NodeAddress::new(node.ip().to_string(), node.port()),
                    NodeAddress::new(aliases.name.as_str(), port),
                )
            });
            builder = builder.node_address_map(map.collect()).async_dns_resolver(aliases);
        }
        Ok(builder.build()?.get_async_connection().await?)
    }

    /// `None` unless the cluster announces IP addresses for which its certificates are not valid.
    async fn aliases(&self, first: &ConnectionInfo, seeds: &[ConnectionInfo]) -> Option<Aliases> {
        let ConnectionAddr::TcpTls { host: name, port, .. } = first.addr() else { return None };
        let connect = |node| self.dial(node, timeouts());
        let connecting = seeds.iter().map(|seed| Box::pin(connect(seed.clone())));
        let (mut seed, _) = select_ok(connecting).await.ok()?;
        let slots: Slots = slots_command().query_async(&mut seed).await.ok()?;
        let nodes: BTreeSet<_> =
            slots.into_iter().flat_map(|range| nodes_of(range, name)).collect();
        let addresses = nodes
            .iter()
            .filter_map(|(host, port)| Some(SocketAddr::new(host.parse().ok()?, *port)));

        let direct = addresses
            .clone()
            .map(|node| connect(moved_to(first, node.ip().to_string(), node.port())));
        let mut outcomes: FuturesUnordered<_> = direct.collect();
        while !format!("{:#}", outcomes.next().await?.err()?).contains("certificate") {}
        let taken: Vec<_> = nodes.iter().map(|(_, port)| *port).chain([*port]).collect();
        Some(Aliases::new(name, addresses, &taken))
    }

    /// Reads keys in many slots, so that a cluster shows itself before anything relies on seeing all of it.
    pub async fn discover_cluster(&self) {
        for slot in 0..24 {
            let key = format!("{}:{{{slot}}}:probe", self.config.prefix);
            if self.clustered.load(Relaxed)
                || self.query::<Value>(redis::cmd("GET").arg(key)).await.is_err()
            {
                return;
            }
        }
    }

    /// In a stable order.
    pub(super) async fn cluster_primaries(&self) -> Result<Vec<ConnectionInfo>> {
        let info = self.settings()?;
        let slots: Slots = self.query(&slots_command()).await?;
        let nodes: BTreeSet<_> =
            slots.into_iter().filter_map(|range| nodes_of(range, host_of(&info)).next()).collect();
        ensure!(!nodes.is_empty(), "{} names no primary", self.describe());
        Ok(nodes.into_iter().map(|(host, port)| moved_to(&info, host, port)).collect())
    }
}
