//! Counts the refusals that sidecars report, and bans a client that keeps breaking a limit.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Instant,
};

use lru::LruCache;

use sidegate_proto::Offence;
use sidegate_shared::{
    pardon::Pardoned,
    policy::{AutoBan, Limit},
    table::Table,
    target::Target,
    time::{Expiry, now_ms},
};

use crate::{
    config::Config,
    engine::{FEW, View},
    ledger::{List, Record, Source, Stamp},
    metrics::{Bound, Metrics},
};

const MAX_OFFENDERS: usize = 100_000;
/// A window is kept in this many slices, so a count can miss the oldest sixteenth of it.
const SLICES: u32 = 16;

/// Refusals by the start of their slice, oldest first.
type Window = VecDeque<(Instant, u32)>;

pub struct Offences {
    /// By limit, its rate, and client. Refusals under one rate do not count under the next.
    windows: LruCache<(String, u64, Target), Window>,
    /// Bans to store, with their expiry and reason.
    due: BTreeMap<Target, (Expiry, String)>,
}

impl Default for Offences {
    fn default() -> Self {
        Self { windows: LruCache::unbounded(), due: BTreeMap::new() }
    }
}

impl Offences {
    pub fn pardon(&mut self, clients: &Pardoned) {
        for (&(.., client), window) in self.windows.iter_mut() {
            if clients.has_client(client) {
                window.clear();
            }
        }
        self.due.retain(|&client, _| !clients.has_client(client));
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn count(
        &mut self,
        config: &Config,
        service: &str,
        offences: &[Offence],
        metrics: &Metrics,
    ) {
        let now = Instant::now();
        let Some(limits) = config.services.get(service).map(|service| &service.limits) else {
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
            if target != Target::client(target.first()) || config.hazard(target).is_some() {
                continue;
            }
            let reason = format!("limit {} of service {service}", offence.limit);
            let key = (reason.clone(), rate.interval_nanos, target);
            let window = self.windows.get_or_insert_mut(key, Window::new);
            if slide(window, &rule, offence.count, now) && self.due.len() < MAX_OFFENDERS {
                self.due.insert(target, (Expiry::after(rule.duration.0), reason));
            }
            if self.windows.len() > MAX_OFFENDERS {
                self.windows.pop_lru();
                metrics.bound_reached(Bound::Offenders);
            }
        }
    }

    /// As many of the bans that are due as one short turn takes. Those past `max_auto_bans` are dropped.
    pub fn take_due(&mut self, view: &View, stamp: Stamp, metrics: &Metrics) -> List {
        let standing = view.list(&Source::Auto);
        let now = now_ms();
        let room = view.config.blacklist.max_auto_bans.saturating_sub(standing.live_count(now));
        let due = std::iter::from_fn(|| self.due.pop_first()).take(FEW);
        let fresh: Vec<_> =
            due.filter(|&(target, _)| standing.live(target, now).is_none()).collect();
        if fresh.len() > room {
            metrics.bound_reached(Bound::AutoBans);
        }
        let records = fresh.into_iter().take(room).map(|(target, (expires, reason))| {
            let author = "sidegate".to_owned();
            (target, Arc::new(Record { expires, reason, author, ..Record::plain(stamp) }))
        });
        let list = List { cleared: 0, entries: Table::from_sorted(records).into() };
        metrics.auto_bans.inc_by(list.entries.len() as u64);
        list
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use sidegate_shared::policy::Period;

    use super::*;

    #[test]
    fn only_refusals_within_the_period_add_up() {
        let minute = Period(Duration::from_secs(60));
        let rule = AutoBan { after: 3.try_into().unwrap(), within: minute, duration: minute };
        let start = Instant::now();
        let mut window = Window::new();
        let banned = [0, 40, 80, 120, 130]
            .map(|second| slide(&mut window, &rule, 1, start + Duration::from_secs(second)));
        assert_eq!(banned, [false, false, false, false, true]);
    }
}
