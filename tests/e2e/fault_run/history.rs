//! What a fault run did and saw, and the check of that against Sidegate's promises.

use std::{collections::HashMap, time::Instant};

/// What the control plane said about a ban or an unban.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Said {
    /// Stored, and enforced by every sidecar.
    Enforced,
    Stored,
    /// The call failed, so it may or may not have happened.
    Unknown,
}

#[derive(Clone, Debug)]
pub struct Change {
    pub client: String,
    pub banned: bool,
    pub began: Instant,
    pub ended: Instant,
    pub said: Said,
}

#[derive(Debug)]
pub struct Probe {
    pub sidecar: usize,
    pub client: String,
    pub began: Instant,
    pub ended: Instant,
    /// `None` if there was no answer.
    pub status: Option<u16>,
    /// Made after every fault was healed and the fleet had converged.
    pub settled: bool,
}

#[derive(Default)]
pub struct History {
    pub changes: Vec<Change>,
    /// Where each client's changes are among those.
    by_client: HashMap<String, Vec<usize>>,
    pub probes: Vec<Probe>,
    /// When each sidecar was itself killed or frozen.
    pub outages: Vec<(usize, Instant, Instant)>,
}

impl History {
    pub fn add(&mut self, change: Change) {
        self.by_client.entry(change.client.clone()).or_default().push(self.changes.len());
        self.changes.push(change);
    }

    /// Whether the client had to be banned for this probe, or had not to be. `None` if both are fine.
    pub fn required(&self, probe: &Probe) -> Option<bool> {
        let indices = self.by_client.get(&probe.client).into_iter().flatten();
        let mut changes = indices.map(|&index| &self.changes[index]);
        let Some(last) = changes.rfind(|change| change.began <= probe.ended) else {
            return Some(false);
        };
        let binding = last.said == Said::Enforced || (last.said == Said::Stored && probe.settled);
        (binding && last.ended <= probe.began).then_some(last.banned)
    }

    pub fn violations(&self) -> Vec<String> {
        let broken = |probe: &Probe| match (probe.status, self.required(probe)) {
            (Some(200), Some(true)) => Some("a banned address got through"),
            (Some(403), Some(false)) => Some("an address that is not banned was refused"),
            (Some(200 | 403), _) => None,
            (None, _)
                if self.outages.iter().any(|&(sidecar, from, to)| {
                    sidecar == probe.sidecar && from <= probe.ended && probe.began <= to
                }) =>
            {
                None
            }
            _ => Some("a running sidecar did not serve"),
        };
        self.probes
            .iter()
            .filter_map(|probe| Some(format!("{}: {probe:?}", broken(probe)?)))
            .collect()
    }
}
