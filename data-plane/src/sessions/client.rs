//! The sidecar's copy of its service's sessions, and its line to the control plane about them.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use sidegate_proto::{
    HEARTBEAT, SessionUpdate, SessionUse, SettleRequest, SettleResponse,
    connect::{Bearer, describe},
    sessions_client::SessionsClient,
};
use sidegate_shared::sessions::{Change, IdHash, Interner, SessionMap};
use tokio::sync::{Notify, Semaphore, watch};
use tonic::{Code, Response, Status, service::interceptor::InterceptedService, transport::Channel};

use crate::upstream::server::{clock_ms, ms_at};

pub type Line = SessionsClient<InterceptedService<Channel, Bearer>>;

/// A change at Redis reaches a session in use after about twice this.
const REPORT_EVERY: Duration = Duration::from_millis(250);
const IDLE_MS: u64 = 1000;
const MAX_USES: usize = 100_000;
const MAX_OWED: usize = 10_000;
const MAX_ENDED: usize = 100_000;
const CALLS_AT_ONCE: usize = 256;
/// Long enough for a standby to take over in the middle of a move.
pub const PATIENT: Duration = Duration::from_secs(8);
pub const BRIEF: Duration = Duration::from_secs(2);

pub struct SessionClient {
    pub map: ArcSwap<SessionMap>,
    /// When the map was last known to be current.
    confirmed_ms: AtomicU64,
    /// The control plane may not hear of changes, and reads a session only when it is used.
    doubtful: AtomicBool,
    /// Meanwhile, when each session was last used.
    last_uses: Mutex<HashMap<IdHash, u64>>,
    line: watch::Sender<Option<Line>>,
    calls: Semaphore,
    uses: Mutex<SessionUse>,
    used: Notify,
    /// Logins and logouts that the control plane has not heard of, and the ids that they ended.
    owed: Mutex<(VecDeque<SettleRequest>, HashSet<IdHash>)>,
    owes: AtomicBool,
    owing: Notify,
    /// Those of the last session cookie that an upstream set, to clear one without its help.
    pub cookie_attributes: Mutex<Option<String>>,
}

impl Default for SessionClient {
    fn default() -> Self {
        Self {
            map: ArcSwap::default(),
            confirmed_ms: AtomicU64::new(0),
            doubtful: AtomicBool::new(false),
            last_uses: Mutex::default(),
            line: watch::Sender::new(None),
            calls: Semaphore::new(CALLS_AT_ONCE),
            uses: Mutex::default(),
            used: Notify::new(),
            owed: Mutex::default(),
            owes: AtomicBool::new(false),
            owing: Notify::new(),
            cookie_attributes: Mutex::default(),
        }
    }
}

/// The chunks of an update, until its seal comes.
#[derive(Default)]
pub struct PendingUpdate {
    changes: Vec<Change>,
    /// A large update is gathered in the map's own compact form.
    gathered: Option<(SessionMap, Vec<Change>)>,
    interner: Interner,
}

impl SessionClient {
    pub fn set_line(&self, line: Option<Line>) {
        // With no control plane there is nobody to ask.
        self.doubtful.store(false, Relaxed);
        self.line.send_replace(line);
    }

    /// Whether a session has to be looked up first. Each use has it read again within a second, so one in steady use has not.
    pub fn has_been_idle(&self, hash: IdHash, now: Instant) -> bool {
        if !self.doubtful.load(Relaxed) {
            return false;
        }
        let now = ms_at(now);
        match self.last_uses.lock().get_mut(&hash) {
            Some(last) if *last + IDLE_MS > now => {
                *last = now.max(*last);
                false
            }
            _ => true,
        }
    }

    pub fn note_use(&self, hash: IdHash) {
        let mut uses = self.last_uses.lock();
        let now = clock_ms();
        if uses.len() == uses.capacity() {
            uses.retain(|_, last| *last + IDLE_MS > now);
            let room = uses.len();
            uses.reserve(room);
        }
        if uses.len() < MAX_USES {
            uses.insert(hash, now);
        }
    }

    pub fn confirm(&self) {
        self.confirmed_ms.store(clock_ms(), Relaxed);
    }

    /// Heartbeats confirm the map, so one heartbeat's age does not count.
    pub fn is_fresh(&self, now: Instant, stale_for: Duration) -> bool {
        u128::from(ms_at(now).saturating_sub(self.confirmed_ms.load(Relaxed)))
            < (stale_for + HEARTBEAT).as_millis()
    }

