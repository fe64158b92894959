//! One sidecar's stream: who it is, what it reports, and the parts that send to it.

use std::sync::Arc;

use itertools::Itertools;
use sidegate_proto::{
    HEARTBEAT, Heartbeat, Hello, Notice, Report, SILENCE, Seal, Version, notice, report,
};
use sidegate_shared::time::CLOCK;
use tokio::sync::{Semaphore, mpsc, watch};
use tonic::{Status, Streaming};

use super::{Fleet, bans::BanSender, outbox::Outbox, roster::Registration, sessions};
use crate::{
    engine::{Engine, Transfer, View},
    ledger::Topic,
    metrics::{Bound, Metrics},
    sessions::SessionWatchers,
    stats::Stats,
};

const SNAPSHOTS_AT_ONCE: usize = 16;
/// More activations than any backup is behind by. It keeps a sidecar from using up the epochs.
const MAX_EPOCH_LEAP: u64 = 1 << 24;

/// What all streams share.
pub struct Streams {
    engine: Arc<Engine>,
    stats: Arc<Stats>,
    metrics: Arc<Metrics>,
    snapshot_turns: Arc<Semaphore>,
}

impl Streams {
    pub fn new(engine: Arc<Engine>, stats: Arc<Stats>, metrics: Arc<Metrics>) -> Self {
        Self { engine, stats, metrics, snapshot_turns: Arc::new(Semaphore::new(SNAPSHOTS_AT_ONCE)) }
    }

    pub fn outbox(&self) -> (Outbox, mpsc::Receiver<Result<Notice, Status>>) {
        let (notices, receiver) = mpsc::channel(2);
        let snapshot_turns = self.snapshot_turns.clone();
        (Outbox { notices, snapshot_turns, metrics: self.metrics.clone() }, receiver)
    }

    pub async fn serve(
        &self,
        fleet: &Fleet,
        sessions: &SessionWatchers,
        hello: &Hello,
        reports: Streaming<Report>,
        outbox: &Outbox,
    ) -> Result<(), Status> {
        let view = self.engine.view();
        let service = &choose_service(&view, hello)?;
        let registration = &fleet
            .roster
            .register(hello, service)
            .inspect_err(|_| self.metrics.bound_reached(Bound::Sidecars))?;
        check_held_version(view, fleet, hello, registration)?;
        let answers = &watch::Sender::default();
        let bans =
            BanSender { views: self.engine.views(), hello, service, registration, answers, outbox };
        let listener = Listener { streams: self, fleet, sessions, bans: &bans };
        tokio::select! {
            ended = listener.run(reports) => ended,
            ended = bans.run() => ended,
            ended = sessions::send(sessions, service, registration, outbox) => ended,
            () = send_heartbeats(fleet, service, outbox) => Ok(()),
        }
    }

    /// With Redis down, an old list serves a new sidecar better than none.
    pub async fn offer_last_state(&self, hello: &Hello, outbox: &Outbox) -> Result<(), Status> {
        let view = self.engine.view();
        let wanted = hello.last_resort && hello.version.is_none() && view.has_read_every_set();
        let Some(store) = view.notes.get(Topic::Store, "id").filter(|_| wanted) else {
            return Ok(());
        };
        let seal = Seal {
            version: Some(Version { store: store.to_owned(), epoch: 0, sequence: 0 }),
            digest: view.blacklist.digest(),
            policy: view.policies.get(&choose_service(&view, hello)?).cloned(),
            ..Seal::default()
        };
        outbox.send_update(Some(Transfer::new(view, None)), seal).await
    }
}

fn choose_service(view: &View, hello: &Hello) -> Result<String, Status> {
    let names = || view.config.services.keys();
    let known = |name: &String| view.config.services.contains_key(name).then(|| name.clone());
    let chosen = match hello.service.as_str() {
        "" => known(&hello.held_service).or_else(|| names().exactly_one().ok().cloned()),
        _ => known(&hello.service),
    };
    // A sidecar whose service has left the config still serves, so it must still get bans.
    let held = hello.version.is_some()
        && (hello.service.is_empty() || hello.service == hello.held_service);
    chosen.or_else(|| held.then(|| hello.held_service.clone())).ok_or_else(|| {
        let asked = if hello.service.is_empty() {
            "there are several services".to_owned()
        } else {
            format!("there is no service {:?}", hello.service)
        };
        Status::not_found(format!("{asked}: give --service one of {}", names().join(", ")))
    })
}

