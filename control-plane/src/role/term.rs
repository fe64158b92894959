//! The rounds of an active control plane: it runs the sources of the config, starts to publish, and stores the roster.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use sidegate_proto::Version;
use sidegate_shared::problems::Problems;
use tokio::{task::JoinSet, time::timeout};

use super::Active;
use crate::{
    config::{Config, SetConfig},
    engine::{Engine, View, departures},
    fleet::roster::Roster,
    ledger::Topic,
    redis::link::Link,
    sources::{
        feeds::Feeds,
        sets::{self, SetWatchers},
    },
    stats::Stats,
};

const ROUND: Duration = Duration::from_millis(200);

/// Dropping it stops the sources.
pub struct Term<'a> {
    active: &'a Active,
    engine: &'a Arc<Engine>,
    problems: &'a Arc<Problems>,
    /// `None` without Redis.
    for_sets: Option<sets::Context>,
    sets: Option<(Vec<SetConfig>, JoinSet<()>)>,
    feeds: Option<Feeds>,
}

impl<'a> Term<'a> {
    pub fn new(
        active: &'a Active,
        engine: &'a Arc<Engine>,
        link: Option<&Arc<Link>>,
        stats: &Arc<Stats>,
        problems: &'a Arc<Problems>,
    ) -> Self {
        let for_sets = link.map(|link| sets::Context {
            engine: engine.clone(),
            link: link.clone(),
            stats: stats.clone(),
            problems: problems.clone(),
        });
        Self { active, engine, problems, for_sets, sets: None, feeds: None }
    }

    pub async fn run(mut self) {
        // The journal is read after the lease is won, so it has all that the last holder wrote.
        while self.engine.catch_up().await.is_err() {
            tokio::time::sleep(ROUND).await;
        }
        let problem = self.problems.guard("activation");
        let roster = &self.active.fleet.roster;
        let mut views = self.engine.views();
        loop {
            let view = self.engine.view();
            let config = view.config.clone();
            let awaits_sets = view.version.is_none() && !view.has_read_every_set();
            self.run_sources(&config).await;
            if !awaits_sets
                && problem.track("nothing is published", self.publish(view).await).is_some()
            {
                store_roster(self.engine, roster).await;
                departures::settle(self.engine, &config).await;
            }
            let has_news = views.wait_for(|view| {
                !Arc::ptr_eq(&view.config, &config) || (awaits_sets && view.has_read_every_set())
            });
            tokio::select! {
                _ = timeout(ROUND, has_news) => {}
                () = roster.needs_attention.notified() => {}
            }
        }
    }

    async fn run_sources(&mut self, config: &Config) {
        let sets = &config.blacklist.redis_sets;
        if let Some(context) = &self.for_sets
            && self.sets.as_ref().is_none_or(|(running, _)| running != sets)
        {
            // Two watchers of one set must not write at once.
            if let Some((_, mut tasks)) = self.sets.take() {
                tasks.shutdown().await;
            }
            let (watchers, tasks) = SetWatchers::start(context, sets);
            self.active.sets.store((!sets.is_empty()).then(|| Arc::new(watchers)));
            self.sets = Some((sets.clone(), tasks));
        }
        let feeds = &config.blacklist.feeds;
        if self.feeds.as_ref().is_none_or(|running| running.configs != *feeds) {
            self.feeds = Some(Feeds::start(self.engine, self.problems, feeds.clone()));
        }
    }

    /// Makes sure that there is a version which every sidecar can follow.
    async fn publish(&self, view: Arc<View>) -> Result<()> {
        let roster = &self.active.fleet.roster;
        let Some(version) = view.version.clone() else {
            roster.restore(&view.notes);
            return self.start_epoch(None).await;
        };
        match roster.newest_reported() {
            // A sidecar is ahead of this store's memory, and would rightly refuse to step back.
            Some(reported) if reported.store == version.store && !version.includes(&reported) => {
                self.start_epoch(Some(reported.epoch)).await
            }
            _ => Ok(()),
        }
    }

    /// Stores an epoch above every one known, and publishes under it.
    async fn start_epoch(&self, reported: Option<u64>) -> Result<()> {
        let mut turn = self.engine.turn().await;
        let notes = &turn.view.notes;
        let known = notes.get(Topic::Store, "epoch").and_then(|epoch| epoch.parse().ok());
        let epoch = known.max(reported).unwrap_or(0).saturating_add(1);
        let store = match notes.get(Topic::Store, "id") {
            Some(id) => id.to_owned(),
            None => format!(
                "{:016x}",
                getrandom::u64().ok().context("the system gives no random numbers")?
            ),
        };
        turn.change.notes.set(Topic::Store, "id", turn.stamp, Some(store.clone()));
        turn.change.notes.set(Topic::Store, "epoch", turn.stamp, Some(epoch.to_string()));
        turn.change.notes.set(Topic::Accepted, &store, turn.stamp, Some(String::new()));
        if self.for_sets.is_none() && known.is_some() {
            // A full disk must not keep the stored bans from the sidecars. If the epoch is lost, they report it.
            turn.observe().await;
        } else {
            turn.commit().await?;
        }
        let version = Version { store, epoch, sequence: 1 };
        tracing::info!("active at version {version}");
        self.engine.set_version(Some(version)).await;
        Ok(())
    }
}

pub async fn store_roster(engine: &Arc<Engine>, roster: &Roster) {
    let changes = roster.changes_to(&engine.view().notes);
    if !changes.is_empty() {
        let mut turn = engine.turn().await;
        for (name, service) in changes {
            turn.change.notes.set(Topic::Roster, &name, turn.stamp, service);
        }
        turn.observe().await;
    }
}
