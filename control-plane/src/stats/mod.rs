//! What the control plane counts.

pub mod cache;
pub mod seen;
pub mod traffic;

use std::sync::Arc;

use sidegate_proto::TrafficReport;
use sidegate_shared::problems::Problem;

use self::{cache::Scenes, seen::SeenClients, traffic::Traffic};
use crate::{
    metrics::{Bound, Metrics},
    redis::link::Link,
};

/// They outlast a spell in which the control plane is not active.
pub struct Stats {
    pub traffic: Traffic,
    pub seen: SeenClients,
    pub scenes: Scenes,
    metrics: Arc<Metrics>,
}

impl Stats {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self {
            traffic: Traffic::default(),
            seen: SeenClients::default(),
            scenes: Scenes::new(metrics.clone()),
            metrics,
        }
    }

    pub async fn keep_written(self: Arc<Self>, link: Arc<Link>, problem: Problem) {
        self.scenes.keep_written(&link, problem).await;
    }

    pub fn record(&self, service: &str, report: &TrafficReport) {
        if self.traffic.record(service, report) {
            self.metrics.bound_reached(Bound::Traffic);
        }
        if !self.seen.record(report) {
            self.metrics.bound_reached(Bound::SeenClients);
        }
    }
}
