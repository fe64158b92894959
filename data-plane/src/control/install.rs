//! Builds snapshots, swaps them in, and has them saved.

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result};

use sidegate_proto as pb;
use sidegate_shared::{policy::Service, update::Versioned};
use tokio::{
    sync::{Mutex, Notify},
    time::timeout,
};

use super::{
    ahead::{self, Ahead, BansAhead},
    disk::{self, Content, Stored},
    saver::Savers,
};
use crate::{
    decide::{Rules, limits::Limit},
    sessions::{Gate, handover::Holdings},
    sidecar::Sidecar,
    snapshot::{Policy, Snapshot},
    upstream::{directory::Directory, names::Names},
};

/// The most notices of bans ahead that are kept only because no snapshot can be written.
const MAX_AHEAD: usize = 10_000;
const REFRESH_EVERY: Duration = Duration::from_secs(2);

/// The only writer of the snapshot.
pub struct Installer {
    sidecar: Arc<Sidecar>,
    savers: Arc<Savers>,
    state: Mutex<State>,
    holdings: OnceLock<Arc<Holdings>>,
    names_changed: Arc<Notify>,
}

struct State {
    directory: Directory,
    in_force: Option<Stored>,
    ahead: Ahead,
    /// The last policy that was offered, and why it cannot be used. It is tried again, since a file may yet appear.
    refused: Option<(Stored, String)>,
}

impl State {
    /// Empty if the last policy is in force.
    fn policy_error(&self) -> String {
        self.refused.as_ref().map_or_default(|(_, error)| error.clone())
    }
}

impl Installer {
    /// `own` is where the sidecar takes traffic.
    pub fn new(sidecar: Arc<Sidecar>, savers: Arc<Savers>, own: Vec<SocketAddr>) -> Self {
        let names_changed = Arc::<Notify>::default();
        let directory =
            Directory::new(own, Names::new(names_changed.clone(), sidecar.problems.clone()));
        let state = State { directory, in_force: None, ahead: Ahead::default(), refused: None };
        Self { sidecar, savers, state: Mutex::new(state), holdings: OnceLock::new(), names_changed }
    }

    pub async fn in_force(&self) -> Option<Stored> {
        self.state.lock().await.in_force.clone()
    }

    /// Puts in force what was read from disk.
    pub async fn restore(&self, stored: Stored, mut ahead: Ahead) -> Result<()> {
        let state = &mut *self.state.lock().await;
        ahead.retain(|ahead| ahead.is_beyond(&stored.bans.version));
        state.ahead = ahead;
        self.swap(state, stored.bans, Some(stored.policy)).await.map(drop)
    }

    /// Puts in force bans that have overtaken a large update, and starts saving them.
    pub async fn install_ahead(&self, bans: BansAhead) {
        let state = &mut *self.state.lock().await;
        if let Some(snapshot) = self.sidecar.snapshot.load_full()
            && bans.is_beyond(&snapshot.bans.version)
        {
            let blacklist = snapshot.bans.blacklist.apply(&bans.delta);
            self.enforce(Versioned { blacklist, ..snapshot.bans.clone() }, snapshot.policy.clone());
        }
        // Earlier ones stay in the file until the snapshot that includes them is on disk too.
        let count = state.ahead.len();
        let settled = match count < MAX_AHEAD {
            true => self.savers.snapshot.written.lock().clone(),
            false => state.in_force.as_ref().map(|stored| stored.bans.version.clone()),
        };
        if let Some(settled) = settled {
            state.ahead.retain(|ahead| ahead.is_beyond(&settled));
        }
        let mut frame = Vec::new();
        disk::frame(&bans.notice, &mut frame);
        let frames = (state.ahead.len() == count).then_some(frame);
        state.ahead.push(Arc::new(bans));
        self.savers.ahead.save(Content::Ahead(state.ahead.clone()), String::new(), frames);
    }

    /// Puts an update in force, and starts saving it. `frames` are its messages, if they can be appended to the file.
    pub async fn install(
        &self,
        bans: Versioned,
        offered: Option<pb::Policy>,
        frames: Option<Vec<u8>>,
    ) -> Result<()> {
        let state = &mut *self.state.lock().await;
        let has_policy = offered.is_some();
        let stored = self.swap(state, bans, offered).await?;
        let policy_error = state.policy_error();
        // A policy that was refused must not reach the disk.
        let frames = frames.filter(|_| !has_policy || policy_error.is_empty());
        self.savers.snapshot.save(Content::Snapshot(stored), policy_error, frames);
        Ok(())
    }

