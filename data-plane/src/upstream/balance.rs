//! Chooses a server from a pool.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use sidegate_shared::policy::{Balance, Protocol, Timeouts};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::server::Server;

pub struct Pool {
    pub primaries: Vec<Member>,
    pub backups: Vec<Member>,
    pub balance: Balance,
    pub timeouts: Timeouts,
    pub protocol: Protocol,
    pub holds_sessions: bool,
    pub turn: AtomicU64,
}

pub struct Member {
    pub server: Arc<Server>,
    /// Where the server is in its policy's list.
    pub index: usize,
    pub weight: u64,
    pub drained: bool,
    seed: u64,
}

impl Member {
    pub fn new(server: Arc<Server>, index: usize, weight: u64, drained: bool) -> Self {
        Self { seed: xxh3_64(server.address.as_bytes()), server, index, weight, drained }
    }
}

impl Pool {
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.primaries.iter().chain(&self.backups)
    }

    /// Healthy primaries first, then healthy backups, then those that only look down. Never a drained one.
    pub fn pick(&self, client: IpAddr, tried: &[usize]) -> Option<&Member> {
        let tiers = [
            (&self.primaries, true),
            (&self.backups, true),
            (&self.primaries, false),
            (&self.backups, false),
        ];
        tiers.into_iter().find_map(|(members, must_be_up)| {
            let usable = |member: &Member| {
                !member.drained
                    && !tried.contains(&member.index)
                    && (!must_be_up || member.server.is_up())
            };
            match self.balance {
                Balance::IpHash => {
                    ip_hash(members, client, usable).or_else(|| self.round_robin(members, usable))
                }
                Balance::ConsistentHash => rendezvous(members, client, usable),
                Balance::RoundRobin => self.round_robin(members, usable),
                Balance::LeastRequests => {
                    let load = |member: &Member| {
                        (member.server.in_flight.0.load(Relaxed) << 16) / member.weight
                    };
                    let (least, idlest) = members
                        .iter()
                        .filter(|member| usable(member))
                        .map(|member| (load(member), member))
                        .min_by_key(|&(load, _)| load)?;
                    self.round_robin(members, |member| usable(member) && load(member) <= least)
                        .or(Some(idlest))
                }
            }
        })
    }

    fn round_robin<'a>(
        &self,
        members: &'a [Member],
        usable: impl Fn(&Member) -> bool,
    ) -> Option<&'a Member> {
        let candidates = || members.iter().filter(|member| usable(member));
        let total = candidates().map(|member| member.weight).sum::<u64>();
        // A prime stride above any total visits each point once a cycle, and keeps a heavy member's turns apart.
        const STRIDE: u128 = 11_400_714_819_323_198_549;
        let turn = (total > 0).then(|| self.turn.fetch_add(1, Relaxed))?;
        let point = (u128::from(turn) * STRIDE % u128::from(total)) as u64;
        at_weight(candidates(), point).or_else(|| candidates().next())
    }
}

fn at_weight<'a>(
    mut members: impl Iterator<Item = &'a Member>,
    mut point: u64,
) -> Option<&'a Member> {
    members.find(|member| point.checked_sub(member.weight).map(|rest| point = rest).is_none())
}

/// The same choice as nginx's `ip_hash`: three octets of IPv4 or all of IPv6, hashed again after each unusable pick.
fn ip_hash(
    members: &[Member],
    client: IpAddr,
    usable: impl Fn(&Member) -> bool,
) -> Option<&Member> {
    let octets: &[u8] = match client {
        IpAddr::V4(v4) => &v4.octets()[..3],
        IpAddr::V6(v6) => &v6.octets(),
    };
    let total = members.iter().map(|member| member.weight).sum::<u64>();
    let mut hash = 89;
    (0..=20).find_map(|_| {
        hash = octets.iter().fold(hash, |hash, &octet| (hash * 113 + u64::from(octet)) % 6271);
        at_weight(members.iter(), hash.checked_rem(total)?).filter(|member| usable(member))
    })
}

/// Each server draws a lot for the client, so adding or removing one moves only its own share.
fn rendezvous(
    members: &[Member],
    client: IpAddr,
    usable: impl Fn(&Member) -> bool,
) -> Option<&Member> {
    let octets = match client {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    };
    let score = |member: &Member| {
        let uniform =
            ((xxh3_64_with_seed(&octets, member.seed) >> 12) as f64 + 0.5) / (1u64 << 52) as f64;
        member.weight as f64 / -uniform.ln()
    };
    let scored =
        members.iter().filter(|member| usable(member)).map(|member| (score(member), member));
    scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, member)| member)
}
