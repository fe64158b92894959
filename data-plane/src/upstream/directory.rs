//! Turns a service's upstreams into servers. It resolves names, and keeps each server's health across policies.

use std::{
    collections::{BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use sidegate_shared::{
    policy::{self, Address, Health, Protocol, Service, UpstreamTls},
    problems::Problems,
};
use tokio_util::task::AbortOnDropHandle;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    balance::{Member, Pool},
    checks,
    dial::{Dialer, Tls},
    server::Server,
};
use crate::listen::refuse_loop;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// Addresses by host name. Sorted, so that sidecars agree whatever order DNS gives them in.
pub type Answers = HashMap<String, BTreeSet<IpAddr>>;

/// Servers with one key share their connections and their health.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    upstream: Address,
    resolved: Option<IpAddr>,
    tls: UpstreamTls,
    /// Of its `ca_file`. Connections that an older one vouched for are not used again.
    authority: Option<u64>,
    title_case: bool,
    check: Option<(Health, bool)>,
}

type Entry = (Arc<Server>, Option<Arc<AbortOnDropHandle<()>>>);

pub struct Directory {
    /// Where the sidecar takes traffic.
    own: Vec<SocketAddr>,
    answers: Answers,
    servers: HashMap<Key, Entry>,
    /// What was learnt last could not be used yet.
    is_behind: bool,
}

fn fingerprint(tls: &UpstreamTls) -> Option<u64> {
    Some(xxh3_64(&std::fs::read(tls.ca_file.as_ref()?).ok()?))
}

/// Looks up every name that a service uses. A name with no answer is left out.
pub async fn resolve(service: &Service, problems: &Problems) -> Answers {
    let hosts =
        service.pools().into_iter().flat_map(|pool| pool.upstreams).filter_map(|upstream| {
            match upstream.address {
                Address::Tcp { host, .. } if host.parse::<IpAddr>().is_err() => Some(host),
                _ => None,
            }
        });
    let lookups = hosts.collect::<BTreeSet<_>>().into_iter().map(async |host| {
        let found =
            tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((host.clone(), 0))).await;
        let found = found.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let found = problems.track(
            &format!("dns {host}"),
            &format!("cannot resolve {host}, so it keeps any addresses that it had"),
            found,
        )?;
        Some((host, found.map(|address| address.ip()).collect()))
    });
    join_all(lookups).await.into_iter().flatten().collect()
}

impl Directory {
    pub fn new(own: Vec<SocketAddr>) -> Self {
        Self { own, answers: Answers::new(), servers: HashMap::new(), is_behind: false }
    }

    /// Returns whether any name has other addresses than those in use.
    pub fn learn(&mut self, answers: Answers) -> bool {
        self.is_behind |=
            answers.iter().any(|(host, addresses)| self.answers.get(host) != Some(addresses));
        self.answers.extend(answers);
        self.is_behind
    }

    pub fn has_new_authorities(&self) -> bool {
        self.servers.keys().any(|key| fingerprint(&key.tls) != key.authority)
    }

    /// The service's pools, and the servers that they refer to. On an error nothing changes.
    pub fn pools(
        &mut self,
        service: &Service,
        drained: &[String],
    ) -> Result<(Vec<Pool>, Vec<Arc<Server>>)> {
        let (mut pools, mut entries) = (Vec::new(), Vec::<(Key, Entry)>::new());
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
                for resolved in self.addresses(&upstream.address) {
                    let check =
                        settings.health.clone().map(|health| (health, protocol == Protocol::Http2));
                    let key = Key {
                        upstream: upstream.address.clone(),
                        resolved,
                        tls: settings.tls.clone(),
                        authority,
                        title_case: service.title_case_headers,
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
        self.is_behind = false;
        Ok((pools, servers))
    }

    fn addresses(&self, upstream: &Address) -> Vec<Option<IpAddr>> {
        let Address::Tcp { host, .. } = upstream else { return vec![None] };
        host.parse()
            .ok()
            .into_iter()
            .chain(self.answers.get(host).into_iter().flatten().copied())
            .map(Some)
            .collect()
    }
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
    let server =
        Arc::new(Server::new(upstream.clone(), address, host.parse()?, dialer, key.title_case));
    let check = key
        .check
        .clone()
        .map(|(health, http2)| tokio::spawn(checks::run(server.clone(), health, http2)));
    Ok((server, check.map(|task| Arc::new(AbortOnDropHandle::new(task)))))
}
