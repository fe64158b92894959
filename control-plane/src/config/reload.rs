//! Rereads the config, tokens and certificates. Whatever fails keeps its last good value.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use tokio::signal::unix::Signal;

use super::ConfigSource;
use crate::Plane;

/// Reading the files, unlike a watch, also sees renames, symlink swaps and network mounts.
const EVERY: Duration = Duration::from_millis(250);

pub(crate) async fn keep_loaded(plane: Arc<Plane>, source: ConfigSource, mut hangups: Signal) {
    let (mut seen, mut applied) = (None, None);
    loop {
        let asked = tokio::time::timeout(EVERY, hangups.recv()).await.is_ok();
        let text = source.read();
        // A file is taken once it reads the same twice, so not while an editor is half done.
        let settled = text.as_ref().ok() == seen.as_ref();
        seen = text.as_ref().ok().cloned();
        if asked || (settled && (seen != applied || text.is_err())) {
            applied.clone_from(&seen);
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
            plane.problems.track(
                "certificates",
                "the last good certificate stays",
                certificates.reload(),
            );
        }
    }
}

async fn apply(plane: &Plane, source: &ConfigSource, text: Result<String>) -> Result<()> {
    plane.engine.reconfigure(source.parse(&text?)?).await;
    plane.chores.notify_one();
    Ok(())
}
