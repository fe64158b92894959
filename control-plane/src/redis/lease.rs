//! Which control plane is active: the one whose name is in a Redis key that expires.

use std::{sync::Arc, time::Duration};

use sidegate_shared::problems::Problem;
use tokio::{sync::watch, time::Instant};

use super::{
    group::{Group, url_of},
    link::script,
};

/// How often the holder renews the lease, and how often the others ask about it.
const RENEW_EVERY: Duration = Duration::from_millis(400);
const ASK_EVERY: Duration = Duration::from_millis(200);
const LEASE: Duration = Duration::from_secs(3);
/// When Redis loses the lease, the last holder has the newest copy, so the others give it this long to take it back.
const HEAD_START: Duration = Duration::from_millis(800);
/// The value that a clean stop leaves, which anyone may take at once.
const RELEASED: &str = "released";

/// Renewing uses PEXPIRE, which a Redis that is out of memory still accepts.
/// The answer also has the journal's end, which saves asking for it. A journal that cannot be read is its reader's to report.
const CLAIM: &str = r"
local holder = redis.call('GET', KEYS[1])
if holder == ARGV[1] then
  redis.call('PEXPIRE', KEYS[1], ARGV[2])
elseif holder == ARGV[3] or (not holder and ARGV[4] == '1') then
  redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
  holder = ARGV[1]
end
local last = KEYS[2] and redis.pcall('LINDEX', KEYS[2], -1)
if type(last) ~= 'string' then return {holder, 0, ''} end
return {holder, redis.call('LLEN', KEYS[2]), string.sub(last, 1, 16)}
";

const RELEASE: &str = r"
if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) end
";

#[derive(Clone, Debug, PartialEq)]
pub enum Lease {
    /// Until it runs out; without Redis, for good.
    Ours(Option<Instant>),
    /// Of the control plane at this URL.
    Theirs(String),
    /// For this reason.
    Unknown(String),
}

impl Lease {
    pub fn is_held(&self) -> bool {
        matches!(self, Self::Ours(until) if until.is_none_or(|until| Instant::now() < until))
    }

    /// Returns once the lease is no longer held.
    pub async fn lost(mut leases: watch::Receiver<Self>) {
        while leases.borrow_and_update().is_held() {
            let lease = leases.borrow().clone();
            match lease {
                Self::Ours(Some(until)) => {
                    drop(tokio::time::timeout_at(until, leases.changed()).await)
                }
                _ if leases.changed().await.is_err() => return,
                _ => {}
            }
        }
    }
}

/// The number of pieces in the journal, and the header of the last.
#[derive(Clone, Default)]
pub struct JournalEnd {
    pub length: usize,
    pub last_header: Vec<u8>,
}

/// Takes or renews the lease. It needs a task of its own, so that a long merge cannot cost it.
pub async fn keep(
    group: Arc<Group>,
    lease: watch::Sender<Lease>,
    journal_end: watch::Sender<JournalEnd>,
    problem: Problem,
) {
    let link = &group.link;
    let mut held_last = false;
    let mut was_answered = false;
    let mut vacant_since = None::<Instant>;
    loop {
        let asked = Instant::now();
        let may_take = held_last || vacant_since.is_some_and(|since| since.elapsed() >= HEAD_START);
        // A cluster refuses a script with two keys while their slot is moving, which must not cost the lease.
        let keys = ["lease", "journal"].map(|name| link.own_key(name));
        let mut claim =
            script(CLAIM, &[keys[0].as_str(), &keys[1]][..1 + usize::from(was_answered)]);
        claim.arg(&group.name).arg(LEASE.as_millis() as u64).arg(RELEASED).arg(u8::from(may_take));
        let answer = link.query::<(Option<String>, usize, Vec<u8>)>(&claim).await;
        vacant_since = matches!(answer, Ok((None, ..))).then(|| vacant_since.unwrap_or(asked));
        let new = match &answer {
            Ok((Some(holder), length, last_header)) => {
                held_last = *holder == group.name;
                journal_end
                    .send_replace(JournalEnd { length: *length, last_header: last_header.clone() });
                if held_last {
                    Lease::Ours(Some(asked + LEASE))
                } else {
                    Lease::Theirs(url_of(holder))
                }
            }
            Ok((None, ..)) => Lease::Unknown("no control plane holds the lease yet".to_owned()),
            Err(_) if lease.borrow().is_held() => lease.borrow().clone(),
            Err(error) => Lease::Unknown(format!("{error:#}")),
        };
        // Those who watch the lease are not woken by a mere renewal.
        lease.send_if_modified(|lease| {
            let old = std::mem::replace(lease, new);
            old != *lease && !(old.is_held() && lease.is_held())
        });
        was_answered =
            problem.track("cannot use Redis, so nothing can be changed", answer).is_some();
        tokio::time::sleep(if held_last && was_answered { RENEW_EVERY } else { ASK_EVERY }).await;
    }
}

pub async fn release(group: &Group) {
    let mut release = script(RELEASE, &[&group.link.own_key("lease")]);
    release.arg(&group.name).arg(RELEASED).arg(LEASE.as_millis() as u64);
    // If this fails, the lease and the listing run out by themselves.
    let _ = group.link.query::<()>(&release).await;
    let _ = group.unlist(&group.name).await;
}
