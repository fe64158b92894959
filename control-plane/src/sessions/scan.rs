//! Reads all sessions: at the start, and again whenever pushes may have been missed or Redis may have lost data.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::Result;
use sidegate_shared::{
    problems::Problems,
    sessions::{IdHash, Session},
    time::now_ms,
};
use tokio::time::sleep;

use super::SessionWatcher;
use crate::redis::{link::glob_escaped, pushes::Mode};

const BATCH: usize = 1000;
/// The least time between the scans that let tombstones end where there are no pushes.
const ROUTINE_GAP: Duration = Duration::from_secs(10);

impl SessionWatcher {
    /// Also writes back the tombstones that Redis lacks.
    pub(super) async fn keep_whole(self: Arc<Self>, problems: Arc<Problems>) {
        let scan_problem = problems.guard(format!("redis session scan of {}", self.service));
        let store_problem = problems.guard(format!("redis dead ids of {}", self.service));
        let unscanned = format!("cannot scan the sessions of service {}", self.service);
        let unstored = format!("cannot store the dead session ids of service {}", self.service);
        // A scan that began before the pushes did would have to be repeated.
        for _ in 0..20 {
            sleep(Duration::from_millis(10)).await;
            if self.pushes.mode() != Mode::Polling {
                break;
            }
        }
        let mut connections = self.link.connections.load(Relaxed);
        let mut last_doubt = None;
        let mut next_routine = Instant::now();
        loop {
            if std::mem::replace(&mut connections, self.link.connections.load(Relaxed))
                != connections
            {
                self.subscription.doubt();
            }
            // Also in the first round, since Redis may have restarted after the tombstones were read.
            let doubt = self.subscription.reliable_since_ms();
            self.owes_tombstones.fetch_or(last_doubt.replace(doubt) != Some(doubt), Relaxed);
            let is_routine = Instant::now() >= next_routine && self.table.has_overdue_tombstones();
            if self.scanned_ms.load(Relaxed) <= doubt || is_routine {
                let started = now_ms();
                let began = Instant::now();
                let scan = async {
                    self.reread(self.subscription.reliable_since_ms(), true).await?;
                    self.scan(true).await
                };
                if scan_problem.track(&unscanned, scan.await).is_some() {
                    self.scanned_ms.store(started, Relaxed);
                    self.table.set_complete();
                }
                next_routine = Instant::now() + (began.elapsed() * 10).max(ROUTINE_GAP);
            }
            store_problem.track(&unstored, self.store_owed_tombstones().await);
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Puts every session that Redis has now in the table. With `fresh`, those that it had are read again if they may have changed.
    pub async fn gather(&self, fresh: bool) -> Result<()> {
        let pushed = self.pushes.flush().await.is_ok();
        if pushed && self.scanned_ms.load(Relaxed) > self.trusted_since_ms() {
            return self.catch_up().await;
        }
        if fresh {
            self.reread(now_ms(), false).await?;
        }
        self.scan(false).await
    }

    async fn reread(&self, read_before_ms: u64, paced: bool) -> Result<()> {
        let mut cursor = 0;
        loop {
            let ids = self.table.read_before(read_before_ms, &mut cursor, BATCH);
            if ids.is_empty() {
                return Ok(());
            }
            self.read_batch(&ids, paced.then(Instant::now)).await?;
        }
    }

    /// Reads every session that is not known yet, and deletes the entries of dead ids.
    async fn scan(&self, paced: bool) -> Result<()> {
        let (before, after) = self.settings.key_parts().unwrap_or_default();
        let pattern = format!("{}*{}", glob_escaped(before), glob_escaped(after));
        for mut primary in self.link.connect_to_primaries().await? {
            let mut cursor = 0;
            loop {
                let started = paced.then(Instant::now);
                let keys: Vec<Vec<u8>>;
                let mut step = redis::cmd("SCAN");
                step.arg(cursor).arg("MATCH").arg(&pattern).arg("COUNT").arg(BATCH);
                (cursor, keys) = step.query_async::<(u64, _)>(&mut primary).await?;
                let is_live =
                    |id: &&str| matches!(self.table.get(IdHash::of(id)), Some(Session::Live(_)));
                let ids = keys.iter().filter_map(|key| self.id_in(key));
                let unknown: Vec<_> = ids.filter(|id| !is_live(id)).collect();
                self.read_batch(&unknown, started).await?;
                if cursor == 0 {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Paced work rests for as long as it has worked.
    async fn read_batch(&self, ids: &[impl ToString], paced_since: Option<Instant>) -> Result<()> {
        self.read_all(ids.iter().map(|id| (id.to_string(), false)).collect()).await?;
        if let Some(started) = paced_since {
            sleep(started.elapsed()).await;
        }
        Ok(())
    }
}
