//! A worker: one thread with its own runtime, connections and timers. It shares only the snapshot, the limiter and health.

pub mod tasks;

use std::{
    cell::{Cell, RefCell},
    net::IpAddr,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::{ArcSwapOption, Cache};
use sidegate_shared::{blacklist::Verdict, policy::Bounds};
use tokio::{
    task::spawn_local,
    time::{sleep, timeout},
};

use self::tasks::{Purge, Tasks};
use crate::{
    census::Crowding,
    report::{
        metrics::{Bound, Counts},
        traffic::Tally,
    },
    sessions::LocalSessions,
    sidecar::Sidecar,
    snapshot::{Policy, Snapshot},
    transport::run_outbox,
    upstream::connections::{Connections, SWEEP_EVERY},
};

/// Without a change, a client becomes banned only when its allow entry expires.
const REVIEW_EVERY: Duration = Duration::from_secs(2);
const REVIEW_PAUSE: Duration = Duration::from_millis(20);

type SnapshotCache = Cache<Arc<ArcSwapOption<Snapshot>>, Option<Arc<Snapshot>>>;

pub struct Worker {
    pub sidecar: Arc<Sidecar>,
    pub counts: Arc<Counts>,
    pub tasks: Rc<Tasks>,
    pub sessions: LocalSessions,
    pub traffic: RefCell<Tally>,
    last_request_id: Cell<u128>,
    snapshot: RefCell<SnapshotCache>,
    routing: RefCell<Option<Rc<Routing>>>,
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
            sessions: LocalSessions::new(
                sidecar.sessions.clone(),
                sidecar.limiter.clone(),
                sidecar.metrics.clone(),
                sidecar.problems.clone(),
            ),
            sidecar,
            counts,
            tasks: Rc::default(),
            traffic: RefCell::default(),
            last_request_id: Cell::new(fastrand::u128(..)),
            routing: RefCell::default(),
        });
        spawn_local(run_outbox());
        spawn_local(worker.clone().review_tasks());
        spawn_local(worker.clone().keep_house());
        worker
    }

    /// Runs on the current snapshot, which takes one atomic read to find. `work` cannot wait, so nothing old is held on to.
    #[inline]
    pub fn with_snapshot<T>(&self, work: impl FnOnce(&Snapshot) -> T) -> Option<T> {
        self.snapshot.borrow_mut().load().as_deref().map(work)
    }

    #[inline]
    pub fn bounds(&self) -> Bounds {
        self.with_snapshot(|snapshot| snapshot.policy.service.bounds).unwrap_or_default()
    }

    pub fn verdict(&self, address: IpAddr) -> Verdict {
        let now_ms = || self.sidecar.clock.now_ms();
        let verdict =
            self.with_snapshot(|snapshot| snapshot.bans.blacklist.verdict(address, now_ms));
        verdict.unwrap_or(Verdict::Unlisted)
    }

    pub fn next_request_id(&self) -> u128 {
        self.last_request_id.update(|id| id.wrapping_add(1));
        self.last_request_id.get()
    }

    /// `None` until there is a snapshot.
    pub fn routing(&self) -> Option<Rc<Routing>> {
        self.with_snapshot(|Snapshot { policy, .. }| {
            let mut current = self.routing.borrow_mut();
            match &*current {
                Some(routing) if Arc::ptr_eq(&routing.policy, policy) => routing.clone(),
                old => {
                    let routing = Rc::new(self.reroute(old.as_deref(), policy));
                    current.insert(routing).clone()
                }
            }
        })
    }

    /// Servers that stay keep their connections.
    fn reroute(&self, old: Option<&Routing>, policy: &Arc<Policy>) -> Routing {
        let old = old.map_or(&[][..], |routing| &routing.connections);
        let connections = policy.servers.iter().map(|server| {
            let kept = old.iter().find(|connections| Arc::ptr_eq(&connections.server, server));
            let new =
                || Rc::new(Connections::new(server.clone(), self.sidecar.upstream_budget.clone()));
            kept.cloned().unwrap_or_else(new)
        });
        Routing { policy: policy.clone(), connections: connections.collect() }
    }

    /// Ends the requests of clients that were banned meanwhile, and closes connections to make room or to stop.
    async fn review_tasks(self: Rc<Self>) {
        let Sidecar { census, metrics, stages, review, .. } = &*self.sidecar;
        let mut review = review.subscribe();
        loop {
            let bounds = self.bounds();
            let started = Instant::now();
            let purge = Purge {
                banned_peers: census.crowding(&bounds) >= Crowding::Banned,
                all_idle: stages.closed.is_cancelled(),
                oldest: census.excess(&bounds).div_ceil(metrics.workers.len()),
            };
            let is_banned = |address| self.verdict(address) == Verdict::Banned;
            let (requests, connections) = self.tasks.review(is_banned, &purge, started);
            metrics.streams_ended.inc_by(requests);
            metrics.connections_dropped.inc_by(connections);
            // However many connections there are, this takes a twentieth of the worker's time at most.
            sleep(REVIEW_PAUSE.max(started.elapsed() * 20)).await;
            if !purge.all_idle && purge.oldest == 0 {
                let _ = timeout(REVIEW_EVERY, review.changed()).await;
            }
        }
    }

    /// Also lets an idle worker drop an old snapshot, and give back the memory that a burst took.
    async fn keep_house(self: Rc<Self>) {
        for round in 0..=u64::MAX {
            let last_request_id = self.last_request_id.get();
            sleep(SWEEP_EVERY).await;
            if round % 4 == 0 {
                mimalloc::collect(last_request_id == self.last_request_id.get());
            }
            self.sessions.report();
            if let Some(report) = self.traffic.borrow_mut().take()
                && (report.clients_missing
                    | report.paths_missing
                    | self.sidecar.traffic.try_send(report).is_err())
            {
                self.sidecar.metrics.bound_reached(Bound::TrafficReport);
            }
            for connections in self.routing().iter().flat_map(|routing| &routing.connections) {
                connections.sweep();
            }
        }
    }
}
