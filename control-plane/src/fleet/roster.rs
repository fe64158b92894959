//! Which sidecars there are, and what each enforces.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use sidegate_proto::{Ack, Enforcement, Hello, Laggard, Version};
use sidegate_shared::time::now_ms;
use tokio::sync::Notify;
use tonic::Status;

use crate::ledger::{Notes, Topic};

/// A sidecar that vanished without a goodbye may still be serving, so changes wait for it this long.
const REMEMBERED_MS: u64 = 5 * 60 * 1000;
const MAX_SIDECARS: usize = 20_000;

/// A sidecar's name, and its process; 0 for one that is known only from the store.
type Key = (String, u64);

#[derive(Clone, Default)]
pub struct Member {
    pub service: String,
    connection: Option<u64>,
    pub last_seen_ms: u64,
    pub ack: Ack,
    /// The sequence of the sessions that it has.
    pub sessions: Option<u64>,
    /// Why it is not being sent updates, or not applying them.
    pub trouble: Option<String>,
    /// The bans of the small steps after this version were sent ahead, as far as `ack.ahead` says.
    pub ahead_from: Option<Version>,
}

impl Member {
    pub fn is_connected(&self) -> bool {
        self.connection.is_some()
    }

    pub fn enforces(&self, version: &Version, with_policy: bool) -> bool {
        self.ack.version.as_ref().is_some_and(|acked| acked.includes(version))
            && (!with_policy || self.ack.policy_error.is_empty())
    }

    /// Whether it enforces the bans of the one step that led to a version.
    pub fn has_step_ahead(&self, version: &Version) -> bool {
        self.ahead_from.as_ref().zip(self.ack.ahead.as_ref()).is_some_and(|(from, through)| {
            from.has_epoch_of(version)
                && through.has_epoch_of(version)
                && (from.sequence + 1..=through.sequence).contains(&version.sequence)
        })
    }

    fn why_behind(&self) -> String {
        let silent = now_ms().saturating_sub(self.last_seen_ms) / 1000;
        match &self.trouble {
            Some(trouble) => trouble.clone(),
            None if !self.is_connected() => format!("not connected, last seen {silent}s ago"),
            None if !self.ack.policy_error.is_empty() => self.ack.policy_error.clone(),
            None => format!("no acknowledgement yet, last heard {silent}s ago"),
        }
    }
}

#[derive(Default)]
pub struct Roster {
    members: Mutex<BTreeMap<Key, Member>>,
    connections: AtomicU64,
    /// The newest version that a sidecar held while it was ahead of this control plane.
    reported: Mutex<Option<Version>>,
    /// Connected sidecars by service, counted at most once a second.
    head_count: Mutex<Option<(Instant, BTreeMap<String, u32>)>>,
    changed: Notify,
    /// A sidecar has come, left, or turned out to be ahead.
    pub needs_attention: Notify,
}

/// One stream's place on the roster. Dropping it marks the sidecar as not connected.
pub struct Registration<'a> {
    roster: &'a Roster,
    key: Key,
    connection: u64,
}

