//! The sidecar: a reverse proxy that decides every request from a snapshot in memory.

mod census;
mod connection;
mod control;
mod decide;
mod exchange;
mod listen;
mod ops;
mod report;
mod sessions;
mod sidecar;
mod snapshot;
mod transport;
mod upstream;
mod wire;
mod worker;

use std::{
    net::{SocketAddr, TcpListener},
    num::NonZeroUsize,
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant, UNIX_EPOCH},
};

use anyhow::Result;
use sidegate_shared::{
    certificates::{Certificates, TlsFiles},
    problems::Problems,
    state_folder,
    time::millis,
};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    task::{JoinHandle, block_in_place},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    census::Census,
    control::{disk, follow::Follower, install::Installer, saver::Savers},
    decide::limits::Limiter,
    listen::{Listener, Predecessor},
    report::{
        access_log::AccessLog,
        metrics::{Bound, Metrics},
    },
    sidecar::Sidecar,
    upstream::connections::Budget,
};
pub use crate::{
    control::follow::Contact,
    listen::{bind, refuse_loop},
    report::entry::Format as LogFormat,
};

/// How long the start waits in all, if it has reached the control plane but has no update yet.
const FIRST_UPDATE: Duration = Duration::from_secs(10);

pub struct Options {
    pub contact: Contact,
    /// How long the start waits to reach the control plane.
    pub first_contact: Duration,
    /// Serves TLS if there are certificates.
    pub listen: SocketAddr,
    /// Never serves TLS.
    pub plain_listen: Option<SocketAddr>,
    pub ops_listen: SocketAddr,
    pub tls: Option<TlsFiles>,
    /// A folder that no other process uses, except one to take over from.
    pub state_dir: PathBuf,
    pub take_over: bool,
    pub workers: NonZeroUsize,
    pub limit_keys: usize,
    pub access_log: Option<(PathBuf, LogFormat)>,
    pub drain_delay: Duration,
    pub drain_timeout: Duration,
}

/// A sidecar that is serving.
pub struct Running {
    sidecar: Arc<Sidecar>,
    savers: Arc<Savers>,
    pub address: SocketAddr,
    /// Copies to hand to a successor.
    sockets: Vec<TcpListener>,
    state_dir: PathBuf,
    drain_delay: Duration,
    drain_timeout: Duration,
    stop_ops: CancellationToken,
    leave: CancellationToken,
    following: JoinHandle<()>,
}

/// Returns once the sidecar accepts connections. Needs a multi-threaded runtime, which the workers do not use.
pub async fn start(options: Options) -> Result<Running> {
    options.contact.urls.iter().try_for_each(|url| options.contact.tls.endpoint(url).map(drop))?;
    let mut predecessor =
        if options.take_over { Predecessor::find(&options.state_dir)? } else { None };
    let mut open = |address, flag| {
        predecessor
            .as_mut()
            .and_then(|old| old.take(address))
            .map_or_else(|| bind(address, flag), Ok)
    };
    let mut listeners =
        vec![Listener { socket: open(options.listen, "--listen")?, tls: options.tls.is_some() }];
    let address = listeners[0].socket.local_addr()?;
    if let Some(address) = options.plain_listen {
        listeners.push(Listener { socket: open(address, "--plain-listen")?, tls: false });
    }
    let ops_socket = open(options.ops_listen, "--ops-listen")?;
    let sockets = listeners
        .iter()
        .map(|listener| &listener.socket)
        .chain([&ops_socket])
        .map(TcpListener::try_clone)
        .collect::<Result<_, _>>()?;
    let savers = Arc::new(Savers::new(&options.state_dir));
    if predecessor.is_none() {
        savers.set_lock(Some(state_folder::lock(&options.state_dir)?));
    }

    let metrics = Arc::new(Metrics::new(options.workers.get()));
    let problems = Arc::<Problems>::default();
    let census = Census::default();
    let (traffic, traffic_reports) = tokio::sync::mpsc::channel(options.workers.get() * 2);
    let dropped_lines = metrics.bound(Bound::AccessLog).clone();
    let sidecar = Arc::new(Sidecar {
        snapshot: Arc::default(),
        clock: Default::default(),
        limiter: Arc::new(Limiter::new(options.limit_keys, metrics.clone())),
        upstream_budget: Budget::new(census.descriptor_room),
        census,
        review: Default::default(),
        certificates: options.tls.map(Certificates::load).transpose()?,
        access_log: options
            .access_log
            .map(|(path, format)| AccessLog::start(path, format, dropped_lines, problems.clone()))
            .transpose()?,
        metrics,
        problems: problems.clone(),
        stages: Default::default(),
        sessions: Default::default(),
        traffic,
    });
    let own = listeners.iter().map(|listener| listener.socket.local_addr());
    let own = own.collect::<Result<_, _>>()?;
    connection::accept::start_workers(&sidecar, listeners)?;
    let installer = Arc::new(Installer::new(sidecar.clone(), savers.clone(), own));
    load_stored(&sidecar, &installer, &savers, &options.contact.service).await;

    let synced = CancellationToken::new();
    let leave = CancellationToken::new();
    let stop_ops = CancellationToken::new();
    savers.start(&problems);
    tokio::spawn(installer.clone().keep_fresh());
    let sessions = sidecar.sessions.clone();
    tokio::spawn(async move { sessions.deliver_owed().await });
    tokio::spawn(keep_files_fresh(sidecar.clone(), signal(SignalKind::hangup())?));
    let follower = Follower {
        contact: options.contact,
        sidecar: sidecar.clone(),
        installer,
        savers: savers.clone(),
        synced: synced.clone(),
        traffic: traffic_reports.into(),
        leave: leave.clone(),
    };
    let following = tokio::spawn(follower.run());
    let first_update = timeout(FIRST_UPDATE, synced.cancelled());
    if timeout(options.first_contact, synced.cancelled()).await.is_err()
        && sidecar.metrics.connected.load(Relaxed)
    {
        let _ = first_update.await;
    }
    anyhow::ensure!(
        predecessor.is_none() || sidecar.snapshot.load().is_some(),
        "there is no snapshot to serve, so the running sidecar stays"
    );

    sidecar.stages.serving.cancel();
    tokio::spawn(ops::serve(
        sidecar.clone(),
        tokio::net::TcpListener::from_std(ops_socket)?,
        stop_ops.clone(),
    ));
    if let Some(predecessor) = predecessor {
        block_in_place(|| predecessor.relieve());
        savers.set_lock(sidecar.problems.track(
            "state folder",
            "the snapshot is not being saved",
            state_folder::lock(&options.state_dir),
        ));
    }
    let Options { state_dir, drain_delay, drain_timeout, .. } = options;
    Ok(Running {
        sidecar,
        savers,
        address,
        sockets,
        state_dir,
        drain_delay,
        drain_timeout,
        stop_ops,
        leave,
        following,
    })
}

