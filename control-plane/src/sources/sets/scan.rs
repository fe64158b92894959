//! One pass over a set with `SSCAN`.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use sidegate_lists::MAX_ENTRIES;
use sidegate_shared::{
    table::{Table, TargetSet},
    target::Target,
};
use tokio::task::JoinHandle;

use super::{
    budget::{Budget, Work},
    spellings::{MemberReader, Spellings},
};
use crate::{ledger::List, redis::link::Link};

/// A millisecond or two of Redis's time for each call.
pub const PAGE: usize = 4000;

type Page = (u64, Vec<Vec<u8>>);

pub struct Scan {
    link: Arc<Link>,
    key: String,
    /// Fetched while the page before it is read.
    next: JoinHandle<Result<(Page, Duration)>>,
    seen: TargetSet,
    reader: MemberReader,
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
            reader: MemberReader::default(),
            additions: TargetSet::default(),
            added: false,
            started_ms,
            cost: Duration::ZERO,
        }
    }

    /// Reads one page, and says whether it was the last.
    pub async fn step(&mut self, known: &List, budget: &mut Budget) -> Result<bool> {
        let ((cursor, members), cost) = (&mut self.next).await??;
        budget.charge(Work::Scan, cost);
        self.cost += cost;
        if cursor != 0 {
            self.next = fetch(self.link.clone(), &self.key, cursor);
            tokio::task::yield_now().await;
        } else {
            budget.set_scan_cost(self.cost);
        }
        for member in members {
            let Some(target) = self.reader.read(&member) else { continue };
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

    /// For a member that was found in another way. It may have come after its page was read, and must not count as missing.
    pub fn count_as_seen(&mut self, target: Target) {
        self.seen.insert(target);
    }

    pub fn finish(self) -> (Table<()>, Spellings) {
        (self.seen.into_table(), self.reader.finish())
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
