//! One sidecar's stream. Nothing is queued for it: it is sent the next step from
//! wherever it is, so a slow one costs no memory and holds up nobody.

use std::{sync::Arc, time::Duration};

use itertools::Itertools;
use sidegate_proto::{
    HEARTBEAT, Heartbeat, Hello, Notice, Policy, Report, SILENCE, Seal, Update, Version, notice,
    report, stream_server::Stream,
};
use sidegate_shared::{
    time::CLOCK,
    update::{Chunks, sealed},
};
use tokio::sync::{SemaphorePermit, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming, metadata::MetadataMap};

use super::roster::Seat;
use crate::{
    Plane,
    auth::Need,
    engine::{Role, view::View},
    ledger::Topic,
    metrics::Bound,
    sessions,
};

/// A sidecar that takes nothing for this long gives up its turn at a snapshot.
const STALL: Duration = Duration::from_secs(20);

/// More activations than any backup is behind by. It keeps a sidecar from using up the epochs.
const MAX_EPOCH_LEAP: u64 = 1 << 24;

pub type Outbox = mpsc::Sender<Result<Notice, Status>>;

pub struct StreamService(pub Arc<Plane>);

#[tonic::async_trait]
impl Stream for StreamService {
    type FollowStream = ReceiverStream<Result<Notice, Status>>;

    async fn follow(
        &self,
        request: Request<Streaming<Report>>,
    ) -> Result<Response<Self::FollowStream>, Status> {
        let (metadata, _, mut reports) = request.into_parts();
        self.0.tokens.check(&metadata, Need::Follow)?;
        let hello = match tokio::time::timeout(SILENCE, reports.message()).await {
            Ok(Ok(Some(Report { kind: Some(report::Kind::Hello(hello)) })))
                if (1..=255).contains(&hello.name.len()) =>
            {
                hello
            }
            _ => {
                return Err(Status::invalid_argument(
                    "the stream must open with a hello and a name of 1 to 255 bytes",
                ));
            }
        };
        let (plane, (outbox, notices)) = (self.0.clone(), mpsc::channel(2));
        tokio::spawn(async move {
            if let Err(status) = serve(&plane, &hello, &metadata, reports, &outbox).await {
                tracing::debug!("the stream of {:?} ended: {}", hello.name, status.message());
                let _ = outbox.send_timeout(Err(status), SILENCE).await;
            }
        });
        Ok(Response::new(ReceiverStream::new(notices)))
    }
}

async fn serve(
    plane: &Arc<Plane>,
    hello: &Hello,
    metadata: &MetadataMap,
    reports: Streaming<Report>,
    outbox: &Outbox,
) -> Result<(), Status> {
    let (view, version) = match plane.engine.active() {
        Ok(active) => active,
        Err(status) => {
            offer_last_state(plane, hello, outbox).await?;
            return Err(status);
        }
    };
    let service = choose_service(&view, hello)?;
    let seat = plane
        .roster
        .seat(hello, &service)
        .inspect_err(|_| plane.metrics.bound_reached(Bound::Sidecars))?;
    plane.chores.notify_one();
    if let Some(held) = &hello.version {
        if view.notes.get(Topic::Accepted, &held.store).is_none() {
            let trouble = format!(
                "it keeps the bans of store {0}, and this is store {1}; to replace them, run `sidegate accept-store {0}`",
                held.store, version.store
            );
            seat.update(|member| member.trouble = Some(trouble.clone()));
            return Err(Status::failed_precondition(format!(
                "sidecar {:?}: {trouble}",
                hello.name
            )));
        }
        if held.store == version.store && !version.includes(held) {
            if held.epoch > version.epoch + MAX_EPOCH_LEAP {
                return Err(Status::invalid_argument(format!(
                    "version {held} cannot be from this store: delete the sidecar's snapshot"
                )));
            }
            plane.roster.report_ahead(held);
            return Err(Status::unavailable("the sidecar is ahead of this control plane"));
        }
    }
    let sender = Sender { plane, hello, seat: &seat, service: &service, outbox };
    let (nacks, nacked) = mpsc::channel(1);
    tokio::select! {
        ended = sender.listen(reports, nacks) => ended,
        ended = sender.send_updates(nacked) => ended,
        ended = sessions::stream::send(plane, &service, &seat, outbox) => ended,
        ended = sender.send_heartbeats(metadata) => ended,
    }
}

