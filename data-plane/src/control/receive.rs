//! Takes the notices of one stream. Updates are applied beside the reading, so that bans can overtake a large one.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::{Context, Result, anyhow, bail};
use sidegate_proto::{
    Nack, Notice, Report, SILENCE, Seal, SessionAck, SessionUpdate, Update, connect::describe,
    notice, report,
};
use sidegate_shared::{
    pardon::Pardoned,
    time::now_ms,
    update::{Assembly, Versioned},
};
use tokio::{sync::mpsc, time::timeout};
use tokio_util::sync::CancellationToken;
use tonic::Streaming;

use super::{disk, install::Installer, saver::MAX_APPENDED};
use crate::{sessions, sidecar::Sidecar};

const LEFT_OUT: &str =
    "its release cannot use a part of the control plane's updates, so upgrade it";

#[derive(Default)]
pub struct Progress {
    pub heard: bool,
    pub sidecars: u32,
}

/// An update that is arriving, and its messages for the disk, if they are few enough to append.
struct PendingUpdate {
    assembly: Result<Assembly>,
    frames: Option<Vec<u8>>,
}

impl Default for PendingUpdate {
    fn default() -> Self {
        Self { assembly: Ok(Assembly::default()), frames: Some(Vec::new()) }
    }
}

impl PendingUpdate {
    /// With the last chunk it returns the whole update, and starts on the next.
    fn push(&mut self, update: Update) -> Option<(Self, Seal)> {
        if let Ok(assembly) = &mut self.assembly
            && let Err(error) = assembly.push(&update.entries)
        {
            self.assembly = Err(error.into());
        }
        if let Some(frames) = &mut self.frames {
            disk::frame(&update, frames);
        }
        self.frames.take_if(|frames| frames.len() > MAX_APPENDED);
        update.seal.map(|seal| (std::mem::take(self), seal))
    }
}

#[derive(Default)]
enum Sessions {
    #[default]
    Awaited,
    Current,
    Unusable,
}

pub struct Receiver<'a> {
    sidecar: &'a Arc<Sidecar>,
    installer: &'a Installer,
    synced: &'a CancellationToken,
    reports: &'a mpsc::Sender<Report>,
    /// The last update was applied.
    is_current: AtomicBool,
}

impl<'a> Receiver<'a> {
    pub fn new(
        sidecar: &'a Arc<Sidecar>,
        installer: &'a Installer,
        synced: &'a CancellationToken,
        reports: &'a mpsc::Sender<Report>,
    ) -> Self {
        Self { sidecar, installer, synced, reports, is_current: AtomicBool::new(false) }
    }

    /// Ends when the stream has, and every update that came whole is applied.
    pub async fn run(
        &self,
        url: &str,
        notices: &mut Streaming<Notice>,
        progress: &mut Progress,
    ) -> Result<()> {
        let (whole, updates) = mpsc::channel(1);
        tokio::join!(self.read(url, notices, whole, progress), self.apply_each(updates)).0
    }

    async fn read(
        &self,
        url: &str,
        notices: &mut Streaming<Notice>,
        whole: mpsc::Sender<(PendingUpdate, Seal)>,
        progress: &mut Progress,
    ) -> Result<()> {
        let sidecar = self.sidecar;
        let mut pending = PendingUpdate::default();
        let mut pending_sessions = sessions::client::PendingUpdate::default();
        let mut sessions = Sessions::default();
        loop {
            let notice =
                timeout(SILENCE, notices.message()).await.map_err(|_| anyhow!("it went silent"))?;
            let Some(notice) = notice.map_err(|status| anyhow!(describe(&status)))? else {
                bail!("it closed the stream")
            };
            if !std::mem::replace(&mut progress.heard, true) {
                sidecar.problems.forget("control plane");
                sidecar.metrics.connected.store(true, Relaxed);
                sidecar.limiter.split_among(None);
                tracing::info!("following {url}");
            }
            match notice.kind {
                Some(notice::Kind::Update(update)) => {
                    if let Some(update) = pending.push(update) {
                        let _ = whole.send(update).await;
                    }
                }
                Some(notice::Kind::Ahead(ahead)) => {
                    self.installer.install_ahead(ahead.try_into()?).await
                }
                Some(notice::Kind::Heartbeat(heartbeat)) => {
                    progress.sidecars = heartbeat.sidecars;
                    if let Some(time_ms) = heartbeat.time_ms {
                        self.set_clock(time_ms);
                    }
                }
                Some(notice::Kind::Debts(debts)) => sidecar.limiter.settle(&debts),
                Some(notice::Kind::Sessions(update)) => {
                    self.take_sessions(&mut pending_sessions, update, &mut sessions).await?;
                }
                None => sidecar.problems.set(
                    "control plane's notices",
                    Some(format!("{LEFT_OUT}: a kind of notice that it does not know")),
                ),
            }
            if let Sessions::Current = sessions {
                sidecar.sessions.confirm();
            }
            self.confirm();
        }
    }

