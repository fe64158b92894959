//! Who may start a turn. Each token has a bounded queue of its own, so one token's backlog does not delay another.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use sidegate_shared::{table::Table, target::Target};
use tokio::sync::{
    Notify, OwnedRwLockReadGuard, OwnedSemaphorePermit, RwLock, RwLockWriteGuard, Semaphore,
};

/// The most targets of a short turn, and of all the short turns that one token has under way.
pub const FEW: usize = 4096;
/// The changes that one token may have waiting or under way.
const MAX_CHANGES: u32 = 1024;
/// A long change counts as this many, since it holds much memory while it waits.
const LONG_WEIGHT: u32 = 64;

pub enum Scope {
    /// At most `FEW`. No other caller's short turn has any of them meanwhile.
    Targets(Vec<Target>),
    /// The same, for a change that reaches into other tokens' lists.
    TargetsOfAll(Vec<Target>),
    /// Takes a long turn.
    Anything,
    /// Takes a long turn, and keeps these targets from short ones meanwhile.
    Many(Reservation),
}

/// For a long change whose result depends on what the same targets have, and the other way round.
pub struct Reservation {
    pub targets: Arc<Table<()>>,
    /// Otherwise it holds up only the changes of its own token, since another's are in other lists.
    pub against_all: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("this token has too many changes waiting; nothing was changed, so try again shortly")]
pub struct Busy;

/// Held from the start of a turn until its change is published.
#[derive(Default)]
pub struct Place {
    pub is_long: bool,
    /// Dropped before the permits, which let the next long turn make its reservation.
    claim: Option<Claim>,
    permits: Vec<OwnedSemaphorePermit>,
    _short: Option<OwnedRwLockReadGuard<()>>,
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

    /// Waits for those that are under way, and lets no more start until the result is dropped.
    pub async fn pause_short_turns(&self) -> RwLockWriteGuard<'_, ()> {
        self.short.write().await
    }

    pub async fn long_place(&self) -> Place {
        Place {
            is_long: true,
            permits: Vec::from_iter(take(&self.long, 1).await),
            ..Place::default()
        }
    }

    pub async fn caller_place(&self, token: &str, scope: Scope) -> Result<Place, Busy> {
        let caller = self.callers.lock().entry(token.to_owned()).or_default().clone();
        let weight = if let Scope::Anything | Scope::Many(_) = scope { LONG_WEIGHT } else { 1 };
        let admission = caller.changes.clone().try_acquire_many_owned(weight).map_err(|_| Busy)?;
        let mut place = match scope {
            Scope::Targets(targets) => self.place_for_few(&caller, Some(token), targets).await,
            Scope::TargetsOfAll(targets) => self.place_for_few(&caller, None, targets).await,
            Scope::Anything | Scope::Many(_) => {
                let next = take(&caller.next_long, 1).await;
                let mut place = self.long_place().await;
                place.permits.extend(next);
                if let Scope::Many(reservation) = scope {
                    place.claim = Some(self.claimed.reserve(token, reservation));
                }
                place
            }
        };
        place.permits.push(admission);
        Ok(place)
    }

    /// `token` is the only one whose lists it changes, if there is one.
    async fn place_for_few(
        &self,
        caller: &Caller,
        token: Option<&str>,
        targets: Vec<Target>,
    ) -> Place {
        loop {
            // Waiting for a long turn must not hold up the token's other changes.
            self.claimed.until(|| !self.claimed.is_reserved(token, &targets)).await;
            let _next = take(&caller.next_short, 1).await;
            let permits = Vec::from_iter(take(&caller.targets, targets.len().min(FEW)).await);
            let claim = self.claimed.claim(targets.clone()).await;
            let place = Place { permits, claim: Some(claim), ..self.short_place().await };
            if !self.claimed.is_reserved(token, &targets) {
                return place;
            }
        }
    }
}

#[derive(Default)]
struct Claimed {
    targets: Mutex<HashSet<Target>>,
    /// With the token of the long turn that has it.
    reserved: Mutex<Option<(String, Reservation)>>,
    freed: Notify,
}

struct Claim {
    claimed: Arc<Claimed>,
    /// `None` for the reservation.
    targets: Option<Vec<Target>>,
}

impl Claimed {
    async fn until(&self, condition: impl Fn() -> bool) {
        loop {
            let freed = self.freed.notified();
            if condition() {
                return;
            }
            freed.await;
        }
    }

    async fn claim(self: &Arc<Self>, targets: Vec<Target>) -> Claim {
        self.until(|| self.try_claim(&targets)).await;
        Claim { claimed: self.clone(), targets: Some(targets) }
    }

    fn reserve(self: &Arc<Self>, token: &str, reservation: Reservation) -> Claim {
        *self.reserved.lock() = Some((token.to_owned(), reservation));
        Claim { claimed: self.clone(), targets: None }
    }

    fn is_reserved(&self, token: Option<&str>, targets: &[Target]) -> bool {
        self.reserved.lock().as_ref().is_some_and(|(owner, reservation)| {
            (reservation.against_all || token.is_none_or(|token| owner == token))
                && targets.iter().any(|&target| reservation.targets.get(target).is_some())
        })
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
        match &self.targets {
            Some(targets) => {
                let mut claimed = self.claimed.targets.lock();
                for target in targets {
                    claimed.remove(target);
                }
            }
            None => *self.claimed.reserved.lock() = None,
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
    fn a_long_turn_holds_up_only_long_ones_and_those_that_depend_on_its_targets() {
        for against_all in [false, true] {
            let queue = Queue::default();
            let at_once = |token, scope| queue.caller_place(token, scope).now_or_never();
            let targets = Arc::new([Target::V4(1, 1)].into_iter().collect());
            let long = at_once("admin", Scope::Many(Reservation { targets, against_all }));
            let mut same = Box::pin(queue.caller_place("admin", one(1)));
            assert!((&mut same).now_or_never().is_none());
            assert!(
                at_once("jail", Scope::Anything).is_none() && at_once("admin", one(2)).is_some()
            );
            assert_eq!(at_once("jail", one(1)).is_none(), against_all);
            assert!(at_once("other", Scope::TargetsOfAll(vec![Target::V4(1, 1)])).is_none());
            drop(long);
            assert!(same.now_or_never().is_some());
        }
    }
}