/// With Redis down, an old list serves a new sidecar better than none.
async fn offer_last_state(plane: &Plane, hello: &Hello, outbox: &Outbox) -> Result<(), Status> {
    let view = plane.engine.view();
    let wanted = hello.last_resort
        && hello.version.is_none()
        && view.has_read_every_set()
        && matches!(plane.engine.role(), Role::CutOff(_));
    let Some(store) = view.notes.get(Topic::Store, "id").filter(|_| wanted) else { return Ok(()) };
    let seal = Seal {
        version: Some(Version { store: store.to_owned(), epoch: 0, sequence: 0 }),
        digest: view.blacklist.digest(),
        policy: view.policies.get(&choose_service(&view, hello)?).cloned(),
        ..Seal::default()
    };
    let (_turn, chunks) = snapshot(plane, view).await?;
    send_all(outbox, sealed(chunks, seal).map(notice::Kind::Update)).await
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

/// Only a few snapshots are under way at once, however many sidecars connect.
async fn snapshot(plane: &Plane, view: Arc<View>) -> Result<(SemaphorePermit<'_>, Chunks), Status> {
    let turn = plane
        .snapshot_turns
        .acquire()
        .await
        .map_err(|error| Status::internal(error.to_string()))?;
    plane.metrics.snapshots_sent.inc();
    let chunks = tokio::task::spawn_blocking(move || view.snapshot()).await;
    Ok((turn, chunks.map_err(|error| Status::internal(error.to_string()))?))
}

pub async fn send_all(
    outbox: &Outbox,
    updates: impl Iterator<Item = notice::Kind>,
) -> Result<(), Status> {
    for update in updates {
        let notice = Notice { kind: Some(update) };
        outbox
            .send_timeout(Ok(notice), STALL)
            .await
            .map_err(|_| Status::deadline_exceeded("the sidecar takes no updates"))?;
    }
    Ok(())
}

struct Sender<'a> {
    plane: &'a Arc<Plane>,
    hello: &'a Hello,
    seat: &'a Seat<'a>,
    service: &'a str,
    outbox: &'a Outbox,
}

