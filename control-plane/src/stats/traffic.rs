//! Visits and refusals by client and by path, over the last minute, hour and day, in bounded memory.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, HashMap, VecDeque},
    hash::Hash,
    net::IpAddr,
};

use itertools::Itertools;
use parking_lot::Mutex;
use sidegate_proto as pb;
use sidegate_shared::time::now_ms;
use tonic::Status;

/// A name, the seconds in one slice, and the slices that are kept besides the one being filled.
const WINDOWS: [(&str, u64, u64); 3] = [("minute", 5, 12), ("hour", 300, 12), ("day", 3600, 24)];
/// For each slice. Past these, the quieter half is dropped.
const MAX_CLIENTS: usize = 14_000;
const MAX_PATHS: usize = 1700;
const CHART_SECONDS: u64 = 120;

/// Visits, and how many of them were refused.
type Tally = (u64, u64);

fn add(sum: &mut Tally, more: Tally) {
    *sum = (sum.0.saturating_add(more.0), sum.1.saturating_add(more.1));
}

struct Counts<K> {
    by_key: HashMap<K, Tally>,
    /// Some visits are missing, so the counts are lower bounds.
    estimated: bool,
}

impl<K> Default for Counts<K> {
    fn default() -> Self {
        Self { by_key: HashMap::new(), estimated: false }
    }
}

impl<K: Hash + Eq> Counts<K> {
    fn add<Q: Hash + Eq + ToOwned<Owned = K> + ?Sized>(
        &mut self,
        key: &Q,
        tally: Tally,
        limit: usize,
    ) where
        K: Borrow<Q>,
    {
        if let Some(sum) = self.by_key.get_mut(key) {
            return add(sum, tally);
        }
        if self.by_key.len() >= limit {
            let mut weights = self.by_key.values().map(|tally| tally.0).collect_vec();
            let median = *weights.select_nth_unstable(limit / 2).1;
            // Collected anew, since removals would make the table grow.
            self.by_key = self.by_key.drain().filter(|(_, tally)| tally.0 > median).collect();
            self.estimated = true;
        }
        self.by_key.insert(key.to_owned(), tally);
    }
}

#[derive(Default)]
struct Slice {
    number: u64,
    total: Tally,
    clients: Counts<IpAddr>,
    paths: Counts<String>,
}

#[derive(Default)]
struct ServiceTraffic {
    windows: [VecDeque<Slice>; 3],
    seconds: BTreeMap<u64, Tally>,
}

#[derive(Default)]
pub struct Traffic(Mutex<BTreeMap<String, ServiceTraffic>>);

pub(super) fn address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

impl Traffic {
    /// Returns whether a table was full.
    pub fn record(&self, service: &str, report: &pb::TrafficReport) -> bool {
        let mut services = self.0.lock();
        let second = now_ms() / 1000;
        let mut overflowed = false;
        let traffic = services.entry(service.to_owned()).or_default();
        add(traffic.seconds.entry(second).or_default(), (report.visits, report.refusals));
        traffic.seconds.retain(|&at, _| at + CHART_SECONDS + 1 >= second);
        for (slices, (_, length, kept)) in traffic.windows.iter_mut().zip(WINDOWS) {
            let number = second / length;
            slices.retain(|slice| (number.saturating_sub(kept)..=number).contains(&slice.number));
            if slices.back().is_none_or(|slice| slice.number != number) {
                slices.push_back(Slice { number, ..Slice::default() });
            }
            let Some(slice) = slices.back_mut() else { continue };
            add(&mut slice.total, (report.visits, report.refusals));
            for count in &report.clients {
                address(&count.key).inspect(|client| {
                    slice.clients.add(client, (count.visits, count.refusals), MAX_CLIENTS)
                });
            }
            for count in &report.paths {
                slice.paths.add(
                    &*String::from_utf8_lossy(&count.key[..count.key.len().min(256)]),
                    (count.visits, count.refusals),
                    MAX_PATHS,
                );
            }
            overflowed |= slice.clients.estimated || slice.paths.estimated;
            slice.clients.estimated |= report.clients_missing;
            slice.paths.estimated |= report.paths_missing;
        }
        overflowed
    }

