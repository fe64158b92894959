//! The engine's own rounds: following the journal in Redis, dropping what has expired, and keeping the stores small.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use sidegate_shared::{
    problems::Problem,
    time::{CLOCK, now_ms},
};
use tokio::{
    sync::watch,
    task::block_in_place,
    time::{Instant, sleep},
};

use super::{Engine, long::Work};
use crate::{
    ledger::codec,
    redis::lease::JournalEnd,
    store::journal::{Stale, Write},
};

const SWEEP_EVERY: Duration = Duration::from_secs(30);
/// Also paces the retries of a rewrite that fails.
const COMPACT_EVERY: Duration = Duration::from_secs(2);
/// About a megabyte of a journal.
const NOTABLE_ENTRIES: usize = 200_000;
const CHECK_CLOCK_EVERY: Duration = Duration::from_millis(200);

/// Reads the journal whenever its end is not where this control plane left it.
pub async fn follow_journal(
    engine: Arc<Engine>,
    mut ends: watch::Receiver<JournalEnd>,
    problem: Problem,
) {
    while ends.changed().await.is_ok() {
        let mut state = engine.state.lock().await;
        let end = ends.borrow_and_update().clone();
        let is_read = state.journal.as_ref().is_some_and(|journal| journal.has_read_to(&end));
        let outcome =
            if is_read && state.owed.is_empty() { Ok(()) } else { state.catch_up().await };
        problem.track("cannot read the stored bans", outcome);
    }
}

pub async fn watch_clock(engine: Arc<Engine>, problem: Problem) {
    let mut last_ms = now_ms();
    loop {
        sleep(CHECK_CLOCK_EVERY).await;
        problem.set(CLOCK.deviation().map(|deviation| {
            format!(
                "the control plane's clock has jumped, and is {deviation} the time that has passed; \
                 bans end only when both agree, so set it right, or restart the control plane if it is right now"
            )
        }));
        // Bans that seemed to have ended may be in force again.
        if std::mem::replace(&mut last_ms, now_ms()) > last_ms + 1000 {
            let _place = engine.queue.long_place().await;
            engine.merge_aside(&Work::Recheck).await;
        }
    }
}

/// Sweeps, and rewrites each journal that is twice the size of what it holds.
pub async fn keep_small(engine: Arc<Engine>, problem: Problem) {
    let mut swept = Instant::now();
    let mut most_entries = 0;
    loop {
        sleep(COMPACT_EVERY).await;
        // The allocator keeps what was freed until it is used again or asked.
        mimalloc::collect(false);
        let state = engine.state.lock().await;
        let entries = state.ledger.lists.values().map(|list| list.entries.len()).sum();
        most_entries = most_entries.max(entries);
        let has_shrunk = most_entries > 2 * entries + NOTABLE_ENTRIES;
        if has_shrunk {
            most_entries = entries;
        }
        let is_local_due = has_shrunk || state.local_behind || state.local.is_overgrown();
        let is_redis_due = state.view().version.is_some()
            && state.journal.as_ref().is_some_and(|journal| has_shrunk || journal.is_overgrown());
        drop(state);
        if !is_redis_due {
            problem.set(None);
        }
        if !is_local_due && !is_redis_due && swept.elapsed() < SWEEP_EVERY {
            continue;
        }
        let _place = engine.queue.long_place().await;
        engine.merge_aside(&Work::Sweep).await;
        swept = Instant::now();
        if is_local_due || is_redis_due {
            let outcome = engine.rewrite(is_local_due, is_redis_due).await;
            problem.track("cannot shorten the journal", outcome);
        }
    }
}

impl Engine {
    /// Writes the whole ledger in place of all that came before. The error is that of Redis.
    async fn rewrite(&self, locally: bool, in_redis: bool) -> Result<()> {
        let mut state = self.state.lock().await;
        let ledger = state.ledger.clone();
        let local_mark = state.local.mark();
        let redis_mark = state.journal.as_ref().map(|journal| (journal.era, journal.mark()));
        state.local_behind &= !locally;
        drop(state);
        let pieces = block_in_place(move || codec::encode(&ledger));
        if locally {
            let outcome = self.store_locally(&pieces, Some(local_mark)).await;
            self.state.lock().await.note_local(outcome);
        }
        let Some((era, mark)) = redis_mark.filter(|_| in_redis) else { return Ok(()) };
        match self.append_in_era(&pieces, Write::Change, era, Some(mark)).await {
            Err(error) if error.is::<Stale>() => Ok(()),
            outcome => outcome,
        }
    }
}