impl Roster {
    pub fn register(&self, hello: &Hello, service: &str) -> Result<Registration<'_>, Status> {
        let mut members = self.members.lock();
        let namesakes = (hello.name.clone(), 0)..=(hello.name.clone(), u64::MAX);
        members.extract_if(namesakes, |_, member| !member.is_connected()).for_each(drop);
        if members.len() >= MAX_SIDECARS {
            return Err(Status::resource_exhausted(format!(
                "the roster is full, at {MAX_SIDECARS} sidecars"
            )));
        }
        let key = (hello.name.clone(), hello.instance);
        let connection = self.connections.fetch_add(1, Relaxed);
        // Nothing counts as acknowledged until it is compared with this store.
        let member = Member {
            service: service.to_owned(),
            connection: Some(connection),
            last_seen_ms: now_ms(),
            ..Member::default()
        };
        members.insert(key.clone(), member);
        self.head_count.lock().take();
        self.needs_attention.notify_one();
        Ok(Registration { roster: self, key, connection })
    }

    /// Adds the stored sidecars that are not connected, as if they were seen just now.
    pub fn restore(&self, notes: &Notes) {
        let mut members = self.members.lock();
        members.retain(|_, member| member.is_connected());
        for (name, service) in notes.all(Topic::Roster) {
            if members.range((name.to_owned(), 0)..=(name.to_owned(), u64::MAX)).next().is_none() {
                members.insert(
                    (name.to_owned(), 0),
                    Member {
                        service: service.to_owned(),
                        last_seen_ms: now_ms(),
                        ..Member::default()
                    },
                );
            }
        }
    }

    /// The names that the stored roster lacks, with their service, and those that it should drop.
    pub fn changes_to(&self, notes: &Notes) -> Vec<(String, Option<String>)> {
        let mut members = self.members.lock();
        let now = now_ms();
        members
            .retain(|_, member| member.is_connected() || member.last_seen_ms + REMEMBERED_MS > now);
        let mut unstored: BTreeMap<&str, &str> = members
            .iter()
            .map(|((name, _), member)| (name.as_str(), member.service.as_str()))
            .collect();
        let mut changes = Vec::new();
        for (name, stored) in notes.all(Topic::Roster) {
            let service = unstored.remove(name);
            if service != Some(stored) {
                changes.push((name.to_owned(), service.map(str::to_owned)));
            }
        }
        changes.extend(
            unstored.into_iter().map(|(name, service)| (name.to_owned(), Some(service.to_owned()))),
        );
        changes
    }

    pub fn members(&self) -> Vec<(String, Member)> {
        self.members
            .lock()
            .iter()
            .map(|((name, _), member)| (name.clone(), member.clone()))
            .collect()
    }

    pub fn connected(&self, service: &str) -> u32 {
        let fresh = self
            .head_count
            .lock()
            .as_ref()
            .filter(|(at, _)| at.elapsed().as_secs() < 1)
            .map(|(_, counts)| counts.get(service).copied());
        let count = fresh.unwrap_or_else(|| {
            let mut counts = BTreeMap::new();
            for member in self.members.lock().values().filter(|member| member.is_connected()) {
                *counts.entry(member.service.clone()).or_default() += 1;
            }
            self.head_count.lock().insert((Instant::now(), counts)).1.get(service).copied()
        });
        count.unwrap_or(0)
    }

    pub fn report_ahead(&self, version: &Version) {
        let mut reported = self.reported.lock();
        if !reported.as_ref().is_some_and(|reported| reported.includes(version)) {
            *reported = Some(version.clone());
            self.needs_attention.notify_one();
        }
    }

    pub fn newest_reported(&self) -> Option<Version> {
        self.reported.lock().clone()
    }

    /// Waits until every sidecar passes a test, or the time is up.
    pub async fn await_all(
        &self,
        enforces: impl Fn(&Member) -> bool,
        started: Instant,
        timeout: Duration,
    ) -> Enforcement {
        let everyone = async {
            loop {
                let changed = self.changed.notified();
                if self.members.lock().values().all(&enforces) {
                    return;
                }
                changed.await;
            }
        };
        let _ = tokio::time::timeout(timeout, everyone).await;
        let members = self.members.lock();
        let lagging = members.iter().filter(|(_, member)| !enforces(member));
        let lagging: Vec<_> = lagging
            .map(|((name, _), member)| Laggard { name: name.clone(), reason: member.why_behind() })
            .collect();
        Enforcement {
            waited: true,
            enforced: (members.len() - lagging.len()) as u32,
            lagging,
            elapsed_ms: started.elapsed().as_secs_f64() * 1000.0,
            unsaved: members
                .iter()
                .filter(|(_, member)| member.ack.unsaved)
                .map(|((name, _), _)| name.clone())
                .collect(),
            version: None,
        }
    }
}

impl Registration<'_> {
    /// Does nothing once a newer stream of the same process has taken its place.
    pub fn update(&self, change: impl FnOnce(&mut Member)) {
        let mut members = self.roster.members.lock();
        members
            .get_mut(&self.key)
            .filter(|member| member.connection == Some(self.connection))
            .map(change);
    }

    pub fn acknowledged(&self, ack: Ack) {
        self.update(|member| {
            member.ack = ack;
            member.last_seen_ms = now_ms();
        });
        self.roster.changed.notify_waiters();
    }

    pub fn acknowledged_sessions(&self, sequence: u64) {
        self.update(|member| member.sessions = Some(sequence));
        self.roster.changed.notify_waiters();
    }

    pub fn goodbye(&self) {
        self.roster.members.lock().remove(&self.key);
        self.roster.needs_attention.notify_one();
        self.roster.changed.notify_waiters();
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.update(|member| {
            member.connection = None;
            member.sessions = None;
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_of_the_clock_drops_no_sidecar_that_is_connected() {
        let roster = Roster::default();
        let registration = roster.register(&Hello::default(), "shop").unwrap();
        registration.update(|member| member.last_seen_ms -= 2 * REMEMBERED_MS);
        assert_eq!(roster.changes_to(&Notes::default()).len(), 1);
        drop(registration);
        assert_eq!(roster.changes_to(&Notes::default()), []);
    }
}
