//! Who may start a turn. Each token has a bounded queue of its own, so one token's backlog does not delay another.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use sidegate_shared::target::Target;
use tokio::sync::{Notify, OwnedRwLockReadGuard, OwnedSemaphorePermit, RwLock, Semaphore};

/// The most targets of a short turn, and of all the short turns that one token has under way.
pub const FEW: usize = 4096;
/// The changes that one token may have waiting or under way.
const MAX_CHANGES: u32 = 1024;
/// A long change counts as this many, since it holds much memory while it waits.
const LONG_WEIGHT: u32 = 64;

pub enum Scope {
    /// At most `FEW`. No other caller's short turn has any of them meanwhile.
    Targets(Vec<Target>),
    /// Takes a long turn.
    Anything,
}

#[derive(Debug, thiserror::Error)]
#[error("this token has too many changes waiting; nothing was changed, so try again shortly")]
pub struct Busy;

/// Held from the start of a turn until its change is published.
#[derive(Default)]
pub struct Place {
    pub is_long: bool,
    permits: Vec<OwnedSemaphorePermit>,
    _short: Option<OwnedRwLockReadGuard<()>>,
    _claim: Option<Claim>,
}

pub struct Queue {
    callers: Mutex<HashMap<String, Arc<Caller>>>,
    claimed: Arc<Claimed>,
    /// Read by each short turn.
    short: Arc<RwLock<()>>,
    long: Arc<Semaphore>,
}

struct Caller {
    changes: Arc<Semaphore>,
    targets: Arc<Semaphore>,
    /// These let only one of its calls of each kind compete with those of other tokens.
    next_short: Arc<Semaphore>,
    next_long: Arc<Semaphore>,
}

fn semaphore(permits: usize) -> Arc<Semaphore> {
    Arc::new(Semaphore::new(permits))
}

/// Always `Some`, since none of these semaphores is ever closed.
async fn take(semaphore: &Arc<Semaphore>, count: usize) -> Option<OwnedSemaphorePermit> {
    semaphore.clone().acquire_many_owned(count as u32).await.ok()
}

impl Default for Queue {
    fn default() -> Self {
        Self {
            callers: Mutex::default(),
            claimed: Arc::default(),
            short: Arc::default(),
            long: semaphore(1),
        }
    }
}

impl Default for Caller {
    fn default() -> Self {
        Self {
            changes: semaphore(MAX_CHANGES as usize),
            targets: semaphore(FEW),
            next_short: semaphore(1),
            next_long: semaphore(1),
        }
    }
}

impl Queue {
    pub async fn short_place(&self) -> Place {
        Place { _short: Some(self.short.clone().read_owned().await), ..Place::default() }
    }

    /// Waits for the short turns that are under way, so that a long turn sees every change with an earlier stamp.
    pub async fn long_place(&self) -> Place {
        let permits = Vec::from_iter(take(&self.long, 1).await);
        drop(self.short.write().await);
        Place { is_long: true, permits, ..Place::default() }
    }

    pub async fn caller_place(&self, token: &str, scope: Scope) -> Result<Place, Busy> {
        let caller = self.callers.lock().entry(token.to_owned()).or_default().clone();
        let weight = if let Scope::Anything = scope { LONG_WEIGHT } else { 1 };
        let admission = caller.changes.clone().try_acquire_many_owned(weight).map_err(|_| Busy)?;
        let mut permits = vec![admission];
        let mut place = match scope {
            Scope::Anything => {
                permits.extend(take(&caller.next_long, 1).await);
                self.long_place().await
            }
            Scope::Targets(targets) => {
                let _next = take(&caller.next_short, 1).await;
                permits.extend(take(&caller.targets, targets.len().min(FEW)).await);
                let claim = self.claimed.claim(targets).await;
                Place { _claim: Some(claim), ..self.short_place().await }
            }
        };
        place.permits.extend(permits);
        Ok(place)
    }
}

#[derive(Default)]
struct Claimed {
    targets: Mutex<HashSet<Target>>,
    freed: Notify,
}

struct Claim {
    claimed: Arc<Claimed>,
    targets: Vec<Target>,
}

impl Claimed {
    async fn claim(self: &Arc<Self>, targets: Vec<Target>) -> Claim {
        loop {
            let freed = self.freed.notified();
            if self.try_claim(&targets) {
                return Claim { claimed: self.clone(), targets };
            }
            freed.await;
        }
    }

    fn try_claim(&self, targets: &[Target]) -> bool {
        let mut claimed = self.targets.lock();
        let is_free = !targets.iter().any(|target| claimed.contains(target));
        if is_free {
            claimed.extend(targets);
        }
        is_free
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut claimed = self.claimed.targets.lock();
        for target in &self.targets {
            claimed.remove(target);
        }
        self.claimed.freed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn one(number: u32) -> Scope {
        Scope::Targets(vec![Target::V4(number, number)])
    }

    #[test]
    fn a_backlog_is_bounded_holds_up_no_other_token_and_goes_with_its_callers() {
        let queue = Queue::default();
        let at_once = |token, scope| queue.caller_place(token, scope).now_or_never();
        let first = at_once("flood", one(1)).unwrap().unwrap();
        let mut backlog: Vec<_> =
            (1..MAX_CHANGES).map(|_| Box::pin(queue.caller_place("flood", one(1)))).collect();
        assert!(backlog.iter_mut().all(|call| call.now_or_never().is_none()));
        assert!(at_once("flood", one(2)).unwrap().is_err());
        assert!(at_once("urgent", one(2)).unwrap().is_ok());
        drop((backlog, first));
        assert!(at_once("flood", one(1)).unwrap().is_ok());
    }

    #[test]
    fn a_long_turn_waits_for_earlier_short_ones_and_holds_up_no_later_one() {
        let queue = Queue::default();
        let at_once = |scope| queue.caller_place("admin", scope).now_or_never();
        let short = at_once(one(1));
        assert!(at_once(Scope::Anything).is_none());
        drop(short);
        let _long = at_once(Scope::Anything).unwrap().unwrap();
        assert!(at_once(Scope::Anything).is_none() && at_once(one(1)).is_some());
    }
}
