//! Notices that a set has changed, or that Redis has lost it.

use std::time::Instant;

use anyhow::{Context, Result};
use sidegate_shared::{
    table::Table,
    time::{millis, now_ms},
};
use xxhash_rust::xxh3::xxh3_64;

use super::Watcher;
use crate::redis::{eviction, link::script};

/// ARGV are the marker that was last written, and the time. Starting from the time keeps it above any old copy's.
const RAISE: &str = r"
local stored = tonumber(redis.call('GET', KEYS[1]) or 0)
if stored < tonumber(ARGV[1]) then return 0 end
local raised = math.max(stored + 1, tonumber(ARGV[2]))
redis.call('SET', KEYS[1], string.format('%.0f', raised))
return raised
";

/// Shorter than any wait of a removal, so a replica that lags by less cannot cause one.
const USUAL_LAG_MS: u64 = 500;

impl Watcher {
    /// Three cheap reads, which notice most changes and any loss of data.
    pub(super) async fn probe(&mut self) -> Result<()> {
        self.last_probe = Instant::now();
        let pushed = self.subscription.written.lock().take();
        let mut tag: Option<Vec<u8>> = None;
        if let Some(key) = &self.set.tag_key {
            tag = self
                .context
                .link
                .query(redis::cmd("GET").arg(key))
                .await
                .with_context(|| format!("its tag key {key:?}"))?;
        }
        let count: usize = self.context.link.query(redis::cmd("SCARD").arg(&self.set.key)).await?;
        // Read last, so that a loss that emptied the set shows here as well.
        let marker: Option<u64> = match self.note.marker {
            0 => None,
            _ => self.context.link.query(redis::cmd("GET").arg(&self.marker_key)).await?,
        };

        let is_behind = marker.unwrap_or(0) < self.note.marker;
        let rewound = is_behind
            && self.context.link.get_from_primary::<Option<u64>>(&self.marker_key).await?
                < Some(self.note.marker);
        // Otherwise nothing is lost: the reads went to a replica that lags.
        let lags = is_behind && !rewound;
        let now = self.now();
        self.unseen_marker.take_if(|(unseen, _)| !lags || marker >= Some(*unseen));
        if lags && self.unseen_marker.get_or_insert((self.note.marker, now)).1 + USUAL_LAG_MS < now
        {
            self.removals.read_stale(now);
            return Ok(());
        }

        let tag_vanished = tag.is_none() && self.removals.tag.is_some();
        let emptied = count == 0
            && !lags
            && (tag_vanished
                || (self.note.marker == 0 && tag.is_none() && self.note.hold.is_none()));
        self.findings.lock().tag_is_text =
            tag.as_ref().is_some_and(|tag| !tag.iter().all(u8::is_ascii_digit));
        let pushed = pushed.map(|time| millis(time.saturating_duration_since(self.origin)));
        let written = rewound.then_some(now).or(pushed);
        self.removals.probed(now, tag.as_deref().map(xxh3_64), count, written);
        if emptied || rewound {
            let known = self.known().live_count(0);
            if known > 0 {
                tracing::warn!(
                    "Redis lost data of the set {:?}: it is on hold, and only additions apply",
                    self.set.key
                );
                // What is still there may be an old copy, and must not count as written again.
                self.note.hold = self.note.hold.max(Some(known.saturating_sub(count)));
            }
            if known > 0 || rewound {
                // The next scan writes a new marker, and only after the hold is stored.
                self.note.marker = 0;
                self.record(&Table::default(), false).await;
            }
        }
        Ok(())
    }

    /// An eviction takes the set and leaves its marker, so it looks like the owner's doing, but for Redis's own count.
    pub(super) async fn check_eviction(&mut self) {
        let missing = self.removals.missing.len();
        // The owner may have added to the set again since, so it need not be empty.
        if self.note.hold.is_none()
            && missing * 2 >= self.known().live_count(0)
            && let Some(eviction) = eviction::ask(&self.context.link).await
            && self.evictions.replace(eviction.count) != Some(eviction.count)
            && eviction.count > 0
        {
            self.hold("Redis has evicted keys");
        }
    }

    /// Where Redis does not say whether it evicts, a set that has vanished is not taken for an emptied one.
    pub(super) async fn check_silence(&mut self) {
        if eviction::ask(&self.context.link).await.is_none() {
            self.hold("without the permission +info, an eviction cannot be ruled out");
        }
    }

    fn hold(&mut self, cause: &str) {
        tracing::warn!(
            "the set {:?} has lost its members, and {cause}: it is on hold, and only additions apply",
            self.set.key
        );
        self.note.hold = Some(self.removals.missing.len());
    }

    /// Raises the marker, unless it shows a loss. It is written after the members that it vouches for, so it cannot outlive them.
    pub(super) async fn mark(&mut self) {
        let mut raise = script(RAISE, &[&self.marker_key]);
        let raised = self.context.link.query(raise.arg(self.note.marker).arg(now_ms())).await;
        let summary = format!(
            "the marker of the set {:?} cannot be written, so a loss of data may go unseen",
            self.set.key
        );

        self.note.marker =
            self.note.marker.max(self.marker_problem.track(&summary, raised).unwrap_or(0));
    }
}
