//! Real Redis processes: standalone, behind Sentinel, or a cluster.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpStream},
    process::Command,
};

use redis::{Connection, FromRedisValue, RedisResult, Value};
use tempfile::TempDir;

use crate::{
    process::{Process, free_address, output},
    wait::{PATIENCE, eventually},
};

pub struct Redis {
    pub address: SocketAddr,
    pub process: Process,
    command: Command,
    folder: TempDir,
}

impl Redis {
    pub fn start() -> Self {
        Self::with("")
    }

    /// `settings` are lines of redis.conf, on top of the defaults. Nothing is saved unless a test says SAVE.
    pub fn with(settings: &str) -> Self {
        Self::run("redis-server", settings, &[])
    }

    pub fn run(program: &str, settings: &str, flags: &[&str]) -> Self {
        let (address, folder) = (free_address(), tempfile::tempdir().unwrap());
        let file = folder.path().join("redis.conf");
        let basics = format!(
            "bind 127.0.0.1\nport {}\ndir {}\nsave \"\"\nrepl-diskless-sync-delay 0",
            address.port(),
            folder.path().display()
        );
        fs::write(&file, format!("{basics}\n{settings}\n")).unwrap();
        let mut command = Command::new(program);
        command.arg(file).args(flags);
        Self {
            process: Process::listening(&mut command, &folder.path().join("redis.log"), address),
            address,
            command,
            folder,
        }
    }

    pub fn replica(&self) -> Self {
        let replica = Self::start();
        replica.follow(self);
        replica
    }

    pub fn follow(&self, primary: &Self) {
        self.call(&format!("REPLICAOF 127.0.0.1 {}", primary.address.port()));
        eventually("the replica is in step", || {
            self.query::<String>("INFO replication").contains("master_link_status:up")
        });
    }

    /// Watches this server under the name `main`.
    pub fn sentinel(&self) -> Self {
        let settings = format!(
            "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 1000",
            self.address.port()
        );
        Self::run("redis-server", &settings, &["--sentinel"])
    }

    /// Three primaries.
    pub fn cluster() -> [Self; 3] {
        let nodes = [(); 3].map(|()| {
            Self::with(&format!("cluster-enabled yes\ncluster-port {}", free_address().port()))
        });
        let addresses = nodes.iter().map(|node| node.address.to_string());
        output(
            Command::new("redis-cli")
                .args(["--cluster", "create"])
                .args(addresses)
                .arg("--cluster-yes"),
        );
        Self::await_cluster(&nodes);
        nodes
    }

    pub fn await_cluster(nodes: &[Self]) {
        eventually("the cluster is up", || {
            nodes
                .iter()
                .all(|node| node.query::<String>("CLUSTER INFO").contains("cluster_state:ok"))
        });
    }

    /// The index of the node that has a key's slot.
    pub fn holder(nodes: &[Self], key: &str) -> usize {
        nodes
            .iter()
            .position(|node| node.try_query::<u8>(&format!("EXISTS {key}")).is_ok())
            .unwrap()
    }

    /// Moves a key's slot to the next node. `meanwhile` gets the slot, its old node and its new one, and must move any keys.
    pub fn move_slot(nodes: &[Self], key: &str, meanwhile: impl FnOnce(u16, &Self, &Self)) {
        let slot: u16 = nodes[0].query(&format!("CLUSTER KEYSLOT {key}"));
        let holder = Self::holder(nodes, key);
        let [from, to] = [holder, (holder + 1) % nodes.len()].map(|index| &nodes[index]);
        let [from_id, to_id] = [from, to].map(|node| node.query::<String>("CLUSTER MYID"));
        to.call(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}"));
        from.call(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}"));
        meanwhile(slot, from, to);
        for node in [to].into_iter().chain(nodes) {
            node.call(&format!("CLUSTER SETSLOT {slot} NODE {to_id}"));
        }
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address)
    }

    pub fn restart(&mut self) {
        self.process.kill();
        self.process = Process::listening(
            &mut self.command,
            &self.folder.path().join("redis.log"),
            self.address,
        );
    }

    pub fn connection(&self) -> Connection {
        redis::Client::open(self.url()).unwrap().get_connection().unwrap()
    }

    /// Arguments are separated by spaces.
    pub fn try_query<T: FromRedisValue>(&self, line: &str) -> RedisResult<T> {
        redis::Cmd::new().arg(line.split(' ').collect::<Vec<_>>()).query(&mut self.connection())
    }

    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, line: &str) -> T {
        self.try_query(line).unwrap()
    }

    #[track_caller]
    pub fn call(&self, line: &str) {
        self.query::<Value>(line);
    }

    /// Each command that the server gets from now on, as `MONITOR` shows it.
    pub fn monitor(&self) -> impl Iterator<Item = String> + use<> {
        let mut socket = TcpStream::connect(self.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(b"MONITOR\r\n").unwrap();
        let mut lines = BufReader::new(socket).lines().map_while(Result::ok);
        assert_eq!(lines.next().unwrap(), "+OK");
        lines
    }

    pub fn add_all(&self, key: &str, members: &[String]) {
        let mut connection = self.connection();
        members.chunks(10_000).for_each(|chunk| {
            redis::cmd("SADD").arg(key).arg(chunk).exec(&mut connection).unwrap()
        });
    }
}
