//! The bans' and the policy's part of a sidecar's stream. Nothing is queued for a sidecar: it is sent
//! what it lacks from wherever it is, so a slow one costs no memory and holds up nobody.

use std::{convert::Infallible, sync::Arc, time::Duration};

use sidegate_proto::{HEARTBEAT, Hello, Policy, Seal, Version, notice};
use tokio::{sync::watch, time::timeout};
use tonic::Status;

use super::{outbox::Outbox, roster::Registration};
use crate::engine::{Transfer, View};

/// How long further updates wait for a sidecar to be done with a large one.
const LARGE_UPDATE_WAIT: Duration = Duration::from_secs(10);

/// What the sidecar has said of the updates.
#[derive(Default)]
pub struct Answers {
    pub acknowledged: Option<Version>,
    pub has_refused: bool,
}

pub struct BanSender<'a> {
    pub views: watch::Receiver<Arc<View>>,
    pub hello: &'a Hello,
    pub service: &'a str,
    pub registration: &'a Registration<'a>,
    pub answers: &'a watch::Sender<Answers>,
    pub outbox: &'a Outbox,
}

/// What the sidecar has once it applies all that was sent.
#[derive(Default)]
struct Sent {
    version: Option<Version>,
    digest: u64,
    policy: Option<Policy>,
}

impl BanSender<'_> {
    pub async fn run(&self) -> Result<(), Status> {
        let mut views = self.views.clone();
        let mut answers = self.answers.subscribe();
        let mut sent =
            Sent { version: self.hello.version.clone(), digest: self.hello.digest, policy: None };
        loop {
            if answers.borrow().has_refused {
                // Deltas that were under way are refused as well; one snapshot answers them all.
                tokio::time::sleep(HEARTBEAT).await;
                self.answers.send_modify(|answers| answers.has_refused = false);
                sent = Sent::default();
            }
            let view = views.borrow().clone();
            self.send_update(view, &mut sent).await?;
            tokio::select! {
                _ = views.wait_for(|view| view.version != sent.version) => {}
                _ = answers.wait_for(|answers| answers.has_refused) => {}
            }
        }
    }

    async fn send_update(&self, view: Arc<View>, sent: &mut Sent) -> Result<(), Status> {
        let Some(version) = view.version.clone() else {
            return Err(Status::unavailable("this control plane is no longer active"));
        };
        let policy = view.policies.get(self.service).cloned();
        let trouble = policy.is_none().then(|| {
            format!(
                "its service {:?} is not in the config, so it keeps its last policy",
                self.service
            )
        });
        let held = sent.version.replace(version.clone());
        let digest = view.blacklist.digest();
        let has_entries = std::mem::replace(&mut sent.digest, digest) == digest && held.is_some();
        let transfer = (!has_entries).then(|| Transfer::new(view.clone(), held.as_ref()));
        let held_store = self.hello.version.iter().map(|held| held.store.as_str());
        let seal = Seal {
            version: Some(version.clone()),
            base: held.clone().filter(|_| !transfer.as_ref().is_some_and(Transfer::is_snapshot)),
            digest,
            policy: policy.filter(|policy| Some(policy) != sent.policy.as_ref()),
            accepted_store: held_store.filter(|&store| store != version.store).collect(),
        };
        sent.policy = seal.policy.clone().or(sent.policy.take());

        let is_large = transfer.as_ref().is_some_and(|transfer| transfer.is_large);
        let sending = self.outbox.send_update(transfer, seal);
        match held.filter(|held| is_large && held.store == version.store) {
            None => sending.await?,
            Some(held) => {
                let from = if view.continues(&held) { held } else { version.clone() };
                tokio::select! {
                    outcome = self.until_applied(sending, &version) => outcome?,
                    Err(status) = self.send_bans_ahead(view, from) => return Err(status),
                }
            }
        }
        self.registration.update(|member| member.trouble = trouble);
        Ok(())
    }

    async fn until_applied(
        &self,
        sending: impl Future<Output = Result<(), Status>>,
        version: &Version,
    ) -> Result<(), Status> {
        sending.await?;
        let mut answers = self.answers.subscribe();
        let is_done = |answers: &Answers| {
            answers.has_refused
                || answers
                    .acknowledged
                    .as_ref()
                    .is_some_and(|acknowledged| acknowledged.includes(version))
        };
        let _ = timeout(LARGE_UPDATE_WAIT, answers.wait_for(is_done)).await;
        Ok(())
    }

    /// It starts with the view of the large update, so that no message has bans from both before that and after it.
    async fn send_bans_ahead(
        &self,
        mut view: Arc<View>,
        mut sent: Version,
    ) -> Result<Infallible, Status> {
        self.registration.update(|member| member.ahead_from = Some(sent.clone()));
        let mut views = self.views.clone();
        loop {
            if view.version.as_ref() == Some(&sent) {
                let Ok(next) = views.wait_for(|view| view.version.as_ref() != Some(&sent)).await
                else {
                    break;
                };
                view = next.clone();
            }
            let Some(ahead) = view.bans_ahead(&sent) else { break };
            sent = ahead.version.clone().unwrap_or(sent);
            if !ahead.entries.is_empty() {
                self.outbox.send(notice::Kind::Ahead(ahead)).await?;
            }
        }
        std::future::pending().await
    }
}
