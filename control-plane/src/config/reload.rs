//! Rereads the config, tokens and certificates. Whatever fails keeps its last good value.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::signal::unix::Signal;

use super::ConfigSource;
use crate::Plane;

/// Reading the files, unlike a watch, also sees renames, symlink swaps and network mounts.
const EVERY: Duration = Duration::from_millis(250);
const QUIET_IN_PLACE: Duration = Duration::from_secs(2);

pub(crate) async fn keep_loaded(plane: Arc<Plane>, source: ConfigSource, mut hangups: Signal) {
    let (mut seen, mut applied) = (None, None);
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
            let outcome = apply(&plane, &source, text).await;
            plane.problems.track(
                "config",
                "the config was refused, and the last good one stays",
                outcome,
            );
        }
        let tokens = plane.tokens.reload(&plane.engine.view().config);
        plane.problems.track("tokens", "a token file cannot be used", tokens);
        if let Some(certificates) = &plane.certificates {
            certificates.reload(&plane.problems);
        }
    }
}

async fn apply(plane: &Plane, source: &ConfigSource, text: Result<String>) -> Result<()> {
    plane.engine.reconfigure(source.parse(&text?)?).await;
    plane.chores.notify_one();
    Ok(())
}
