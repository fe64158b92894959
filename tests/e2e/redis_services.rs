//! What managed Redis services do differently: proxies, announced addresses, moving slots, and a bill for each command.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{SocketAddr, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Instant,
};

use sidegate_harness::{
    certificates::Authority,
    fleet::{Node, shop},
    process::free_address,
    redis::Redis,
    upstream::Server,
    wait::{eventually, throughout},
};

use crate::setup::{Site, TAGGED_SET, UNTAGGED_SET, redis_at};

/// Appends one command or reply in RESP2.
fn read_frame(from: &mut impl BufRead, frame: &mut Vec<u8>) -> io::Result<()> {
    let start = frame.len();
    if from.read_until(b'\n', frame)? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    match (frame[start], String::from_utf8_lossy(&frame[start + 1..]).trim().parse::<usize>()) {
        (b'*', Ok(count)) => (0..count).try_for_each(|_| read_frame(from, frame)),
        (b'$', Ok(length)) => {
            let end = frame.len();
            frame.resize(end + length + 2, 0);
            from.read_exact(&mut frame[end..])
        }
        _ => Ok(()),
    }
}

/// Speaks only RESP2, and sends reads to the replica while `splits` is set.
fn splitting_proxy(primary: SocketAddr, replica: SocketAddr, splits: Arc<AtomicBool>) -> Server {
    let relay = move |mut client: &TcpStream| -> io::Result<()> {
        let mut commands = BufReader::new(client);
        let mut servers =
            [primary, replica].map(|to| BufReader::new(TcpStream::connect(to).unwrap()));
        loop {
            let mut command = Vec::new();
            read_frame(&mut commands, &mut command)?;
            let name = String::from_utf8_lossy(&command).lines().nth(2).unwrap().to_owned();
            let is_read =
                ["GET", "SCARD", "SSCAN", "SMISMEMBER", "HGETALL"].contains(&name.as_str());
            let server = &mut servers[usize::from(is_read && splits.load(SeqCst))];
            server.get_mut().write_all(if name == "HELLO" { b"REFUSED\r\n" } else { &command })?;
            let mut reply = Vec::new();
            read_frame(server, &mut reply)?;
            client.write_all(&reply)?;
        }
    };
    Server::start(free_address(), move |client| drop(relay(client)))
}

#[test]
fn reads_from_a_replica_that_lags_put_no_set_on_hold_and_lift_no_ban() {
    let primary = Redis::start();
    primary.call("SADD deny:ips 192.0.2.1");
    let replica = primary.replica();
    let splits = Arc::<AtomicBool>::default();
    let proxy = splitting_proxy(primary.address, replica.address, splits.clone());
    let site = Site::new(&(redis_at(&format!("redis://{}", proxy.address)) + UNTAGGED_SET));
    replica.call("REPLICAOF NO ONE");
    primary.call("SADD deny:ips 192.0.2.2");
    eventually("it is refused", || site.statuses(["192.0.2.2"]) == [403]);
    splits.store(true, SeqCst);
    throughout(7.0, "it stays refused", || site.statuses(["192.0.2.2"]) == [403]);

    replica.follow(&primary);
    primary.call("SREM deny:ips 192.0.2.1");
    eventually("removals apply again", || site.statuses(["192.0.2.1", "192.0.2.2"]) == [200, 403]);
    assert!(!site.control.process.log().contains("on hold"));
}

/// Two nodes that announce 127.0.0.2 and 127.0.0.3, with certificates for these names, and the config for `localhost`.
fn cluster_with_tls(authority: &Authority, names: [&str; 2]) -> ([Redis; 2], String) {
    let ports = [(); 2].map(|()| [free_address().port(), free_address().port()]);
    let nodes = [0, 1].map(|index| {
        let pair = authority.issue(names[index]);
        let [tls_port, bus_port] = ports[index];
        let address = format!("127.0.0.{}", index + 2);
        Redis::with(&format!(
            "bind 127.0.0.1 {address}\ncluster-announce-ip {address}\ncluster-enabled yes\ncluster-port {bus_port}\n\
             tls-cluster yes\ntls-port {tls_port}\ntls-auth-clients no\ntls-cert-file {}\ntls-key-file {}\ntls-ca-cert-file {}",
            pair.cert, pair.key, authority.cert
        ))
    });
    // The first node has a single slot, so every key of the tests is on the second.
    nodes[0].call("CLUSTER ADDSLOTS 0");
    nodes[1].call("CLUSTER ADDSLOTSRANGE 1 16383");
    nodes[0].call(&format!("CLUSTER MEET 127.0.0.3 {} {}", ports[1][0], ports[1][1]));
    Redis::await_cluster(&nodes);
    let url = format!("rediss://localhost:{}", ports[0][0]);
    (nodes, format!("{}ca_file = {:?}\n{UNTAGGED_SET}", redis_at(&url), authority.cert))
}

#[test]
fn a_cluster_that_announces_addresses_is_checked_against_the_name_in_the_url() {
    let authority = Authority::default();
    let (nodes, config) = cluster_with_tls(&authority, ["localhost"; 2]);
    let site = Site::new(&config);
    site.control.run("ban add 192.0.2.1").expect(0, "In force on 1 sidecar");
    site.control.await_status("Watch:   tracking");
    nodes[1].call("SADD deny:ips 192.0.2.2");
    eventually("it is refused", || site.statuses(["192.0.2.2"]) == [403]);

    let (nodes, config) = cluster_with_tls(&authority, ["localhost", "other.example"]);
    let control = Node::control(&shop(&[free_address()], &config), free_address(), &[]);
    control.await_status("cannot use Redis");
    throughout(2.0, "a node with another name gets nothing", || {
        nodes[1].query::<usize>("DBSIZE") == 0
    });
}

#[test]
fn a_cluster_is_recognised_although_the_first_key_is_in_a_slot_that_is_moving() {
    let nodes = Redis::cluster();
    let mut control = None;
    Redis::move_slot(&nodes, "{bans}", |_, from, _| {
        let config = shop(&[free_address()], &redis_at(&from.url()));
        control.insert(Node::control(&config, free_address(), &[])).await_status("Redis Cluster");
    });
    control.unwrap().ready().run("ban add 192.0.2.1").expect(0, "Added 1 ban");
}

#[test]
fn an_idle_control_plane_sends_at_most_ten_commands_a_second() {
    let redis = Redis::start();
    let rate = || {
        let lines = redis.monitor();
        let started = Instant::now();
        let sent = lines
            .take_while(|_| started.elapsed().as_secs() < 5)
            .filter(|line| line.contains("127.0.0.1"));
        sent.count() as f64 / 5.0
    };
    let sessions = "[services.shop.sessions]\nkey = 'session:{id}'\nuser_field = 'user'\n";
    let config = format!("{sessions}{}{TAGGED_SET}", redis_at(&redis.url()));
    let site = Site::new(&config);
    site.control.await_status("Watch:   tracking");
    // The first measure may have the scans of the start in it.
    let active = rate().min(rate());
    assert!((1.0..=10.0).contains(&active), "{active}");
    let _standby = Node::control(&shop(&[site.app.address], &config), free_address(), &[]);
    site.control.await_status("standby");
    let standby = rate().min(rate()) - active;
    assert!(standby <= 10.0, "{standby}");
}
