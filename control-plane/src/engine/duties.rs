//! The control plane's own rounds: following Redis, becoming active, and keeping the stores small.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use sidegate_proto::Version;
use sidegate_shared::time::{CLOCK, now_ms};
use tokio::task::{JoinSet, block_in_place};
use tokio_util::sync::CancellationToken;

use super::{Role, Turn, departures, view::Touched};
use crate::{
    Plane,
    feeds::Feeds,
    ledger::Topic,
    redis::{lease, link::Link, nodes},
    sessions::{self, Keepers},
    sets::Watchers,
    stats::cache,
    store::journal::Journal,
};

const SWEEP_EVERY: Duration = Duration::from_secs(30);
/// Also paces the retries of a rewrite that fails.
const COMPACT_EVERY: Duration = Duration::from_secs(2);

/// Runs until `stop`, and starts over whenever the config names another Redis.
pub async fn run(plane: Arc<Plane>, stop: CancellationToken) {
    while !stop.is_cancelled() {
        let redis = plane.engine.view().config.redis.clone();
        let link = redis.clone().map(|config| Arc::new(Link::new(config)));
        plane.engine.turn().await.state.journal =
            link.clone().map(|link| Journal::new(link, plane.holder.clone()));
        plane.link.store(link.clone());
        let mut tasks = JoinSet::new();
        match &link {
            Some(link) => {
                tasks.spawn(lease::keep(plane.clone(), link.clone()));
                tasks.spawn(nodes::announce(plane.clone(), link.clone()));
                tasks.spawn(cache::keep_written(plane.clone(), link.clone()));
            }
            None => plane.engine.set_role(Role::Leader(None)),
        }

        let mut rounds = Rounds {
            plane: &plane,
            link: link.clone(),
            swept: Instant::now(),
            compacted: Instant::now(),
            last_ms: now_ms(),
        };
        let mut roles = plane.engine.roles();
        while !stop.is_cancelled() && plane.engine.view().config.redis == redis {
            rounds.make_one().await;
            tokio::select! {
                () = tokio::time::sleep(lease::TICK) => {}
                _ = roles.changed() => {}
                () = plane.chores.notified() => {}
                () = stop.cancelled() => {}
            }
        }

        tasks.shutdown().await;
        if plane.engine.active().is_ok() {
            rounds.store_roster().await;
        }
        plane.engine.set_role(Role::CutOff("it is stopping or changing its store".to_owned()));
        rounds.step_down().await;
        if let Some(link) = &link {
            lease::release(link, &plane.holder).await;
            let _ = plane.scenes.write(link).await;
        }
        plane.standbys.lock().clear();
        plane.problems.forget("redis");
    }
}

struct Rounds<'a> {
    plane: &'a Arc<Plane>,
    link: Option<Arc<Link>>,
    swept: Instant,
    compacted: Instant,
    /// The time of the last round.
    last_ms: u64,
}

