//! A network of the test's own, in which the manual's ports are free, and hosts on it.

use std::{
    net::{Ipv4Addr, SocketAddr},
    process::Command,
    sync::atomic::{AtomicU8, Ordering::Relaxed},
};

use sidegate_harness::{
    fleet::Outcome,
    http::{Connection, Message, request},
    process::{Process, output, wrapped},
    redis::Redis,
    wait::eventually,
};
use tempfile::TempDir;

/// The test's own address, as hosts see it.
pub const GATEWAY: &str = "198.18.0.1";

/// Starts the calling test again in new namespaces, and runs `test` there.
pub fn in_own_network(test: impl FnOnce()) {
    if std::env::var_os("INSIDE_OWN_NETWORK").is_some() {
        run(&format!(
            "ip link set lo up; ip link add lan type bridge; ip link set lan address 02:00:00:00:00:01 up
             ip address add {GATEWAY}/24 dev lan"
        ));
        return test();
    }
    let mut again = Command::new("unshare");
    again.args(["--map-root-user", "--net"]).arg(std::env::current_exe().unwrap());
    let name = std::thread::current().name().unwrap().to_owned();
    again.args([&name, "--exact", "--include-ignored"]);
    Outcome::of(again.env("INSIDE_OWN_NETWORK", name.replace("::", "-"))).expect(0, "1 passed");
}

fn run(script: &str) {
    output(Command::new("sh").args(["-ec", script]));
}

/// Moves the manual's example network to the test's.
pub fn localized(config: &str) -> String {
    config.replace("10.0.0.", "198.18.0.")
}

/// At the gateway, on the usual port.
pub fn shared_redis() -> Redis {
    let mut redis = Redis::with(&format!("bind 127.0.0.1 {GATEWAY}\nprotected-mode no"));
    redis.call("CONFIG SET port 6379");
    redis.address.set_port(6379);
    redis
}

/// `None` while nothing answers.
pub fn fetch(address: SocketAddr, path: &str, client: &str) -> Option<Message> {
    let request = request("GET", path, &[&format!("X-Forwarded-For: {client}")], "");
    Connection::try_open(address, None).ok()?.try_send(request).ok()
}

pub fn status(address: SocketAddr, path: &str) -> Option<u16> {
    fetch(address, path, "192.0.2.1").map(|answer| answer.status())
}

/// A network namespace with one address, and a folder for whatever runs in it.
pub struct Host {
    pub address: Ipv4Addr,
    holder: Process,
    pub folder: TempDir,
}

impl Host {
    pub fn new() -> Self {
        static LAST: AtomicU8 = AtomicU8::new(2);
        let (number, folder) = (LAST.fetch_add(1, Relaxed), tempfile::tempdir().unwrap());
        let holder = Process::spawn(
            Command::new("unshare").args(["--net", "sh", "-c", "echo made; exec sleep 600"]),
            &folder.path().join("holder.log"),
        );
        eventually("the namespace is made", || holder.log().contains("made"));
        let (address, id) = (Ipv4Addr::new(198, 18, 0, number), holder.id());
        run(&format!(
            "ip link add v{number} type veth peer name eth0 netns {id}; ip link set v{number} master lan up
             nsenter -n -t {id} sh -ec 'ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up'"
        ));
        Self { address, holder, folder }
    }

    pub fn port(&self, port: u16) -> SocketAddr {
        (self.address, port).into()
    }

    pub fn wrapper(&self) -> [String; 4] {
        ["nsenter", "-n", "-t", &self.holder.id().to_string()].map(str::to_owned)
    }

    pub fn inside(&self, command: &Command) -> Command {
        wrapped(&self.wrapper().each_ref().map(String::as_str), command)
    }

    pub fn spawn(&self, command: &Command, log: &str) -> Process {
        Process::spawn(&mut self.inside(command), &self.folder.path().join(log))
    }
}
