//! The walk-through for VMs, with real Redis, Tomcat and HAProxy.

use std::{fs, net::SocketAddr, path::Path, process::Command};

use sidegate_harness::{
    certificates::Authority,
    fleet::Outcome,
    http::Connection,
    process::{Process, output},
    redis::Redis,
    tomcat::{Browser, field},
    wait::eventually,
};

use super::{
    container::Running,
    manual::{block, section, shell, workplace},
    release::pack,
    repository,
    systemd::Vm,
};
use crate::network::{GATEWAY, in_own_network, localized, shared_redis, status};
use crate::setup::{curl, meanwhile};

const PAGE: &str = "docs/deploy-vms.md";
const NAMES: [&str; 4] = ["control-1", "control-2", "web-1", "web-2"];
/// A cleartext port that the test adds to the load balancer.
const BALANCER: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 80);

fn step(heading: &str) -> String {
    block(PAGE, heading, "sh")
}

/// The example shop with the manual's valve, on each host's loopback.
fn start_tomcats(desk: &Path, webs: [&Vm; 2]) -> [Process; 2] {
    let (script, apps) = (repository("deploy/example/tomcat"), desk.join("apps"));
    output(
        Command::new(&script)
            .arg("build")
            .arg(&apps)
            .arg(repository("tests/e2e/deploy/Client.java")),
    );
    let (context, valve) = (apps.join("shop/META-INF/context.xml"), block(PAGE, "Tomcat", "xml"));
    let text = fs::read_to_string(&context).unwrap();
    fs::write(context, text.replace("</Context>", &format!("{valve}</Context>"))).unwrap();
    webs.map(|vm| {
        let mut command = Command::new(&script);
        command.arg("run").arg(&apps).arg(vm.path("tomcat")).arg(vm.host.address.to_string());
        vm.host.spawn(command.args(["127.0.0.1:8080", &format!("{GATEWAY}:6379")]), "tomcat.log")
    })
}

fn start_balancer(desk: &Path, webs: [&Vm; 2], authority: &Authority) -> Process {
    let (pair, pem) = (authority.issue("shop.example"), desk.join("shop.pem"));
    fs::write(&pem, [pair.cert, pair.key].map(|file| fs::read(file).unwrap()).concat()).unwrap();
    let config = block(PAGE, "The load balancer", "haproxy")
        .replace("/etc/haproxy/shop.pem", &format!("{}\n    bind {BALANCER}", pem.display()))
        .replace("web-1.internal", &webs[0].host.address.to_string())
        .replace("web-2.internal", &webs[1].host.address.to_string());
    fs::write(desk.join("haproxy.cfg"), format!("global\n    maxconn 100\n{config}")).unwrap();
    Process::listening(
        &mut shell(desk, "exec haproxy -f haproxy.cfg"),
        &desk.join("haproxy.log"),
        BALANCER,
    )
}

/// Copies to a VM what its step names, and follows the step.
fn install(desk: &Path, vm: &Vm, heading: &str, unit: &str) -> Running {
    let (step, home) = (step(heading), vm.path("/root"));
    for folder in ["dist", "secrets"] {
        for file in fs::read_dir(desk.join(folder)).unwrap().map(Result::unwrap) {
            if folder == "dist" || step.contains(file.file_name().to_str().unwrap()) {
                fs::copy(file.path(), home.join(file.file_name())).unwrap();
            }
        }
    }
    fs::write(home.join("sidegate.toml"), localized(&block(PAGE, "Control planes", "toml")))
        .unwrap();
    vm.run(&(self::step("Install") + &step)).expect(0, "OK");
    assert_eq!(vm.run(&format!("systemd-analyze verify {unit}.service")).expect(0, ""), "");
    vm.start(unit)
}

