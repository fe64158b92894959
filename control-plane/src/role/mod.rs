//! What this control plane is at the moment, and the parts that only an active one has.

mod succession;
mod term;

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use sidegate_proto::Version;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::Status;

pub use self::succession::Succession;
use crate::{
    engine::{Engine, View},
    fleet::Fleet,
    redis::{group::Group, lease::Lease},
    sessions::SessionWatchers,
    sources::sets::{Findings, SetWatchers},
};

#[derive(Clone)]
pub enum Role {
    /// Knows of no active control plane, for this reason.
    CutOff(String),
    /// Of the control plane at this URL.
    Standby(String),
    /// It publishes nothing until it has read every source.
    Active(Arc<Active>),
}

/// Made anew each time that the lease is won. The tasks that fill it end when the lease is lost.
pub struct Active {
    pub fleet: Fleet,
    pub sets: ArcSwapOption<SetWatchers>,
    pub sessions: SessionWatchers,
    pub ended: CancellationToken,
    lease: watch::Receiver<Lease>,
}

const CANNOT_RENEW: &str = "it cannot renew its lease in Redis";

/// How the APIs see the role.
#[derive(Clone)]
pub struct Roles {
    engine: Arc<Engine>,
    role: watch::Receiver<Role>,
    group: Arc<ArcSwapOption<Group>>,
}

impl Roles {
    pub fn now(&self) -> Role {
        match self.role.borrow().clone() {
            // A process that was frozen may get here before it has stepped down.
            Role::Active(active) if !active.lease.borrow().is_held() => {
                Role::CutOff(CANNOT_RENEW.to_owned())
            }
            role => role,
        }
    }

    /// Returns at the first change after the call.
    pub fn next_change(&self) -> impl Future<Output = ()> + use<> {
        let mut role = self.role.clone();
        role.mark_unchanged();
        async move { drop(role.changed().await) }
    }

    pub fn view(&self) -> Arc<View> {
        self.engine.view()
    }

    /// `None` without Redis.
    pub fn group(&self) -> Option<Arc<Group>> {
        self.group.load_full()
    }

    /// Also while it is still starting.
    pub fn parts(&self) -> Option<Arc<Active>> {
        let Role::Active(active) = self.now() else { return None };
        Some(active)
    }

    /// Fails, with the reason, unless this control plane is publishing.
    pub fn active(&self) -> Result<(Arc<Active>, Version), Status> {
        let why = match (self.now(), self.view().version.clone()) {
            (Role::Active(active), Some(version)) => return Ok((active, version)),
            (Role::Active(_), None) => {
                "it has not yet read every source; `sidegate status` says which".to_owned()
            }
            (Role::Standby(url), _) => format!("it is a standby of {url}"),
            (Role::CutOff(why), _) => why,
        };
        Err(Status::unavailable(format!("this control plane is not active: {why}")))
    }

    /// Empty unless the set is being watched here.
    pub fn findings(&self, key: &str) -> Findings {
        let sets = self.parts().and_then(|active| active.sets.load_full());
        let handle = sets.as_ref().and_then(|sets| sets.by_key.get(key));
        handle.map_or_default(|handle| handle.findings.lock().clone())
    }
}