impl Sender<'_> {
    async fn listen(
        &self,
        mut reports: Streaming<Report>,
        nacks: mpsc::Sender<()>,
    ) -> Result<(), Status> {
        loop {
            let report = tokio::time::timeout(SILENCE, reports.message()).await;
            let Some(report) =
                report.map_err(|_| Status::deadline_exceeded("the sidecar went silent"))??
            else {
                return Ok(());
            };
            match report.kind {
                Some(report::Kind::Ack(ack)) => self.seat.acknowledged(ack),
                Some(report::Kind::Nack(nack)) => {
                    tracing::warn!(
                        "sidecar {:?} refused an update: {:?}",
                        self.hello.name,
                        nack.reason
                    );
                    self.seat.update(|member| {
                        member.trouble = Some(format!("it refused an update: {}", nack.reason))
                    });
                    let _ = nacks.try_send(());
                }
                Some(report::Kind::Usage(usage)) => {
                    self.plane.offences.count(self.plane, self.service, &usage.offences);
                    if !usage.spent.is_empty() {
                        self.offer(notice::Kind::Debts(
                            self.plane.debts.add(usage.spent, &self.plane.metrics),
                        ));
                    }
                }
                Some(report::Kind::SessionAck(ack)) => {
                    self.seat.acknowledged_sessions(ack.sequence)
                }
                Some(report::Kind::SessionUse(report)) => {
                    sessions::stream::take_use(self.plane, self.service, &report)
                }
                Some(report::Kind::Traffic(report)) => {
                    if self.plane.traffic.record(self.service, &report) {
                        self.plane.metrics.bound_reached(Bound::Traffic);
                    }
                }
                Some(report::Kind::Goodbye(_)) => {
                    self.seat.goodbye();
                    self.plane.chores.notify_one();
                    return Ok(());
                }
                Some(report::Kind::Hello(_)) | None => {}
            }
        }
    }

    /// Dropped if the sidecar is busy taking an update.
    fn offer(&self, kind: notice::Kind) {
        let _ = self.outbox.try_send(Ok(Notice { kind: Some(kind) }));
    }

    /// Also ends the stream when the lease or the token has lapsed.
    async fn send_heartbeats(&self, metadata: &MetadataMap) -> Result<(), Status> {
        loop {
            self.plane.engine.active()?;
            self.plane.tokens.check(metadata, Need::Follow)?;
            self.offer(notice::Kind::Heartbeat(Heartbeat {
                sidecars: self.plane.roster.connected(self.service),
                time_ms: Some(CLOCK.steady_ms()),
            }));
            tokio::time::sleep(HEARTBEAT).await;
        }
    }

    async fn send_updates(&self, mut nacked: mpsc::Receiver<()>) -> Result<(), Status> {
        let mut views = self.plane.engine.views();
        // What the sidecar has once it applies all that was sent.
        let mut sent = self.hello.version.clone().map(|version| (version, self.hello.digest));
        let (mut sent_policy, mut greeted) = (None::<Policy>, false);
        loop {
            views.mark_unchanged();
            let (view, version) = self.plane.engine.active()?;
            if greeted && sent.as_ref().is_some_and(|(sent, _)| *sent == version) {
                tokio::select! {
                    _ = views.changed() => {}
                    _ = nacked.recv() => {
                        // Deltas that were under way are refused as well; one snapshot answers them all.
                        tokio::time::sleep(HEARTBEAT).await;
                        let _ = nacked.try_recv();
                        (sent, sent_policy) = (None, None);
                    }
                }
                continue;
            }

            let policy = view.policies.get(self.service);
            let trouble = policy.is_none().then(|| {
                format!(
                    "its service {:?} is not in the config, so it keeps its last policy",
                    self.service
                )
            });
            let mut seal = Seal {
                version: Some(version.clone()),
                base: sent.as_ref().map(|(base, _)| base.clone()),
                digest: view.blacklist.digest(),
                policy: policy.filter(|&policy| Some(policy) != sent_policy.as_ref()).cloned(),
                accepted_store: self
                    .hello
                    .version
                    .iter()
                    .map(|held| held.store.as_str())
                    .filter(|&store| store != version.store)
                    .collect(),
            };
            let step = sent
                .as_ref()
                .filter(|_| nacked.is_empty())
                .and_then(|(base, _)| Some((base, view.step_from(base)?)));
            let (_turn, chunks) = match step {
                _ if sent.as_ref().is_some_and(|&(_, digest)| digest == seal.digest) => {
                    (None, Chunks::default())
                }
                Some((base, step)) => {
                    (seal.version, seal.digest) = (
                        Some(Version { sequence: base.sequence + 1, ..base.clone() }),
                        step.digest,
                    );
                    (None, step.chunks.clone())
                }
                None => {
                    seal.base = None;
                    let _ = nacked.try_recv();
                    snapshot(self.plane, view.clone())
                        .await
                        .map(|(turn, chunks)| (Some(turn), chunks))?
                }
            };
            sent = seal.version.clone().map(|version| (version, seal.digest));
            sent_policy = seal.policy.clone().or(sent_policy);
            greeted = true;
            let count_bytes = |update: &Update| {
                self.plane
                    .metrics
                    .update_bytes_sent
                    .inc_by(prost::Message::encoded_len(update) as u64);
            };
            send_all(
                self.outbox,
                sealed(chunks, seal).inspect(count_bytes).map(notice::Kind::Update),
            )
            .await?;
            self.seat.update(|member| member.trouble = trouble);
        }
    }
}
