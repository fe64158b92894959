//! The command line.

mod servers;

use std::{net::SocketAddr, path::PathBuf};

use clap::{
    ArgAction, Args, CommandFactory, Parser, Subcommand, ValueEnum,
    builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser},
};
use sidegate_lists::Format;
use sidegate_shared::time::parse_duration;

pub use self::servers::{Control, LogFormat, Proxy, ProxyToken, Sidecar, Up};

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
    /// Ask a sidecar or a control plane whether it is ready, as a container's health check
    Probe {
        /// Where it serves its probes
        #[arg(long, value_name = "ADDR", default_value = DEFAULT_OPS, value_parser = socket_address)]
        ops_listen: SocketAddr,
        /// Ask only whether it is alive, which a standby is too
        #[arg(long)]
        live: bool,
    },
    /// Send SIGTERM to a sidecar or a control plane, as a container's stop hook
    Stop {
        /// Its process id, which is 1 in a container
        #[arg(value_parser = clap::value_parser!(i32).range(1..))]
        pid: i32,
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
    /// Show the busiest clients and paths; on a terminal, live
    Top {
        /// minute, hour or day
        #[arg(long, default_value = "minute")]
        window: String,
        /// Only this service [default: the whole fleet]
        #[arg(long, value_name = "NAME")]
        service: Option<String>,
        /// How many of each to show
        #[arg(long, default_value_t = 10)]
        limit: u32,
        /// Print once, also on a terminal
        #[arg(long)]
        once: bool,
    },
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
    /// Add the bans of a list: plain text, CSV, JSON, or another program's own format
    Import(Import),
    /// Print every ban in force, in a form that imports again
    Export {
        /// The plain form has one address or CIDR network a line; CSV and JSON also have reasons and expiry
        #[arg(long, default_value = "plain")]
        format: ExportFormat,
    },
    /// Lift the bans that a watched Redis set on hold no longer has, or those of a set or a feed that has left the config
    Release {
        /// The set's key, or feed:NAME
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
        #[arg(long = "for", value_name = "DURATION", value_parser = duration)]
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
        /// Only this source: manual, auto, list:NAME, set:KEY or feed:NAME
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
pub struct Import {
    /// The list, or "-" for standard input
    pub file: PathBuf,
    /// Make the file the whole of this named list, instead of adding to the manual one
    #[arg(long, value_name = "LIST")]
    pub replace: Option<String>,
    /// How long the bans last, unless the file says [default: for ever]
    #[arg(long = "for", value_name = "DURATION", value_parser = duration)]
    pub duration: Option<String>,
    /// Say what would change, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Import the lines that can be read, even if others cannot
    #[arg(long)]
    pub skip_invalid: bool,
    /// Keep private and reserved networks; with --force, trusted proxies too
    #[arg(long)]
    pub include_private: bool,
    /// Accept very wide targets, or a file with no bans
    #[arg(long)]
    pub force: bool,
    /// The file's encoding, such as gbk or windows-1252 [default: UTF-8, or what its byte order mark says]
    #[arg(long, value_name = "NAME")]
    pub encoding: Option<String>,
    /// The file's format [default: what its content shows]
    #[arg(long, value_parser = PossibleValuesParser::new(Format::NAMES).try_map(|name| name.parse::<Format>()))]
    pub format: Option<Format>,
    /// The column or JSON key with the addresses, by name or number; FIRST-LAST for ranges, ADDRESS/LENGTH for networks
    #[arg(long)]
    pub column: Option<String>,
    /// Columns or JSON keys that say nothing about the bans, by name or number
    #[arg(long, value_name = "COLUMN", value_delimiter = ',')]
    pub ignore: Vec<String>,
    #[command(flatten)]
    pub change: Change,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ExportFormat {
    Plain,
    Csv,
    Json,
    Nginx,
    Ipset,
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
    #[arg(long, default_value = "5s", value_name = "DURATION", value_parser = duration)]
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
const DEFAULT_OPS: &str = "127.0.0.1:7601";

fn socket_address(text: &str) -> Result<SocketAddr, &'static str> {
    text.parse().map_err(
        |_| "write an IP address and a port, as in 127.0.0.1:8090, 0.0.0.0:8090 or [::]:8090",
    )
}

/// Checked here too, so that an empty variable cannot turn `--for "$TIME"` into a ban for ever.
fn duration(text: &str) -> Result<String, String> {
    parse_duration(text).map(|_| text.to_owned())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_flags_are_consistent() {
        super::command().debug_assert();
    }
}
