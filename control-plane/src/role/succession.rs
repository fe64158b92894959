//! Goes from role to role as the lease in Redis does, and starts over whenever the config names another Redis.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use sidegate_shared::problems::Problems;
use tokio::{sync::watch, task::JoinSet};
use tokio_util::sync::CancellationToken;

use super::{
    Active, CANNOT_RENEW, Role, Roles,
    term::{Term, store_roster},
};
use crate::{
    engine::{Engine, upkeep},
    fleet::Fleet,
    metrics::Metrics,
    redis::{
        group::Group,
        lease::{self, JournalEnd, Lease},
        link::Link,
    },
    sessions::{SessionRunner, SessionWatchers},
    stats::Stats,
    store::journal::Journal,
};

pub struct Succession {
    engine: Arc<Engine>,
    stats: Arc<Stats>,
    problems: Arc<Problems>,
    metrics: Arc<Metrics>,
    sessions: SessionRunner,
    role: watch::Sender<Role>,
    group: Arc<ArcSwapOption<Group>>,
}

impl Succession {
    pub fn new(
        engine: Arc<Engine>,
        stats: Arc<Stats>,
        problems: Arc<Problems>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            sessions: SessionRunner::new(problems.clone(), metrics.clone()),
            role: watch::Sender::new(Role::CutOff("it is starting".to_owned())),
            group: Arc::default(),
            engine,
            stats,
            problems,
            metrics,
        }
    }

    pub fn roles(&self) -> Roles {
        Roles {
            engine: self.engine.clone(),
            role: self.role.subscribe(),
            group: self.group.clone(),
        }
    }

    /// `node` and `url` name this control plane to the others.
    pub async fn run(self, node: u64, url: &str, stop: CancellationToken) {
        let mut views = self.engine.views();
        while !stop.is_cancelled() {
            let redis = self.engine.view().config.redis.clone();
            let group =
                redis.clone().map(|config| Arc::new(Group::new(Link::new(config), node, url)));
            let journal =
                group.as_ref().map(|group| Journal::new(group.link.clone(), group.name.clone()));
            self.engine.set_journal(journal).await;
            self.group.store(group.clone());
            let lease = watch::Sender::new(match group {
                Some(_) => Lease::Unknown("it is starting".to_owned()),
                None => Lease::Ours(None),
            });
            let mut tasks = group.as_ref().map_or_default(|group| self.join(group, lease.clone()));
            tokio::select! {
                () = self.follow(lease.subscribe(), group.as_ref().map(|group| &group.link)) => {}
                _ = views.wait_for(|view| view.config.redis != redis) => {}
                () = stop.cancelled() => {}
            }

            if let Ok((active, _)) = self.roles().active() {
                store_roster(&self.engine, &active.fleet.roster).await;
            }
            tasks.shutdown().await;
            self.step_down("it is stopping or changing its store").await;
            if let Some(group) = &group {
                lease::release(group).await;
                let _ = self.stats.scenes.write(&group.link).await;
            }
        }
    }

    /// Starts what a control plane with Redis does in any role.
    fn join(&self, group: &Arc<Group>, lease: watch::Sender<Lease>) -> JoinSet<()> {
        let mut tasks = JoinSet::new();
        let (journal_end, journal_ends) = watch::channel(JournalEnd::default());
        let problem = self.problems.guard("redis journal");
        tasks.spawn(upkeep::follow_journal(self.engine.clone(), journal_ends, problem));
        tasks.spawn(lease::keep(group.clone(), lease, journal_end, self.problems.guard("redis")));
        let engine = self.engine.clone();
        let problem = self.problems.guard("redis eviction");
        tasks.spawn(group.clone().keep_listed(move || engine.view().config.digest, problem));
        let problem = self.problems.guard("redis statistics");
        tasks.spawn(self.stats.clone().keep_written(group.link.clone(), problem));
        tasks
    }

    async fn follow(&self, mut leases: watch::Receiver<Lease>, link: Option<&Arc<Link>>) {
        loop {
            let lease = leases.borrow_and_update().clone();
            let role = match lease {
                lease if lease.is_held() => {
                    self.lead(&leases, link).await;
                    self.step_down(CANNOT_RENEW).await;
                    continue;
                }
                Lease::Ours(_) => Role::CutOff(CANNOT_RENEW.to_owned()),
                Lease::Unknown(why) => Role::CutOff(why),
                Lease::Theirs(url) => {
                    tracing::info!("standing by for {url}");
                    Role::Standby(url)
                }
            };
            self.role.send_replace(role);
            let _ = leases.changed().await;
        }
    }

    /// Returns once the lease is lost.
    async fn lead(&self, leases: &watch::Receiver<Lease>, link: Option<&Arc<Link>>) {
        let active = Arc::new(Active {
            fleet: Fleet::new(self.metrics.clone()),
            sets: ArcSwapOption::empty(),
            sessions: SessionWatchers::default(),
            ended: CancellationToken::new(),
            lease: leases.clone(),
        });
        let _end = active.ended.drop_guard_ref();
        self.role.send_replace(Role::Active(active.clone()));
        let term = Term::new(&active, &self.engine, link, &self.stats, &self.problems);
        let sessions = async {
            match link {
                Some(link) => self.sessions.run(&active.sessions, link, self.engine.views()).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            () = Lease::lost(leases.clone()) => {}
            () = term.run() => {}
            () = sessions => {}
            () = active.fleet.usage.impose_bans(&self.engine) => {}
        }
    }

    async fn step_down(&self, why: &str) {
        self.role.send_replace(Role::CutOff(why.to_owned()));
        if self.engine.view().version.is_some() {
            tracing::info!("no longer active");
            self.engine.set_version(None).await;
        }
    }
}