async fn load_stored(sidecar: &Sidecar, installer: &Installer, savers: &Savers, service: &str) {
    let (stored, mut outcome) = block_in_place(|| disk::read(&savers.snapshot.path));
    let (ahead, ahead_outcome) = disk::read_ahead(&savers.ahead.path);
    // Another service's upstreams must not get this one's traffic.
    if let Some(stored) =
        stored.filter(|stored| service.is_empty() || stored.policy.service == service)
    {
        let written =
            savers.snapshot.path.metadata().and_then(|file| file.modified()).unwrap_or(UNIX_EPOCH);
        sidecar
            .metrics
            .confirmed_ms
            .store(millis(written.duration_since(UNIX_EPOCH).unwrap_or_default()), Relaxed);
        let restored = installer.restore(stored, ahead).await;
        outcome = restored.and(outcome).and(ahead_outcome);
    }
    let served = if sidecar.snapshot.load().is_some() {
        "only its older part is in force"
    } else {
        "it is not used"
    };
    sidecar.problems.track(
        "stored snapshot",
        &format!("the stored snapshot is damaged, and {served}"),
        outcome,
    );
}

/// Picks up new certificates, and reopens the access log on SIGHUP.
async fn keep_files_fresh(sidecar: Arc<Sidecar>, mut hangups: Signal) {
    loop {
        if timeout(Duration::from_secs(1), hangups.recv()).await.is_ok()
            && let Some(log) = sidecar.access_log.clone()
        {
            tokio::task::spawn_blocking(move || log.reopen());
        }
        // What this thread built an update in, and others freed, stays with it until it looks.
        mimalloc::collect(false);
        if let Some(certificates) = &sidecar.certificates {
            certificates.reload(&sidecar.problems);
        }
    }
}

impl Running {
    pub fn has_snapshot(&self) -> bool {
        self.sidecar.snapshot.load().is_some()
    }

    /// Serves until `stop` or until a new process takes over, then finishes the requests in flight.
    pub async fn serve_until(self, stop: CancellationToken) {
        let sidecar = &self.sidecar;
        let stages = &self.sidecar.stages;
        let successor = async {
            let outcome = listen::await_successor(&self.state_dir, &self.sockets).await;
            match sidecar.problems.track(
                "takeover",
                "--take-over cannot reach this process",
                outcome,
            ) {
                Some(successor) => successor,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = stop.cancelled() => {
                stages.leaving.store(true, Relaxed);
                sleep(self.drain_delay).await;
            }
            successor = successor => {
                tracing::info!("a new process has taken over");
                self.stop_ops.cancel();
                block_in_place(|| self.savers.set_lock(None));
                drop(successor);
                stages.leaving.store(true, Relaxed);
            }
        }
        stages.closed.cancel();
        sidecar.review.send_replace(());
        drop(self.sockets);

        let deadline = Instant::now() + self.drain_timeout;
        while sidecar.census.open.load(Relaxed) > 0 && Instant::now() < deadline {
            sleep(Duration::from_millis(10)).await;
        }
        if let open @ 1.. = sidecar.census.open.load(Relaxed) {
            tracing::warn!("closing {open} connections that were still busy at the deadline");
        }
        self.leave.cancel();
        let _ = timeout(Duration::from_secs(1), self.following).await;
        if let Some(log) = &sidecar.access_log {
            block_in_place(|| log.flush());
        }
    }
}
