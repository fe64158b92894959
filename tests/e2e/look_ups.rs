//! New members of a watched set that are found by asking about the clients, with no scan.

use std::process::Command;

use sidegate_harness::{
    grpc,
    http::request,
    process::output,
    redis::Redis,
    wait::{eventually, throughout},
};

use crate::setup::{NO_PUSHES, Site, UNTAGGED_SET, meanwhile, redis_at};

/// Enough that a scan is not the quicker way.
const MEMBERS: u32 = 100_000;

/// Only a look-up can find what is added afterwards.
fn watching_without_scans(nodes: &[Redis], spelled: impl Fn(&str) -> String) -> Site {
    let members: Vec<_> =
        grpc::addresses(0..MEMBERS).iter().map(|member| spelled(member)).collect();
    nodes[Redis::holder(nodes, "deny:ips")].add_all("deny:ips", &members);
    let site = Site::new(&(redis_at(&nodes[0].url()) + UNTAGGED_SET));
    nodes.iter().for_each(|node| node.call("ACL SETUSER default -sscan"));
    site
}

#[test]
fn a_client_is_refused_without_a_scan_whether_it_came_before_its_sadd_or_after() {
    for settings in ["", NO_PUSHES] {
        let redis = [Redis::with(settings)];
        let site = watching_without_scans(&redis, |member| format!("\"{member}\""));
        eventually("it has been reported", || {
            site.statuses(["192.0.2.1"]) == [200]
                && site.control.ok("top --once").contains("192.0.2.1")
        });
        redis[0].call("SADD deny:ips \"192.0.2.1\" 2001:db8::1 198.51.100.0/24");
        eventually("it is banned before it comes again", || {
            site.control.ok("why 192.0.2.1").contains("is refused")
        });
        assert_eq!(site.statuses(["2001:db8::1"]), [200]);
        eventually("one request is enough", || {
            site.control.ok("why 2001:db8::1").contains("is refused")
        });

        // The network shows that no scan has run, and one that does lifts nothing.
        assert_eq!(site.statuses(["192.0.2.1", "2001:db8::1", "198.51.100.1"]), [403, 403, 200]);
        redis[0].call("ACL SETUSER default +sscan");
        eventually("the scan finds the rest", || {
            site.statuses(["192.0.2.1", "2001:db8::1", "198.51.100.1"]) == [403; 3]
        });
    }
}

#[test]
fn on_a_cluster_every_one_of_thousands_of_new_clients_is_asked_about() {
    let nodes = Redis::cluster();
    let site = watching_without_scans(&nodes, str::to_owned);
    let clients = grpc::addresses(MEMBERS..MEMBERS + 6000);
    let port = nodes[0].address.port().to_string();
    output(
        Command::new("redis-cli")
            .args(["-c", "-e", "-p", &port, "SADD", "deny:ips"])
            .args(&clients),
    );
    let mut connection = site.sidecar.connect();
    for some in clients.chunks(200) {
        let get = |client| request("GET", "/", &[&format!("X-Forwarded-For: {client}")], "");
        connection.write(some.iter().map(get).collect::<String>());
        for _ in some {
            connection.head().read_body(&mut connection.0).unwrap();
        }
    }
    eventually("all are banned", || {
        site.sidecar.metric("sidegate_bans") == f64::from(MEMBERS + 6000)
    });
}

#[test]
fn a_scan_that_began_earlier_does_not_miss_what_a_look_up_found() {
    let redis = Redis::start();
    redis.add_all("deny:ips", &grpc::addresses(0..MEMBERS));
    let site = Site::new(&(redis_at(&redis.url()) + UNTAGGED_SET));
    let clients = grpc::addresses(MEMBERS..MEMBERS + 1500);
    for client in &clients {
        site.sidecar.status_for(client);
    }
    let adder = || {
        let mut clients = clients.iter();
        let redis = &redis;
        move || {
            clients
                .next()
                .into_iter()
                .for_each(|client| redis.call(&format!("SADD deny:ips {client}")));
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    };
    meanwhile(1, adder, || {
        throughout(6.0, "no member counts as missing", || {
            site.control.json("status")["sources"][0]["removals_waiting"] == 0
        });
    });
}

#[test]
fn without_the_permission_scans_go_on_and_status_names_it() {
    let redis = Redis::with("user default on nopass ~* &* +@all -smismember");
    let site = Site::new(&(redis_at(&redis.url()) + UNTAGGED_SET));
    site.control.await_status("+smismember");
    redis.call("SADD deny:ips 192.0.2.1");
    eventually("it is refused", || site.statuses(["192.0.2.1"]) == [403]);
    redis.call("ACL SETUSER default +smismember");
    eventually("nothing is wrong", || site.control.metric("sidegate_control_problems") == 0.0);
}
