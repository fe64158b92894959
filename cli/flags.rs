//! The command line.

use std::{net::SocketAddr, num::NonZeroUsize, path::PathBuf, time::Duration};

use clap::{
    ArgAction, Args, CommandFactory, Parser, Subcommand, ValueEnum, builder::BoolishValueParser,
};
use sidegate_shared::{policy::Address, time::parse_duration};

/// Bans, rate limits and load balancing for a fleet of web servers.
#[derive(Parser)]
#[command(name = "sidegate", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub common: Common,
}

/// The command, with a `SIDEGATE_*` variable for every flag.
pub fn command() -> clap::Command {
    fn with_variables(command: clap::Command) -> clap::Command {
        command.mut_subcommands(with_variables).mut_args(|arg| {
            let Some(flag) = arg.get_long().map(|flag| flag.to_uppercase().replace('-', "_"))
            else {
                return arg;
            };
            let arg = arg.env(format!("SIDEGATE_{flag}")).hide_env_values(true);
            if matches!(arg.get_action(), ArgAction::SetTrue) {
                arg.value_parser(BoolishValueParser::new())
            } else {
                arg
            }
        })
    }
    with_variables(Cli::command())
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a control plane and a sidecar in one process
    Up(Box<Up>),
    /// Run the control plane
    Control(Box<Control>),
    /// Run a sidecar
    Proxy(Box<Proxy>),
    /// Validate a config file
    Check {
        file: PathBuf,
        /// The Redis URL that the control plane is given, if the file has none
        #[arg(long, value_name = "URL")]
        redis: Option<String>,
    },
    /// Add, remove and list bans
    #[command(subcommand)]
    Ban(Ban),
    /// Add, remove and list addresses that are never banned or limited
    #[command(subcommand)]
    Allow(Entries),
    /// Explain how an address is treated
    Why { address: String },
    /// Show the control planes, sources, sidecars and upstreams, and what is wrong
    Status,
    /// Show who changed what, when and why
    Audit {
        /// The most entries to show, newest first
        #[arg(long, default_value_t = 50)]
        limit: usize,
    },
    /// Take an upstream out of every sidecar's rotation, or put it back
    #[command(subcommand)]
    Upstream(Upstream),
    /// List and revoke logins
    #[command(subcommand)]
    Session(Session),
    /// Show statistics
    #[command(subcommand)]
    Stats(Stats),
    /// Let sidecars that hold another store's bans replace them with this store's
    AcceptStore {
        /// The store that they hold, as `status` names it
        store: String,
        #[command(flatten)]
        change: Change,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub enum Ban {
    #[command(flatten)]
    Entries(Entries),
    /// Print every ban in force, one address or CIDR network a line
    Export,
    /// End the hold on a watched Redis set, and lift the bans that it no longer has
    Release {
        redis_key: String,
        #[command(flatten)]
        change: Change,
    },
}

#[derive(Subcommand)]
pub enum Entries {
    /// Add addresses, CIDR networks or ranges (first-last)
    Add {
        #[arg(required = true, value_name = "TARGET")]
        targets: Vec<String>,
        /// How long it lasts, as in 30s, 10m, 1h or 7d [default: for ever]
        #[arg(long = "for", value_name = "DURATION")]
        duration: Option<String>,
        /// Accept a very wide target, or a ban that covers a trusted proxy
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        change: Change,
    },
    /// Remove exactly these targets, and show what still covers them
    Remove {
        #[arg(required = true, value_name = "TARGET")]
        targets: Vec<String>,
        #[command(flatten)]
        change: Change,
    },
    /// List entries in address order
    List {
        /// Only entries that overlap this address, network or range
        target: Option<String>,
        /// Only this source: manual, auto, list:NAME or set:KEY
        #[arg(long)]
        source: Option<String>,
        /// Only entries whose reason contains this
        #[arg(long, value_name = "TEXT")]
        search: Option<String>,
        /// The most entries to show
        #[arg(long, default_value_t = 100)]
        limit: usize,
    },
}

#[derive(Subcommand)]
pub enum Upstream {
    /// Send it no new requests; those in flight finish
    Drain(Drain),
    /// Send it requests again
    Resume(Drain),
}

#[derive(Subcommand)]
pub enum Session {
    /// List live sessions. A handle stands for each id, which is never shown
    List {
        /// Only this user's
        #[arg(long)]
        user: Option<String>,
        /// Only this service's
        #[arg(long, value_name = "NAME")]
        service: Option<String>,
        /// The most sessions to show
        #[arg(long, default_value_t = 100)]
        limit: usize,
    },
    /// Log out one session, or all of a user's, on every sidecar
    Revoke {
        /// A session's id, or its handle from `session list`
        #[arg(required_unless_present = "user", conflicts_with = "user")]
        id: Option<String>,
        /// All sessions of this user
        #[arg(long)]
        user: Option<String>,
        /// Only in this service
        #[arg(long, value_name = "NAME")]
        service: Option<String>,
        #[command(flatten)]
        change: Change,
    },
}

#[derive(Subcommand)]
pub enum Stats {
    /// Hit rates for each scene and day
    Cache {
        /// Only this scene
        #[arg(long, value_name = "NAME")]
        scene: Option<String>,
        /// How many days to show, counted back from today
        #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..=366))]
        days: u32,
    },
}

#[derive(Args)]
pub struct Drain {
    /// As the config spells it, or one address that its name resolves to
    pub upstream: String,
    /// Only in this service [default: every service that has it]
    #[arg(long, value_name = "NAME")]
    pub service: Option<String>,
    /// Accept draining the last upstream of a pool
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub change: Change,
}

#[derive(Args)]
pub struct Change {
    /// Why, for `why` and `audit`
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
    /// Return once it is stored, without waiting for the sidecars
    #[arg(long)]
    pub no_wait: bool,
    /// How long to wait for the sidecars
    #[arg(long, default_value = "5s", value_name = "DURATION")]
    pub timeout: String,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    /// The control planes' URLs, separated by commas
    #[arg(long, global = true, value_name = "URL", value_delimiter = ',', default_value = DEFAULT_CONTROL)]
    pub control: Vec<String>,
    /// The authority that signed the control planes' certificates [default: the system's]
    #[arg(long, global = true, value_name = "FILE")]
    pub control_ca: Option<PathBuf>,
    /// A certificate to present to the control plane
    #[arg(long, global = true, value_name = "FILE", requires = "control_key")]
    pub control_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, global = true, value_name = "FILE", requires = "control_cert")]
    pub control_key: Option<PathBuf>,
    /// The operator's token [default on loopback: the one in the state folder]
    #[arg(long, global = true, value_name = "TOKEN")]
    pub admin_token: Option<String>,
    /// A file that holds it, which may change while running
    #[arg(long, global = true, value_name = "FILE")]
    pub admin_token_file: Option<PathBuf>,
    /// Where stores, snapshots and generated tokens are kept [default: $XDG_STATE_HOME/sidegate]
    #[arg(long, global = true, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// The least severe log messages to print: error, warn, info or debug
    #[arg(long, global = true, value_name = "LEVEL", default_value = "info")]
    pub log: tracing::Level,
}

pub const DEFAULT_CONTROL: &str = "http://127.0.0.1:7600";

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
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7600")]
    pub listen: SocketAddr,
    /// Where to serve only /healthz, /readyz and /metrics, without TLS
    #[arg(long, value_name = "ADDR")]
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
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8090")]
    pub listen: SocketAddr,
    /// Where to serve clients without TLS as well
    #[arg(long, value_name = "ADDR")]
    pub plain_listen: Option<SocketAddr>,
    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7601")]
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

#[cfg(test)]
mod tests {
    #[test]
    fn the_flags_are_consistent() {
        super::command().debug_assert();
    }
}
