//! Follows the addresses of upstreams' names. Each name has a task of its own, so a slow one holds up no other.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use sidegate_shared::{
    policy::{Address, Service},
    problems::Problems,
};
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

const LOOK_UP_EVERY: Duration = Duration::from_secs(2);
/// How long a new policy waits for a name. A later answer still counts.
const PATIENCE: Duration = Duration::from_secs(2);

/// Addresses by name. Sorted, so that sidecars agree whatever order DNS gives them in.
pub type Answers = HashMap<String, BTreeSet<IpAddr>>;

/// `None` until the first look-up has ended.
type Addresses = Option<BTreeSet<IpAddr>>;

pub struct Names {
    followed: HashMap<String, Followed>,
    /// Told when a name has other addresses.
    changed: Arc<Notify>,
    problems: Arc<Problems>,
}

struct Followed {
    addresses: watch::Receiver<Addresses>,
    _task: AbortOnDropHandle<()>,
}

fn topic(name: &str) -> String {
    format!("dns {name}")
}

fn names_in(service: &Service) -> impl Iterator<Item = String> {
    let upstreams = service.pools().into_iter().flat_map(|pool| pool.upstreams);
    upstreams.filter_map(|upstream| match upstream.address {
        Address::Tcp { host, .. } if host.parse::<IpAddr>().is_err() => Some(host),
        _ => None,
    })
}

impl Names {
    pub fn new(changed: Arc<Notify>, problems: Arc<Problems>) -> Self {
        Self { followed: HashMap::new(), changed, problems }
    }

    /// Starts to follow a service's names, and waits a little for those that are new.
    pub async fn follow(&mut self, service: &Service) {
        let mut new = Vec::new();
        for name in names_in(service) {
            self.followed.entry(name).or_insert_with_key(|name| {
                let (sender, addresses) = watch::channel(None);
                let task =
                    look_up(name.clone(), sender, self.changed.clone(), self.problems.clone());
                new.push(addresses.clone());
                Followed { addresses, _task: AbortOnDropHandle::new(tokio::spawn(task)) }
            });
        }
        let _ = timeout(PATIENCE, join_all(new.iter_mut().map(watch::Receiver::changed))).await;
    }

    /// Stops following the names that a service does not use.
    pub fn keep_only(&mut self, service: &Service) {
        let used: BTreeSet<_> = names_in(service).collect();
        for (name, _) in self.followed.extract_if(|name, _| !used.contains(name)) {
            self.problems.set(&topic(&name), None);
        }
    }

    pub fn answers(&self) -> Answers {
        let addresses = |name: &Followed| name.addresses.borrow().clone().unwrap_or_default();
        self.followed.iter().map(|(name, followed)| (name.clone(), addresses(followed))).collect()
    }
}

async fn look_up(
    name: String,
    addresses: watch::Sender<Addresses>,
    changed: Arc<Notify>,
    problems: Arc<Problems>,
) {
    let summary = format!("cannot resolve {name}, so it keeps any addresses that it had");
    loop {
        let mut looking = std::pin::pin!(tokio::net::lookup_host((name.as_str(), 0)));
        let found = match timeout(PATIENCE, &mut looking).await {
            Ok(found) => found,
            Err(_) => {
                if addresses.borrow().is_none() {
                    problems.set(&topic(&name), Some(format!("{summary}: no answer yet")));
                }
                looking.await
            }
        };
        let before = addresses.borrow().clone().unwrap_or_default();
        let after = match problems.track(&topic(&name), &summary, found) {
            Some(found) => found.map(|address| address.ip()).collect(),
            None => before.clone(),
        };
        let is_news = after != before;
        addresses.send_replace(Some(after));
        if is_news {
            changed.notify_one();
        }
        sleep(LOOK_UP_EVERY).await;
    }
}
