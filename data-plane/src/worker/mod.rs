//! A worker: one thread with its own runtime, connections and timers. It shares only the snapshot, the limiter and health.

pub mod accept;
pub mod alarms;
pub mod outbox;

use std::{
    cell::{Cell, RefCell, RefMut},
    rc::Rc,
    sync::Arc,
};

use arc_swap::{ArcSwap, ArcSwapOption, Cache};
use bytes::BytesMut;
use sidegate_proto::SessionUse;
use sidegate_shared::{
    blacklist::Verdict,
    sessions::{IdHash, Session, SessionMap},
};
use tokio::{sync::Notify, task::spawn_local};

use self::alarms::Alarms;
use crate::{
    Sidecar,
    metrics::{Bound, Counts},
    snapshot::{Policy, Snapshot},
    traffic::Tally,
    upstream::connections::{Connections, SWEEP_EVERY},
};

type SnapshotCache = Cache<Arc<ArcSwapOption<Snapshot>>, Option<Arc<Snapshot>>>;

pub struct Worker {
    pub sidecar: Arc<Sidecar>,
    pub counts: Arc<Counts>,
    pub alarms: Rc<Alarms>,
    /// Closes connections that are waiting for a request: the oldest to make room, or all at the end.
    pub dismiss: Notify,
    /// Header values are cut from here, so they need no allocation each.
    pub scratch: RefCell<BytesMut>,
    pub request_ids: Cell<u128>,
    pub traffic: RefCell<Tally>,
    snapshot: RefCell<SnapshotCache>,
    routing: RefCell<Option<Rc<Routing>>>,
    sessions: RefCell<Cache<Arc<ArcSwap<SessionMap>>, Arc<SessionMap>>>,
    /// Since the last report: the sessions that were used, and the hits and misses.
    session_use: RefCell<(Vec<IdHash>, u64, u64)>,
}

/// A policy, with this worker's connections to each of its servers.
pub struct Routing {
    pub policy: Arc<Policy>,
    pub connections: Vec<Rc<Connections>>,
}

impl Worker {
    pub fn start(sidecar: Arc<Sidecar>, counts: Arc<Counts>) -> Rc<Self> {
        let worker = Rc::new(Self {
            snapshot: RefCell::new(Cache::new(sidecar.snapshot.clone())),
            sessions: RefCell::new(Cache::new(sidecar.sessions.map.clone())),
            session_use: RefCell::default(),
            sidecar,
            counts,
            alarms: Rc::default(),
            dismiss: Notify::new(),
            scratch: RefCell::default(),
            traffic: RefCell::default(),
            request_ids: Cell::new(fastrand::u128(..)),
            routing: RefCell::default(),
        });
        spawn_local(worker.clone().keep_time());
        spawn_local(worker.clone().keep_house());
        worker
    }

    /// Runs on the current snapshot, which takes one atomic read to find. `work` cannot wait, so nothing old is held on to.
    pub fn with_snapshot<T>(&self, work: impl FnOnce(Option<&Snapshot>) -> T) -> T {
        let mut cache: RefMut<'_, SnapshotCache> = self.snapshot.borrow_mut();
        work(cache.load().as_deref())
    }

    pub fn session(&self, hash: IdHash) -> Option<Session> {
        self.sessions.borrow_mut().load().get(hash).cloned()
    }

    pub fn count_session(&self, hit: bool, used: Option<IdHash>) {
        let (hashes, hits, misses) = &mut *self.session_use.borrow_mut();
        hashes.extend(used);
        *(if hit { hits } else { misses }) += 1;
    }

    fn report_sessions(&self) {
        let (mut hashes, hits, misses) = self.session_use.take();
        hashes.sort_unstable();
        hashes.dedup();
        let hashes = hashes.into_iter().flat_map(IdHash::to_bytes).collect();
        if hits + misses > 0 && !self.sidecar.sessions.report(SessionUse { hashes, hits, misses }) {
            self.sidecar.metrics.bound_reached(Bound::SessionReport);
        }
    }

    pub fn routing(&self, policy: &Arc<Policy>) -> Rc<Routing> {
        let mut current = self.routing.borrow_mut();
        if let Some(routing) =
            current.as_ref().filter(|routing| Arc::ptr_eq(&routing.policy, policy))
        {
            return routing.clone();
        }
        let old = current.as_ref().map_or(&[][..], |routing| &routing.connections);
        let connections = policy.servers.iter().map(|server| {
            let kept = old.iter().find(|connections| Arc::ptr_eq(&connections.server, server));
            kept.cloned().unwrap_or_else(|| Rc::new(Connections::new(server.clone())))
        });
        let routing =
            Rc::new(Routing { policy: policy.clone(), connections: connections.collect() });
        current.insert(routing).clone()
    }

    async fn keep_time(self: Rc<Self>) {
        let mut checked_digest = 0;
        for round in 0..=u64::MAX {
            self.alarms.next_tick().await;
            self.with_snapshot(|snapshot| {
                // Without a change, a client becomes banned only when its allow entry expires.
                let blacklist = snapshot.map(|snapshot| &snapshot.bans.blacklist);
                let blacklist = blacklist.filter(|blacklist| {
                    std::mem::replace(&mut checked_digest, blacklist.digest()) != checked_digest
                        || round % 40 == 0
                });
                let ended = self.alarms.tick(|client| {
                    blacklist.is_some_and(|blacklist| {
                        blacklist.verdict(client, || self.sidecar.clock.now_ms()) == Verdict::Banned
                    })
                });
                self.sidecar.metrics.streams_ended.inc_by(ended);
            });
        }
    }

    /// Also lets an idle worker drop an old snapshot, and give back the memory that a burst took.
    async fn keep_house(self: Rc<Self>) {
        for round in 0..=u64::MAX {
            let requests = self.request_ids.get();
            tokio::time::sleep(SWEEP_EVERY).await;
            if round % 4 == 0 {
                mimalloc::collect(requests == self.request_ids.get());
            }
            self.report_sessions();
            if let Some(report) = self.traffic.borrow_mut().take()
                && (report.clients_missing
                    | report.paths_missing
                    | self.sidecar.traffic.try_send(report).is_err())
            {
                self.sidecar.metrics.bound_reached(Bound::TrafficReport);
            }
            self.sessions.borrow_mut().load();
            if let Some(routing) =
                self.with_snapshot(|snapshot| Some(self.routing(&snapshot?.policy)))
            {
                routing.connections.iter().for_each(|connections| connections.sweep());
            }
        }
    }
}

/// Spawns hyper's HTTP/2 client tasks on the worker.
#[derive(Clone)]
pub struct LocalExecutor;

impl<F: Future + 'static> hyper::rt::Executor<F> for LocalExecutor {
    fn execute(&self, task: F) {
        spawn_local(task);
    }
}
