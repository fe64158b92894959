//! What each of a worker's connections and streams is doing, so that some can be picked to stop.

use std::{
    cell::RefCell,
    future::poll_fn,
    net::IpAddr,
    rc::Rc,
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use slab::Slab;

/// A client that has only just connected, or was just answered, is about to send.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub enum Doing {
    /// Since then it has been waiting for a request, of which no byte has come.
    Idle(Instant),
    /// Since then it has had no request under way: it shakes hands, reads a head, sends a refusal or closes.
    Overhead(Instant),
    /// An HTTP/2 connection, whose streams are tasks of their own.
    Streams,
    /// A request of this client was let through.
    Forwarding(IpAddr),
}

#[derive(Default)]
pub struct Tasks(RefCell<Slab<State>>);

struct State {
    waker: Waker,
    /// Set for a connection whose peer is a client, and not a trusted proxy.
    peer: Option<IpAddr>,
    doing: Doing,
    must_stop: bool,
}

/// A task's entry, which it keeps up to date.
pub struct Task {
    tasks: Rc<Tasks>,
    key: usize,
}

/// Which tasks are to stop, besides the requests of banned clients.
#[derive(Default)]
pub struct Purge {
    pub banned_peers: bool,
    pub all_idle: bool,
    /// Up to this many connections with no request under way, oldest first.
    pub oldest: usize,
}

impl Tasks {
    /// Adds the task that awaits it.
    pub async fn join(self: &Rc<Self>, doing: Doing) -> Task {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let key = self.0.borrow_mut().insert(State { waker, peer: None, doing, must_stop: false });
        Task { tasks: self.clone(), key }
    }

    /// Returns how many requests, and how many other connections, it stopped for a ban.
    pub fn review(
        &self,
        is_banned: impl Fn(IpAddr) -> bool,
        purge: &Purge,
        now: Instant,
    ) -> (u64, u64) {
        let mut states = self.0.borrow_mut();
        let mut requests = 0;
        let mut connections = 0;
        let mut waiting = Vec::new();
        for (key, state) in states.iter_mut().filter(|(_, state)| !state.must_stop) {
            match state.doing {
                Doing::Forwarding(client) if is_banned(client) => requests += 1,
                Doing::Forwarding(_) => continue,
                _ if purge.banned_peers && state.peer.is_some_and(&is_banned) => connections += 1,
                Doing::Idle(since) if purge.all_idle && since + GRACE <= now => {}
                Doing::Idle(since) | Doing::Overhead(since)
                    if purge.oldest > 0 && since + GRACE <= now =>
                {
                    waiting.push((since, key));
                    continue;
                }
                _ => continue,
            }
            state.stop();
        }
        let wanted = purge.oldest.saturating_sub(connections as usize);
        if wanted < waiting.len() {
            waiting.select_nth_unstable(wanted);
        }
        for &(_, key) in waiting.iter().take(wanted) {
            states[key].stop();
        }
        if states.len() < states.capacity() / 4 {
            states.shrink_to_fit();
        }
        (requests, connections)
    }
}

impl State {
    fn stop(&mut self) {
        self.must_stop = true;
        self.waker.wake_by_ref();
    }
}

impl Task {
    #[inline]
    fn with_state<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        work(&mut self.tasks.0.borrow_mut()[self.key])
    }

    pub fn set_peer(&self, peer: IpAddr) {
        self.with_state(|state| state.peer = Some(peer));
    }

    #[inline]
    pub fn doing(&self) -> Doing {
        self.with_state(|state| state.doing)
    }

    /// An order to stop was for what it did before.
    #[inline]
    pub fn begin(&self, doing: Doing) {
        self.with_state(|state| {
            state.doing = doing;
            state.must_stop = false;
        });
    }

    /// Its request's client was banned meanwhile. The task is woken when this changes.
    #[inline]
    pub fn is_banned(&self) -> bool {
        self.with_state(|state| state.must_stop && matches!(state.doing, Doing::Forwarding(_)))
    }

    /// Its connection is to close. The task is woken when this changes.
    #[inline]
    pub fn is_dismissed(&self) -> bool {
        self.with_state(|state| state.must_stop && !matches!(state.doing, Doing::Forwarding(_)))
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.tasks.0.borrow_mut().remove(self.key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn banned_peers_give_way_first_then_the_oldest_and_never_a_request() {
        let (tasks, start) = (Rc::<Tasks>::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        let [banned, other] = [[192, 0, 2, 1], [192, 0, 2, 2]].map(IpAddr::from);
        let mut all = Vec::new();
        for (peer, doing) in [
            (other, Doing::Forwarding(other)),
            (other, Doing::Idle(at(2))),
            (other, Doing::Overhead(at(1))),
            (other, Doing::Idle(at(9))),
            (banned, Doing::Streams),
            (other, Doing::Forwarding(banned)),
        ] {
            all.push_mut(tasks.join(doing).await).set_peer(peer);
        }
        let dismissed_by = |purge| {
            tasks.review(|address| address == banned, &purge, at(9));
            Vec::from_iter((0..all.len()).filter(|&index| all[index].is_dismissed()))
        };
        assert_eq!(dismissed_by(Purge::default()), [0; 0]);
        assert_eq!([all[0].is_banned(), all[5].is_banned()], [false, true]);
        assert_eq!(dismissed_by(Purge { banned_peers: true, oldest: 2, all_idle: false }), [2, 4]);
        assert_eq!(dismissed_by(Purge { oldest: 100, ..Purge::default() }), [1, 2, 4]);
    }
}
