//! The steps that every change shares: check the request, take the writer's turn, store, and wait for the sidecars.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use sidegate_lists::MAX_REASON_BYTES;
use sidegate_proto::{Enforcement, Version, Wait};
use sidegate_shared::time::parse_duration;
use tonic::Status;

use crate::{
    Plane,
    engine::{Turn, view::View},
    fleet::roster::Member,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

/// One authorised call.
pub struct Call {
    pub plane: Arc<Plane>,
    pub author: String,
    pub is_admin: bool,
    started: Instant,
}

/// How long to wait for the sidecars, if at all.
#[derive(Clone, Copy)]
pub struct Patience(Option<Duration>);

impl Patience {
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

impl Call {
    pub fn new(plane: Arc<Plane>, author: String, is_admin: bool) -> Self {
        Self { plane, author, is_admin, started: Instant::now() }
    }

    pub async fn turn(&self) -> Result<(Turn<'_>, Arc<View>), Status> {
        self.plane.engine.active()?;
        let turn = self.plane.engine.turn().await;
        Ok((turn, self.plane.engine.active()?.0))
    }

    /// Stores the turn's change, if it has one, and returns a version that holds it.
    pub async fn commit(&self, turn: Turn<'_>) -> Result<Version, Status> {
        if !turn.change.is_empty() {
            turn.commit().await.map_err(super::not_stored)?;
        }
        let version = self.plane.engine.view().version.clone();
        version.ok_or_else(|| {
            Status::unavailable("the change is stored, but this control plane is no longer active")
        })
    }

    /// Waits until every sidecar enforces a version. `policy_of` names the services whose policy matters.
    pub async fn enforcement(
        &self,
        version: Version,
        patience: Patience,
        policy_of: &[String],
    ) -> Enforcement {
        self.wait_for(version.clone(), patience, |member| {
            member.enforces(&version, policy_of.contains(&member.service))
        })
        .await
    }

    pub async fn wait_for(
        &self,
        version: Version,
        patience: Patience,
        enforces: impl Fn(&Member) -> bool,
    ) -> Enforcement {
        let outcome = match patience.0 {
            Some(timeout) => self.plane.roster.await_all(enforces, self.started, timeout).await,
            None => Enforcement::default(),
        };
        Enforcement { version: Some(version), ..outcome }
    }
}
