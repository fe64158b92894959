//! Keeps the table in step with Redis: one scan at the start, then pushes, reports of use, and expiry.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use sidegate_shared::{
    sessions::{IdHash, Session},
    time::{millis, now_ms},
};

use super::{
    Keeper, entry,
    table::{MAX_LIVE, Tracked},
};
use crate::{
    Plane,
    metrics::Bound,
    redis::{link::glob_escaped, pushes::Mode},
};

const READS_AT_ONCE: usize = 64;
const MAX_QUEUED: usize = 200_000;
/// With pushes, a session in use is still read this often, in case one was lost.
const REREAD_MS: u64 = 30_000;

impl Keeper {
    /// Reads an id's entry, and publishes what it says.
    pub(super) async fn read(&self, id: &str, extend: bool) -> Result<Option<Session>> {
        let hash = IdHash::of(id);
        let _reading = self.reading.lock(hash).await;
        let entry = entry::read(&self.link, &self.settings, &self.key(id), extend).await?;
        Ok(self.table.learn(id, hash, entry))
    }

    async fn read_all(&self, ids: Vec<(String, bool)>) -> Result<()> {
        stream::iter(ids)
            .map(Ok)
            .try_for_each_concurrent(READS_AT_ONCE, async |(id, extend)| {
                self.read(&id, extend).await.map(drop)
            })
            .await
    }

    /// What was read up to this time may have changed unseen. Keyspace notifications say nothing of a flush.
    pub(super) fn trusted_since_ms(&self) -> u64 {
        if self.pushes.mode() == Mode::Tracking { self.bell.reliable_since_ms() } else { now_ms() }
    }

    pub(super) async fn reread(&self, read_before_ms: u64) -> Result<()> {
        self.read_all(
            self.table.read_before(read_before_ms).into_iter().map(|id| (id, false)).collect(),
        )
        .await
    }

    /// Takes a sidecar's report of the sessions that it let through.
    pub(super) fn used(self: &Arc<Self>, plane: &Plane, hashes: &[u8]) {
        let now = now_ms();
        let trusted_since = self.trusted_since_ms().max(now - REREAD_MS);
        // The TTL is raised once a sixtieth of it has run, and not for every use.
        let idle = self.settings.idle_timeout.map_or(0, |timeout| millis(timeout.0));
        let needs_work = |tracked: &Tracked| {
            let ageing = tracked.expires_ms.is_some_and(|at| at < now + idle - idle / 60);
            ageing || tracked.read_ms <= trusted_since || tracked.moved_from.is_some()
        };
        for (hash, tracked) in self
            .table
            .used(hashes.as_chunks().0.iter().map(|&bytes| IdHash::from_bytes(bytes)), needs_work)
        {
            if let Some(old) = tracked.moved_from {
                self.table.set_moved_from(hash, None);
                tokio::spawn(self.clone().shorten_pointers(old));
            }
            let mut queue = self.queue.lock();
            if queue.len() < MAX_QUEUED {
                queue.insert(tracked.id.into(), true);
                self.queued.notify_one();
            } else {
                plane.metrics.bound_reached(Bound::SessionReads);
            }
        }
    }

    pub(super) async fn keep_current(self: Arc<Self>, plane: Arc<Plane>) {
        let (topic, summary) = (
            format!("redis sessions of {}", self.service),
            format!("cannot read the sessions of service {}", self.service),
        );
        loop {
            tokio::select! {
                () = tokio::time::sleep(Duration::from_millis(250)) => {}
                () = self.bell.rung.notified() => {}
                () = self.queued.notified() => {}
            }
            let mut ids = std::mem::take(&mut *self.queue.lock());
            let ((expired, overfull), (pushed, overflowed)) =
                (self.table.expire(), self.bell.take_keys());
            if overflowed {
                plane.metrics.bound_reached(Bound::SessionPushes);
            }
            for id in expired
                .into_iter()
                .chain(pushed.iter().filter_map(|key| self.id_in(key)).map(str::to_owned))
            {
                ids.entry(id).or_insert(false);
            }
            if overfull || self.table.live_count() >= MAX_LIVE {
                plane.metrics.bound_reached(if overfull {
                    Bound::SessionTombstones
                } else {
                    Bound::Sessions
                });
            }
            if !ids.is_empty()
                && plane
                    .problems
                    .track(&topic, &summary, self.read_all(ids.into_iter().collect()).await)
                    .is_none()
            {
                // The pushes that were taken are lost, so every session is read at its next use.
                self.bell.doubt();
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        }
    }

    /// Scans once, and then makes good whatever pushes may have missed and whatever Redis lacks.
    pub(super) async fn keep_whole(self: Arc<Self>, plane: Arc<Plane>) {
        let (topic, summary) = (
            format!("redis session scan of {}", self.service),
            format!("cannot scan the sessions of service {}", self.service),
        );
        while plane.problems.track(&topic, &summary, self.scan(true).await).is_none() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        self.table.set_complete();
        let unstored = format!("cannot store the dead session ids of service {}", self.service);
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            if self.bell.doubtful.swap(false, Relaxed)
                && plane
                    .problems
                    .track(&topic, &summary, self.reread(self.bell.reliable_since_ms()).await)
                    .is_none()
            {
                self.bell.doubtful.store(true, Relaxed);
            }
            plane.problems.track(
                &format!("{topic}, dead ids"),
                &unstored,
                self.store_owed_tombstones().await,
            );
        }
    }

    /// Reads every session that is not known yet. A paced scan rests for as long as it works.
    pub(super) async fn scan(&self, paced: bool) -> Result<()> {
        let (before, after) = self.settings.key_parts().unwrap_or_default();
        let pattern = format!("{}*{}", glob_escaped(before), glob_escaped(after));
        for mut primary in self.link.connect_to_primaries().await? {
            let mut cursor = 0;
            loop {
                let started = Instant::now();
                let keys: Vec<Vec<u8>>;
                (cursor, keys) = redis::cmd("SCAN")
                    .arg(cursor)
                    .arg("MATCH")
                    .arg(&pattern)
                    .arg("COUNT")
                    .arg(1000)
                    .query_async::<(u64, _)>(&mut primary)
                    .await?;
                let unknown = keys
                    .iter()
                    .filter_map(|key| self.id_in(key))
                    .filter(|id| self.table.get(IdHash::of(id)).is_none());
                self.read_all(unknown.map(|id| (id.to_owned(), false)).collect()).await?;
                if cursor == 0 {
                    break;
                } else if paced {
                    tokio::time::sleep(started.elapsed()).await;
                }
            }
        }
        Ok(())
    }
}
