//! Two control planes, five sidecars and a replicated Redis, with a relay on every link between them.

use std::{
    net::SocketAddr,
    thread::sleep,
    time::{Duration, Instant},
};

use sidegate_harness::{
    fleet::{Node, run, shop},
    process::{Signal, free_address},
    redis::Redis,
    relay::Relay,
    upstream::Upstream,
    wait::eventually,
};

use crate::setup::{TAGGED_SET, redis_at};

pub const SIDECARS: usize = 5;
/// In the watched set from the start.
pub const LISTED: &str = "192.0.2.1";

#[derive(Clone, Copy, Debug, strum::VariantArray)]
pub enum Fault {
    KillActive,
    FreezeActive,
    CutActiveFromRedis,
    KillBothControlPlanes,
    KillSidecar,
    FreezeSidecar,
    CutSidecar,
    RestartRedisEmpty,
    FailOverRedis,
}

pub struct Rig {
    pub controls: [Node; 2],
    pub sidecars: Vec<Node>,
    primary: Redis,
    redis_links: [Relay; 2],
    pub control_links: Vec<[Relay; 2]>,
    _app: Upstream,
}

impl Rig {
    pub fn start() -> Self {
        let (primary, app) = (Redis::start(), Upstream::named("app"));
        primary.call(&format!("SADD deny:ips {LISTED}"));
        let redis_links = [(); 2].map(|()| Relay::to(primary.address));
        let config = |link: &Relay| {
            shop(&[app.address], &(redis_at(&format!("redis://{}", link.address)) + TAGGED_SET))
        };
        let controls =
            redis_links.each_ref().map(|link| Node::control(&config(link), free_address(), &[]));
        let control_links: Vec<_> = (0..SIDECARS)
            .map(|_| controls.each_ref().map(|control| Relay::to(control.address)))
            .collect();
        let sidecars = control_links.iter().map(|[a, b]| {
            Node::sidecar_with(&format!("http://{},http://{}", a.address, b.address), &[]).ready()
        });
        let rig = Self {
            sidecars: sidecars.collect(),
            controls,
            primary,
            redis_links,
            control_links,
            _app: app,
        };
        rig.converge();
        rig
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.sidecars.iter().map(|sidecar| sidecar.address).collect()
    }

    pub fn converge(&self) {
        let urls = self.controls.each_ref().map(Node::url).join(",");
        eventually("the fleet converges", || {
            run(&urls, "status").text.matches(" current").count() == SIDECARS
        });
    }

    /// Lets a fault last for a time, and heals it. Returns when the sidecar was out, if it was.
    pub fn inflict(
        &mut self,
        fault: Fault,
        sidecar: usize,
        lasting: Duration,
    ) -> Option<(usize, Instant, Instant)> {
        eventually("one is active", || self.controls.iter().any(Node::is_ready));
        let (active, began) = (usize::from(self.controls[1].is_ready()), Instant::now());
        let freeze = |node: &Node| {
            node.process.signal(Signal::STOP);
            sleep(lasting);
            node.process.signal(Signal::CONT);
        };
        let kill = |nodes: &mut [Node]| {
            nodes.iter_mut().for_each(|node| node.process.kill());
            sleep(lasting);
            nodes.iter_mut().for_each(Node::restart);
        };
        let cut = |links: &[Relay]| {
            links.iter().for_each(|link| link.set_silent(true));
            sleep(lasting);
            links.iter().for_each(|link| link.set_silent(false));
        };
        match fault {
            Fault::KillActive => kill(&mut self.controls[active..=active]),
            Fault::FreezeActive => freeze(&self.controls[active]),
            Fault::CutActiveFromRedis => cut(&self.redis_links[active..=active]),
            Fault::KillBothControlPlanes => kill(&mut self.controls),
            Fault::KillSidecar => kill(&mut self.sidecars[sidecar..=sidecar]),
            Fault::FreezeSidecar => freeze(&self.sidecars[sidecar]),
            Fault::CutSidecar => cut(&self.control_links[sidecar]),
            Fault::RestartRedisEmpty => self.primary.restart(),
            Fault::FailOverRedis => {
                // The replica misses the last writes, and the old primary keeps its connections as a replica.
                let replica = self.primary.replica();
                replica.call("REPLICAOF NO ONE");
                sleep(lasting / 4);
                self.primary.call(&format!("REPLICAOF 127.0.0.1 {}", replica.address.port()));
                self.redis_links.iter().for_each(|link| link.redirect(replica.address));
                let _demoted = std::mem::replace(&mut self.primary, replica);
                sleep(lasting / 2);
            }
        }
        self.sidecars[sidecar].await_ready();
        matches!(fault, Fault::KillSidecar | Fault::FreezeSidecar)
            .then(|| (sidecar, began, Instant::now()))
    }
}
