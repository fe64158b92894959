//! Follows the control plane's stream, and finds a control plane again whenever it breaks.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};
use backon::{BackoffBuilder, ExponentialBuilder};
use sidegate_proto::{
    Ack, Goodbye, HEARTBEAT, Hello, Report, TrafficReport,
    connect::{ClientTls, Secret, control_url, describe, describe_connecting, describe_first_call},
    report,
    sessions_client::SessionsClient,
    stream_client::StreamClient,
};

use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Code, transport::Channel};

use super::{
    install::Installer,
    receive::{Progress, Receiver, send},
    saver::Savers,
};
use crate::sidecar::Sidecar;

/// A frozen control plane still accepts connections, so opening a stream needs a limit of its own.
const OPEN_TIMEOUT: Duration = Duration::from_secs(3);

const TOKEN_HINT: &str =
    "give the control plane's proxy token in SIDEGATE_PROXY_TOKEN or --proxy-token-file";

/// How to reach the control planes, and what to tell them.
pub struct Contact {
    pub urls: Vec<String>,
    pub tls: ClientTls,
    pub token: Secret,
    pub name: String,
    /// Empty for the config's only service.
    pub service: String,
}

impl Contact {
    /// Each round starts at another of the name's addresses.
    async fn connect(&self, url: &str, round: usize) -> Result<Channel> {
        let endpoints = self.tls.at_each_address(&control_url(url)?).await?;
        let mut causes = BTreeSet::new();
        for endpoint in endpoints.iter().cycle().skip(round % endpoints.len()).take(endpoints.len())
        {
            match endpoint.clone().initial_stream_window_size(512 << 10).connect().await {
                Ok(channel) => return Ok(channel),
                Err(error) => causes.insert(describe_connecting(error)),
            };
        }
        bail!("{}; start it, or correct --control", Vec::from_iter(causes).join(", "))
    }
}

pub struct Follower {
    pub contact: Contact,
    pub sidecar: Arc<Sidecar>,
    pub installer: Arc<Installer>,
    pub savers: Arc<Savers>,
    pub traffic: tokio::sync::Mutex<mpsc::Receiver<TrafficReport>>,
    /// Cancelled by the follower once the first update is in force.
    pub synced: CancellationToken,
    /// Makes the follower say goodbye and end.
    pub leave: CancellationToken,
}

