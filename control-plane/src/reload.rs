//! Rereads the config, tokens and certificates. Whatever fails keeps its last good value.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use sidegate_shared::{certificates::Certificates, problems::Problems};
use tokio::signal::unix::Signal;

use crate::{auth::Tokens, config::ConfigSource, engine::Engine};

/// Reading the files, unlike a watch, also sees renames, symlink swaps and network mounts.
const EVERY: Duration = Duration::from_millis(250);
const QUIET_IN_PLACE: Duration = Duration::from_secs(2);

/// Takes the file's config whenever it has changed, and on SIGHUP.
pub async fn keep_config_loaded(
    engine: Arc<Engine>,
    source: ConfigSource,
    problems: Arc<Problems>,
    mut hangups: Signal,
) {
    let problem = problems.guard("config");
    let mut seen = None;
    let mut applied = None;
    let mut changed_at = Instant::now();
    let mut applied_inode = source.inode();
    loop {
        let asked = tokio::time::timeout(EVERY, hangups.recv()).await.is_ok();
        let text = source.read();
        let is_same = text.as_ref().ok() == seen.as_ref();
        if !is_same {
            seen = text.as_ref().ok().cloned();
            changed_at = Instant::now();
        }
        // A file is taken once it has stopped changing. One that is rewritten in place may be valid while it is half done.
        let inode = source.inode();
        let settled = is_same && (inode != applied_inode || changed_at.elapsed() >= QUIET_IN_PLACE);
        if asked || (settled && (seen != applied || text.is_err())) {
            applied.clone_from(&seen);
            applied_inode = inode;
            let config = text.and_then(|text| source.parse(&text));
            if let Some(config) =
                problem.track("the config was refused, and the last good one stays", config)
            {
                engine.reconfigure(config).await;
            }
        }
    }
}

pub async fn keep_secrets_loaded(
    engine: Arc<Engine>,
    tokens: Arc<Tokens>,
    certificates: Option<Arc<Certificates>>,
    problems: Arc<Problems>,
) {
    let problem = problems.guard("tokens");
    let mut views = engine.views();
    loop {
        let config = engine.view().config.clone();
        problem.track("a token file cannot be used", tokens.reload(&config));
        if let Some(certificates) = &certificates {
            certificates.reload(&problems);
        }
        let reloaded = views.wait_for(|view| !Arc::ptr_eq(&view.config, &config));
        let _ = tokio::time::timeout(EVERY, reloaded).await;
    }
}