    fn with_slices<T>(
        &self,
        service: &str,
        window: usize,
        work: impl FnOnce(Vec<&Slice>) -> T,
    ) -> T {
        let services = self.0.lock();
        let (_, length, kept) = WINDOWS[window];
        let chosen = services.iter().filter(|(name, _)| service.is_empty() || *name == service);
        work(
            chosen
                .flat_map(|(_, traffic)| &traffic.windows[window])
                .filter(|slice| slice.number + kept >= now_ms() / 1000 / length)
                .collect(),
        )
    }

    /// The clients of the last five to ten seconds, busiest first. One may come twice.
    pub fn recent_clients(&self) -> Vec<IpAddr> {
        let newest = now_ms() / 1000 / WINDOWS[0].1;
        let mut clients = self.with_slices("", 0, |slices| {
            let recent = slices.into_iter().filter(|slice| slice.number + 1 >= newest);
            let counts = recent.flat_map(|slice| &slice.clients.by_key);
            counts.map(|(&client, tally)| (tally.0, client)).collect_vec()
        });
        clients.sort_unstable_by_key(|&(visits, _)| std::cmp::Reverse(visits));
        clients.into_iter().map(|(_, client)| client).collect()
    }

    /// One client's counts in each window.
    pub fn of_client(&self, client: IpAddr) -> Vec<pb::Visits> {
        let in_window = |(window, (name, ..)): (usize, (&str, u64, u64))| {
            self.with_slices("", window, |slices| {
                let mut sum = (0, 0);
                slices
                    .iter()
                    .filter_map(|slice| slice.clients.by_key.get(&client))
                    .for_each(|&tally| add(&mut sum, tally));
                pb::Visits {
                    name: name.to_owned(),
                    visits: sum.0,
                    refusals: sum.1,
                    estimated: slices.iter().any(|slice| slice.clients.estimated),
                }
            })
        };
        WINDOWS.into_iter().enumerate().map(in_window).collect()
    }

    pub fn report(&self, request: &pb::TrafficRequest) -> Result<pb::TrafficResponse, Status> {
        let window = WINDOWS
            .iter()
            .position(|(name, ..)| request.window.is_empty() || *name == request.window);
        let window = window
            .ok_or_else(|| Status::invalid_argument("the window must be minute, hour or day"))?;
        let limit = if request.limit == 0 { 20 } else { request.limit.min(1000) as usize };
        let mut response = self.with_slices(&request.service, window, |slices| {
            let mut total = (0, 0);
            slices.iter().for_each(|slice| add(&mut total, slice.total));
            let clients = busiest(slices.iter().map(|slice| &slice.clients), limit);
            let paths = busiest(slices.iter().map(|slice| &slice.paths), limit);
            pb::TrafficResponse {
                visits: total.0,
                refusals: total.1,
                clients,
                paths,
                seconds: Vec::new(),
            }
        });
        let services = self.0.lock();
        let now = now_ms() / 1000;
        for second in now - CHART_SECONDS..now {
            let mut sum = (0, 0);
            let chosen = services
                .iter()
                .filter(|(name, _)| request.service.is_empty() || **name == request.service);
            chosen
                .filter_map(|(_, traffic)| traffic.seconds.get(&second))
                .for_each(|&tally| add(&mut sum, tally));
            response.seconds.push(pb::Second { visits: sum.0, refusals: sum.1 });
        }
        Ok(response)
    }
}

fn busiest<'a, K: Hash + Ord + ToString + 'a>(
    slices: impl Iterator<Item = &'a Counts<K>>,
    limit: usize,
) -> Vec<pb::Visits> {
    let mut sums = HashMap::<&K, Tally>::new();
    let mut estimated = false;
    for counts in slices {
        estimated |= counts.estimated;
        counts.by_key.iter().for_each(|(key, &tally)| add(sums.entry(key).or_default(), tally));
    }
    let top =
        sums.into_iter().k_smallest_by_key(limit, |&(key, tally)| (std::cmp::Reverse(tally), key));
    top.map(|(key, (visits, refusals))| pb::Visits {
        name: key.to_string(),
        visits,
        refusals,
        estimated,
    })
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_exact_while_they_fit_and_the_busiest_survive_when_they_do_not() {
        let mut counts = Counts::<u32>::default();
        (0..100).for_each(|key| counts.add(&key, (if key == 7 { 50 } else { 1 }, 0), 100));
        assert_eq!((counts.by_key.len(), counts.estimated), (100, false));
        (100..10_000).for_each(|key| counts.add(&key, (1, 0), 100));
        assert!(counts.by_key.len() <= 100 && counts.estimated && counts.by_key[&7] == (50, 0));
    }
}
