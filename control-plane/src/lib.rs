//! The control plane: it stores bans, watches Redis, streams versions to the sidecars, and serves the admin API.

mod admin;
mod auth;
mod config;
mod console;
mod engine;
mod feeds;
mod fleet;
mod forward;
mod json;
mod ledger;
mod metrics;
mod redis;
mod server;
mod sessions;
mod sets;
mod stats;
mod store;

use std::{collections::BTreeMap, net::TcpListener, path::PathBuf, sync::Arc};

use anyhow::Result;
use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use sidegate_proto::{ControlPlane, connect::ClientTls};
use sidegate_shared::{
    certificates::{Certificates, TlsFiles},
    pardon::Pardoned,
    problems::Problems,
    state_folder,
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Notify, Semaphore, watch},
    task::{JoinSet, block_in_place},
};
use tokio_util::sync::CancellationToken;

use crate::{
    auth::Tokens,
    engine::Engine,
    feeds::Feeds,
    fleet::{auto_bans::Offences, debts::Buckets, roster::Roster},
    metrics::Metrics,
    redis::link::Link,
    sessions::{Keepers, tombstones::Tombstone},
    sets::Watchers,
    stats::{cache::Scenes, traffic::Traffic},
    store::embedded::Embedded,
};
pub use crate::{
    auth::{Role, Token},
    config::{Config, ConfigSource},
};

const SNAPSHOTS_AT_ONCE: usize = 16;

pub struct Options {
    pub config: ConfigSource,
    pub listener: TcpListener,
    /// Serves only the probes, and without TLS.
    pub ops_listener: Option<TcpListener>,
    /// How the other control planes reach this one.
    pub url: String,
    /// A folder that no other process uses.
    pub state_dir: PathBuf,
    pub tokens: Vec<Token>,
    pub tls: Option<TlsFiles>,
    /// For calls from a standby to the active control plane.
    pub peer_tls: ClientTls,
}

/// The parts of a running control plane.
struct Plane {
    engine: Engine,
    tokens: Tokens,
    certificates: Option<Arc<Certificates>>,
    peer_tls: ClientTls,
    url: String,
    /// This control plane's name in Redis.
    holder: String,
    link: ArcSwapOption<Link>,
    watchers: ArcSwapOption<Watchers>,
    keepers: watch::Sender<Option<Arc<Keepers>>>,
    /// By service, while there are no keepers.
    tombstones: Mutex<BTreeMap<String, Vec<Tombstone>>>,
    feeds: ArcSwapOption<Feeds>,
    scenes: Scenes,
    traffic: Traffic,
    standbys: Mutex<Vec<ControlPlane>>,
    roster: Roster,
    debts: Arc<Buckets>,
    offences: Arc<Offences>,
    snapshot_turns: Semaphore,
    /// Starts the next round of duties early.
    chores: Notify,
    problems: Arc<Problems>,
    metrics: Metrics,
}

/// Opens everything that can fail, and returns the future that serves until `stop`. Needs a multi-threaded runtime.
pub async fn start(
    options: Options,
    stop: CancellationToken,
) -> Result<impl Future<Output = ()> + Send + 'static> {
    let config = options.config.load()?;
    let tokens =
        Tokens::load(options.tokens, &config, !options.listener.local_addr()?.ip().is_loopback())?;
    let certificates = options.tls.map(Certificates::load).transpose()?.map(Arc::new);
    let lock = state_folder::lock(&options.state_dir)?;
    let (local, ledger) = block_in_place(|| Embedded::open(&options.state_dir))?;
    let problems = Arc::<Problems>::default();
    let debts = Arc::<Buckets>::default();
    let offences = Arc::<Offences>::default();
    let counts = (debts.clone(), offences.clone());
    let on_pardon = Box::new(move |clients: &Pardoned| {
        counts.0.pardon(clients);
        counts.1.pardon(clients);
    });
    let plane = Arc::new(Plane {
        holder: redis::lease::holder(local.node, &options.url),
        engine: block_in_place(|| Engine::new(config, local, ledger, problems.clone(), on_pardon)),
        tokens,
        certificates: certificates.clone(),
        peer_tls: options.peer_tls,
        url: options.url,
        link: ArcSwapOption::empty(),
        watchers: ArcSwapOption::empty(),
        keepers: watch::Sender::default(),
        tombstones: Mutex::default(),
        feeds: ArcSwapOption::empty(),
        scenes: Scenes::default(),
        traffic: Traffic::default(),
        standbys: Mutex::default(),
        roster: Roster::default(),
        debts,
        offences,
        snapshot_turns: Semaphore::new(SNAPSHOTS_AT_ONCE),
        chores: Notify::new(),
        problems,
        metrics: Metrics::default(),
    });

    let mut tasks = JoinSet::new();
    let api = server::api(&plane, &mut tasks).await?;
    tasks.spawn(server::serve(
        plane.clone(),
        tokio::net::TcpListener::from_std(options.listener)?,
        api,
        certificates,
    ));
    if let Some(listener) = options.ops_listener {
        tasks.spawn(server::serve(
            plane.clone(),
            tokio::net::TcpListener::from_std(listener)?,
            server::probes(plane.clone()),
            None,
        ));
    }
    tasks.spawn(config::reload::keep_loaded(
        plane.clone(),
        options.config,
        signal(SignalKind::hangup())?,
    ));
    tasks.spawn(fleet::auto_bans::impose(plane.clone()));
    Ok(async move {
        engine::duties::run(plane, stop).await;
        tasks.shutdown().await;
        drop(lock);
    })
}
