//! Reads a feed's file once it has stopped changing, since a script may be rewriting it in place.

use std::{
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tokio::{task::block_in_place, time::sleep};

/// As long as a watched set has to hold still before a removal applies.
const QUIET: Duration = Duration::from_secs(5);
/// A file that is appended to all the time must not keep its new bans waiting for ever.
const PATIENCE: Duration = Duration::from_secs(30);
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// The file's inode, its size, and the time of its last change.
type State = (u64, u64, i64, i64);

/// How the file was last seen, and since when. Its own times are not compared with ours, since it may be on another host.
#[derive(Default)]
pub struct Watch(Option<(State, Instant)>);

impl Watch {
    /// The file's content, and whether that is all of it. If it is not, it ends with a whole line.
    pub async fn read(&mut self, path: &Path) -> Result<(Vec<u8>, bool)> {
        let failure = || format!("cannot read {}", path.display());
        let started = Instant::now();
        loop {
            let is_quiet = self.is_quiet(path).with_context(failure)?;
            let is_late = started.elapsed() >= PATIENCE;
            if is_quiet || is_late {
                let mut bytes =
                    block_in_place(|| sidegate_lists::load_file(path)).with_context(failure)?;
                if is_quiet && self.is_quiet(path).with_context(failure)? {
                    return Ok((bytes, true));
                } else if is_late {
                    bytes.truncate(bytes.iter().rposition(|&byte| byte == b'\n').unwrap_or(0));
                    return Ok((bytes, false));
                }
            }
            sleep(LOOK_EVERY).await;
        }
    }

    fn is_quiet(&mut self, path: &Path) -> std::io::Result<bool> {
        let file = path.metadata()?;
        let state = (file.ino(), file.size(), file.ctime(), file.ctime_nsec());
        self.0.take_if(|(seen, _)| *seen != state);
        Ok(self.0.get_or_insert((state, Instant::now())).1.elapsed() >= QUIET)
    }
}
