//! Keeps the table in step with Redis between scans: pushes, reports of use, and expiry.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use sidegate_shared::{
    problems::Problems,
    sessions::{IdHash, Session},
    time::{millis, now_ms},
};

use super::{SessionWatcher, entry, table::MAX_LIVE, tracking::Tracked};
use crate::{metrics::Bound, redis::pushes::Mode};

const READS_AT_ONCE: usize = 64;
const MAX_QUEUED: usize = 200_000;
/// With pushes, a session in use is still read this often, in case one was lost.
const REREAD_MS: u64 = 30_000;

impl SessionWatcher {
    /// Reads an id's entry, and publishes what it says. One that an app wrote under a dead id could outlast the tombstone, so it is deleted.
    pub(super) async fn read(&self, id: &str, extend: bool) -> Result<Option<Session>> {
        let hash = IdHash::of(id);
        let _reading = self.reading.lock(hash).await;
        if let ended @ Some(Session::Moved | Session::Dead) = self.table.get(hash) {
            self.delete(id).await?;
            return Ok(ended);
        }
        let entry = entry::read(&self.link, &self.settings, &self.key(id), extend).await?;
        Ok(self.table.learn(id, hash, entry.map(|entry| (entry, self.signer.signatures(id)))))
    }

    pub(super) async fn delete(&self, id: &str) -> Result<()> {
        self.link.query(redis::cmd("DEL").arg(self.key(id))).await
    }

    pub(super) async fn read_all(&self, ids: Vec<(String, bool)>) -> Result<()> {
        stream::iter(ids)
            .map(Ok)
            .try_for_each_concurrent(READS_AT_ONCE, async |(id, extend)| {
                self.read(&id, extend).await.map(drop)
            })
            .await
    }

    /// What was read up to this time may have changed unseen. Keyspace notifications say nothing of a flush.
    pub(super) fn trusted_since_ms(&self) -> u64 {
        if self.pushes.mode() == Mode::Tracking {
            self.subscription.reliable_since_ms()
        } else {
            now_ms()
        }
    }

    /// Takes a sidecar's report of the sessions that it let through.
    pub fn used(self: &Arc<Self>, hashes: &[u8]) {
        let now = now_ms();
        let trusted_since = self.trusted_since_ms().max(now - REREAD_MS);
        // The TTL is raised once a sixtieth of it has run, and not for every use.
        let idle = self.settings.idle_timeout.map_or(0, |timeout| millis(timeout.0));
        let needs_work = |tracked: &Tracked| {
            let ageing = tracked.is_extensible()
                && tracked.expires_ms().is_some_and(|at| at < now + idle - idle / 60);
            ageing || tracked.read_ms <= trusted_since
        };
        for (id, moved_from) in self
            .table
            .used(hashes.as_chunks().0.iter().map(|&bytes| IdHash::from_bytes(bytes)), needs_work)
        {
            if let Some(old) = moved_from {
                tokio::spawn(self.clone().shorten_pointers(old));
            }
            let mut queue = self.queue.lock();
            if queue.len() < MAX_QUEUED {
                queue.insert(id, true);
                self.queued.notify_one();
            } else {
                self.metrics.bound_reached(Bound::SessionReads);
            }
        }
    }

    pub(super) async fn keep_current(self: Arc<Self>, problems: Arc<Problems>) {
        let problem = problems.guard(format!("redis sessions of {}", self.service));
        let summary = format!("cannot read the sessions of service {}", self.service);
        loop {
            tokio::select! {
                () = tokio::time::sleep(Duration::from_millis(250)) => {}
                () = self.subscription.wake.notified() => {}
                () = self.queued.notified() => {}
            }
            if problem.track(&summary, self.catch_up().await).is_none() {
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        }
    }

    /// Returns once all that was pushed, used or due before the call has been read.
    pub(super) async fn catch_up(&self) -> Result<()> {
        let _alone = self.catching_up.lock().await;
        let mut ids = std::mem::take(&mut *self.queue.lock());
        let started = now_ms();
        let scanned = self.scanned_ms.load(Relaxed);
        let (pushed, overflowed) = self.subscription.take_keys();
        let trusted =
            self.pushes.mode() == Mode::Tracking && scanned > self.subscription.reliable_since_ms();
        self.table.set_trusted(trusted);
        for id in self
            .table
            .expired()
            .into_iter()
            .chain(pushed.iter().filter_map(|key| self.id_in(key)).map(str::to_owned))
        {
            ids.entry(id).or_insert(false);
        }
        // On an error the pushes that were taken are lost.
        self.read_all(ids.into_iter().collect())
            .await
            .inspect_err(|_| self.subscription.doubt())?;
        let overfull = self.table.end_tombstones(if trusted { started } else { scanned });
        for (reached, bound) in [
            (overflowed, Bound::SessionPushes),
            (overfull, Bound::SessionTombstones),
            (self.table.live_count() >= MAX_LIVE, Bound::Sessions),
        ] {
            if reached {
                self.metrics.bound_reached(bound);
            }
        }
        Ok(())
    }
}
