//! The control planes that share one Redis, and the rounds that look after the connection to it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use parking_lot::Mutex;
use sidegate_proto::ControlPlane;
use sidegate_shared::{problems::Problem, time::now_ms};

use super::{eviction, link::Link};

const ROUND: Duration = Duration::from_millis(500);
/// A control plane that has not listed itself for this long is gone.
const LISTED_MS: u64 = 10_000;

pub struct Group {
    pub link: Arc<Link>,
    /// This control plane's name in Redis.
    pub name: String,
    others: Mutex<Vec<ControlPlane>>,
}

pub(super) fn url_of(name: &str) -> String {
    name.split_once(' ').map_or("", |(_, url)| url).to_owned()
}

impl Group {
    pub fn new(link: Link, node: u64, url: &str) -> Self {
        Self { link: Arc::new(link), name: format!("{node:016x} {url}"), others: Mutex::default() }
    }

    pub fn others(&self) -> Vec<ControlPlane> {
        self.others.lock().clone()
    }

    /// Lists this control plane in Redis, reads the list of the others, and looks after the connection.
    pub async fn keep_listed(self: Arc<Self>, config_digest: impl Fn() -> u64, eviction: Problem) {
        for round in 0..=u64::MAX {
            self.link.follow_sentinel().await;
            if round % 4 == 0 {
                *self.others.lock() = self.exchange(config_digest()).await.unwrap_or_default();
            }
            if round % 60 == 0 {
                eviction.set(self.eviction_warning().await);
            }
            tokio::time::sleep(ROUND).await;
        }
    }

    async fn exchange(&self, digest: u64) -> Result<Vec<ControlPlane>> {
        let key = self.link.own_key("nodes");
        let listing = format!("{} {digest}", now_ms());
        self.link.query::<()>(redis::cmd("HSET").arg(&key).arg(&self.name).arg(listing)).await?;
        let nodes: HashMap<String, String> =
            self.link.query(redis::cmd("HGETALL").arg(&key)).await?;
        let mut others = Vec::new();
        for (name, listing) in nodes.iter().filter(|(name, _)| **name != self.name) {
            let (seen_ms, theirs) = listing.split_once(' ').unwrap_or_default();
            if seen_ms
                .parse()
                .is_ok_and(|seen_ms: u64| now_ms().saturating_sub(seen_ms) < LISTED_MS)
            {
                others.push(ControlPlane {
                    url: url_of(name),
                    role: "standby".to_owned(),
                    config_differs: theirs != digest.to_string(),
                });
            } else {
                self.unlist(name).await?;
            }
        }
        others.sort_by(|a, b| a.url.cmp(&b.url));
        Ok(others)
    }

    pub(super) async fn unlist(&self, name: &str) -> Result<()> {
        self.link.query(redis::cmd("HDEL").arg(self.link.own_key("nodes")).arg(name)).await
    }

    async fn eviction_warning(&self) -> Option<String> {
        eviction::ask(&self.link).await?.threatens.then(|| {
            "Redis's maxmemory-policy can evict watched sets and Sidegate's own keys: set it to noeviction".to_owned()
        })
    }
}
