//! Keeps a watcher running for each service that the config gates.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use parking_lot::Mutex;
use sidegate_proto::connect::Secret;
use sidegate_shared::{
    policy::Sessions,
    problems::{Problem, Problems},
};
use tokio::{sync::watch, task::JoinSet};
use tonic::Status;

use super::{SessionWatcher, tombstones::Tombstone};
use crate::{config::Config, engine::View, metrics::Metrics, redis::link::Link};

/// How often the files of secrets are read, and a start that failed is tried again.
const ROUND: Duration = Duration::from_millis(200);

type ByService<T> = BTreeMap<String, T>;

/// The watchers that run now.
#[derive(Default)]
pub struct SessionWatchers(watch::Sender<ByService<Arc<SessionWatcher>>>);

impl SessionWatchers {
    pub fn subscribe(&self) -> watch::Receiver<ByService<Arc<SessionWatcher>>> {
        self.0.subscribe()
    }

    pub fn all(&self) -> Vec<Arc<SessionWatcher>> {
        self.0.borrow().values().cloned().collect()
    }

    pub fn of(&self, service: &str) -> Result<Arc<SessionWatcher>, Status> {
        self.0.borrow().get(service).cloned().ok_or_else(|| {
            Status::unavailable(format!(
                "the sessions of service {service:?} are not being watched"
            ))
        })
    }
}

pub fn gated(config: &Config) -> impl Iterator<Item = (&String, &Sessions)> {
    config.services.iter().filter_map(|(name, service)| {
        Some((name, service.sessions.as_ref().filter(|sessions| sessions.key.is_some())?))
    })
}

/// The settings that a watcher depends on. A change of paths or rules leaves it running.
fn storage(settings: &Sessions) -> impl PartialEq + '_ {
    (
        &settings.key,
        &settings.user_field,
        &settings.permissions_field,
        settings.idle_timeout,
        settings.dead_for,
    )
}

/// Outlasts the watchers, and passes their tombstones on to the next ones, since Redis may have lost them.
pub struct SessionRunner {
    problems: Arc<Problems>,
    metrics: Arc<Metrics>,
    tombstones: Mutex<ByService<Vec<Tombstone>>>,
}

/// Dropping it stops the watchers.
struct Running<'a> {
    runner: &'a SessionRunner,
    watchers: &'a SessionWatchers,
    _tasks: JoinSet<()>,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        for (service, watcher) in self.watchers.0.send_replace(ByService::new()) {
            self.runner.tombstones.lock().insert(service, watcher.table.tombstones());
        }
    }
}

impl SessionRunner {
    pub fn new(problems: Arc<Problems>, metrics: Arc<Metrics>) -> Self {
        Self { problems, metrics, tombstones: Mutex::default() }
    }

    /// Runs until it is dropped.
    pub async fn run(
        &self,
        watchers: &SessionWatchers,
        link: &Arc<Link>,
        mut views: watch::Receiver<Arc<View>>,
    ) {
        let secrets_problem = self.problems.guard("session secrets");
        let start_problem = self.problems.guard("redis tombstones");
        let mut secrets = ByService::new();
        let mut running = None;
        loop {
            let config = views.borrow().config.clone();
            reread_secrets(&config, &mut secrets, &secrets_problem);
            let wanted =
                gated(&config).map(|(name, settings)| (name, storage(settings), secrets.get(name)));
            let current = watchers.all();
            let current = current.iter().map(|watcher| {
                (&watcher.service, storage(&watcher.settings), Some(&watcher.signer.secrets))
            });
            if current.eq(wanted) {
                start_problem.set(None);
            } else {
                drop(running.take());
                let started = self.start(watchers, link, &config, &secrets).await;
                running = start_problem.track("sessions are not served", started);
            }
            let reloaded = views.wait_for(|view| !Arc::ptr_eq(&view.config, &config));
            let _ = tokio::time::timeout(ROUND, reloaded).await;
        }
    }

    /// Returns once the dead ids are read, since nobody may be let in without them.
    async fn start<'a>(
        &'a self,
        watchers: &'a SessionWatchers,
        link: &Arc<Link>,
        config: &Config,
        secrets: &ByService<Vec<String>>,
    ) -> Result<Running<'a>> {
        let mut by_service = ByService::new();
        let mut tasks = JoinSet::new();
        for (service, settings) in gated(config) {
            let secrets = secrets.get(service).cloned().unwrap_or_default();
            let watcher = Arc::new(SessionWatcher::new(
                service,
                settings,
                secrets,
                link.clone(),
                self.metrics.clone(),
            ));
            link.discover_cluster().await;
            let remembered = self.tombstones.lock().get(service).cloned().unwrap_or_default();
            watcher.load_tombstones(&remembered).await?;
            tasks.spawn(watcher.pushes.clone().listen(link.clone()));
            tasks.spawn(watcher.clone().keep_current(self.problems.clone()));
            tasks.spawn(watcher.clone().keep_whole(self.problems.clone()));
            by_service.insert(service.clone(), watcher);
        }
        self.tombstones.lock().clear();
        watchers.0.send_replace(by_service);
        Ok(Running { runner: self, watchers, _tasks: tasks })
    }
}

/// A `secret_file` that cannot be read keeps the secrets that it had.
fn reread_secrets(config: &Config, secrets: &mut ByService<Vec<String>>, problem: &Problem) {
    let mut outcome = Ok(());
    for (service, settings) in gated(config) {
        let known = secrets.entry(service.clone()).or_default();
        match settings.secret_file.clone().map(|file| Secret::File(file).values()).transpose() {
            Ok(values) => *known = values.unwrap_or_default(),
            Err(error) => outcome = Err(error),
        }
    }
    problem.track("only cookies signed with the last good secrets, if any, are logins", outcome);
}
