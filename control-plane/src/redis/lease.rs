//! Which control plane is active: the one whose name is in a Redis key that expires.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::link::{Link, script};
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

/// A control plane's name in Redis.
pub fn holder(node: u64, url: &str) -> String {
    format!("{node:016x} {url}")
}

pub(super) fn url_of(holder: &str) -> String {
    holder.split_once(' ').map_or("", |(_, url)| url).to_owned()
}

/// Takes or renews the lease, on a task of its own so that a long merge cannot cost it.
pub async fn keep(plane: Arc<Plane>, link: Arc<Link>) {
    let (mut held_last, mut vacant_since) = (false, None::<Instant>);
    loop {
        let asked = Instant::now();
        let may_take = held_last || vacant_since.is_some_and(|since| since.elapsed() >= HEAD_START);
        let mut claim = script(CLAIM, &[&link.own_key("lease")]);
        claim
            .arg(&plane.holder)
            .arg(LEASE.as_millis() as u64)
            .arg(RELEASED)
            .arg(u8::from(may_take));
        let answer = link.query::<Option<String>>(&claim).await;
        vacant_since = matches!(answer, Ok(None)).then(|| vacant_since.unwrap_or(asked));
        match &answer {
            Ok(Some(holder)) => {
                held_last = *holder == plane.holder;

                plane.engine.set_role(if held_last {
                    Role::Leader(Some(asked + LEASE))
                } else {
                    Role::Standby(url_of(holder))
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
    let mut release = script(RELEASE, &[&link.own_key("lease")]);
    release.arg(holder).arg(RELEASED).arg(LEASE.as_millis() as u64);
    // If this fails, the lease and the listing run out by themselves.
    let _ = link.query::<()>(&release).await;
    let _ = link.query::<()>(redis::cmd("HDEL").arg(link.own_key("nodes")).arg(holder)).await;
}
