//! Which control plane is active: the one whose name is in a Redis key that expires.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use sidegate_proto::ControlPlane;
use sidegate_shared::time::now_ms;

use super::link::Link;
use crate::{Plane, engine::Role};

pub const TICK: Duration = Duration::from_millis(200);
const LEASE: Duration = Duration::from_secs(3);
/// When Redis loses the lease, the last holder has the newest copy, so the others give it this long to take it back.
const HEAD_START: Duration = Duration::from_millis(600);
/// The value that a clean stop leaves, which anyone may take at once.
const RELEASED: &str = "released";

/// Renewing uses PEXPIRE, which a Redis that is out of memory still accepts.
const CLAIM: &str = r"
local holder = redis.call('GET', KEYS[1])
if holder == ARGV[1] then
  redis.call('PEXPIRE', KEYS[1], ARGV[2])
elseif holder == ARGV[3] or (not holder and ARGV[4] == '1') then
  redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
  return ARGV[1]
end
return holder
";

const RELEASE: &str = r"
if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) end
";

fn script(link: &Link, body: &str, holder: &str) -> redis::Cmd {
    let mut command = redis::cmd("EVAL");
    command.arg(body).arg(1).arg(link.own_key("lease")).arg(holder);
    command
}

/// Takes or renews the lease, on a task of its own so that a long merge cannot cost it.
pub async fn keep(plane: Arc<Plane>, link: Arc<Link>) {
    let (mut held_last, mut vacant_since) = (false, None::<Instant>);
    loop {
        let asked = Instant::now();
        let may_take = held_last || vacant_since.is_some_and(|since| since.elapsed() >= HEAD_START);
        let mut claim = script(&link, CLAIM, &plane.holder);
        claim.arg(LEASE.as_millis() as u64).arg(RELEASED).arg(u8::from(may_take));
        let answer = link.query::<Option<String>>(&claim).await;
        vacant_since = matches!(answer, Ok(None)).then(|| vacant_since.unwrap_or(asked));
        match &answer {
            Ok(Some(holder)) => {
                held_last = *holder == plane.holder;
                let url = holder.split_once(' ').map_or("", |(_, url)| url).to_owned();
                plane.engine.set_role(if held_last {
                    Role::Leader(Some(asked + LEASE))
                } else {
                    Role::Standby(url)
                });
            }
            Ok(None) => plane
                .engine
                .set_role(Role::CutOff("no control plane holds the lease yet".to_owned())),
            Err(_) if plane.engine.role().leads() => {}
            Err(error) => plane.engine.set_role(Role::CutOff(format!("{error:#}"))),
        }
        plane.problems.track("redis", "cannot use Redis, so nothing can be changed", answer);
        tokio::time::sleep(TICK).await;
    }
}

pub async fn release(link: &Link, holder: &str) {
    let mut release = script(link, RELEASE, holder);
    release.arg(RELEASED).arg(LEASE.as_millis() as u64);
    // If this fails, the lease and the listing run out by themselves.
    let _ = link.query::<()>(&release).await;
    let _ = link.query::<()>(redis::cmd("HDEL").arg(link.own_key("nodes")).arg(holder)).await;
}

/// Lists this control plane in Redis, reads the list of the others, and looks after the connection.
pub async fn announce(plane: Arc<Plane>, link: Arc<Link>) {
    for round in 0u64.. {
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
            let url = holder.split_once(' ').map_or("", |(_, url)| url).to_owned();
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

/// `INFO` may be denied, and then there is nothing to say.
async fn eviction_warning(link: &Link) -> Option<String> {
    let info =
        format!("{:?}", link.query::<redis::Value>(redis::cmd("INFO").arg("memory")).await.ok()?);
    (info.contains("maxmemory_policy:allkeys") && !info.contains("maxmemory:0")).then(|| {
        "Redis's maxmemory-policy can evict watched sets and Sidegate's own keys: set it to noeviction or a volatile-* policy".to_owned()
    })
}
