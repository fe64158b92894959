//! The sessions that the control plane knows, when each needs another look, and the versions that sidecars follow.

use std::collections::{BTreeSet, HashMap, VecDeque};

use parking_lot::Mutex;
use sidegate_shared::{
    sessions::{Change, Grants, IdHash, Interner, Login, Session, SessionMap},
    time::now_ms,
};
use tokio::sync::watch;

use super::{entry::Entry, tombstones::Tombstone};

/// Past these, sessions are looked up for each request, and the oldest tombstones end early.
pub const MAX_LIVE: usize = 5_000_000;
const MAX_TOMBSTONES: usize = 2_000_000;
/// A sidecar that falls further behind than this gets a snapshot.
const HISTORY: usize = 100_000;

#[derive(Default)]
pub struct Table {
    state: Mutex<State>,
    /// The number of changes so far.
    pub sequence: watch::Sender<u64>,
}

#[derive(Default)]
struct State {
    map: SessionMap,
    live: HashMap<IdHash, Tracked>,
    /// When each live entry expires, and each tombstone ends.
    expiries: BTreeSet<(u64, IdHash)>,
    tombstones: BTreeSet<(u64, IdHash)>,
    history: VecDeque<Change>,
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

#[derive(Clone)]
pub struct Tracked {
    pub id: Box<str>,
    pub expires_ms: Option<u64>,
    pub is_extensible: bool,
    pub read_ms: u64,
    /// The id that this one took over from, until the client is seen to use this one.
    pub moved_from: Option<IdHash>,
}

/// What to send a sidecar.
pub enum Catchup {
    Changes(Vec<Change>),
    Everything(Box<SessionMap>),
}

impl Table {
    fn change(&self, state: &mut State, hash: IdHash, session: Option<Session>) {
        state.map.apply([(hash, session.clone())]);
        if state.history.len() == HISTORY {
            state.history.pop_front();
        }
        state.history.push_back((hash, session));
        self.sequence.send_modify(|sequence| *sequence += 1);
    }

    pub fn get(&self, hash: IdHash) -> Option<Session> {
        self.state.lock().map.get(hash).cloned()
    }

    pub fn tracked(&self, hash: IdHash) -> Option<Tracked> {
        self.state.lock().live.get(&hash).cloned()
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
        let (state, now) = (&mut *self.state.lock(), now_ms());
        let known = state.map.get(hash).cloned();
        if matches!(known, Some(Session::Moved | Session::Dead)) {
            return known;
        }
        state.found_login = state.found_login.max(Some(entry.is_some()));
        let moved_from = state.untrack(hash).and_then(|old| old.moved_from);
        let expires_ms = entry.as_ref().and_then(|(entry, _)| entry.expires_ms);
        let is_extensible = entry.as_ref().is_some_and(|(entry, _)| entry.is_extensible);
        let session = entry.map(|(entry, signatures)| {
            Session::Live(
                state.interner.login(&entry.user, Grants::new(entry.permissions, signatures)),
            )
        });
        if session.is_some() {
            if state.live.len() >= MAX_LIVE {
                return session;
            }
            state.live.insert(
                hash,
                Tracked { id: id.into(), expires_ms, is_extensible, read_ms: now, moved_from },
            );
            state.expiries.extend(expires_ms.map(|at| (at, hash)));
        }
        if session != known {
            self.change(state, hash, session.clone());
        }
        session
    }

    pub fn bury(&self, tombstone: Tombstone) {
        let (state, Tombstone { hash, until_ms, moved }) = (&mut *self.state.lock(), tombstone);
        state.untrack(hash);
        match state.map.get(hash) {
            Some(Session::Dead) => return,
            Some(Session::Moved) if moved => return,
            Some(Session::Moved) => {}
            _ => drop(state.tombstones.insert((until_ms, hash))),
        }
        self.change(state, hash, Some(tombstone.session()));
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

    /// The live ids that were last read at or before a time.
    pub fn read_before(&self, time_ms: u64) -> Vec<String> {
        let state = self.state.lock();
        state
            .live
            .values()
            .filter(|tracked| tracked.read_ms <= time_ms)
            .map(|tracked| tracked.id.to_string())
            .collect()
    }

    pub fn set_moved_from(&self, hash: IdHash, from: Option<IdHash>) {
        self.state
            .lock()
            .live
            .get_mut(&hash)
            .into_iter()
            .for_each(|tracked| tracked.moved_from = from);
    }

    /// Takes a sidecar's word that sessions were used, and returns those that pass the test.
    /// One that only the sidecar remembers is withdrawn, so that its next use is looked up.
    pub fn used(
        &self,
        hashes: impl Iterator<Item = IdHash>,
        needs_work: impl Fn(&Tracked) -> bool,
    ) -> Vec<(IdHash, Tracked)> {
        let (state, mut found) = (&mut *self.state.lock(), Vec::new());
        for hash in hashes {
            match state.live.get(&hash) {
                Some(tracked) if needs_work(tracked) => found.push((hash, tracked.clone())),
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
        let (state, now) = (self.state.lock(), now_ms());
        let due = state.expiries.iter().take_while(|&&(at, _)| at <= now).take(10_000);
        due.filter_map(|(_, hash)| Some(state.live.get(hash)?.id.to_string())).collect()
    }

    /// Drops the tombstones that had ended by a time up to which the entries under dead ids are known to be deleted.
    /// Returns whether others were cut short.
    pub fn end_tombstones(&self, clean_until_ms: u64) -> bool {
        let state = &mut *self.state.lock();
        state.clean_until_ms = clean_until_ms;
        let overfull = state.tombstones.len() > MAX_TOMBSTONES;
        while let Some(&(until, hash)) = state.tombstones.first()
            && (until <= clean_until_ms || state.tombstones.len() > MAX_TOMBSTONES)
        {
            state.tombstones.pop_first();
            self.change(state, hash, None);
        }
        overfull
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
        let current = *self.sequence.borrow();
        let first = sequence.and_then(|sequence| {
            state.history.len().checked_sub(usize::try_from(current.checked_sub(sequence)?).ok()?)
        });
        let catchup = match first {
            Some(first) => Catchup::Changes(state.history.range(first..).cloned().collect()),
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
    fn untrack(&mut self, hash: IdHash) -> Option<Tracked> {
        let tracked = self.live.remove(&hash)?;
        tracked.expires_ms.inspect(|&at| _ = self.expiries.remove(&(at, hash)));
        Some(tracked)
    }
}