impl Rounds<'_> {
    async fn make_one(&mut self) {
        let Plane { engine, problems, .. } = &**self.plane;
        // Read before the journal is, so that a new leader has all that the old one wrote.
        let role = engine.role();
        if !role.leads() {
            self.step_down().await;
        }
        if !matches!(role, Role::CutOff(_)) {
            let caught_up = engine.turn().await.state.catch_up().await;
            if problems.track("redis journal", "cannot read the stored bans", caught_up).is_some()
                && role.leads()
            {
                let led = self.lead().await;
                problems.track("activation", "nothing is published", led);
            }
        }
        self.check_clock().await;
        if self.swept.elapsed() >= SWEEP_EVERY {
            self.swept = Instant::now();
            engine.turn().await.state.sweep();
        }
        if self.compacted.elapsed() >= COMPACT_EVERY {
            engine.turn().await.state.compact(engine.role().leads()).await;
            self.compacted = Instant::now();
        }
    }

    async fn check_clock(&mut self) {
        let problem = CLOCK.deviation().map(|deviation| {
            format!(
                "the control plane's clock has jumped, and is {deviation} the time that has passed; \
                 bans end only when both agree, so set it right, or restart the control plane if it is right now"
            )
        });
        self.plane.problems.set("clock", problem);
        // Bans that seemed to have ended may be in force again.
        if std::mem::replace(&mut self.last_ms, now_ms()) > self.last_ms + 1000 {
            let mut turn = self.plane.engine.turn().await;
            block_in_place(|| turn.state.publish(None, Touched::All));
        }
    }

    async fn step_down(&self) {
        self.plane.watchers.store(None);
        self.plane.feeds.store(None);
        self.plane.stop_keepers();
        self.plane.problems.forget("activation");
        if self.plane.engine.view().version.is_some() {
            tracing::info!("no longer active");
            self.plane.engine.turn().await.state.set_version(None);
        }
    }

    async fn lead(&self) -> Result<()> {
        let (plane, view) = (self.plane, self.plane.engine.view());
        let sets = &view.config.blacklist.redis_sets;
        if plane.watchers.load().as_ref().is_none_or(|watchers| watchers.configs != *sets) {
            plane.watchers.store(
                self.link.as_ref().map(|link| Arc::new(Watchers::start(plane, link, sets.clone()))),
            );
        }
        let feeds = &view.config.blacklist.feeds;
        if plane.feeds.load().as_ref().is_none_or(|running| running.configs != *feeds) {
            plane.feeds.store(Some(Arc::new(Feeds::start(plane, feeds.clone()))));
        }
        let secrets = sessions::secrets(plane, &view.config);
        let fit = plane
            .keepers
            .borrow()
            .as_ref()
            .is_some_and(|keepers| keepers.fit(&view.config, &secrets));
        if let Some(link) = self.link.as_ref().filter(|_| !fit) {
            plane.stop_keepers();
            // Without their tombstones sessions are not served, but bans do not wait for them.
            let started = plane.problems.track(
                "redis tombstones",
                "sessions are not served",
                Keepers::start(plane, link, &view.config, secrets).await,
            );
            if let Some(started) = started {
                plane.keepers.send_replace(Some(Arc::new(started)));
            }
        }
        let reported = plane.roster.newest_reported();
        match &view.version {
            None if !view.has_read_every_set() => return Ok(()),
            None => {
                plane.roster.restore(&view.notes);
                activate(plane.engine.turn().await, None).await?;
            }
            // A sidecar is ahead of this store's memory, and would rightly refuse to step back.
            Some(version)
                if reported.as_ref().is_some_and(|reported| {
                    reported.store == version.store && !version.includes(reported)
                }) =>
            {
                activate(plane.engine.turn().await, reported).await?;
            }
            Some(_) => {}
        }
        self.store_roster().await;
        let turn = plane.engine.turn().await;
        // If the config has changed meanwhile, the watchers of the old one still run.
        let current = plane.engine.view();
        if Arc::ptr_eq(&current.config, &view.config) {
            departures::settle(turn, &current).await;
        }
        Ok(())
    }

    async fn store_roster(&self) {
        let mut turn = self.plane.engine.turn().await;
        for (name, service) in self.plane.roster.changes_to(&turn.ledger().notes) {
            turn.change.notes.set(Topic::Roster, &name, turn.stamp, service);
        }
        if !turn.change.is_empty() {
            turn.observe().await;
        }
    }
}

/// Stores an epoch above every one known, and publishes under it.
async fn activate(mut turn: Turn<'_>, reported: Option<Version>) -> Result<()> {
    let notes = &turn.ledger().notes;
    let known = notes.get(Topic::Store, "epoch").and_then(|epoch| epoch.parse().ok());
    let epoch = known.max(reported.map(|version| version.epoch)).unwrap_or(0).saturating_add(1);
    let store = match notes.get(Topic::Store, "id") {
        Some(id) => id.to_owned(),
        None => {
            format!("{:016x}", getrandom::u64().ok().context("the system gives no random numbers")?)
        }
    };
    turn.change.notes.set(Topic::Store, "id", turn.stamp, Some(store.clone()));
    turn.change.notes.set(Topic::Store, "epoch", turn.stamp, Some(epoch.to_string()));
    turn.change.notes.set(Topic::Accepted, &store, turn.stamp, Some(String::new()));
    turn.state.commit(&turn.change).await?;
    let version = Version { store, epoch, sequence: 1 };
    tracing::info!("active at version {version}");
    turn.state.set_version(Some(version));
    Ok(())
}