    fn confirm(&self) {
        if self.is_current.load(Relaxed) {
            self.sidecar.metrics.confirmed_ms.store(now_ms(), Relaxed);
        }
    }

    fn set_clock(&self, time_ms: u64) {
        self.sidecar.clock.set(time_ms);
        let problem = self.sidecar.clock.deviation().map(|deviation| {
            format!("its clock is {deviation} the control plane's: set the wrong one right")
        });
        self.sidecar.problems.set("clock", problem);
    }

    /// An error starts the stream again, which brings all sessions anew. If even those cannot be used, the stream goes on for the bans.
    async fn take_sessions(
        &self,
        pending: &mut sessions::client::PendingUpdate,
        update: SessionUpdate,
        state: &mut Sessions,
    ) -> Result<()> {
        if let Sessions::Unusable = state {
            return Ok(());
        }
        let is_whole = update.seal.is_some_and(|seal| seal.replace);
        match self.sidecar.sessions.take(pending, update) {
            Ok(None) => {}
            Ok(Some(sequence)) => {
                *state = Sessions::Current;
                send(self.reports, report::Kind::SessionAck(SessionAck { sequence })).await;
            }
            Err(error) if is_whole => {
                *state = Sessions::Unusable;
                let problem = format!("{LEFT_OUT}: {error:#}");
                self.sidecar.problems.set("control plane's sessions", Some(problem));
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn apply_each(&self, mut updates: mpsc::Receiver<(PendingUpdate, Seal)>) {
        while let Some((update, seal)) = updates.recv().await {
            let outcome = self.apply(update, seal).await;
            self.is_current.store(outcome.is_ok(), Relaxed);
            self.confirm();
            let reason = outcome.as_ref().err().map(|error| format!("{error:#}"));
            self.sidecar.problems.track("update", "an update was refused", outcome);
            if let Some(reason) = reason {
                send(self.reports, report::Kind::Nack(Nack { reason })).await;
            }
        }
    }

    /// Builds the new bans, swaps them in, and starts saving them.
    async fn apply(&self, update: PendingUpdate, seal: Seal) -> Result<()> {
        let mut assembly = update.assembly?;
        let unknown_layers = std::mem::take(&mut assembly.unknown_layers);
        let is_snapshot = seal.base.is_none();
        let policy = seal.policy.clone();
        let held = self.installer.in_force().await.map(|held| held.bans);
        let sidecar = self.sidecar.clone();
        let building = tokio::task::spawn_blocking(move || build(&sidecar, held, assembly, &seal));
        let bans = building.await.context("applying it failed")??;
        self.installer.install(bans, policy, update.frames.filter(|_| !is_snapshot)).await?;
        if is_snapshot || !unknown_layers.is_empty() {
            let problem = (!unknown_layers.is_empty())
                .then(|| format!("{LEFT_OUT}: the entries in the layers {unknown_layers:?}"));
            self.sidecar.problems.set("unknown layers", problem);
        }
        self.sidecar.problems.set("stored snapshot", None);
        self.synced.cancel();
        Ok(())
    }
}

/// Also clears the counts of the clients whose bans the update lifts.
fn build(
    sidecar: &Sidecar,
    held: Option<Versioned>,
    assembly: Assembly,
    seal: &Seal,
) -> Result<Versioned> {
    let delta = assembly.finish();
    let bans = Versioned::updated(held.as_ref(), &delta, seal)?;
    let snapshot = sidecar.snapshot.load_full();
    let has_limits = snapshot.is_some_and(|snapshot| !snapshot.policy.service.limits.is_empty());
    if let Some(held) = held.filter(|_| has_limits) {
        let now = sidecar.clock.now_ms();
        sidecar.limiter.pardon(&match seal.base {
            Some(_) => Pardoned::by(&delta, &held.blacklist, now),
            None => Pardoned::between(&held.blacklist, &bans.blacklist, now),
        });
    }
    Ok(bans)
}

/// A stream that has closed shows on its receiving side.
pub async fn send(reports: &mpsc::Sender<Report>, kind: report::Kind) {
    let _ = reports.send(Report { kind: Some(kind) }).await;
}
