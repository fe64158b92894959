//! `control`, `proxy` and `up`: turns flags into the planes' options, and signals into a stop.

use std::{net::SocketAddr, num::NonZeroUsize, time::Duration};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sidegate_control_plane::{self as control_plane, ConfigSource, Role, Token};
use sidegate_data_plane::{self as data_plane, Contact, bind, refuse_loop};
use sidegate_proto::connect::ClientTls;
use sidegate_shared::certificates::TlsFiles;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::{
    credentials::loopback_address,
    flags::{self, Common, LogFormat, ProxyToken},
    welcome,
};

/// The first SIGTERM or SIGINT cancels the result, and the second ends the process.
fn prepare_process() -> Result<CancellationToken> {
    let files = getrlimit(Resource::Nofile);
    // The soft limit is often 1024. If it cannot be raised, the bound on connections follows it.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = CancellationToken::new();
    let asked = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            if asked.is_cancelled() {
                std::process::exit(1);
            }
            tracing::info!("stopping; signal again to stop at once");
            asked.cancel();
        }
    });
    Ok(stop)
}

fn host_name() -> String {
    gethostname::gethostname().to_string_lossy().into_owned()
}

fn tokens(common: &Common, proxy: &ProxyToken, listen: SocketAddr) -> Result<Vec<Token>> {
    let mut tokens = Vec::new();
    for (flags, role) in [(common.admin_flags(), Role::Admin), (proxy.flags(), Role::Proxy)] {
        let secret = match flags.given() {
            None if listen.ip().is_loopback() => Some(flags.generate(common)?),
            given => given,
        };
        tokens.extend(secret.map(|secret| Token { name: flags.name.to_owned(), role, secret }));
    }
    Ok(tokens)
}

pub async fn control(common: &Common, flags: flags::Control) -> Result<()> {
    let (stop, listen) = (prepare_process()?, flags.listen);
    let identity = flags.tls_cert.zip(flags.tls_key);
    ensure!(
        identity.is_some() || listen.ip().is_loopback() || flags.behind_mesh,
        "tokens would cross the network in plaintext on {listen}: give --tls-cert and --tls-key, or --behind-mesh if a mesh encrypts it"
    );
    let listener = bind(listen, "--listen")?;
    let bound = listener.local_addr()?;
    let place = if listen.ip().is_unspecified() {
        format!("{}:{}", host_name(), bound.port())
    } else {
        bound.to_string()
    };
    let url = flags
        .advertise
        .unwrap_or(format!("{}://{place}", if identity.is_some() { "https" } else { "http" }));
    let given = common.client_tls();
    let peer_tls = ClientTls {
        ca: given.ca.or(flags.tls_client_ca.clone()),
        identity: given.identity.or(identity.clone()),
    };
    peer_tls.endpoint(&url).context("--advertise")?;
    let options = control_plane::Options {
        config: ConfigSource {
            file: Some(flags.config),
            redis_url: flags.redis,
            upstreams: Vec::new(),
        },
        listener,
        ops_listener: flags.ops_listen.map(|address| bind(address, "--ops-listen")).transpose()?,
        url,
        state_dir: common.state_root()?.join("control"),
        tokens: tokens(common, &flags.token, listen)?,
        peer_tls,
        tls: identity.map(|pair| TlsFiles { pairs: vec![pair], client_ca: flags.tls_client_ca }),
    };
    let serving = control_plane::start(options, stop).await?;
    tracing::info!("the control plane listens on {bound}");
    Ok(tokio::spawn(serving).await?)
}

