//! Counts the refusals that sidecars report, and bans a client that keeps breaking a limit.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Instant,
};

use lru::LruCache;
use parking_lot::Mutex;
use sidegate_proto::Offence;
use sidegate_shared::{
    pardon::Pardoned,
    policy::{AutoBan, Limit},
    table::Table,
    target::Target,
    time::{Expiry, now_ms},
};
use tokio::sync::Notify;

use crate::{
    Plane,
    ledger::{List, Record, Source},
    metrics::Bound,
};

const MAX_OFFENDERS: usize = 100_000;
/// A window is kept in this many slices, so a count can miss the oldest sixteenth of it.
const SLICES: u32 = 16;

/// Refusals by the start of their slice, oldest first.
type Window = VecDeque<(Instant, u32)>;

pub struct Offences {
    /// By limit, its rate, and client. Refusals under one rate do not count under the next.
    windows: Mutex<LruCache<(String, u64, Target), Window>>,
    /// Bans to store, with their expiry and reason.
    due: Mutex<BTreeMap<Target, (Expiry, String)>>,
    wake: Notify,
}

impl Default for Offences {
    fn default() -> Self {
        Self {
            windows: Mutex::new(LruCache::unbounded()),
            due: Mutex::default(),
            wake: Notify::new(),
        }
    }
}

impl Offences {
    pub fn pardon(&self, clients: &Pardoned) {
        for (&(.., client), window) in self.windows.lock().iter_mut() {
            if clients.has_client(client) {
                window.clear();
            }
        }
        self.due.lock().retain(|&client, _| !clients.has_client(client));
    }

    pub fn count(&self, plane: &Plane, service: &str, offences: &[Offence]) {
        let (view, now) = (plane.engine.view(), Instant::now());
        let Some(limits) = view.config.services.get(service).map(|service| &service.limits) else {
            return;
        };
        for offence in offences {
            let limit = limits.iter().find(|limit| limit.name == offence.limit && !limit.dry_run);
            let (Some(&Limit { ban: Some(rule), rate, .. }), Ok(target)) =
                (limit, offence.target.parse::<Target>())
            else {
                continue;
            };
            // A sidecar can get one client banned, never a network or a proxy.
            if target != Target::client(target.first()) || view.config.hazard(target).is_some() {
                continue;
            }
            let reason = format!("limit {} of service {service}", offence.limit);
            let mut windows = self.windows.lock();
            if slide(
                windows
                    .get_or_insert_mut((reason.clone(), rate.interval_nanos, target), Window::new),
                &rule,
                offence.count,
                now,
            ) {
                let mut due = self.due.lock();
                if due.len() < MAX_OFFENDERS {
                    due.insert(target, (Expiry::after(rule.duration.0), reason));
                }
                self.wake.notify_one();
            }
            if windows.len() > MAX_OFFENDERS {
                windows.pop_lru();
                plane.metrics.bound_reached(Bound::Offenders);
            }
        }
    }
}

/// Adds refusals to a window, and empties it if they are enough for a ban.
fn slide(window: &mut Window, rule: &AutoBan, count: u32, now: Instant) -> bool {
    window.retain(|&(start, _)| now - start < rule.within.0);
    match window.back_mut() {
        Some((start, sum)) if now - *start < rule.within.0 / SLICES => {
            *sum = sum.saturating_add(count)
        }
        _ => window.push_back((now, count)),
    }
    let enough =
        window.iter().map(|&(_, sum)| u64::from(sum)).sum::<u64>() >= rule.after.get().into();
    if enough {
        window.clear();
    }
    enough
}

/// Stores the bans that are due, as many at a time as have gathered.
pub async fn impose(plane: Arc<Plane>) {
    loop {
        plane.offences.wake.notified().await;
        let mut turn = plane.engine.turn().await;
        let due = std::mem::take(&mut *plane.offences.due.lock());
        let Ok((view, _)) = plane.engine.active() else { continue };
        let (standing, now) =
            (view.lists.get(&Source::Auto).cloned().unwrap_or_default(), now_ms());
        let limit = view.config.blacklist.max_auto_bans;
        let room = limit.saturating_sub(standing.live_count(now));
        let fresh: Vec<_> =
            due.into_iter().filter(|&(target, _)| standing.live(target, now).is_none()).collect();
        let full = fresh.len() > room;
        plane.problems.set("auto bans", full.then(|| format!("there are {limit} automatic bans, and no room for more: raise blacklist.max_auto_bans")));
        if full {
            plane.metrics.bound_reached(Bound::AutoBans);
        }
        let records = fresh.into_iter().take(room).map(|(target, (expires, reason))| {
            (
                target,
                Arc::new(Record {
                    expires,
                    reason,
                    author: "sidegate".to_owned(),
                    ..Record::plain(turn.stamp)
                }),
            )
        });
        let list = List { cleared: 0, entries: Table::from_sorted(records).into() };
        if !list.entries.is_empty() {
            plane.metrics.auto_bans.inc_by(list.entries.len() as u64);
            turn.change.lists.insert(Source::Auto, list);
            turn.observe().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use sidegate_shared::policy::Period;

    use super::*;

    #[test]
    fn only_refusals_within_the_period_add_up() {
        let minute = Period(Duration::from_secs(60));
        let rule = AutoBan { after: 3.try_into().unwrap(), within: minute, duration: minute };
        let (start, mut window) = (Instant::now(), Window::new());
        let banned = [0, 40, 80, 120, 130]
            .map(|second| slide(&mut window, &rule, 1, start + Duration::from_secs(second)));
        assert_eq!(banned, [false, false, false, false, true]);
    }
}
