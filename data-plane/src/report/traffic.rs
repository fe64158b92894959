//! A worker's count of visits by client and by path, from one report to the next.
//!
//! The tables are small, so that they stay in the cache. Once one is full, newcomers are not counted and
//! the report says so. A busy client is among the first to come, so it is the quiet ones that are missed.

use std::net::IpAddr;

use foldhash::HashMap;
use sidegate_proto::{TrafficCount, TrafficReport};
use sidegate_shared::target::Target;

const MAX_CLIENTS: usize = 1792;
const MAX_OTHERS_BYTES: usize = 512 << 10;
const MAX_PATHS: usize = 448;
const MAX_PATH_BYTES: usize = 200;

#[derive(Default)]
pub struct Tally {
    clients: HashMap<IpAddr, (u32, u32)>,
    paths: HashMap<Box<[u8]>, (u32, u32)>,
    /// The clients that were not counted, since any of them may just have joined a watched set.
    others: Vec<u8>,
    totals: TrafficReport,
}

impl Tally {
    /// A request that was refused before it was read has no path.
    pub fn count(&mut self, client: IpAddr, path: Option<&[u8]>, is_refusal: bool) {
        let first = (1, u32::from(is_refusal));
        let add = |count: &mut (u32, u32)| *count = (count.0 + first.0, count.1 + first.1);
        self.totals.visits += 1;
        self.totals.refusals += u64::from(is_refusal);
        let has_room = self.clients.len() < MAX_CLIENTS;
        match self.clients.get_mut(&client) {
            Some(count) => add(count),
            None if has_room => self.clients.extend([(client, first)]),
            None => {
                self.totals.clients_missing = true;
                if self.others.len() < MAX_OTHERS_BYTES {
                    Target::from(client).pack(&mut self.others);
                }
            }
        }
        let Some(path) = path else { return };
        // What follows a semicolon may be a session id.
        let path = &path[..memchr::memchr(b';', path).unwrap_or(path.len()).min(MAX_PATH_BYTES)];
        let has_room = self.paths.len() < MAX_PATHS;
        match self.paths.get_mut(path) {
            Some(count) => add(count),
            None if has_room => self.paths.extend([(path.into(), first)]),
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
            other_clients: std::mem::take(&mut self.others),
            ..std::mem::take(&mut self.totals)
        })
    }
}
