//! Which upstream a request goes to.

use std::{collections::BTreeMap, fs, net::SocketAddr};

use sidegate_harness::{
    fleet::{Node, control, pair, shop},
    grpc,
    http::{Connection, request},
    nginx::Nginx,
    process::{free_address, slow_names, with_hosts},
    upstream::Upstream,
    wait::{eventually, throughout},
};

use crate::setup::Site;

fn choices(address: SocketAddr, clients: &[String]) -> Vec<String> {
    let mut connection = Connection::open(address);
    clients.iter().map(|client| connection.get_for(client, "/").text()).collect()
}

fn tally(choices: Vec<String>) -> Vec<usize> {
    let mut counts = BTreeMap::new();
    choices.into_iter().for_each(|choice| *counts.entry(choice).or_default() += 1);
    counts.into_values().collect()
}

fn weighted(upstreams: &[(SocketAddr, u32)], more: &str) -> String {
    let entries: Vec<_> = upstreams
        .iter()
        .map(|(address, weight)| format!("{{ address = \"{address}\", weight = {weight} }}"))
        .collect();
    format!(
        "[services.shop]\nupstreams = [{}]\ntrusted_proxies = [\"127.0.0.1\"]\n{more}",
        entries.join(", ")
    )
}

#[test]
fn ip_hash_picks_what_nginx_picks() {
    let mut random = fastrand::Rng::with_seed(7);
    let ipv6 = (0..700)
        .map(|_| std::net::Ipv6Addr::from(0x2001_0db8 << 96 | random.u128(..1 << 96)).to_string());
    let clients: Vec<_> = grpc::addresses(0..1300).into_iter().chain(ipv6).collect();
    for (weights, dead) in [
        ([1, 1, 1, 1], None),
        ([1, 3, 2, 5], None),
        ([1, 1, 1, 1], Some(0)),
        ([2, 1, 3, 1], Some(2)),
    ] {
        let addresses = [(); 4].map(|()| free_address());
        let _apps: Vec<_> = (0..4)
            .filter(|&index| Some(index) != dead)
            .map(|index| Upstream::named_at(&index.to_string(), addresses[index]))
            .collect();
        let upstreams: Vec<_> = addresses.into_iter().zip(weights).collect();
        let (front, servers) = (
            free_address(),
            upstreams.iter().map(|(address, weight)| format!("server {address} weight={weight};")),
        );
        let _nginx = Nginx::start(
            front,
            &format!(
                "upstream apps {{ ip_hash; {} keepalive 8; }}
                 server {{ listen {front}; keepalive_requests 100000; set_real_ip_from 127.0.0.1; real_ip_header X-Forwarded-For;
                   location / {{ proxy_pass http://apps; proxy_http_version 1.1; proxy_set_header Connection ''; }} }}",
                servers.collect::<String>()
            ),
        );
        let (_control, sidecar) = pair(&weighted(&upstreams, ""));
        let expected = choices(front, &clients);
        assert_eq!(tally(expected.clone()).len(), 4 - usize::from(dead.is_some()));
        assert!(
            choices(sidecar.address, &clients) == expected,
            "weights {weights:?}, dead {dead:?}"
        );
    }
}

#[test]
fn consistent_hash_moves_only_the_share_of_the_upstream_that_changed() {
    let apps = ["a", "b", "c", "d"].map(Upstream::named);
    let config = |count: usize| {
        shop(
            &apps.iter().rev().take(count).map(|app| app.address).collect::<Vec<_>>(),
            "balance = \"consistent_hash\"",
        )
    };
    let (control, sidecar) = pair(&config(4));
    let clients: Vec<_> =
        (0..1000).map(|number| format!("198.18.{}.{}", number / 250, number % 250)).collect();
    let before = choices(sidecar.address, &clients);
    assert!(
        tally(before.clone()).iter().all(|count| (170..330).contains(count)),
        "{:?}",
        tally(before)
    );
    control.reconfigure(&config(3));
    assert!(
        before
            .iter()
            .zip(choices(sidecar.address, &clients))
            .all(|(before, after)| (*before == after) != (before == "a"))
    );
}

#[test]
fn round_robin_follows_the_weights() {
    let apps = ["a", "b", "c"].map(Upstream::named);
    let (_control, sidecar) = pair(&weighted(
        &[(apps[0].address, 1), (apps[1].address, 2), (apps[2].address, 7)],
        "balance = \"round_robin\"",
    ));
    assert_eq!(tally(choices(sidecar.address, &vec!["192.0.2.1".to_owned(); 100])), [10, 20, 70]);
}

#[test]
fn least_requests_avoids_a_busy_upstream() {
    let apps = ["a", "b"].map(|name| {
        Upstream::new(move |call| {
            if call.request.target() == "/slow" { call.hang() } else { call.answer(200, name) }
        })
    });
    let (_control, sidecar) =
        pair(&shop(&[apps[0].address, apps[1].address], "balance = \"least_requests\""));
    let mut slow = sidecar.connect();
    slow.write(request("GET", "/slow", &[], ""));
    eventually("one is busy", || apps.iter().any(|app| !app.seen().is_empty()));
    let idle = if apps[0].seen().is_empty() { "a" } else { "b" };
    assert_eq!(choices(sidecar.address, &vec!["192.0.2.1".to_owned(); 10]), [idle; 10]);
}

#[test]
fn routes_choose_by_host_and_then_by_the_longest_path() {
    let apps = ["api", "v2", "blog", "wild"].map(Upstream::named);
    let matchers = [
        "path = \"/api\"",
        "path = \"/api/v2/\"",
        "host = \"blog.shop.example\"",
        "host = \"*.shop.example\"",
    ];
    let routes = apps.iter().zip(matchers).map(|(app, matcher)| {
        format!("[[services.shop.routes]]\n{matcher}\nupstreams = [\"{}\"]\n", app.address)
    });
    let own = Upstream::new(|call| {
        if call.request.target() == "/hurried" { call.hang() } else { call.answer(200, "own") }
    });
    let site = Site::before(
        own,
        &(routes.collect::<String>()
            + "[[services.shop.routes]]\npath = \"/hurried\"\ntimeouts = { read = \"200ms\" }"),
    );
    let fetch =
        |host: &str, path: &str| site.sidecar.connect().get(path, &[&format!("Host: {host}")]);
    for (host, path, expected) in [
        ("shop.example", "/api?x", "api"),
        ("shop.example", "//api;a=b/v1", "api"),
        ("shop.example", "/api/v2/x", "v2"),
        ("shop.example", "/apix", "own"),
        ("BLOG.shop.example.:8090", "/api", "blog"),
        ("a.b.shop.example", "/", "wild"),
        ("shop.example", "http://blog.shop.example/x", "blog"),
    ] {
        assert_eq!(fetch(host, path).text(), expected, "{host} {path}");
    }
    assert_eq!(
        [fetch("shop.example", "/hurried").status(), fetch("shop.example", "/x/..;/api").status()],
        [504, 400]
    );
}

#[test]
fn a_name_gives_all_its_addresses_follows_dns_and_keeps_its_last_good_answer() {
    let port = free_address().port();
    let _apps = [2, 3, 4]
        .map(|host| Upstream::named_at(&host.to_string(), ([127, 0, 0, host], port).into()));
    let control = control(&format!(
        "[services.shop]\nupstreams = [\"app.test:{port}\"]\ntrusted_proxies = [\"127.0.0.1\"]"
    ));
    let [first, second] =
        ["127.0.0.2 app.test\n127.0.0.3 app.test\n", "127.0.0.3 app.test\n127.0.0.2 app.test\n"]
            .map(|hosts| {
                Node::sidecar(&control.url(), |command, folder| with_hosts(hosts, folder, &command))
                    .ready()
            });
    let clients = grpc::addresses(0..50);
    assert_eq!(choices(first.address, &clients), choices(second.address, &clients));
    assert_eq!(tally(choices(first.address, &clients)).len(), 2);

    control.ok(&format!("upstream drain 127.0.0.2:{port}"));
    assert_eq!(choices(second.address, &clients), ["3"; 50]);
    fs::write(first.path("hosts"), "127.0.0.4 app.test\n").unwrap();
    eventually("the new address is used", || choices(first.address, &clients) == ["4"; 50]);
    fs::write(first.path("hosts"), "").unwrap();
    control.await_status("cannot resolve app.test");
    throughout(0.5, "the last answer stays", || choices(first.address, &clients[..1]) == ["4"]);
}

#[test]
fn a_slow_name_gets_its_answer_and_holds_up_no_other() {
    let port = free_address().port();
    let _apps = ["2", "3", "4"]
        .map(|host| Upstream::named_at(host, format!("127.0.0.{host}:{port}").parse().unwrap()));
    let control = control(&format!(
        "[services.shop]\nupstreams = ['quick.test:{port}']\nroutes = [{{ path = '/slow', upstreams = ['slow.test:{port}'] }}]"
    ));
    let sidecar = Node::sidecar(&control.url(), |command, folder| {
        let mut command =
            with_hosts("127.0.0.2 quick.test\n127.0.0.4 slow.test\n", folder, &command);
        slow_names(&mut command, folder, 5000);
        command
    })
    .ready();
    let answer = |path| sidecar.connect().get(path, &[]).text();
    assert_eq!(answer("/"), "2");
    fs::write(sidecar.path("hosts"), "127.0.0.3 quick.test\n127.0.0.4 slow.test\n").unwrap();
    eventually("the quick name has moved", || answer("/") == "3");
    eventually("the slow name has its address", || answer("/slow") == "4");
}
