//! One sidecar beside each Tomcat, each pair in a network namespace of its own, behind a round-robin balancer.

use std::{net::SocketAddr, process::Command};

use sidegate_harness::{
    fleet::{Node, Outcome},
    http::{Connection, metric, request},
    nginx::Nginx,
    process::{Process, free_address, output, wrapped},
    redis::Redis,
    tomcat::{Browser, Tomcat, field},
    wait::eventually,
};

use super::sessions_table;
use crate::setup::redis_at;

/// These addresses exist only on a bridge inside the test's own namespace.
fn host(number: usize, port: u16) -> SocketAddr {
    ([198, 18, 0, number as u8 + 1], port).into()
}

fn shell(wrapper: &[&str], script: &str) {
    output(&mut wrapped(wrapper, Command::new("sh").args(["-ec", script])));
}

#[test]
fn sidecars_beside_their_tomcats_keep_logins_when_a_pair_dies() {
    if std::env::var_os("INSIDE_OWN_NETWORK").is_none() {
        let mut again = Command::new("unshare");
        again
            .args(["--map-root-user", "--net"])
            .arg(std::env::current_exe().unwrap())
            .args([std::thread::current().name().unwrap(), "--exact"]);
        Outcome::of(again.env("INSIDE_OWN_NETWORK", "1")).expect(0, "1 passed");
        return;
    }
    shell(
        &["env"],
        "ip link set lo up; ip link add lan type bridge; ip address add 198.18.0.1/24 dev lan; ip link set lan up",
    );
    let folder = tempfile::tempdir().unwrap();
    let holders = [1, 2, 3].map(|number| {
        let holder = Process::spawn(Command::new("unshare").args(["--net", "sh", "-c", "echo made; exec sleep 600"]), &folder.path().join(number.to_string()));
        eventually("the namespace is made", || holder.log().contains("made"));
        shell(&["env"], &format!("ip link add v{number} type veth peer name eth0 netns {}; ip link set v{number} master lan up", holder.id()));
        shell(&["nsenter", "-n", "-t", &holder.id().to_string()], &format!("ip link set lo up; ip address add {}/24 dev eth0; ip link set eth0 up", host(number, 0).ip()));
        holder
    });
    for all_instances in [true, false] {
        pair_dies(&holders, all_instances);
    }
}

fn pair_dies(holders: &[Process; 3], all_instances: bool) {
    let redis = Redis::with("bind 127.0.0.1 198.18.0.1\nprotected-mode no");
    let upstreams = if all_instances {
        [1, 2, 3].map(|number| host(number, 8080).to_string()).to_vec()
    } else {
        vec!["127.0.0.1:8080".to_owned()]
    };
    let config = format!(
        "[services.shop]\nupstreams = {upstreams:?}\ntrusted_proxies = [\"198.18.0.1\"]\n{}{}",
        sessions_table(),
        redis_at(&redis.url())
    );
    let control =
        Node::control(&config, host(0, free_address().port()), &["--behind-mesh"]).ready();
    let start_pair = |number: usize| {
        let id = holders[number - 1].id().to_string();
        let inside = ["nsenter", "-n", "-t", &id];
        let mut tomcat = Tomcat::start(
            &number.to_string(),
            ([0, 0, 0, 0], 8080).into(),
            host(0, redis.address.port()),
            "",
            &inside,
        );
        tomcat.address = host(number, 8080);
        let mut sidecar = sidegate_harness::fleet::sidegate();
        sidecar.args([
            "proxy",
            "--name",
            &id,
            "--control",
            &control.url(),
            "--proxy-token",
            sidegate_harness::fleet::PROXY_TOKEN,
            "--workers",
            "1",
        ]);
        sidecar
            .args(["--listen", "0.0.0.0:8090", "--ops-listen", "0.0.0.0:7601", "--state-dir"])
            .arg(control.folder.path());
        (
            tomcat,
            Process::listening(
                &mut wrapped(&inside, &sidecar),
                &control.path(&id),
                host(number, 7601),
            ),
        )
    };
    let mut pairs: Vec<_> = (1..=3).map(start_pair).collect();
    for (number, (tomcat, _)) in (1..).zip(&pairs) {
        tomcat.await_ready();
        eventually("the sidecar is ready", || {
            Connection::open(host(number, 7601)).send(request("GET", "/readyz", &[], "")).status()
                == 200
        });
    }
    let (front, servers) = (
        free_address(),
        (1..=3).map(|number| format!("server {};", host(number, 8090))).collect::<String>(),
    );
    let _balancer = Nginx::start(
        front,
        &format!(
            "upstream pods {{ {servers} }} server {{ listen {front}; location / {{ proxy_pass http://pods; }} }}"
        ),
    );

    let mut users: Vec<_> = (0..12)
        .map(|number| Browser { address: format!("192.0.{number}.1"), ..Browser::default() })
        .collect();
    users
        .iter_mut()
        .for_each(|browser| drop(browser.visit(front, "/shop/login.action", "user=alice")));
    let mut servers_of_all = || {
        let answers: Vec<_> = users
            .iter_mut()
            .flat_map(|browser| [(); 4].map(|()| browser.visit(front, "/shop/account", "")))
            .collect();
        assert!(answers.iter().all(|answer| field(answer, "user") == "alice"), "{answers:?}");
        answers.iter().map(|answer| field(answer, "server")).collect::<Vec<_>>()
    };
    let handovers = |from: usize| {
        (from..=3)
            .map(|number| metric(host(number, 7601), "sidegate_handovers_total{outcome=\"moved\"}"))
            .sum::<f64>()
    };
    let (affected, before) =
        (servers_of_all().iter().filter(|server| *server == "1").count() / 4, handovers(1));
    drop(pairs.remove(0));
    servers_of_all();
    assert!(
        !all_instances || (before, handovers(2)) == (0.0, affected as f64) && affected > 0,
        "{before} {} {affected}",
        handovers(2)
    );
}
