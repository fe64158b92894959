//! Asks Redis about the clients that are sending requests, since a scan takes seconds and a ban matters only for those.
//!
//! It finds single addresses, and only ever adds bans.

use std::{
    collections::{HashSet, VecDeque},
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use itertools::Itertools;
use sidegate_shared::{problems::Problem, table::Table, target::Target};

use super::Watcher;
use crate::{
    sources::sets::budget::Work,
    stats::seen::{Inbox, MAX_WAITING},
};

/// About a millisecond of Redis's time for each call.
const PAGE: usize = 2000;
/// The work that may be done before it is paid off.
const BUSIEST_CREDIT: Duration = Duration::from_millis(20);
const OTHERS_CREDIT: Duration = Duration::from_millis(100);
/// A set that is scanned in less is better off with just that.
const QUICK_SCAN: Duration = Duration::from_millis(3);
const RETRY: Duration = Duration::from_secs(5);

pub struct LookUps {
    inbox: Arc<Inbox>,
    waiting: VecDeque<IpAddr>,
    /// Those that were asked about since the change that was noticed at `change`.
    asked: HashSet<IpAddr>,
    change: u64,
    has_asked_busiest: bool,
    /// `None` once Redis is known to take the command.
    try_at: Option<Instant>,
    problem: Problem,
}

impl LookUps {
    pub fn new(inbox: Arc<Inbox>, problem: Problem) -> Self {
        Self {
            inbox,
            waiting: VecDeque::new(),
            asked: HashSet::new(),
            change: 0,
            has_asked_busiest: false,
            try_at: Some(Instant::now()),
            problem,
        }
    }

    /// Comes before a probe, which then notices any change that was made before these clients' requests.
    pub fn gather(&mut self) {
        let seen = std::mem::take(&mut *self.inbox.lock());
        // The newest come first, so that a backlog does not keep them waiting.
        for client in seen {
            self.waiting.push_front(client);
        }
        self.waiting.truncate(MAX_WAITING);
    }
}

fn is_refusal(error: &anyhow::Error) -> bool {
    let text = format!("{error:#}");
    text.contains("NOPERM") || text.contains(": ERR ")
}

impl Watcher {
    /// Bans the clients that the set has been given since its last scan began, and returns them.
    pub(super) async fn look_up_clients(&mut self) -> Table<()> {
        match self.find_clients().await {
            Ok(found) => {
                if self.look_ups.try_at.is_none() {
                    self.look_ups.problem.set(None);
                }
                self.add(&found).await;
                return found;
            }
            Err(error) if is_refusal(&error) => {
                self.look_ups.try_at = Some(Instant::now() + RETRY);
                self.look_ups.problem.set(Some(format!(
                    "new members of the set {:?} wait for a scan, since finding them sooner takes \
                     the permission +smismember and Redis 6.2 or later: {error:#}",
                    self.set.key
                )));
            }
            // The next probe meets the same fault, and reports it.
            Err(_) => {}
        }
        Table::default()
    }

    /// Leaves out of a few removals those that were added again behind the last scan.
    pub(super) async fn without_members(&mut self, removals: Table<()>) -> Table<()> {
        if removals.is_empty() || removals.len() > PAGE || self.look_ups.try_at.is_some() {
            return removals;
        }
        let spellings = self.findings.lock().spellings.clone();
        let spelled = |(target, _): (Target, _)| {
            let likely = (target.first() == target.last())
                .then(|| spellings.likely(target.first()).collect());
            likely
                .unwrap_or_else(|| spellings.of(target))
                .into_iter()
                .map(move |text| (target, text))
        };
        let members =
            self.members_among(removals.iter().flat_map(spelled).collect(), Work::Others).await;
        // The next scans find them missing again.
        let Ok(members) = members else { return Table::default() };
        Table::from_sorted(removals.iter().filter(|&(target, _)| members.get(target).is_none()))
    }

    async fn find_clients(&mut self) -> Result<Table<()>> {
        if self.look_ups.try_at.is_some_and(|time| time <= Instant::now()) {
            self.context
                .link
                .query::<()>(redis::cmd("SMISMEMBER").arg(&self.set.key).arg(""))
                .await?;
            self.look_ups.try_at = None;
        }
        let scan_is_sooner = self.budget.scan_cost() < QUICK_SCAN && self.wants_scan();
        let is_behind = self.stored.is_some() && self.removals.still_scans == 0;
        if self.look_ups.try_at.is_some() || !is_behind {
            self.look_ups.waiting = VecDeque::new();
            self.look_ups.asked = HashSet::new();
            return Ok(Table::default());
        }
        if scan_is_sooner {
            return Ok(Table::default());
        }
        if self.look_ups.change != self.removals.changed || self.look_ups.asked.len() > MAX_WAITING
        {
            self.look_ups.change = self.removals.changed;
            self.look_ups.asked.clear();
            self.look_ups.has_asked_busiest = false;
        }
        if !self.look_ups.has_asked_busiest && self.budget.allows(Work::Busiest, BUSIEST_CREDIT) {
            self.look_ups.has_asked_busiest = true;
            let mut clients = VecDeque::from(self.context.stats.traffic.recent_clients());
            let found = self.ask(&mut clients, Work::Busiest).await?;
            if !found.is_empty() {
                return Ok(found);
            }
            // They must leave credit for the clients that come next.
            if self.budget.allows(Work::Others, Duration::ZERO) {
                self.look_ups.waiting.append(&mut clients);
            }
        }
        while !self.look_ups.waiting.is_empty() && self.budget.allows(Work::Others, OTHERS_CREDIT) {
            let mut waiting = std::mem::take(&mut self.look_ups.waiting);
            let found = self.ask(&mut waiting, Work::Others).await;
            self.look_ups.waiting = waiting;
            // Whatever is found takes effect at once, and a new change starts with the busiest again.
            if !found.as_ref().is_ok_and(Table::is_empty) || self.subscription.was_written() {
                return found;
            }
        }
        Ok(Table::default())
    }

    /// Takes a page of clients from the front, and returns those that are members.
    async fn ask(&mut self, clients: &mut VecDeque<IpAddr>, work: Work) -> Result<Table<()>> {
        let known = self.known();
        let spellings = self.findings.lock().spellings.clone();
        let mut asked = Vec::new();
        while asked.len() < PAGE
            && let Some(client) = clients.pop_front()
        {
            let target = Target::from(client);
            if self.look_ups.asked.insert(client) && known.live(target, 0).is_none() {
                asked.extend(spellings.likely(client).map(|text| (target, text)));
            }
        }
        let page = asked.iter().map(|(target, _)| target.first()).dedup().collect_vec();
        self.members_among(asked, work).await.inspect_err(|_| {
            self.look_ups.asked.clear();
            clients.extend(page);
        })
    }

    async fn members_among(
        &mut self,
        asked: Vec<(Target, String)>,
        work: Work,
    ) -> Result<Table<()>> {
        if asked.is_empty() {
            return Ok(Table::default());
        }
        let mut command = redis::cmd("SMISMEMBER");
        command.arg(&self.set.key).arg(asked.iter().map(|(_, text)| text).collect_vec());
        let started = Instant::now();
        let answers: Vec<bool> = self.context.link.query(&command).await?;
        self.budget.charge(work, started.elapsed());
        Ok(asked
            .into_iter()
            .zip(answers)
            .filter(|&(_, is_member)| is_member)
            .map(|((target, _), _)| target)
            .collect())
    }
}
