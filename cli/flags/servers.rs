//! The flags of `up`, `control` and `proxy`.

use std::{net::SocketAddr, num::NonZeroUsize, path::PathBuf, time::Duration};

use clap::{Args, ValueEnum};
use sidegate_shared::{policy::Address, time::parse_duration};

use super::socket_address;

#[derive(Args)]
pub struct ProxyToken {
    /// The sidecars' token [default on loopback: the one in the state folder]
    #[arg(long, value_name = "TOKEN")]
    pub proxy_token: Option<String>,
    /// A file that holds it, which may change while running
    #[arg(long, value_name = "FILE")]
    pub proxy_token_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct Up {
    /// A server to forward to; repeat it for more [default: a built-in page]
    #[arg(long, value_name = "ADDR", value_delimiter = ',', value_parser = upstream)]
    pub upstream: Vec<String>,
    /// The config file, which is reread when it changes
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The Redis to use, instead of the config's
    #[arg(long, value_name = "URL")]
    pub redis: Option<String>,
    #[command(flatten)]
    pub sidecar: Sidecar,
}

#[derive(Args)]
pub struct Control {
    /// The config file, which is reread when it changes and on SIGHUP
    #[arg(long, value_name = "FILE")]
    pub config: PathBuf,
    /// Where to serve gRPC and the probes
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7600", value_parser = socket_address)]
    pub listen: SocketAddr,
    /// Where to serve only /healthz, /readyz and /metrics, without TLS
    #[arg(long, value_name = "ADDR", value_parser = socket_address)]
    pub ops_listen: Option<SocketAddr>,
    /// The URL at which standbys reach this control plane [default: from --listen, or this host's name]
    #[arg(long, value_name = "URL")]
    pub advertise: Option<String>,
    /// The Redis to use, instead of the config's
    #[arg(long, value_name = "URL")]
    pub redis: Option<String>,
    /// Serve TLS with this certificate chain, which may change while running
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Require client certificates from this authority
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_client_ca: Option<PathBuf>,
    /// Allow plaintext beyond loopback, because a service mesh encrypts it
    #[arg(long)]
    pub behind_mesh: bool,
    #[command(flatten)]
    pub token: ProxyToken,
}

#[derive(Args)]
pub struct Proxy {
    #[command(flatten)]
    pub sidecar: Sidecar,
    /// Take the listening sockets from the sidecar that runs with the same name and state folder
    #[arg(long)]
    pub take_over: bool,
}

#[derive(Args)]
pub struct Sidecar {
    /// The service to serve [default: the config's only one]
    #[arg(long, value_name = "NAME")]
    pub service: Option<String>,
    /// The sidecar's name in `status` [default: its host and port]
    #[arg(long)]
    pub name: Option<String>,
    /// Where to serve clients; with --tls-cert, over TLS
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8090", value_parser = socket_address)]
    pub listen: SocketAddr,
    /// Where to serve clients without TLS as well
    #[arg(long, value_name = "ADDR", value_parser = socket_address)]
    pub plain_listen: Option<SocketAddr>,
    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, value_name = "ADDR", default_value = super::DEFAULT_OPS, value_parser = socket_address)]
    pub ops_listen: SocketAddr,
    /// A certificate chain, which may change while running; repeat it for more names
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    pub tls_cert: Vec<PathBuf>,
    /// Each certificate's key, in the same order
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    pub tls_key: Vec<PathBuf>,
    /// Worker threads [default: one a core]
    #[arg(long, value_name = "N")]
    pub workers: Option<NonZeroUsize>,
    /// How many rate-limit buckets to keep, at 16 bytes each
    #[arg(long, value_name = "N", default_value_t = 1 << 18, value_parser = clap::value_parser!(u32).range(2048..=1 << 28))]
    pub limit_keys: u32,
    /// Write an access log to this file, or to standard output with "-"; SIGHUP reopens it
    #[arg(long, value_name = "FILE")]
    pub access_log: Option<PathBuf>,
    /// The access log's format
    #[arg(long, value_name = "FORMAT", default_value = "combined")]
    pub access_log_format: LogFormat,
    /// How long to keep accepting after SIGTERM, with /readyz off [default: 5s, or 0s on loopback]
    #[arg(long, value_name = "DURATION", value_parser = duration_or_zero)]
    pub drain_delay: Option<Duration>,
    /// How long requests in flight then get to finish
    #[arg(long, value_name = "DURATION", value_parser = duration_or_zero, default_value = "20s")]
    pub drain_timeout: Duration,
    #[command(flatten)]
    pub token: ProxyToken,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Combined,
    Json,
}

fn duration_or_zero(text: &str) -> Result<Duration, String> {
    if matches!(text, "0" | "0s" | "0ms") { Ok(Duration::ZERO) } else { parse_duration(text) }
}

fn upstream(text: &str) -> Result<String, String> {
    Address::try_from(text.to_owned()).map(|address| address.to_string())
}
