//! Ids that were moved or killed. Redis may lose these or refuse them, so the control plane's memory outranks it.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use sidegate_shared::{
    sessions::{IdHash, Session},
    time::{millis, now_ms},
};

use super::{SessionWatcher, moves::POINTER_MS};

#[derive(Clone, Copy)]
pub struct Tombstone {
    pub hash: IdHash,
    pub moved: bool,
    pub until_ms: u64,
}

impl Tombstone {
    pub fn session(self) -> Session {
        if self.moved { Session::Moved } else { Session::Dead }
    }
}

impl SessionWatcher {
    fn tombstones_key(&self) -> String {
        self.link.own_key(&format!("dead:v1:{}", self.service))
    }

    /// Reads those in Redis, and adds those that an earlier watcher knew.
    pub(super) async fn load_tombstones(&self, remembered: &[Tombstone]) -> Result<()> {
        let mut cursor = 0;
        loop {
            let members: Vec<(String, f64)>;
            let mut scan = redis::cmd("ZSCAN");
            scan.arg(self.tombstones_key()).arg(cursor).arg("COUNT").arg(4000);
            (cursor, members) = self.link.query::<(u64, _)>(&scan).await?;
            for (member, until_ms) in members {
                if let Some((hash, state)) = member.split_once(':')
                    && let Some(hash) = IdHash::from_hex(hash)
                {
                    self.table.bury(Tombstone {
                        hash,
                        moved: state == "moved",
                        until_ms: until_ms as u64,
                    });
                }
            }
            if cursor == 0 {
                break;
            }
        }
        for &tombstone in remembered {
            self.table.bury(tombstone);
        }
        Ok(())
    }

    async fn store(&self, tombstones: &[Tombstone]) -> Result<()> {
        let mut add = redis::cmd("ZADD");
        add.arg(self.tombstones_key());
        for Tombstone { hash, moved, until_ms } in tombstones {
            add.arg(until_ms).arg(format!("{hash}:{}", if *moved { "moved" } else { "dead" }));
        }
        self.link.query(&add).await
    }

    /// Writes them all again if Redis lacks some.
    pub(super) async fn store_owed_tombstones(&self) -> Result<()> {
        if self.owes_tombstones.swap(false, Relaxed) {
            for some in self.table.tombstones().chunks(1000) {
                self.store(some)
                    .await
                    .inspect_err(|_| self.owes_tombstones.store(true, Relaxed))?;
            }
        }
        Ok(())
    }

    /// Stores a tombstone, publishes it, and deletes the entry.
    pub(super) async fn bury(&self, id: &str, session: Session) -> Result<()> {
        let moved = session == Session::Moved;
        // An id that has moved is remembered for as long as its pointer may last.
        let lasts_ms = millis(self.settings.dead_for.0).max(if moved { POINTER_MS } else { 0 });
        let tombstone = Tombstone { hash: IdHash::of(id), moved, until_ms: now_ms() + lasts_ms };
        // A Redis that is out of memory still deletes, and a logout must not wait for room.
        let stored = self.store(&[tombstone]).await;
        if tombstone.moved && stored.is_err() {
            return stored;
        }
        self.table.bury(tombstone);
        self.owes_tombstones.fetch_or(stored.is_err(), Relaxed);
        self.delete(id).await?;
        let ended = self.table.clean_until_ms();
        self.link
            .query(redis::cmd("ZREMRANGEBYSCORE").arg(self.tombstones_key()).arg(0).arg(ended))
            .await
    }
}
