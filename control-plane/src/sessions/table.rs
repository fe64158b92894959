//! The sessions that the control plane knows, when each needs another look, and the versions that sidecars follow.

use std::collections::{BTreeSet, HashMap};

use parking_lot::Mutex;
use sidegate_shared::{
    sessions::{Change, Grants, IdHash, Interner, Login, Session, SessionMap},
    time::now_ms,
};
use tokio::sync::watch;

use super::{
    entry::Entry,
    tombstones::Tombstone,
    tracking::{Tracked, Tracking},
};
use crate::history::History;

/// Past these, sessions are looked up for each request, and the oldest tombstones end early.
pub const MAX_LIVE: usize = 5_000_000;
const MAX_TOMBSTONES: usize = if cfg!(test) { 100 } else { 2_000_000 };
/// A sidecar that falls further behind than this gets a snapshot.
const HISTORY: usize = 100_000;

pub struct Table {
    state: Mutex<State>,
    /// The number of changes so far.
    pub sequence: watch::Sender<u64>,
}

struct State {
    map: SessionMap,
    live: Tracking,
    /// The id that a live one took over from, until the client is seen to use the live one.
    moved_from: HashMap<IdHash, IdHash>,
    /// When each ends.
    tombstones: BTreeSet<(u64, IdHash)>,
    /// Some were ended early, since there were too many.
    was_overfull: bool,
    history: History<Change>,
    interner: Interner,
    /// The first scan is done.
    complete: bool,
    /// Pushes tell of every change, and a scan has caught up with any that they missed.
    trusted: bool,
    /// No entry that was written under a dead id before this time is left.
    clean_until_ms: u64,
    /// Whether any id that was read was a login; `None` before the first.
    found_login: Option<bool>,
}

impl Default for Table {
    fn default() -> Self {
        let state = State {
            map: SessionMap::default(),
            live: Tracking::default(),
            moved_from: HashMap::new(),
            tombstones: BTreeSet::new(),
            was_overfull: false,
            history: History::new(0, HISTORY),
            interner: Interner::default(),
            complete: false,
            trusted: false,
            clean_until_ms: 0,
            found_login: None,
        };
        Self { state: state.into(), sequence: watch::Sender::default() }
    }
}

/// What to send a sidecar.
pub enum Catchup {
    Changes(Vec<Change>),
    Everything(Box<SessionMap>),
}

impl Table {
    fn change(&self, state: &mut State, hash: IdHash, session: Option<Session>) {
        state.map.apply([(hash, session.clone())]);
        self.sequence.send_replace(state.history.push((hash, session), 1));
    }

    pub fn get(&self, hash: IdHash) -> Option<Session> {
        self.state.lock().map.get(hash).cloned()
    }

    pub fn tracked(&self, hash: IdHash) -> Option<Tracked> {
        self.state.lock().live.get(hash).cloned()
    }

    pub fn live_count(&self) -> usize {
        self.state.lock().live.len()
    }

    pub fn has_only_missed(&self) -> bool {
        self.state.lock().found_login == Some(false)
    }

    /// Records what Redis holds for an id, with its signatures, and returns how the id stands. A tombstone outranks any entry.
    pub fn learn(
        &self,
        id: &str,
        hash: IdHash,
        entry: Option<(Entry, Vec<u64>)>,
    ) -> Option<Session> {
        let state = &mut *self.state.lock();
        let known = state.map.get(hash).cloned();
        if matches!(known, Some(Session::Moved | Session::Dead)) {
            return known;
        }
        state.found_login = state.found_login.max(Some(entry.is_some()));
        let tracked = entry
            .as_ref()
            .map(|(entry, _)| Tracked::new(id, now_ms(), entry.expires_ms, entry.is_extensible));
        let session = entry.map(|(entry, signatures)| {
            Session::Live(
                state.interner.login(&entry.user, Grants::new(entry.permissions, signatures)),
            )
        });
        match tracked {
            Some(_) if known.is_none() && state.live.len() >= MAX_LIVE => return session,
            Some(tracked) => state.live.insert(hash, tracked),
            None => state.untrack(hash),
        }
        if session != known {
            self.change(state, hash, session.clone());
        }
        session
    }

    pub fn bury(&self, tombstone: Tombstone) {
        let state = &mut *self.state.lock();
        let Tombstone { hash, until_ms, moved } = tombstone;
        state.untrack(hash);
        match state.map.get(hash) {
            Some(Session::Dead) => return,
            Some(Session::Moved) if moved => return,
            Some(Session::Moved) => {}
            _ => drop(state.tombstones.insert((until_ms, hash))),
        }
        self.change(state, hash, Some(tombstone.session()));
        if state.tombstones.len() > MAX_TOMBSTONES
            && let Some((_, oldest)) = state.tombstones.pop_first()
        {
            state.was_overfull = true;
            self.change(state, oldest, None);
        }
    }

    pub fn tombstones(&self) -> Vec<Tombstone> {
        let state = self.state.lock();
        let tombstone = |&(until_ms, hash)| Tombstone {
            hash,
            until_ms,
            moved: state.map.get(hash) == Some(&Session::Moved),
        };
        state.tombstones.iter().map(tombstone).collect()
    }

