//! Turns a service's upstreams into servers. It keeps each server's health across policies.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, SocketAddr},
    sync::{Arc, atomic::AtomicU64},
};

use anyhow::{Context, Result};

use sidegate_shared::policy::{self, Address, Health, Protocol, Service, UpstreamTls};
use tokio_util::task::AbortOnDropHandle;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    balance::{Member, Pool},
    checks,
    dial::{Dialer, Tls},
    names::{Answers, Names},
    server::Server,
};
use crate::listen::refuse_loop;

/// Servers with one key share their connections and their health.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    upstream: Address,
    resolved: Option<IpAddr>,
    tls: UpstreamTls,
    /// Of its `ca_file`. Connections that an older one vouched for are not used again.
    authority: Option<u64>,

    check: Option<(Health, bool)>,
}

type Entry = (Arc<Server>, Option<Arc<AbortOnDropHandle<()>>>);

pub struct Directory {
    /// Where the sidecar takes traffic.
    own: Vec<SocketAddr>,
    pub names: Names,
    /// Those that the servers were made from.
    answers: Answers,
    servers: HashMap<Key, Entry>,
}

fn fingerprint(tls: &UpstreamTls) -> Option<u64> {
    Some(xxh3_64(&std::fs::read(tls.ca_file.as_ref()?).ok()?))
}

impl Directory {
    pub fn new(own: Vec<SocketAddr>, names: Names) -> Self {
        Self { own, names, answers: Answers::new(), servers: HashMap::new() }
    }

    /// Whether a name has other addresses, or a file other authorities, than those in use.
    pub fn is_behind(&self) -> bool {
        let has_moved = |(name, addresses)| self.answers.get(name) != Some(addresses);
        let in_use: HashSet<_> = self.servers.keys().map(|key| (&key.tls, key.authority)).collect();
        self.names.answers().iter().any(has_moved)
            || in_use.into_iter().any(|(tls, authority)| fingerprint(tls) != authority)
    }

    /// The service's pools, and the servers that they refer to. On an error nothing changes.
    pub fn pools(
        &mut self,
        service: &Service,
        drained: &[String],
    ) -> Result<(Vec<Pool>, Vec<Arc<Server>>)> {
        let answers = self.names.answers();
        let mut pools = Vec::new();
        let mut entries = Vec::<(Key, Entry)>::new();
        for settings in service.pools() {
            let policy::Pool { balance, timeouts, protocol, .. } = settings;
            let mut pool = Pool {
                primaries: Vec::new(),
                backups: Vec::new(),
                balance,
                timeouts,
                protocol,
                holds_sessions: settings.is_services_own,
                turn: AtomicU64::new(0),
            };
            let authority = fingerprint(&settings.tls);
            for upstream in &settings.upstreams {
                for resolved in addresses(&upstream.address, &answers) {
                    let check =
                        settings.health.clone().map(|health| (health, protocol == Protocol::Http2));
                    let key = Key {
                        upstream: upstream.address.clone(),
                        resolved,
                        tls: settings.tls.clone(),
                        authority,

                        check,
                    };
                    let index = entries
                        .iter()
                        .position(|(known, _)| *known == key)
                        .unwrap_or(entries.len());
                    if index == entries.len() {
                        let entry = self
                            .servers
                            .get(&key)
                            .cloned()
                            .map_or_else(|| start(&key, &self.own), Ok)?;
                        entries.push((key, entry));
                    }
                    let server = entries[index].1.0.clone();
                    let is_drained =
                        drained.contains(&server.upstream) || drained.contains(&server.address);
                    let tier =
                        if upstream.backup { &mut pool.backups } else { &mut pool.primaries };
                    tier.push(Member::new(server, index, upstream.weight.get().into(), is_drained));
                }
            }
            pools.push(pool);
        }
        let servers = entries.iter().map(|(_, (server, _))| server.clone()).collect();
        self.servers = entries.into_iter().collect();

        self.answers = answers;
        Ok((pools, servers))
    }
}

fn addresses(upstream: &Address, answers: &Answers) -> Vec<Option<IpAddr>> {
    let Address::Tcp { host, .. } = upstream else { return vec![None] };
    host.parse()
        .ok()
        .into_iter()
        .chain(answers.get(host).into_iter().flatten().copied())
        .map(Some)
        .collect()
}

fn start(key: &Key, own: &[SocketAddr]) -> Result<Entry> {
    let upstream = key.upstream.to_string();
    let (address, host, dialer) = match &key.upstream {
        Address::Unix(path) => (upstream.clone(), "localhost", Dialer::Unix(path.clone())),
        Address::Tcp { host, port, tls } => {
            let socket = SocketAddr::new(key.resolved.context("it has no address")?, *port);
            own.iter().try_for_each(|&own| refuse_loop(socket, own))?;
            let dialer = match tls {
                true => Dialer::Tls(
                    socket,
                    Tls::new(host, &key.tls).with_context(|| format!("upstream {upstream}"))?,
                ),
                false => Dialer::Tcp(socket),
            };
            let address = Address::Tcp { host: socket.ip().to_string(), port: *port, tls: *tls };
            (address.to_string(), upstream.trim_start_matches("https://"), dialer)
        }
    };
    let health = key.check.clone().map(|(health, _)| health);
    let server = Arc::new(Server::new(upstream.clone(), address, host.parse()?, dialer, health));
    let check = key
        .check
        .clone()
        .map(|(health, http2)| tokio::spawn(checks::run(server.clone(), health, http2)));
    Ok((server, check.map(|task| Arc::new(AbortOnDropHandle::new(task)))))
}
