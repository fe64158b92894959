//! The control plane: it stores bans, watches Redis, streams versions to the sidecars, and serves the admin API.

mod api;
mod auth;
mod config;
mod console;
mod engine;
mod fleet;
mod history;
mod ledger;
mod listener;
mod metrics;
mod redis;
mod reload;
mod role;
mod sessions;
mod sources;
mod stats;
mod store;

use std::{net::TcpListener, path::PathBuf, sync::Arc};

use anyhow::Result;
use sidegate_proto::connect::ClientTls;
use sidegate_shared::{
    certificates::{Certificates, TlsFiles},
    problems::Problems,
    state_folder,
};
use tokio::{
    signal::unix::{SignalKind, signal},
    task::{JoinSet, block_in_place},
};
use tokio_util::sync::CancellationToken;

use crate::{
    api::{
        AdminService, CacheService, Forwarder, Health, Probes, Services, SessionsService,
        StatusReporter, StreamService,
    },
    auth::Tokens,
    engine::{Engine, upkeep},
    fleet::stream::Streams,
    metrics::Metrics,
    role::Succession,
    stats::Stats,
    store::embedded::Embedded,
};
pub use crate::{
    auth::Token,
    config::{Config, ConfigSource, Role},
};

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

/// Opens everything that can fail, and returns the future that serves until `stop`. Needs a multi-threaded runtime.
pub async fn start(
    options: Options,
    stop: CancellationToken,
) -> Result<impl Future<Output = ()> + Send + 'static> {
    let config = options.config.load()?;
    let is_exposed = !options.listener.local_addr()?.ip().is_loopback();
    let tokens = Arc::new(Tokens::load(options.tokens, &config, is_exposed)?);
    let certificates = options.tls.map(Certificates::load).transpose()?.map(Arc::new);
    let lock = state_folder::lock(&options.state_dir)?;
    let (local, ledger) = block_in_place(|| Embedded::open(&options.state_dir))?;
    let node = local.node;

    let problems = Arc::<Problems>::default();
    let metrics = Arc::<Metrics>::default();
    let stats = Arc::new(Stats::new(metrics.clone()));
    let engine = Arc::new(block_in_place(|| Engine::new(config, local, ledger, &problems)));
    let succession =
        Succession::new(engine.clone(), stats.clone(), problems.clone(), metrics.clone());
    let roles = succession.roles();

    let status = Arc::new(StatusReporter {
        roles: roles.clone(),
        problems: problems.clone(),
        url: options.url.clone(),
    });
    let streams = Arc::new(Streams::new(engine.clone(), stats.clone(), metrics.clone()));
    let services = Services {
        admin: AdminService {
            tokens: tokens.clone(),
            roles: roles.clone(),
            engine: engine.clone(),
            stats: stats.clone(),
            status: status.clone(),
            metrics: metrics.clone(),
            draining: Arc::default(),
        },
        stream: StreamService { tokens: tokens.clone(), roles: roles.clone(), streams },
        sessions: SessionsService {
            tokens: tokens.clone(),
            roles: roles.clone(),
            metrics: metrics.clone(),
        },
        cache: CacheService { tokens: tokens.clone(), roles: roles.clone(), stats },
    };
    let forwarder = Forwarder {
        tokens: tokens.clone(),
        roles: roles.clone(),
        peer_tls: options.peer_tls,
        needs_tls: certificates.is_some(),
    };
    let health = Health::new().await;
    let probes =
        Probes { status, metrics: metrics.clone(), certificates: certificates.clone() }.routes();
    let routes =
        api::routes(services, forwarder, &health)?.merge(probes.clone()).merge(console::routes());

    let mut tasks = JoinSet::new();
    let socket = tokio::net::TcpListener::from_std(options.listener)?;
    tasks.spawn(listener::serve(metrics.clone(), socket, routes, certificates.clone()));
    if let Some(socket) = options.ops_listener {
        tasks.spawn(listener::serve(
            metrics,
            tokio::net::TcpListener::from_std(socket)?,
            probes,
            None,
        ));
    }
    tasks.spawn(health.keep_reported(roles, engine.views()));
    tasks.spawn(engine.clone().write());
    tasks.spawn(upkeep::watch_clock(engine.clone(), problems.guard("clock")));
    tasks.spawn(upkeep::keep_small(engine.clone(), problems.guard("redis rewrite")));
    tasks.spawn(reload::keep_secrets_loaded(
        engine.clone(),
        tokens,
        certificates,
        problems.clone(),
    ));
    tasks.spawn(reload::keep_config_loaded(
        engine,
        options.config,
        problems,
        signal(SignalKind::hangup())?,
    ));
    Ok(async move {
        succession.run(node, &options.url, stop).await;
        tasks.shutdown().await;
        drop(lock);
    })
}
