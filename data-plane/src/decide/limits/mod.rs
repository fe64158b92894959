//! Rate limits. The buckets live here, outside the snapshot, so counts survive every swap.

mod table;
mod usage;

use std::{
    hash::{BuildHasher, Hash, Hasher, RandomState},
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use http::StatusCode;
use prometheus_client::metrics::counter::Counter;
use sidegate_proto::Debts;
use sidegate_shared::{
    pardon::{Pardoned, bucket_key},
    path::Ambiguous,
    policy::{self, Effect, KeyPart, Match, Scope},
    target::Target,
};
use siphasher::sip::SipHasher13;
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

pub use self::usage::Unreported;
use self::{
    table::{Buckets, Taken, Terms},
    usage::REPORT_EVERY,
};
use super::{Facts, refusal::Page};
use crate::report::metrics::{Bound, Metrics};

/// A limit, made ready for requests.
pub struct Limit {
    settings: policy::Limit,
    requests: Match,
    pub name: Arc<str>,
    pub page: Page,
    /// The same on every sidecar of the service, and unknown to clients, who could otherwise aim at one slot.
    hasher: SipHasher13,
    exceeded: Counter,
}

impl Limit {
    pub fn new(limit: &policy::Limit, service: &str, store: &str, metrics: &Metrics) -> Self {
        Self {
            name: limit.name.as_str().into(),
            page: Page::configured(&limit.refusal, StatusCode::TOO_MANY_REQUESTS),
            hasher: SipHasher13::new_with_keys(
                xxh3_64(store.as_bytes()),
                // A bucket's debt is time at one rate, so another rate needs other buckets.
                xxh3_64(
                    format!("{service} {} {}", limit.name, limit.rate.interval_nanos).as_bytes(),
                ),
            ),
            exceeded: metrics.limit_exceeded(&limit.name),
            requests: limit.requests(),
            settings: limit.clone(),
        }
    }

    fn key(&self, facts: &Facts<'_>, user: Option<&str>) -> u64 {
        let mut hasher = self.hasher;
        let mut owner = None;
        for part in &self.settings.key {
            match part {
                KeyPart::Path => {
                    for byte in facts.path.as_bytes() {
                        hasher.write_u8(byte.to_ascii_lowercase());
                    }
                    hasher.write_usize(facts.path.as_bytes().len());
                }
                KeyPart::Header(name)
                    if let Some(value) =
                        facts.head.find(name.as_str()).filter(|value| !value.is_empty()) =>
                {
                    (value, 0u8).hash(&mut hasher);
                }
                KeyPart::User if let Some(user) = user => (user, 1u8).hash(&mut hasher),
                KeyPart::Ip | KeyPart::User | KeyPart::Header(_) => {
                    match *owner.insert(Target::client(facts.origin.client)) {
                        Target::V4(address, _) => (address, 4u8).hash(&mut hasher),
                        Target::V6(network, _) => (network, 6u8).hash(&mut hasher),
                    }
                }
            }
        }
        owner.map_or(hasher.finish(), |client| bucket_key(hasher.finish(), client))
    }
}

pub enum Outcome<'a> {
    Within,
    WouldExceed(&'a Limit),
    Exceeded(&'a Limit, Duration),
}

pub struct Limiter {
    buckets: Buckets,
    origin: Instant,
    keys: RandomState,
    /// 0 while the control plane keeps the fleet's count; otherwise the number of sidecars that split a fleet-wide limit.
    split_among: AtomicU32,
    pub unreported: Unreported,
    metrics: Arc<Metrics>,
}

impl Limiter {
    pub fn new(keys: usize, metrics: Arc<Metrics>) -> Self {
        Self {
            metrics,
            buckets: Buckets::new(keys),
            origin: Instant::now(),
            keys: RandomState::new(),
            split_among: AtomicU32::new(1),
            unreported: Unreported::default(),
        }
    }

    fn nanos(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.origin).as_nanos() as u64
    }

    /// Counts a request against every limit that applies, or against none if one refuses it.
    pub fn admit<'a>(
        &self,
        limits: &'a [Limit],
        facts: &Facts<'_>,
        user: Option<&str>,
    ) -> Result<Outcome<'a>, Ambiguous> {
        let mut applying = SmallVec::<(&Limit, u64, u64), 4>::new();
        let mut outcome = Outcome::Within;
        for limit in limits {
            match facts.select(|request| limit.requests.holds(request, Effect::Closes)) {
                Ok(true) => applying.push((limit, limit.key(facts, user), 0)),
                Ok(false) => {}
                Err(_) if limit.settings.dry_run => outcome = Outcome::WouldExceed(limit),
                Err(ambiguous) => return Err(ambiguous),
            }
        }
        let now = self.nanos(facts.time.instant);
        let split_among = self.split_among.load(Relaxed);
        for (limit, key, charged) in &mut applying {
            let interval = limit.settings.rate.interval_nanos;
            let cost = interval.saturating_mul(if limit.settings.scope == Scope::Fleet {
                split_among.max(1).into()
            } else {
                1
            });
            let terms = Terms {
                cost,
                credit: interval.saturating_mul(limit.settings.burst().into()).max(cost),
            };
            match self.buckets.take(*key, terms, now) {
                Taken::NotFor { nanos } => {
                    limit.exceeded.inc();
                    if !limit.settings.dry_run {
                        outcome = Outcome::Exceeded(limit, Duration::from_nanos(nanos));
                        break;
                    }
                    outcome = Outcome::WouldExceed(limit);
                }
                Taken::ByEvicting => {
                    self.metrics.bound_reached(Bound::LimitKeys);
                    *charged = cost;
                }
                Taken::Yes => *charged = cost,
            }
        }

        let mut room = true;
        for &(limit, key, charged) in applying.iter().filter(|&&(.., charged)| charged > 0) {
            if let Outcome::Exceeded(..) = outcome {
                self.buckets.adjust(key, |paid_off_at| paid_off_at.saturating_sub(charged));
            } else if limit.settings.scope == Scope::Fleet && split_among == 0 {
                room &= self.unreported.spend(key, charged);
            }
        }
        if let Outcome::Exceeded(limit, _) = outcome
            && limit.settings.ban.is_some()
            && !facts.origin.is_probably_a_proxy
            && split_among == 0
        {
            room &= self.unreported.offend(&limit.name, Target::client(facts.origin.client));
        }
        if !room {
            self.metrics.bound_reached(Bound::UsageReport);
        }
        Ok(outcome)
    }

    /// The buckets that look-ups of sessions draw on: the client's, then the whole sidecar's.
    fn look_up_buckets(&self, client: IpAddr) -> [(u64, Terms); 2] {
        let terms = |per_second: u64, burst: u64| Terms {
            cost: 1_000_000_000 / per_second,
            credit: 1_000_000_000 / per_second * burst,
        };
        [
            (self.keys.hash_one(Target::client(client)), terms(50, 250)),
            (self.keys.hash_one(()), terms(1000, 2000)),
        ]
    }

    pub fn take_look_up(&self, client: IpAddr) -> bool {
        let now = self.nanos(Instant::now());
        self.look_up_buckets(client)
            .into_iter()
            .all(|(key, terms)| !matches!(self.buckets.take(key, terms, now), Taken::NotFor { .. }))
    }

    /// A look-up that finds a live session is free, since a stranger cannot cause one.
    pub fn return_look_up(&self, client: IpAddr) {
        for (key, terms) in self.look_up_buckets(client) {
            self.buckets.adjust(key, |paid_off_at| paid_off_at.saturating_sub(terms.cost));
        }
    }

    /// `None` while connected to the control plane.
    pub fn split_among(&self, sidecars: Option<u32>) {
        self.split_among.store(sidecars.map_or(0, |sidecars| sidecars.max(1)), Relaxed);
        self.unreported.take();
    }

    pub fn pardon(&self, clients: &Pardoned) {
        if !clients.is_empty() {
            self.buckets.clear(|key| clients.has_bucket(key));
            self.unreported.pardon(clients);
        }
    }

    /// Takes on what the whole fleet has admitted.
    pub fn settle(&self, debts: &Debts) {
        let now = self.nanos(Instant::now());
        for debt in &debts.debts {
            // The control plane counts from when the report came, which is later than the requests did.
            let fleet = (now + self.unreported.spent_on(debt.key)).saturating_add(debt.nanos);
            self.buckets.adjust(debt.key, |own| {
                own.max(fleet.saturating_sub(2 * REPORT_EVERY.as_nanos() as u64))
            });
        }
    }
}