/// Refuses a sidecar that would rightly refuse this control plane's updates.
fn check_held_version(
    view: Arc<View>,
    fleet: &Fleet,
    hello: &Hello,
    registration: &Registration<'_>,
) -> Result<(), Status> {
    let (Some(held), Some(version)) = (&hello.version, &view.version) else { return Ok(()) };
    if view.notes.get(Topic::Accepted, &held.store).is_none() {
        let trouble = format!(
            "it keeps the bans of store {0}, and this is store {1}; to replace them, run `sidegate accept-store {0}`",
            held.store, version.store
        );
        registration.update(|member| member.trouble = Some(trouble.clone()));
        return Err(Status::failed_precondition(format!("sidecar {:?}: {trouble}", hello.name)));
    }
    if held.store != version.store || version.includes(held) {
        return Ok(());
    }
    if held.epoch > version.epoch + MAX_EPOCH_LEAP {
        return Err(Status::invalid_argument(format!(
            "version {held} cannot be from this store: delete the sidecar's snapshot"
        )));
    }
    fleet.roster.report_ahead(held);
    Err(Status::unavailable("the sidecar is ahead of this control plane"))
}

async fn send_heartbeats(fleet: &Fleet, service: &str, outbox: &Outbox) {
    loop {
        outbox.offer(notice::Kind::Heartbeat(Heartbeat {
            sidecars: fleet.roster.connected(service),
            time_ms: Some(CLOCK.steady_ms()),
        }));
        tokio::time::sleep(HEARTBEAT).await;
    }
}

struct Listener<'a> {
    streams: &'a Streams,
    fleet: &'a Fleet,
    sessions: &'a SessionWatchers,
    bans: &'a BanSender<'a>,
}

impl Listener<'_> {
    async fn run(&self, mut reports: Streaming<Report>) -> Result<(), Status> {
        let BanSender { hello, service, registration, answers, outbox, .. } = *self.bans;
        let Streams { engine, stats, .. } = self.streams;
        loop {
            let report = tokio::time::timeout(SILENCE, reports.message()).await;
            let report =
                report.map_err(|_| Status::deadline_exceeded("the sidecar went silent"))??;
            let Some(report) = report else { return Ok(()) };
            match report.kind {
                Some(report::Kind::Ack(ack)) => {
                    answers.send_modify(|answers| answers.acknowledged.clone_from(&ack.version));
                    registration.acknowledged(ack);
                }
                Some(report::Kind::Nack(nack)) => {
                    tracing::warn!("sidecar {:?} refused an update: {:?}", hello.name, nack.reason);
                    let trouble = format!("it refused an update: {}", nack.reason);
                    registration.update(|member| member.trouble = Some(trouble));
                    answers.send_modify(|answers| answers.has_refused = true);
                }
                Some(report::Kind::Usage(usage)) => {
                    let acknowledged = answers.borrow().acknowledged.clone();
                    let debts = self.fleet.usage.add(engine, service, usage, acknowledged.as_ref());
                    if !debts.debts.is_empty() {
                        outbox.offer(notice::Kind::Debts(debts));
                    }
                }
                Some(report::Kind::SessionAck(ack)) => {
                    registration.acknowledged_sessions(ack.sequence)
                }
                Some(report::Kind::SessionUse(uses)) => {
                    if let Ok(watcher) = self.sessions.of(service) {
                        watcher.used(&uses.hashes);
                        let settings = &engine.view().config.stats;
                        let _ = stats.scenes.count(
                            &watcher.link,
                            settings,
                            service,
                            uses.hits,
                            uses.misses,
                        );
                    }
                }
                Some(report::Kind::Traffic(report)) => stats.record(service, &report),
                Some(report::Kind::Goodbye(_)) => {
                    registration.goodbye();
                    return Ok(());
                }
                Some(report::Kind::Hello(_)) | None => {}
            }
        }
    }
}