impl Follower {
    pub async fn run(self) {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(20))
            .with_max_delay(Duration::from_millis(500));
        let backoff = backoff.without_max_times().with_jitter();
        let mut delays = backoff.build();
        let mut progress = Progress::default();
        let mut failures = 0;
        let instance = fastrand::u64(1..);
        let started = Instant::now();
        let mut errors = Vec::new();
        for (attempt, url) in self.contact.urls.iter().cycle().enumerate() {
            let round = attempt / self.contact.urls.len();
            let last_resort =
                failures >= self.contact.urls.len() && started.elapsed() > OPEN_TIMEOUT;
            let opened = Instant::now();
            let Err(error) = self.follow(url, round, instance, last_resort, &mut progress).await
            else {
                return;
            };
            self.sidecar.metrics.connected.store(false, Relaxed);
            self.sidecar.limiter.split_among(Some(progress.sidecars));
            self.sidecar.sessions.set_line(None);
            failures += 1;
            errors.push(format!("{url}: {error:#}"));
            if std::mem::take(&mut progress.heard) && opened.elapsed() > HEARTBEAT {
                delays = backoff.build();
                failures = 0;
            }
            // One complaint for each round of all the URLs, and none while both planes are starting together.
            if failures % self.contact.urls.len() == 0 {
                let effect = match self.sidecar.snapshot.load().is_some() {
                    true => "the last snapshot stays in force",
                    false => "every client gets 503",
                };
                let complaint = format!(
                    "no stream from the control plane, so {effect} ({})",
                    std::mem::take(&mut errors).join("; ")
                );
                if started.elapsed() > HEARTBEAT {
                    self.sidecar.problems.set("control plane", Some(complaint));
                }
                self.leave
                    .run_until_cancelled(tokio::time::sleep(delays.next().unwrap_or(HEARTBEAT)))
                    .await;
            }
            if self.leave.is_cancelled() {
                return;
            }
        }
    }

    /// Ends without an error only after a goodbye.
    async fn follow(
        &self,
        url: &str,
        round: usize,
        instance: u64,
        last_resort: bool,
        progress: &mut Progress,
    ) -> Result<()> {
        let held = self.installer.in_force().await;
        let hello = Hello {
            name: self.contact.name.clone(),
            instance,
            service: self.contact.service.clone(),
            held_service: held.as_ref().map(|held| held.policy.service.clone()).unwrap_or_default(),
            digest: held.as_ref().map_or(0, |held| held.bans.blacklist.digest()),
            version: held.map(|held| held.bans.version),
            last_resort,
        };
        let (reports, outbox) = mpsc::channel(8);
        send(&reports, report::Kind::Hello(hello)).await;
        let opening = async {
            let channel = self.contact.connect(url, round).await?;
            let bearer =
                self.contact.token.bearer().map_err(|error| anyhow!("{error:#}; {TOKEN_HINT}"))?;
            self.sidecar
                .sessions
                .set_line(Some(SessionsClient::with_interceptor(channel.clone(), bearer.clone())));
            let mut client = StreamClient::with_interceptor(channel, bearer);
            client.follow(ReceiverStream::new(outbox)).await.map_err(|status| match status.code() {
                Code::Unauthenticated | Code::PermissionDenied => {
                    anyhow!("{}; {TOKEN_HINT}", describe(&status))
                }
                _ => anyhow!(describe_first_call(&status)),
            })
        };
        let mut notices = timeout(OPEN_TIMEOUT, opening)
            .await
            .map_err(|_| anyhow!("it does not answer"))??
            .into_inner();
        let receiver = Receiver::new(&self.sidecar, &self.installer, &self.synced, &reports);
        tokio::select! {
            ended = receiver.run(url, &mut notices, progress) => return ended,
            () = self.acknowledge(&reports) => {}
            () = self.report_usage(&reports) => {}
            () = self.report_sessions(&reports) => {}
            () = self.report_traffic(&reports) => {}
            () = self.leave.cancelled() => {}
        }
        send(&reports, report::Kind::Goodbye(Goodbye {})).await;
        while let Ok(Some(_)) = notices.message().await {}
        Ok(())
    }

    async fn acknowledge(&self, reports: &mpsc::Sender<Report>) {
        let mut snapshot = self.savers.snapshot.saved.subscribe();
        let mut ahead = self.savers.ahead.saved.subscribe();
        loop {
            let applied = snapshot.borrow_and_update().clone();
            let applied_ahead = ahead.borrow_and_update().clone();
            let ack = Ack {
                problems: self.sidecar.problems(),
                upstreams: self.sidecar.upstream_states(),
                ahead: applied_ahead.version.filter(|_| !applied_ahead.unsaved),
                ..applied
            };
            send(reports, report::Kind::Ack(ack)).await;
            tokio::select! {
                _ = timeout(HEARTBEAT, snapshot.changed()) => {}
                _ = ahead.changed() => {}
            }
        }
    }

    async fn report_sessions(&self, reports: &mpsc::Sender<Report>) {
        loop {
            send(reports, report::Kind::SessionUse(self.sidecar.sessions.next_report().await))
                .await;
        }
    }

    async fn report_traffic(&self, reports: &mpsc::Sender<Report>) {
        while let Some(report) = self.traffic.lock().await.recv().await {
            send(reports, report::Kind::Traffic(report)).await;
        }
    }

    async fn report_usage(&self, reports: &mpsc::Sender<Report>) {
        loop {
            send(reports, report::Kind::Usage(self.sidecar.limiter.unreported.next().await)).await;
        }
    }
}