    /// Takes one chunk. With the last it swaps the map, and returns the sequence that is in force.
    pub fn take(
        &self,
        pending: &mut PendingUpdate,
        update: SessionUpdate,
    ) -> anyhow::Result<Option<u64>> {
        pending
            .changes
            .extend(update.records.into_iter().map(|record| pending.interner.read(record)));
        if pending.changes.len() > 10_000 || (update.seal.is_some() && pending.gathered.is_some()) {
            let (map, removals) = pending.gathered.get_or_insert_default();
            removals
                .extend(pending.changes.iter().filter(|(_, session)| session.is_none()).cloned());
            map.apply(std::mem::take(&mut pending.changes));
            map.share_with(&self.map.load());
        }
        let Some(seal) = update.seal else { return Ok(None) };
        let mut map =
            if seal.replace { SessionMap::default() } else { SessionMap::clone(&self.map.load()) };
        match pending.gathered.take() {
            Some((gathered, _)) if seal.replace => map = gathered,
            Some((gathered, removals)) => map.apply(
                removals
                    .into_iter()
                    .chain(gathered.iter().map(|(hash, session)| (*hash, Some(session.clone())))),
            ),
            None => map.apply(std::mem::take(&mut pending.changes)),
        }
        anyhow::ensure!(
            seal.digest.is_none_or(|digest| digest == map.digest()),
            "the sessions do not match their digest"
        );
        self.map.store(Arc::new(map));
        self.doubtful.store(seal.doubtful, Relaxed);
        Ok(Some(seal.sequence))
    }

    /// Adds a worker's batch. Returns false if there was no room for its hashes.
    pub fn report(&self, batch: SessionUse) -> bool {
        let mut uses = self.uses.lock();
        uses.hits += batch.hits;
        uses.misses += batch.misses;
        let room = uses.hashes.len() + batch.hashes.len() <= MAX_USES * 16;
        if room {
            uses.hashes.extend(batch.hashes);
        }
        self.used.notify_one();
        room
    }

    pub async fn next_report(&self) -> SessionUse {
        self.used.notified().await;
        tokio::time::sleep(REPORT_EVERY).await;
        std::mem::take(&mut self.uses.lock())
    }

    /// Calls the control plane, and tries again for as long as `patience` if there is none or it fails.
    pub async fn call<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        patience: Duration,
        make: impl Fn(Line) -> F,
    ) -> Result<T, String> {
        let mut failure = "there is no control plane".to_owned();
        let trying = async {
            let _turn = self.calls.acquire().await;
            loop {
                let line = self.line.borrow().clone();
                match futures_util::future::OptionFuture::from(line.map(&make)).await {
                    Some(Ok(response)) => return Some(response.into_inner()),
                    Some(Err(status)) if status.code() == Code::InvalidArgument => return None,
                    Some(Err(status)) => failure = describe(&status),
                    None if patience <= BRIEF => return None,
                    None => {}
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::time::timeout(patience, trying).await.ok().flatten().ok_or(failure)
    }

    pub async fn settle(&self, request: &SettleRequest) -> Result<SettleResponse, String> {
        self.call(BRIEF, |mut line| async move { line.settle(request.clone()).await }).await
    }

    /// Keeps a login or a logout for later. Its old id is dead on this sidecar meanwhile. Returns false if there was no room.
    pub fn owe(&self, request: SettleRequest) -> bool {
        let (queue, ended) = &mut *self.owed.lock();
        // Made-up ids cannot crowd out real logins.
        let share = if request.was_live { 1 } else { 10 };
        // The queue drains while ids stay, so each has a bound of its own.
        let can_queue = queue.len() < MAX_OWED / share;
        let can_end = ended.len() < MAX_ENDED / share;
        if can_queue {
            ended.extend(can_end.then(|| IdHash::of(&request.old_id)));
            queue.push_back(request);
            self.owes.store(true, Relaxed);
            self.owing.notify_one();
        }
        can_queue && can_end
    }

    pub fn has_ended(&self, hash: IdHash) -> bool {
        self.owes.load(Relaxed) && self.owed.lock().1.contains(&hash)
    }

    pub async fn deliver_owed(&self) {
        loop {
            let next = self.owed.lock().0.front().cloned();
            match next {
                Some(request) if self.settle(&request).await.is_ok() => {
                    drop(self.owed.lock().0.pop_front())
                }
                Some(_) => tokio::time::sleep(REPORT_EVERY).await,
                // The tombstones have had time to arrive once nothing more is owed for a while.
                None if self.owes.load(Relaxed) => {
                    if tokio::time::timeout(PATIENT, self.owing.notified()).await.is_err()
                        && let (queue, ended) = &mut *self.owed.lock()
                        && queue.is_empty()
                        && self.line.borrow().is_some()
                    {
                        ended.clear();
                        self.owes.store(false, Relaxed);
                    }
                }
                None => self.owing.notified().await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn made_up_ids_fill_only_their_share_of_the_ended_ones() {
        let client = SessionClient::default();
        let deliver = |old_id: String, was_live| {
            let had_room = client.owe(SettleRequest { old_id, was_live, ..Default::default() });
            assert!(client.owed.lock().0.pop_front().is_some(), "every logout is passed on");
            had_room
        };
        let kept = (0..MAX_ENDED).filter(|number| deliver(number.to_string(), false)).count();
        assert_eq!([kept, client.owed.lock().1.len()], [MAX_ENDED / 10; 2]);
        assert!(deliver("real".to_owned(), true) && client.has_ended(IdHash::of("real")));
    }
}