    pub fn read_before(&self, time_ms: u64, cursor: &mut usize, limit: usize) -> Vec<String> {
        self.state.lock().live.read_before(time_ms, cursor, limit)
    }

    pub fn moved_from(&self, hash: IdHash) -> Option<IdHash> {
        self.state.lock().moved_from.get(&hash).copied()
    }

    pub fn set_moved_from(&self, hash: IdHash, from: IdHash) {
        let mut state = self.state.lock();
        if state.live.get(hash).is_some() {
            state.moved_from.insert(hash, from);
        }
    }

    /// Takes a sidecar's word that sessions were used, and returns the ids of those that pass the test or have just moved, each with the id that it moved from.
    /// One that only the sidecar remembers is withdrawn, so that its next use is looked up.
    pub fn used(
        &self,
        hashes: impl Iterator<Item = IdHash>,
        needs_work: impl Fn(&Tracked) -> bool,
    ) -> Vec<(String, Option<IdHash>)> {
        let state = &mut *self.state.lock();
        let mut found = Vec::new();
        for hash in hashes {
            let moved_from = state.moved_from.remove(&hash);
            match state.live.get(hash) {
                Some(tracked) if moved_from.is_some() || needs_work(tracked) => {
                    found.push((tracked.id.to_string(), moved_from))
                }
                None if !state.complete && state.map.get(hash).is_none() => {
                    self.change(state, hash, None)
                }
                _ => {}
            }
        }
        found
    }

    /// The ids whose entries should have expired.
    pub fn expired(&self) -> Vec<String> {
        self.state.lock().live.expired(now_ms(), 10_000)
    }

    /// Drops the tombstones that had ended by a time up to which the entries under dead ids are known to be deleted.
    /// Returns whether others were cut short.
    pub fn end_tombstones(&self, clean_until_ms: u64) -> bool {
        let state = &mut *self.state.lock();
        state.clean_until_ms = clean_until_ms;

        while let Some(&(until, hash)) = state.tombstones.first()
            && until <= clean_until_ms
        {
            state.tombstones.pop_first();
            self.change(state, hash, None);
        }
        std::mem::take(&mut state.was_overfull)
    }

    pub fn clean_until_ms(&self) -> u64 {
        self.state.lock().clean_until_ms
    }

    /// Whether a tombstone's time is up, and only a scan can let it go.
    pub fn has_overdue_tombstones(&self) -> bool {
        let state = self.state.lock();
        !state.trusted && state.tombstones.first().is_some_and(|&(until, _)| until <= now_ms())
    }

    pub fn is_trusted(&self) -> bool {
        self.state.lock().trusted
    }

    pub fn set_trusted(&self, trusted: bool) {
        if std::mem::replace(&mut self.state.lock().trusted, trusted) != trusted {
            self.sequence.send_modify(|_| ());
        }
    }

    pub fn set_complete(&self) {
        self.state.lock().complete = true;
        self.sequence.send_modify(|_| ());
    }

    /// What a sidecar at `sequence` lacks, the sequence after that, and the digest if every session is known.
    pub fn since(&self, sequence: Option<u64>) -> (Catchup, u64, Option<u64>) {
        let state = self.state.lock();
        let current = state.history.last();
        let catchup = match sequence.and_then(|sequence| state.history.between(sequence, current)) {
            Some(changes) => Catchup::Changes(changes),
            None => Catchup::Everything(Box::new(state.map.clone())),
        };
        (catchup, current, state.complete.then(|| state.map.digest()))
    }

    pub fn is_complete(&self) -> bool {
        self.state.lock().complete
    }

    /// Live sessions that pass the test, in the order of their hashes.
    pub fn find(
        &self,
        limit: usize,
        test: impl Fn(IdHash, &Login) -> bool,
    ) -> Vec<(IdHash, Login, Tracked)> {
        let map = self.state.lock().map.clone();
        let found = map.iter().filter_map(|(hash, session)| match session {
            Session::Live(login) if test(*hash, login) => {
                Some((*hash, login.clone(), self.tracked(*hash)?))
            }
            _ => None,
        });
        found.take(limit).collect()
    }
}

impl State {
    fn untrack(&mut self, hash: IdHash) {
        self.live.remove(hash);
        self.moved_from.remove(&hash);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logouts_are_bounded_even_while_redis_takes_none() {
        let table = Table::default();
        let hash = |number: usize| IdHash::of(&number.to_string());
        for number in 0..2 * MAX_TOMBSTONES {
            table.bury(Tombstone { hash: hash(number), moved: false, until_ms: 1 + number as u64 });
        }
        assert_eq!(table.tombstones().len(), MAX_TOMBSTONES);
        let [dropped, kept] =
            [MAX_TOMBSTONES - 1, MAX_TOMBSTONES].map(|number| table.get(hash(number)));
        assert_eq!([dropped, kept], [None, Some(Session::Dead)]);
        assert!(table.end_tombstones(0), "the bound is reported");
    }
}