fn sidecar_options(
    common: &Common,
    flags: flags::Sidecar,
    take_over: bool,
) -> Result<data_plane::Options> {
    ensure!(flags.tls_cert.len() == flags.tls_key.len(), "give one --tls-key for each --tls-cert");
    ensure!(
        flags.name.as_ref().is_none_or(|name| (1..=200).contains(&name.len())),
        "--name must have 1 to 200 characters"
    );
    let pairs: Vec<_> = flags.tls_cert.into_iter().zip(flags.tls_key).collect();
    // Not named after the host, whose name changes with each container.
    let folder = flags
        .name
        .clone()
        .unwrap_or(flags.listen.to_string())
        .replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    let usual_delay = Duration::from_secs(if flags.listen.ip().is_loopback() { 0 } else { 5 });
    let format = match flags.access_log_format {
        LogFormat::Combined => data_plane::LogFormat::Combined,
        LogFormat::Json => data_plane::LogFormat::Json,
    };
    Ok(data_plane::Options {
        contact: Contact {
            urls: common.control.clone(),
            tls: common.client_tls(),
            token: flags.token.flags().find(common)?,
            name: flags.name.unwrap_or_else(|| format!("{}:{}", host_name(), flags.listen.port())),
            service: flags.service.unwrap_or_default(),
        },
        first_contact: Duration::from_secs(1),
        listen: flags.listen,
        plain_listen: flags.plain_listen,
        ops_listen: flags.ops_listen,
        tls: (!pairs.is_empty()).then_some(TlsFiles { pairs, client_ca: None }),
        state_dir: common.state_root()?.join(format!("proxy-{folder}")),
        take_over,
        workers: flags
            .workers
            .or(std::thread::available_parallelism().ok())
            .unwrap_or(NonZeroUsize::MIN),
        limit_keys: flags.limit_keys as usize,
        access_log: flags.access_log.map(|path| (path, format)),
        drain_delay: flags.drain_delay.unwrap_or(usual_delay),
        drain_timeout: flags.drain_timeout,
    })
}

pub async fn proxy(common: &Common, flags: flags::Proxy) -> Result<()> {
    let stop = prepare_process()?;
    let running =
        data_plane::start(sidecar_options(common, flags.sidecar, flags.take_over)?).await?;
    tracing::info!("the sidecar listens on {}", running.address);
    running.serve_until(stop).await;
    Ok(())
}

/// The control plane listens where `--control` points, so the same flags reach it from another terminal.
pub async fn up(common: &Common, flags: flags::Up) -> Result<()> {
    let stop = prepare_process()?;
    let listen = match common.control.as_slice() {
        [url] if url.starts_with("http://") => loopback_address(url),
        _ => None,
    };
    let listen = listen.context("`up` needs --control to be one http:// URL on loopback; for a fleet, run `sidegate control`")?;
    let demo = flags.upstream.is_empty() && flags.config.is_none();
    let upstreams =
        if demo { vec![welcome::serve_page().await?.to_string()] } else { flags.upstream };
    let config = ConfigSource { file: flags.config, redis_url: flags.redis, upstreams };
    let loaded = config.load()?;
    let services = &loaded.services;
    let names = services.keys().cloned().collect::<Vec<_>>().join(", ");
    let service = match &flags.sidecar.service {
        Some(name) => services.get(name).with_context(|| {
            format!("there is no service {name:?}: give --service one of {names}")
        })?,
        None => services
            .values()
            .exactly_one()
            .ok()
            .with_context(|| format!("give --service one of {names}"))?,
    };
    // The sidecar would refuse this too, but keep running.
    for upstream in service.pools().into_iter().flat_map(|pool| pool.upstreams) {
        loopback_address(&upstream.address.to_string())
            .map_or(Ok(()), |address| refuse_loop(address, flags.sidecar.listen))?;
    }
    let options = control_plane::Options {
        config,
        listener: bind(listen, "--control")?,
        ops_listener: None,
        url: format!("http://{listen}"),
        state_dir: common.state_root()?.join("control"),
        tokens: tokens(common, &flags.sidecar.token, listen)?,
        tls: None,
        peer_tls: ClientTls::default(),
    };
    let stop_control = CancellationToken::new();
    let control = tokio::spawn(control_plane::start(options, stop_control.clone()).await?);
    let serving = async {
        let tls = !flags.sidecar.tls_cert.is_empty();
        let mut options = sidecar_options(common, flags.sidecar, false)?;
        if !loaded.has_redis() {
            // Only the disk can keep this control plane from being active, and a stored snapshot may name other upstreams.
            options.first_contact = Duration::from_secs(10);
        }
        let running = data_plane::start(options).await?;
        if !running.has_snapshot() {
            tracing::warn!(
                "clients get 503 until the control plane is active; `sidegate status` says what it lacks"
            );
        }
        welcome::print(common, running.address, tls, demo)?;
        running.serve_until(stop).await;
        Ok(())
    };
    let served = serving.await;
    stop_control.cancel();
    control.await?;
    served
}
