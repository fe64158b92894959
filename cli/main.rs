//! The `sidegate` binary: flags and printing.

mod bans;
mod client;
mod credentials;
mod export;
mod flags;
mod fleet;
mod hooks;
mod import;
mod output;
mod serve;
mod sessions;
mod stats;
mod welcome;

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::Result;
use clap::FromArgMatches;
use sidegate_control_plane::ConfigSource;
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::{
    bans::Kind,
    flags::{Cli, Command},
    output::{NotEnforced, Text},
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let cli =
        Cli::from_arg_matches(&flags::command().get_matches()).unwrap_or_else(|error| error.exit());
    // Libraries stay quiet, since their debug output can hold headers.
    let filter = Targets::new().with_target("sidegate", cli.common.log);
    let logs = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .with_ansi(io::stderr().is_terminal());
    tracing_subscriber::registry().with(logs).with(filter).init();

    // The sidecar's workers have runtimes of their own, so this one does only background work there.
    let threads = if matches!(cli.command, Command::Control(_) | Command::Up(_)) { 4 } else { 1 };
    let outcome = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        // The memory that a large update was built in goes back only when its thread ends.
        .thread_keep_alive(Duration::from_secs(1))
        .enable_all()
        .build()
        .map(|runtime| {
            let outcome = runtime.block_on(run(cli));
            // Shutting it down would wait for blocking calls, or make tasks that return from one panic.
            std::mem::forget(runtime);
            outcome
        });
    match outcome.unwrap_or_else(|error| Err(error.into())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            let _ = writeln!(io::stderr(), "sidegate: {error:#}");
            ExitCode::from(if error.is::<NotEnforced>() { 3 } else { 1 })
        }
    }
}

async fn run(Cli { command, common }: Cli) -> Result<()> {
    let common = &common;
    match command {
        Command::Up(flags) => serve::up(common, *flags).await,
        Command::Control(flags) => serve::control(common, *flags).await,
        Command::Proxy(flags) => serve::proxy(common, *flags).await,
        Command::Check { file, redis } => {
            let config =
                ConfigSource { file: Some(file.clone()), redis_url: redis, upstreams: Vec::new() }
                    .load()?;
            for file in config.files().filter(|file| std::fs::File::open(file).is_err()) {
                writeln!(
                    io::stderr(),
                    "warning: {} cannot be read here, and the control plane needs it",
                    file.display()
                )?;
            }
            let (mut text, services) =
                (Text::default(), Vec::from_iter(config.services.into_keys()));
            text.line(format!("{} is valid. Services: {}.", file.display(), services.join(", ")));
            text.print(common, &serde_json::json!({ "services": services }))
        }
        Command::Probe { ops_listen, live } => hooks::probe(common, ops_listen, live),
        Command::Stop { pid } => hooks::stop(pid),
        Command::Ban(command) => bans::ban(common, command).await,
        Command::Allow(command) => bans::entries(common, Kind::Allow, command).await,
        Command::Why { address } => bans::why(common, address).await,
        Command::Status => fleet::status(common).await,
        Command::Audit { limit } => fleet::audit(common, limit).await,
        Command::Upstream(command) => fleet::upstream(common, command).await,
        Command::Session(command) => sessions::run(common, command).await,
        Command::Stats(command) => stats::cache(common, command).await,
        Command::Top { window, service, limit, once } => {
            stats::top(
                common,
                sidegate_proto::TrafficRequest {
                    service: service.unwrap_or_default(),
                    window,
                    limit,
                },
                once,
            )
            .await
        }
        Command::AcceptStore { store, change } => fleet::accept_store(common, store, change).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut flags::command(), "sidegate", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    }
}
