//! One sidecar beside each Tomcat, each pair in a network namespace of its own, behind a round-robin balancer.

use sidegate_harness::{
    fleet::{Node, PROXY_TOKEN, sidegate},
    http::metric,
    nginx::Nginx,
    process::free_address,
    tomcat::{Browser, Tomcat, field},
    wait::eventually,
};

use super::sessions_table;
use crate::{
    network::{GATEWAY, Host, in_own_network, shared_redis, status},
    setup::redis_at,
};

#[test]
fn sidecars_beside_their_tomcats_keep_logins_when_a_pair_dies() {
    in_own_network(|| {
        let hosts = [(); 3].map(|()| Host::new());
        [true, false].into_iter().for_each(|all_instances| pair_dies(&hosts, all_instances));
    });
}

fn pair_dies(hosts: &[Host; 3], all_instances: bool) {
    let (redis, gateway) =
        (shared_redis(), |port: u16| format!("{GATEWAY}:{port}").parse().unwrap());
    let upstreams = if all_instances {
        hosts.iter().map(|host| host.port(8080).to_string()).collect()
    } else {
        vec!["127.0.0.1:8080".to_owned()]
    };
    let config = format!(
        "[services.shop]\nupstreams = {upstreams:?}\ntrusted_proxies = [\"{GATEWAY}\"]\n{}{}",
        sessions_table(),
        redis_at(&redis.url())
    );
    let control =
        Node::control(&config, gateway(free_address().port()), &["--behind-mesh"]).ready();
    let start_pair = |host: &Host| {
        let name = host.address.to_string();
        let inside = host.wrapper();
        let inside = inside.each_ref().map(String::as_str);
        let mut tomcat = Tomcat::start(
            &name,
            ([0, 0, 0, 0], 8080).into(),
            gateway(redis.address.port()),
            "",
            &inside,
        );
        tomcat.address = host.port(8080);
        let mut sidecar = sidegate();
        sidecar.args(["proxy", "--name", &name, "--control", &control.url()]);
        sidecar.args(["--proxy-token", PROXY_TOKEN, "--workers", "1"]);
        sidecar
            .args(["--listen", "0.0.0.0:8090", "--ops-listen", "0.0.0.0:7601", "--state-dir"])
            .arg(control.folder.path());
        (tomcat, host.spawn(&sidecar, "sidecar.log"))
    };
    let mut pairs: Vec<_> = hosts.iter().map(start_pair).collect();
    for (host, (tomcat, _)) in hosts.iter().zip(&pairs) {
        tomcat.await_ready();
        eventually("the sidecar is ready", || status(host.port(7601), "/readyz") == Some(200));
    }
    let front = free_address();
    let servers: String = hosts.iter().map(|host| format!("server {};", host.port(8090))).collect();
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
    let handovers = |hosts: &[Host]| {
        let moved =
            |host: &Host| metric(host.port(7601), "sidegate_handovers_total{outcome=\"moved\"}");
        hosts.iter().map(moved).sum::<f64>()
    };
    let doomed = hosts[0].address.to_string();
    let (affected, before) =
        (servers_of_all().iter().filter(|server| **server == doomed).count() / 4, handovers(hosts));
    drop(pairs.remove(0));
    servers_of_all();
    assert!(
        !all_instances
            || (before, handovers(&hosts[1..])) == (0.0, affected as f64) && affected > 0,
        "{before} {} {affected}",
        handovers(&hosts[1..])
    );
}
