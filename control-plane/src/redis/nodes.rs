//! The control planes that share one Redis, and the rounds that look after the connection to it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use sidegate_proto::ControlPlane;
use sidegate_shared::time::now_ms;

use super::{eviction, lease::url_of, link::Link};
use crate::Plane;

/// Lists this control plane in Redis, reads the list of the others, and looks after the connection.
pub async fn announce(plane: Arc<Plane>, link: Arc<Link>) {
    for round in 0..=u64::MAX {
        link.follow_sentinel().await;
        *plane.standbys.lock() = exchange(&plane, &link).await.unwrap_or_default();
        if round % 60 == 0 {
            plane.problems.set("redis eviction", eviction_warning(&link).await);
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

async fn exchange(plane: &Plane, link: &Link) -> Result<Vec<ControlPlane>> {
    let (key, digest) = (link.own_key("nodes"), plane.engine.view().config.digest.to_string());
    link.query::<()>(
        redis::cmd("HSET").arg(&key).arg(&plane.holder).arg(format!("{} {digest}", now_ms())),
    )
    .await?;
    let nodes: HashMap<String, String> = link.query(redis::cmd("HGETALL").arg(&key)).await?;
    let mut others = Vec::new();
    for (holder, value) in nodes.iter().filter(|(holder, _)| **holder != plane.holder) {
        let (seen_ms, theirs) = value.split_once(' ').unwrap_or_default();
        if seen_ms.parse().is_ok_and(|seen_ms: u64| now_ms().saturating_sub(seen_ms) < 10_000) {
            let url = url_of(holder);
            others.push(ControlPlane {
                url,
                role: "standby".to_owned(),
                config_differs: theirs != digest,
            });
        } else {
            link.query::<()>(redis::cmd("HDEL").arg(&key).arg(holder)).await?;
        }
    }
    others.sort_by(|a, b| a.url.cmp(&b.url));
    Ok(others)
}

async fn eviction_warning(link: &Link) -> Option<String> {
    eviction::ask(link).await?.threatens.then(|| {
        "Redis's maxmemory-policy can evict watched sets and Sidegate's own keys: set it to noeviction".to_owned()
    })
}
