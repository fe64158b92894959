//! Sessions, on real Tomcats.

mod apps;
mod endings;
mod frameworks;
mod gate;
mod handover;
mod namespaces;
mod redis_faults;
mod statistics;

use std::net::SocketAddr;

use sidegate_harness::{
    fleet::{Node, control, shop, sidecar},
    process::free_address,
    redis::Redis,
    tomcat::{Browser, Tomcat, field},
};

use crate::setup::redis_at;

/// The example's own table, with one more login page and one more public path.
fn sessions_table() -> String {
    let example = include_str!("../../../deploy/example/sidegate.toml");
    example[example.find("[services.shop.sessions]").unwrap()..]
        .replace("login.action\"", "login.action\", \"/shop/quirks/login-in-place\"")
        .replace("static\"", "static\", \"/shop/quirks/public\"")
}

/// Tomcats called 0, 1 and so on behind two sidecars.
struct Store {
    redis: Vec<Redis>,
    tomcats: Vec<Tomcat>,
    control: Node,
    sidecars: [Node; 2],
}

impl Store {
    fn new(tomcats: usize) -> Self {
        Self::with(vec![Redis::start()], tomcats, |config| config)
    }

    /// Odd Tomcats have a `jvmRoute`. `adapt` may change the config.
    fn with(redis: Vec<Redis>, tomcats: usize, adapt: impl Fn(String) -> String) -> Self {
        let start = |number: usize| {
            Tomcat::start(
                &number.to_string(),
                free_address(),
                redis[0].address,
                ["", "odd"][number % 2],
                &[],
            )
        };
        let tomcats: Vec<_> = (0..tomcats).map(start).collect();
        tomcats.iter().for_each(Tomcat::await_ready);
        let addresses: Vec<_> = tomcats.iter().map(|tomcat| tomcat.address).collect();
        let control =
            control(&adapt(shop(&addresses, &(sessions_table() + &redis_at(&redis[0].url())))));
        Self { sidecars: [sidecar(&control), sidecar(&control)], redis, tomcats, control }
    }

    fn front(&self, number: usize) -> SocketAddr {
        self.sidecars[number].address
    }

    /// Logs in through the first sidecar, and returns the number of the user's Tomcat too.
    fn login(&self, user: &str) -> (Browser, usize) {
        let mut browser = Browser { address: "192.0.2.1".to_owned(), ..Browser::default() };
        let answer = browser.visit(self.front(0), "/shop/login.action", &format!("user={user}"));
        (browser, field(&answer, "server").parse().unwrap())
    }

    /// Who the account page says is logged in, or else the status.
    fn who(&self, browser: &mut Browser, sidecar: usize) -> String {
        let answer = browser.visit(self.front(sidecar), "/shop/account", "");
        if answer.status() == 200 { field(&answer, "user") } else { answer.status().to_string() }
    }

    /// Whether neither sidecar lets these cookies in.
    fn is_dead(&self, browser: &Browser) -> bool {
        (0..2).all(|sidecar| self.who(&mut browser.clone(), sidecar) == "302")
    }

    fn entries(&self) -> Vec<String> {
        self.redis.iter().flat_map(|node| node.query::<Vec<String>>("KEYS session:*")).collect()
    }

    fn handovers(&self, outcome: &str) -> f64 {
        self.sidecars
            .iter()
            .map(|sidecar| {
                sidecar.metric(&format!("sidegate_handovers_total{{outcome=\"{outcome}\"}}"))
            })
            .sum()
    }
}
