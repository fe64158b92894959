//! The steps that every change shares: check the request, take a turn, store, and wait for the sidecars.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use sidegate_lists::MAX_REASON_BYTES;
use sidegate_proto::{Enforcement, Version, Wait};
use sidegate_shared::time::parse_duration;
use tonic::Status;

use crate::{
    api::unavailable,
    engine::{Engine, Scope, Turn, View},
    fleet::roster::Member,
    metrics::{Bound, Metrics},
    role::Roles,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

/// One authorised call.
pub struct Call {
    pub roles: Roles,
    pub engine: Arc<Engine>,
    pub metrics: Arc<Metrics>,
    pub author: String,
    pub is_admin: bool,
    pub started: Instant,
}

/// How long to wait for the sidecars, if at all.
#[derive(Clone, Copy)]
pub struct Waiting(Option<Duration>);

impl Waiting {
    /// Checks the fields that all changes have, before anything is changed.
    pub fn of(wait: Option<&Wait>, reason: &str) -> Result<Self, Status> {
        if reason.len() > MAX_REASON_BYTES {
            return Err(Status::invalid_argument(format!(
                "the reason is longer than {MAX_REASON_BYTES} bytes"
            )));
        }
        let Some(wait) = wait else { return Ok(Self(Some(DEFAULT_TIMEOUT))) };
        let timeout = optional_duration(&wait.timeout)?.unwrap_or(DEFAULT_TIMEOUT);
        Ok(Self((!wait.skip).then_some(timeout)))
    }
}

pub fn optional_duration(text: &str) -> Result<Option<Duration>, Status> {
    (!text.is_empty()).then(|| parse_duration(text)).transpose().map_err(Status::invalid_argument)
}

pub fn not_stored(error: anyhow::Error) -> Status {
    unavailable(error.context("the change could not be stored"))
}

fn no_longer_active() -> Status {
    Status::unavailable("the change is stored, but this control plane is no longer active")
}

impl Call {
    pub async fn turn(&self, scope: Scope) -> Result<Turn, Status> {
        self.roles.active()?;
        let turn = self.engine.caller_turn(&self.author, scope).await.map_err(|busy| {
            self.metrics.bound_reached(Bound::ChangeQueue);
            Status::unavailable(busy.to_string())
        })?;
        self.roles.active()?;
        Ok(turn)
    }

    /// Stores the turn's change, if it has one, and returns the first view that holds it.
    pub async fn commit(&self, turn: Turn) -> Result<(Arc<View>, Version), Status> {
        let view = turn.commit().await.map_err(not_stored)?;
        let version = view.version.clone().ok_or_else(no_longer_active)?;
        Ok((view, version))
    }

    /// Waits until every sidecar enforces a version. `policy_of` names the services whose policy matters.
    pub async fn enforcement(
        &self,
        version: Version,
        waiting: Waiting,
        policy_of: &[String],
    ) -> Result<Enforcement, Status> {
        self.wait_for(version.clone(), waiting, |member| {
            member.enforces(&version, policy_of.contains(&member.service))
        })
        .await
    }

    pub async fn wait_for(
        &self,
        version: Version,
        waiting: Waiting,
        enforces: impl Fn(&Member) -> bool,
    ) -> Result<Enforcement, Status> {
        let outcome = match waiting.0 {
            Some(timeout) => {
                let active = self.roles.parts().ok_or_else(no_longer_active)?;
                active.fleet.roster.await_all(enforces, self.started, timeout).await
            }
            None => Enforcement::default(),
        };
        Ok(Enforcement { version: Some(version), ..outcome })
    }
}
