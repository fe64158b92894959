//! A worker's count of visits by client and by path, from one report to the next.
//!
//! The tables are small, so that they stay in the cache. Once one is full, newcomers are left out and
//! the report says so. A busy client is among the first to come, so it is the quiet ones that are missed.

use std::net::IpAddr;

use foldhash::HashMap;
use sidegate_proto::{TrafficCount, TrafficReport};

const MAX_CLIENTS: usize = 1792;
const MAX_PATHS: usize = 448;
const MAX_PATH_BYTES: usize = 200;

#[derive(Default)]
pub struct Tally {
    clients: HashMap<IpAddr, (u32, u32)>,
    paths: HashMap<Box<[u8]>, (u32, u32)>,
    totals: TrafficReport,
}

impl Tally {
    /// A request that the gate refuses after it was counted is counted again, with no visit.
    pub fn count(&mut self, client: IpAddr, path: &str, visit: bool, refusal: bool) {
        // What follows a semicolon may be a session id.
        let path = &path.as_bytes()[..path.find(';').unwrap_or(path.len()).min(MAX_PATH_BYTES)];
        let (first, room) = (
            (visit.into(), refusal.into()),
            (self.clients.len() < MAX_CLIENTS, self.paths.len() < MAX_PATHS),
        );
        let add = |count: &mut (u32, u32)| *count = (count.0 + first.0, count.1 + first.1);
        self.totals.visits += u64::from(visit);
        self.totals.refusals += u64::from(refusal);
        match self.clients.get_mut(&client) {
            Some(count) => add(count),
            None if room.0 => self.clients.extend([(client, first)]),
            None => self.totals.clients_missing = true,
        }
        match self.paths.get_mut(path) {
            Some(count) => add(count),
            None if room.1 => self.paths.extend([(path.into(), first)]),
            None => self.totals.paths_missing = true,
        }
    }

    pub fn take(&mut self) -> Option<TrafficReport> {
        let count = |key, (visits, refusals): (u32, u32)| TrafficCount {
            key,
            visits: visits.into(),
            refusals: refusals.into(),
        };
        let octets = |client| match client {
            IpAddr::V4(v4) => v4.octets().to_vec(),
            IpAddr::V6(v6) => v6.octets().to_vec(),
        };
        (!self.clients.is_empty()).then(|| TrafficReport {
            clients: self
                .clients
                .drain()
                .map(|(client, tally)| count(octets(client), tally))
                .collect(),
            paths: self.paths.drain().map(|(path, tally)| count(path.into(), tally)).collect(),
            ..std::mem::take(&mut self.totals)
        })
    }
}