    /// Returns what is in force now. A policy that cannot be used here, such as one that names a missing file, does not hold up bans.
    async fn swap(
        &self,
        state: &mut State,
        bans: Versioned,
        offered: Option<pb::Policy>,
    ) -> Result<Stored> {
        let mut current = self.policy().zip(state.in_force.clone());
        if let Some(offered) = offered {
            state.refused = None;
            if current.as_ref().is_none_or(|(_, old)| {
                old.policy != offered || old.bans.version.store != bans.version.store
            }) {
                let stored = Stored { bans: bans.clone(), policy: offered };
                match self.compile(&mut state.directory, &stored).await {
                    Ok(policy) => current = Some((policy, stored)),
                    Err(error) => {
                        let error = format!("it cannot use the service's policy: {error:#}");
                        tracing::warn!("{error}");
                        state.refused = Some((stored, error));
                    }
                }
            }
        }
        let (policy, old) = current.with_context(|| state.policy_error())?;
        if let Some((refused, _)) = &mut state.refused {
            refused.bans = bans.clone();
        }
        Ok(self.publish(state, Stored { bans, policy: old.policy }, policy))
    }

    fn policy(&self) -> Option<Arc<Policy>> {
        self.sidecar.snapshot.load_full().map(|snapshot| snapshot.policy.clone())
    }

    fn publish(&self, state: &mut State, stored: Stored, policy: Arc<Policy>) -> Stored {
        self.enforce(ahead::beside(&stored.bans, &state.ahead), policy);
        state.in_force.insert(stored).clone()
    }

    fn enforce(&self, bans: Versioned, policy: Arc<Policy>) {
        self.sidecar.snapshot.store(Some(Arc::new(Snapshot { bans, policy })));
        self.sidecar.review.send_replace(());
    }

    async fn compile(&self, directory: &mut Directory, stored: &Stored) -> Result<Arc<Policy>> {
        let service = Service::from_toml(&stored.policy.toml)?;
        self.sidecar.problems.forget("handover ");
        directory.names.follow(&service).await;
        self.assemble(directory, stored, service)
    }

    fn assemble(
        &self,
        directory: &mut Directory,
        stored: &Stored,
        service: Service,
    ) -> Result<Arc<Policy>> {
        let (pools, servers) = directory.pools(&service, &stored.policy.drained)?;
        let name = &stored.policy.service;
        let store = &stored.bans.version.store;
        let holdings = || self.holdings.get_or_init(Arc::default).clone();
        Ok(Arc::new(Policy {
            rules: Rules::new(&service, |limit| {
                Limit::new(limit, name, store, &self.sidecar.metrics)
            }),
            gate: service.sessions.clone().map(|settings| Gate::new(name, settings, holdings)),
            service,
            pools,
            servers,
            suspected_proxy: OnceLock::new(),
        }))
    }

    /// Follows what a policy depends on outside itself: DNS, and the files of authorities.
    pub async fn keep_fresh(self: Arc<Self>) {
        loop {
            let _ = timeout(REFRESH_EVERY, self.names_changed.notified()).await;
            self.retry_refused().await;
            self.refresh().await;
        }
    }

    async fn retry_refused(&self) {
        let state = &mut *self.state.lock().await;
        let Some((stored, _)) = state.refused.clone() else { return };
        let Ok(service) = Service::from_toml(&stored.policy.toml) else { return };
        if let Ok(policy) = self.assemble(&mut state.directory, &stored, service) {
            tracing::info!("the service's policy can be used now");
            state.refused = None;
            let stored = self.publish(state, stored, policy);
            self.savers.snapshot.save(Content::Snapshot(stored), String::new(), None);
            self.sidecar.problems.set("stored snapshot", None);
        }
    }

    async fn refresh(&self) {
        let state = &mut *self.state.lock().await;
        let (Some(stored), Some(policy)) = (state.in_force.clone(), self.policy()) else { return };
        if state.refused.is_none() {
            state.directory.names.keep_only(&policy.service);
        }
        let mut outcome = Ok(());
        if state.directory.is_behind() {
            outcome = self
                .assemble(&mut state.directory, &stored, policy.service.clone())
                .map(|policy| drop(self.publish(state, stored, policy)));
        }
        self.sidecar.problems.track("upstreams", "the upstreams stay as they were", outcome);
    }
}