fn the_apps_writes_make_and_end_a_login(redis: &Redis) {
    let table = section(PAGE, "What the app writes to Redis");
    let write = |when: &str, id: &str| {
        let row = table.lines().find(|row| row.starts_with(&format!("| {when}"))).unwrap();
        row.split('|').nth(2).unwrap().split('`').skip(1).step_by(2).for_each(|line| {
            redis.call(&line.replace("session:ID", &format!("session:{id}")));
        });
    };
    // Tomcat does not know this id, so the first request is a handover, which gives another.
    let mut browser = Browser::default();
    browser.cookies.insert("JSESSIONID".to_owned(), "5F3A9C0E".to_owned());
    write("At login", browser.id());
    write("An attribute", browser.id());
    let page = browser.visit(BALANCER, "/shop/admin/users", "");
    assert_eq!([field(&page, "user"), field(&page, "cart")], ["alice", "teapot"]);

    for (when, refusal) in [("Permissions change", 403), ("The app ends", 401)] {
        write(when, browser.id());
        eventually(when, || browser.visit(BALANCER, "/shop/admin/users", "").status() == refusal);
    }
}

#[test]
fn the_walk_through_for_vms_gives_a_fleet_that_restarts_without_losing_a_request() {
    in_own_network(|| {
        let (folder, redis, vms) = (workplace(), shared_redis(), NAMES.map(Vm::new));
        let (desk, webs, authority) = (folder.path(), [&vms[2], &vms[3]], Authority::default());
        let names = NAMES
            .iter()
            .zip(&vms)
            .map(|(name, vm)| format!("{} {name}.internal\n", vm.host.address));
        let names = names.collect::<String>() + GATEWAY + " redis.internal\n";
        vms.iter().for_each(|vm| fs::write(vm.path("/etc/hosts"), &names).unwrap());

        let _tomcats = start_tomcats(desk, webs);
        pack(desk);
        Outcome::of(&mut shell(desk, &step("Tokens and certificates"))).expect(0, "");
        let controls = [0, 1].map(|n| install(desk, &vms[n], "Control planes", "sidegate-control"));
        let mut sidecars = webs.map(|vm| install(desk, vm, "Sidecars", "sidegate-proxy"));
        for vm in webs {
            eventually("the app is up", || {
                status(vm.host.port(8090), "/shop/static/x") == Some(200)
            });
            eventually("the host is ready", || vm.run("sidegate probe").code == 0);
            assert!(Connection::try_open(vm.host.port(8080), None).is_err());
        }
        let balancer = start_balancer(desk, webs, &authority);

        output(Command::new("cp").arg("-r").arg(desk.join("secrets")).arg(vms[0].path("/root")));
        vms[0].run(&step("Check it")).expect(0, "In force on 2 sidecars");
        for (n, name) in NAMES[..2].iter().enumerate() {
            controls[n]
                .run(&format!("sidegate status --control https://{name}.internal:7600"))
                .expect(0, "web-2:8090");
        }
        let forged =
            "-H X-Forwarded-For:192.0.2.9 -H X-Real-IP:192.0.2.9 -H X-Forwarded-Host:evil.example";
        curl(&format!(
            "--cacert {} --interface 127.0.0.9 {forged} https://127.0.0.1/shop/static/client",
            authority.cert
        ))
        .expect(0, "127.0.0.9 https://127.0.0.1/shop/static/client 127.0.0.1");
        the_apps_writes_make_and_end_a_login(&redis);

        vms[2].reload("sidegate-proxy", &sidecars[0]).expect(0, "");
        vms[0].reload("sidegate-control", &controls[0]).expect(0, "is valid");
        vms[0].run("echo oops >>/etc/sidegate/control/sidegate.toml").expect(0, "");
        vms[0].reload("sidegate-control", &controls[0]).expect(1, "sidegate.toml:");

        let mut browser = Browser::default();
        let server = field(&browser.visit(BALANCER, "/shop/login.action", "user=bob"), "server");
        let used = webs.iter().position(|vm| vm.host.address.to_string() == server).unwrap();
        let user = || {
            let mut browser = browser.clone();
            move || {
                assert_eq!(field(&browser.visit(BALANCER, "/shop/cart", "item=cup"), "user"), "bob")
            }
        };
        meanwhile(1, user, || {
            let seen = balancer.log().len();
            let says = |words| balancer.log()[seen..].contains(words);
            sidecars[used].stop();
            assert!(
                says("is DOWN, reason: Layer7 wrong status"),
                "it left before it was taken out"
            );
            sidecars[used] = webs[used].start("sidegate-proxy");
            eventually("the host is back", || says(" is UP"));
        });
    });
}
