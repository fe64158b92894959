//! Builds snapshots and swaps them in.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result};
use http::StatusCode;
use sidegate_proto as pb;
use sidegate_shared::{
    policy::{KeyPart, Service},
    update::Versioned,
};
use tokio::sync::Mutex;

use super::disk::Stored;
use crate::{
    Sidecar,
    limits::Rule,
    request::refusal::Answer,
    sessions::handover::Holdings,
    snapshot::{Policy, Snapshot},
    upstream::directory::{Directory, resolve},
};

const RESOLVE_EVERY: Duration = Duration::from_secs(2);

/// The only writer of the snapshot.
pub struct Installer {
    sidecar: Arc<Sidecar>,
    state: Mutex<State>,
    holdings: OnceLock<Arc<Holdings>>,
}

struct State {
    directory: Directory,
    in_force: Option<Stored>,
    policy_error: String,
}

impl Installer {
    pub fn new(sidecar: Arc<Sidecar>, directory: Directory) -> Self {
        let state = State { directory, in_force: None, policy_error: String::new() };
        Self { sidecar, state: Mutex::new(state), holdings: OnceLock::new() }
    }

    pub async fn in_force(&self) -> Option<Stored> {
        self.state.lock().await.in_force.clone()
    }

    /// Returns what is in force now, and why the last policy is not. A policy that cannot
    /// be used here, such as one that names a missing file, does not hold up bans.
    pub async fn install(
        &self,
        bans: Versioned,
        offered: Option<pb::Policy>,
    ) -> Result<(Stored, String)> {
        let state = &mut *self.state.lock().await;
        let mut current = self
            .sidecar
            .snapshot
            .load_full()
            .map(|snapshot| snapshot.policy.clone())
            .zip(state.in_force.clone());
        if let Some(offered) = offered {
            state.policy_error.clear();
            if current.as_ref().is_none_or(|(_, old)| {
                old.policy != offered || old.bans.version.store != bans.version.store
            }) {
                let stored = Stored { bans: bans.clone(), policy: offered };
                match self.compile(&mut state.directory, &stored).await {
                    Ok(policy) => current = Some((policy, stored)),
                    Err(error) => {
                        state.policy_error =
                            format!("it cannot use the service's policy: {error:#}");
                        tracing::warn!("{}", state.policy_error);
                    }
                }
            }
        }
        let (policy, old) = current.with_context(|| state.policy_error.clone())?;
        self.sidecar.snapshot.store(Some(Arc::new(Snapshot { bans: bans.clone(), policy })));
        Ok((
            state.in_force.insert(Stored { bans, policy: old.policy }).clone(),
            state.policy_error.clone(),
        ))
    }

    async fn compile(&self, directory: &mut Directory, stored: &Stored) -> Result<Arc<Policy>> {
        let service = Service::from_toml(&stored.policy.toml)?;
        ["dns ", "handover "].into_iter().for_each(|topic| self.sidecar.problems.forget(topic));
        directory.learn(resolve(&service, &self.sidecar.problems).await);
        self.assemble(directory, stored, service)
    }

    fn assemble(
        &self,
        directory: &mut Directory,
        stored: &Stored,
        service: Service,
    ) -> Result<Arc<Policy>> {
        let (pools, servers) = directory.pools(&service, &stored.policy.drained)?;
        let rule = |limit| {
            Rule::new(
                limit,
                &stored.policy.service,
                &stored.bans.version.store,
                &self.sidecar.metrics,
            )
        };
        let (on_user, others): (Vec<_>, Vec<_>) =
            service.limits.iter().partition(|limit| limit.key.contains(&KeyPart::User));
        let hands_over =
            service.sessions.as_ref().is_some_and(|sessions| sessions.handover_path.is_some());
        Ok(Arc::new(Policy {
            name: stored.policy.service.clone(),
            limits: others.into_iter().map(rule).collect(),
            user_limits: on_user.into_iter().map(rule).collect(),
            affinity_cookie: format!("SIDEGATE_{}", stored.policy.service),
            holdings: hands_over.then(|| self.holdings.get_or_init(Arc::default).clone()),
            ban_answer: Answer::configured(&service.refusal, StatusCode::FORBIDDEN),
            service,
            pools,
            servers,
            suspected_proxy: OnceLock::new(),
        }))
    }

    /// Follows DNS. The look-ups happen outside the lock, so a slow resolver never delays a ban.
    pub async fn keep_resolved(self: Arc<Self>) {
        loop {
            tokio::time::sleep(RESOLVE_EVERY).await;
            let Some(policy) =
                self.sidecar.snapshot.load_full().map(|snapshot| snapshot.policy.clone())
            else {
                continue;
            };
            let answers = resolve(&policy.service, &self.sidecar.problems).await;
            let State { directory, in_force, .. } = &mut *self.state.lock().await;
            let (Some(stored), Some(snapshot)) = (in_force, self.sidecar.snapshot.load_full())
            else {
                continue;
            };
            if directory.learn(answers) {
                let assembled = self.assemble(directory, stored, snapshot.policy.service.clone());
                if let Some(policy) = self.sidecar.problems.track(
                    "dns answer",
                    "cannot use an upstream's new addresses",
                    assembled,
                ) {
                    self.sidecar
                        .snapshot
                        .store(Some(Arc::new(Snapshot { bans: stored.bans.clone(), policy })));
                }
            }
        }
    }
}
