//! One pass over a set with `SSCAN`, and the budget that keeps scans to a tenth of Redis's time.

use std::{
    collections::HashMap,
    net::Ipv4Addr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use sidegate_lists::MAX_ENTRIES;
use sidegate_shared::{
    table::{Table, TargetSet},
    target::Target,
};
use tokio::task::JoinHandle;

use crate::{ledger::List, redis::link::Link};

/// A millisecond or two of Redis's time for each call.
const PAGE: usize = 4000;
const SAMPLES: usize = 5;
const SPELLINGS: usize = 10_000;

/// One set's share of the tenth: half is split evenly among the sets and half by what their scans cost,
/// so a large busy set never keeps a small one waiting.
pub struct Budget {
    /// What each set's last scan cost.
    costs: Arc<Mutex<Vec<Duration>>>,
    index: usize,
    paid_off: Instant,
}

impl Budget {
    pub fn split(sets: usize) -> impl Iterator<Item = Self> {
        let costs = Arc::new(Mutex::new(vec![Duration::from_millis(1); sets]));
        (0..sets).map(move |index| Self { costs: costs.clone(), index, paid_off: Instant::now() })
    }

    /// The time that it takes to earn `work`.
    pub fn price(&self, work: Duration) -> Duration {
        let costs = self.costs.lock();
        let share =
            0.5 / costs.len() as f64 + 0.5 * costs[self.index].div_duration_f64(costs.iter().sum());
        work.mul_f64(10.0 / share)
    }

    fn charge(&mut self, work: Duration) {
        self.paid_off = self.paid_off.max(Instant::now()) + self.price(work);
    }

    pub fn last_cost(&self) -> Duration {
        self.costs.lock()[self.index]
    }

    /// Whether a scan may start, with up to `credit` of earlier scanning not yet paid off.
    pub fn allows(&self, credit: Duration) -> bool {
        self.paid_off <= Instant::now() + self.price(credit)
    }
}

/// Members that are not written the plain way.
#[derive(Default)]
pub struct Oddities {
    pub unreadable: usize,
    pub samples: Vec<String>,
    /// A JSON serializer puts every member in quotes, so these are kept compactly.
    in_quotes: Table<()>,
    others: HashMap<Target, Vec<String>>,
}

impl Oddities {
    /// How the set spells a target.
    pub fn spellings(&self, target: Target) -> Vec<String> {
        let mut spellings = self.others.get(&target).cloned().unwrap_or_default();
        spellings.extend(self.in_quotes.get(target).map(|()| format!("\"{target}\"")));
        spellings.insert(0, target.to_string());
        spellings
    }
}

type Page = (u64, Vec<Vec<u8>>);

pub struct Scan {
    link: Arc<Link>,
    key: String,
    /// Fetched while the page before it is read.
    next: JoinHandle<Result<(Page, Duration)>>,
    seen: TargetSet,
    in_quotes: TargetSet,
    oddities: Oddities,
    /// Members that were not known, until the watcher takes them.
    pub additions: TargetSet,
    pub added: bool,
    pub started_ms: u64,
    cost: Duration,
}

impl Scan {
    pub fn start(link: Arc<Link>, key: String, started_ms: u64) -> Self {
        Self {
            next: fetch(link.clone(), &key, 0),
            link,
            key,
            seen: TargetSet::default(),
            in_quotes: TargetSet::default(),
            oddities: Oddities::default(),
            additions: TargetSet::default(),
            added: false,
            started_ms,
            cost: Duration::ZERO,
        }
    }

    /// Reads one page, and says whether it was the last.
    pub async fn step(&mut self, known: &List, budget: &mut Budget) -> Result<bool> {
        let ((cursor, members), cost) = (&mut self.next).await??;
        budget.charge(cost);
        self.cost += cost;
        if cursor != 0 {
            self.next = fetch(self.link.clone(), &self.key, cursor);
            tokio::task::yield_now().await;
        } else {
            budget.costs.lock()[budget.index] = self.cost.max(Duration::from_micros(1));
        }
        for member in members {
            let Some(target) = self.read(&member) else { continue };
            self.seen.insert(target);
            if known.live(target, 0).is_none() {
                self.additions.insert(target);
                self.added = true;
            }
        }
        ensure!(
            self.seen.inserted() <= MAX_ENTRIES,
            "it has more than {MAX_ENTRIES} members, which is the limit"
        );
        Ok(cursor == 0)
    }

    fn read(&mut self, member: &[u8]) -> Option<Target> {
        let text = String::from_utf8_lossy(member);
        if let Ok(address) = text.parse::<Ipv4Addr>() {
            return Some(Target::V4(address.into(), address.into()));
        }
        let Ok(target) = text.parse::<Target>() else {
            self.oddities.unreadable += 1;
            if self.oddities.samples.len() < SAMPLES {
                self.oddities.samples.push(text.chars().take(60).collect());
            }
            return None;
        };
        let plain = target.to_string();
        if text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) == Some(&plain) {
            self.in_quotes.insert(target);
        } else if text != plain && text.len() < 200 && self.oddities.others.len() < SPELLINGS {
            self.oddities.others.entry(target).or_default().push(text.into_owned());
        }
        Some(target)
    }

    pub fn finish(self) -> (Table<()>, Oddities) {
        (
            self.seen.into_table(),
            Oddities { in_quotes: self.in_quotes.into_table(), ..self.oddities },
        )
    }
}

fn fetch(link: Arc<Link>, key: &str, cursor: u64) -> JoinHandle<Result<(Page, Duration)>> {
    let mut command = redis::cmd("SSCAN");
    command.arg(key).arg(cursor).arg("COUNT").arg(PAGE);
    tokio::spawn(async move {
        let asked = Instant::now();
        Ok((link.query(&command).await?, asked.elapsed()))
    })
}
