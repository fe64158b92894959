//! What the limiter owes the control plane: use of fleet-wide limits, and refusals that may lead to a ban.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use sidegate_proto::{Offence, Spent, Usage};
use sidegate_shared::{pardon::Pardoned, target::Target};
use tokio::sync::Notify;

/// What other sidecars admit goes unseen for about this long.
pub const REPORT_EVERY: Duration = Duration::from_millis(25);
/// Keeps a report far below gRPC's message limit.
const MAX_KEYS: usize = 10_000;

#[derive(Default)]
pub struct Unreported {
    spent: Mutex<HashMap<u64, u64>>,
    offences: Mutex<HashMap<(Arc<str>, Target), u32>>,
    some: Notify,
}

impl Unreported {
    /// These return false if there was no room.
    pub fn spend(&self, key: u64, nanos: u64) -> bool {
        self.add(&self.spent, key, |sum| *sum = sum.saturating_add(nanos))
    }

    pub fn offend(&self, limit: &Arc<str>, client: Target) -> bool {
        self.add(&self.offences, (limit.clone(), client), |count| *count = count.saturating_add(1))
    }

    fn add<K: Eq + std::hash::Hash, V: Default>(
        &self,
        table: &Mutex<HashMap<K, V>>,
        key: K,
        add: impl FnOnce(&mut V),
    ) -> bool {
        let mut table = table.lock();
        if table.is_empty() {
            self.some.notify_one();
        }
        let room = table.len() < MAX_KEYS || table.contains_key(&key);
        if room {
            add(table.entry(key).or_default());
        }
        room
    }

    /// What a client did before its ban was lifted must not count towards the next.
    pub fn pardon(&self, clients: &Pardoned) {
        self.spent.lock().retain(|&key, _| !clients.has_bucket(key));
        self.offences.lock().retain(|&(_, client), _| !clients.has_client(client));
    }

    pub fn spent_on(&self, key: u64) -> u64 {
        self.spent.lock().get(&key).copied().unwrap_or(0)
    }

    /// Waits until there is something to report, and a little longer for more.
    pub async fn next(&self) -> Usage {
        self.some.notified().await;
        tokio::time::sleep(REPORT_EVERY).await;
        self.take()
    }

    pub fn take(&self) -> Usage {
        let spent = std::mem::take(&mut *self.spent.lock());
        let offences = std::mem::take(&mut *self.offences.lock());
        Usage {
            spent: spent.into_iter().map(|(key, nanos)| Spent { key, nanos }).collect(),
            offences: (offences.into_iter())
                .map(|((limit, target), count)| Offence {
                    limit: limit.to_string(),
                    target: target.to_string(),
                    count,
                })
                .collect(),
        }
    }
}
