//! Writes what is in force to disk, and only then lets it be acknowledged. A slow disk delays the ack, never the ban.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use sidegate_proto::{Ack, Version};
use sidegate_shared::problems::Problems;
use tokio::sync::{Notify, watch};

use super::disk::{self, Content};

/// Past this many bytes of deltas, the file is written anew.
pub const MAX_APPENDED: usize = 512 << 10;

/// The sidecar's two files. Each has a saver of its own, so that a large snapshot holds up no ban.
pub struct Savers {
    pub snapshot: Arc<Saver>,
    pub ahead: Arc<Saver>,
}

impl Savers {
    pub fn new(folder: &Path) -> Self {
        let saver = |name| Arc::new(Saver::new(folder.join(name)));
        Self { snapshot: saver("snapshot"), ahead: saver("ahead") }
    }

    /// Waits for writes that are under way.
    pub fn set_lock(&self, lock: Option<File>) {
        let lock = lock.map(Arc::new);
        for saver in [&self.snapshot, &self.ahead] {
            *saver.folder.lock() = Folder { lock: lock.clone(), file: None };
            saver.wake.notify_one();
        }
    }

    pub fn start(&self, problems: &Arc<Problems>) {
        for saver in [&self.snapshot, &self.ahead] {
            tokio::spawn(saver.clone().run(problems.clone()));
        }
    }
}

pub struct Saver {
    pub path: PathBuf,
    pending: Mutex<Option<Pending>>,
    wake: Notify,
    folder: Mutex<Folder>,
    /// What may be acknowledged.
    pub saved: watch::Sender<Ack>,
    /// What the file is known to have.
    pub written: Mutex<Option<Version>>,
}

struct Pending {
    content: Content,
    policy_error: String,
    /// The deltas that lead from the file to `content`, unless it has to be written whole.
    frames: Option<Vec<u8>>,
}

#[derive(Default)]
struct Folder {
    /// `None` while the folder belongs to the process that this one takes over from, or hands over to.
    lock: Option<Arc<File>>,
    /// The file and the bytes appended to it, when it is known to be whole and up to date.
    file: Option<(File, usize)>,
}

impl Saver {
    fn new(path: PathBuf) -> Self {
        Self {
            path,
            pending: Mutex::default(),
            wake: Notify::new(),
            folder: Mutex::default(),
            saved: watch::Sender::default(),
            written: Mutex::default(),
        }
    }

    pub fn save(&self, content: Content, policy_error: String, frames: Option<Vec<u8>>) {
        let mut pending = self.pending.lock();
        let frames = match pending.take() {
            Some(earlier) => earlier.frames.zip(frames).map(|(mut earlier, later)| {
                earlier.extend(later);
                earlier
            }),
            None => frames,
        };
        *pending = Some(Pending {
            content,
            policy_error,
            frames: frames.filter(|frames| frames.len() <= MAX_APPENDED),
        });
        self.wake.notify_one();
    }

    async fn run(self: Arc<Self>, problems: Arc<Problems>) {
        // What could not be written, to try again when the disk has room or the folder is ours.
        let mut owed = None;
        loop {
            match owed {
                Some(_) => drop(
                    tokio::time::timeout(std::time::Duration::from_secs(5), self.wake.notified())
                        .await,
                ),
                None => self.wake.notified().await,
            }
            let Some(pending) = self.pending.lock().take().or(owed.take()) else { continue };
            let version = pending.content.version();
            let policy_error = pending.policy_error.clone();
            let saver = self.clone();
            let problems = problems.clone();
            owed = tokio::task::spawn_blocking(move || {
                (!saver.write(&pending, &problems)).then_some(pending)
            })
            .await
            .unwrap_or_default();
            if owed.is_none() {
                self.written.lock().clone_from(&version);
            }
            let unsaved = owed.is_some() && self.folder.lock().lock.is_some();
            self.saved.send_replace(Ack { version, policy_error, unsaved, ..Ack::default() });
        }
    }

    fn write(&self, pending: &Pending, problems: &Problems) -> bool {
        let mut folder = self.folder.lock();
        if folder.lock.is_none() {
            return false;
        }
        let written = match (folder.file.take(), &pending.frames) {
            (Some((file, appended)), Some(frames)) if appended + frames.len() <= MAX_APPENDED => {
                disk::append(&file, frames).map(|()| (file, appended + frames.len()))
            }
            _ => disk::rewrite(&self.path, &pending.content).map(|file| (file, 0)),
        };
        let summary = format!(
            "cannot write {}, so a restart without the control plane would miss recent bans",
            self.path.display()
        );
        folder.file = problems.track(&self.path.display().to_string(), &summary, written);
        folder.file.is_some()
    }
}
