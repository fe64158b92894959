//! Adds up what sidecars report of their limits. Lifting a client's ban clears its counts, also those that are still on their way.

use std::{sync::Arc, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use sidegate_proto::{self as pb, Debts, Version};
use tokio::sync::Notify;

use super::{auto_bans::Offences, debts::Buckets};
use crate::{
    engine::{Engine, View},
    ledger::Source,
    metrics::Metrics,
};

/// Well within the time for which the steps that lift bans are kept.
const PARDON_EVERY: Duration = Duration::from_secs(1);

pub struct Usage {
    counts: Mutex<Counts>,
    bans_due: Notify,
    metrics: Arc<Metrics>,
}

#[derive(Default)]
struct Counts {
    debts: Buckets,
    offences: Offences,
    /// The bans that were lifted up to this version have had their counts cleared.
    pardoned_through: Option<Version>,
}

impl Usage {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self { counts: Mutex::default(), bans_due: Notify::new(), metrics }
    }

    fn counts_as_of(&self, view: &View) -> MutexGuard<'_, Counts> {
        let mut counts = self.counts.lock();
        let Some(version) = &view.version else { return counts };
        match counts.pardoned_through.clone() {
            Some(through) if through.includes(version) => return counts,
            Some(through) => view.pardons_since(&through, |clients| {
                counts.debts.pardon(clients);
                counts.offences.pardon(clients);
            }),
            None => {}
        }
        counts.pardoned_through = Some(version.clone());
        counts
    }

    /// `acknowledged` is the last version that the sidecar had confirmed before this report.
    pub fn add(
        &self,
        engine: &Engine,
        service: &str,
        mut report: pb::Usage,
        acknowledged: Option<&Version>,
    ) -> Debts {
        let view = engine.view();
        if let Some(acknowledged) = acknowledged {
            view.pardons_since(acknowledged, |clients| {
                report.spent.retain(|spent| !clients.has_bucket(spent.key));
                report.offences.retain(|offence| {
                    !offence.target.parse().is_ok_and(|client| clients.has_client(client))
                });
            });
        }
        let mut counts = self.counts_as_of(&view);
        counts.offences.count(&view.config, service, &report.offences, &self.metrics);
        if counts.offences.has_due() {
            self.bans_due.notify_one();
        }
        counts.debts.add(report.spent, &self.metrics)
    }

    /// Stores automatic bans as they fall due.
    pub async fn impose_bans(&self, engine: &Arc<Engine>) {
        loop {
            while self.counts_as_of(&engine.view()).offences.has_due() {
                let mut turn = engine.turn().await;
                let bans = self.counts_as_of(&turn.view).offences.take_due(
                    &turn.view,
                    turn.stamp,
                    &self.metrics,
                );
                if !bans.entries.is_empty() {
                    turn.change.lists.insert(Source::Auto, bans);
                    turn.observe().await;
                }
            }
            let _ = tokio::time::timeout(PARDON_EVERY, self.bans_due.notified()).await;
        }
    }
}
