//! The Helm chart and the sidecar example, by the steps of their walk-through.

use std::fs;

use serde_json::Value;
use sidegate_harness::{
    fleet::Outcome,
    http::Connection,
    wait::{eventually, throughout},
};

use super::{
    cluster::Cluster,
    kubelet::Pod,
    manual::{block, shell, workplace},
    text, words,
};
use crate::network::{GATEWAY, fetch, in_own_network, localized, shared_redis};

const PAGE: &str = "docs/deploy-kubernetes.md";
const BANNED: &str = "192.0.2.7";

#[test]
#[ignore = "needs Helm, which Debian does not package; tests/run includes it when it can"]
fn the_chart_refuses_values_that_cannot_work() {
    let folder = workplace();
    fs::write(folder.path().join("alone.toml"), "# [redis]\n[services.shop]\n").unwrap();
    let helm = |verb: &str, values: &str| {
        Outcome::of(&mut shell(
            folder.path(),
            &format!("helm {verb} deploy/helm/sidegate {values}"),
        ))
    };
    let least = "--set image=sidegate:1 --set-file config=alone.toml";
    helm("lint --strict", least).expect(0, "0 chart(s) failed");
    helm("template", least).expect(0, "replicas: 1\n");
    helm("template", "--set image=sidegate:1").expect(1, "--set-file config=");
    helm("template", "--set-file config=alone.toml").expect(1, "--set image=");
    helm("template", &format!("{least} --set replicas=2")).expect(1, "needs [redis]");
    helm("template", &format!("{least} --set replicaCount=2")).expect(1, "replicaCount");
}

/// What cluster DNS would answer. A Service's own name leads to its last pod.
fn names(services: &[Value], pods: &[Pod]) -> String {
    let mut lines = format!("{GATEWAY} redis.internal\n");
    for service in services {
        let (name, spec) = (text(&service["metadata"]["name"]), &service["spec"]);
        let domain = format!("{name}.{}.svc", text(&service["metadata"]["namespace"]));
        let mut members = pods.iter().filter(|pod| pod.matches(&spec["selector"]));
        if spec["clusterIP"] == "None" {
            for pod in members.filter(|pod| pod.object["spec"]["subdomain"] == name) {
                lines += &format!("{} {}.{domain}\n", pod.host.address, pod.name());
            }
        } else {
            let (pod, port) = (members.next_back().unwrap(), &spec["ports"][0]);
            assert_eq!(port["port"], pod.port("control", &port["targetPort"]).port());
            lines += &format!("{} {domain}\n", pod.host.address);
        }
    }
    lines
}

struct Installation {
    shops: [Pod; 2],
    controls: [Pod; 2],
    names: String,
    cluster: Cluster,
}

impl Installation {
    fn by_the_manual() -> Self {
        let cluster = Cluster::start();
        let config = localized(&block(PAGE, "Control planes", "toml"));
        fs::write(cluster.folder.path().join("sidegate.toml"), config).unwrap();
        for heading in ["Namespaces", "Tokens and certificates", "Control planes", "Sidecars"] {
            cluster.run(&block(PAGE, heading, "sh"));
        }
        let controls = cluster.await_pods("sidegate").map(Pod::new);
        let shops = cluster.await_pods("shop").map(Pod::new);
        controls.iter().chain(&shops).for_each(|pod| pod.sync(&cluster));
        let names = names(&cluster.list("services -n sidegate"), &controls);
        Self { shops, controls, names, cluster }
    }

    fn answer(&self, shop: usize, client: &str) -> Option<u16> {
        fetch(self.shops[shop].host.port(8090), "/", client).map(|answer| answer.status())
    }

    fn admits_only_restricted_pods_and_covers_them_with_a_budget(&self) {
        Outcome::of(&mut self.cluster.shell("kubectl -n shop run plain --image=nginx"))
            .expect(1, "violates PodSecurity");
        let policy = block(PAGE, "Keeping clients off the app's port", "yaml");
        self.cluster.run(&format!("kubectl -n shop apply -f - <<'END'\n{policy}END"));
        assert_eq!(self.cluster.list("pvc -n sidegate").len(), 2);
        eventually("the budget counts both pods", || {
            self.cluster.get("pdb -n sidegate sidegate")["status"]["expectedPods"] == 2
        });
    }

    /// The Service leads to the second control plane, so sidecars go through a standby.
    fn starts_in_any_order(&mut self) {
        self.shops[0].start("sidegate", &self.names);
        self.shops[0].start("app", &self.names);
        assert!(!self.shops[0].passes("sidegate", "readinessProbe"));
        self.controls[0].start("control", &self.names);
        eventually("it is active", || {
            self.controls[0].running["control"].run("sidegate probe").code == 0
        });
        self.controls[1].start("control", &self.names);
        self.controls[1].running["control"].run("sidegate probe").expect(1, "not active");
        for probe in ["readinessProbe", "livenessProbe"] {
            assert!(self.controls.iter().all(|pod| pod.passes("control", probe)));
        }

        let shop = &mut self.shops[1];
        shop.start("sidegate", &self.names);
        eventually("it waits for its app", || {
            shop.running["sidegate"].run("sidegate probe").text.contains("no upstream is healthy")
        });
        assert!(shop.passes("sidegate", "livenessProbe"));
        shop.start("app", &self.names);
        let service = &self.cluster.get("service -n shop shop")["spec"];
        for shop in &self.shops {
            eventually("the pod is ready", || shop.passes("sidegate", "readinessProbe"));
            assert!(shop.matches(&service["selector"]));
            let address = shop.port("sidegate", &service["ports"][0]["targetPort"]);
            assert_eq!(fetch(address, "/", BANNED).unwrap().text(), format!("Hello, {BANNED}\n"));
            assert!(Connection::try_open(shop.host.port(8080), None).is_err());
        }
    }

    fn takes_a_ban_through_the_standby(&self) {
        let said = block(PAGE, "Check it", "sh").lines().fold(String::new(), |said, line| {
            let exec = line.strip_prefix("kubectl -n sidegate exec ").unwrap();
            let (name, command) = exec.split_once(" -- ").unwrap();
            let pod = self.controls.iter().find(|pod| pod.name() == name).unwrap();
            said + &pod.running["control"].run(command).expect(0, "")
        });
        assert!(said.contains("In force on 2 sidecars") && !said.contains("PROBLEMS"), "{said}");
        assert!(self.shops.iter().all(|shop| said.contains(shop.name())), "{said}");
        assert_eq!([0, 1].map(|shop| self.answer(shop, BANNED)), [Some(403); 2]);
    }

    fn follows_a_new_config_and_certificate_with_the_same_pods(&self) {
        let template = || self.cluster.get("statefulset -n sidegate sidegate")["spec"].clone();
        let before = template();
        self.cluster.run("echo 'refusal = { status = 410 }' >>sidegate.toml");
        self.cluster.run(&block(PAGE, "Control planes", "sh"));
        self.cluster.run(&block(PAGE, "Tokens and certificates", "sh"));
        assert_eq!(template(), before);
        for pod in &self.controls {
            pod.sync(&self.cluster);
            let log = || pod.running["control"].process.log();
            eventually("it has the new config and certificate", || {
                log().contains("config reloaded") && log().contains("certificates reloaded")
            });
        }
        eventually("the new config is in force", || self.answer(0, BANNED) == Some(410));
    }

    fn outlives_the_active_control_plane_and_a_killed_sidecar(&mut self) {
        self.controls[0].running.get_mut("control").unwrap().stop();
        self.shops[0].running.remove("sidegate");
        self.shops[0].start("sidegate", &self.names);
        assert_eq!(self.answer(0, BANNED), Some(410));
        self.controls[1].running["control"]
            .run("sidegate ban add 192.0.2.8 --timeout 30s")
            .expect(0, "In force on 2 sidecars");
    }

    fn drains_a_deleted_pod_before_its_app_stops(&mut self) {
        let shop = &mut self.shops[0];
        let arguments = words(&shop.spec("sidegate")["args"]);
        let drain =
            arguments.iter().filter_map(|word| word.strip_prefix("--drain-")?.split_once('='));
        let drain: Vec<u64> =
            drain.map(|(_, time)| time.trim_end_matches('s').parse().unwrap()).collect();
        let pause = shop.spec("app")["lifecycle"]["preStop"]["sleep"]["seconds"].as_u64().unwrap();
        let grace = shop.object["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap();
        assert!(drain[0] + drain[1] < pause && pause < grace);

        let mut kept = Connection::open(shop.host.port(8090));
        shop.run_stop_hook("sidegate");
        eventually("a client is asked to reconnect", || {
            kept.get("/", &[]).header("connection") == Some("close")
        });
        assert!(!shop.passes("sidegate", "readinessProbe"));
        throughout(1.0, "it still serves", || self.answer(0, "192.0.2.1") == Some(200));
        assert!(self.shops[0].running.get_mut("sidegate").unwrap().process.exit_status().success());
        self.controls[1].running["control"]
            .run("sidegate ban add 192.0.2.9")
            .expect(0, "In force on 1 sidecar");
    }

    /// The new pods get the old ones' volumes, and Redis has lost everything.
    fn keeps_its_bans_in_new_pods_with_mutual_tls(&mut self, empty_redis: impl FnOnce()) {
        self.controls[1].running.get_mut("control").unwrap().stop();
        empty_redis();
        let upgrade = block(PAGE, "Control planes", "sh");
        self.cluster.run(&format!("{} --set tls.mutual=true", upgrade.trim()));
        eventually("the controller has seen the change", || {
            let set = self.cluster.get("statefulset -n sidegate sidegate");
            set["status"]["observedGeneration"] == set["metadata"]["generation"]
        });
        self.cluster.run("kubectl -n sidegate delete pods --all");
        for (pod, object) in self.controls.iter_mut().zip(self.cluster.await_pods::<2>("sidegate"))
        {
            pod.object = object;
            pod.start("control", &self.names);
        }
        for pod in &self.controls {
            eventually("it knows the last ban", || {
                pod.running["control"].run("sidegate why 192.0.2.9").text.contains("is refused")
            });
        }
        self.shops[1].running["sidegate"]
            .run("sidegate status --control https://sidegate.sidegate.svc:7600 --control-ca /etc/sidegate/ca.crt --admin-token any")
            .expect(1, "cannot reach a control plane");
    }
}

/// One test, since an API server is slow to start.
#[test]
#[ignore = "needs Kubernetes and Helm, which Debian does not package; tests/run includes it when it can"]
fn the_kubernetes_walk_through_gives_a_fleet_that_lives_through_changes() {
    in_own_network(|| {
        let (redis, mut fleet) = (shared_redis(), Installation::by_the_manual());
        fleet.admits_only_restricted_pods_and_covers_them_with_a_budget();
        fleet.starts_in_any_order();
        fleet.takes_a_ban_through_the_standby();
        fleet.follows_a_new_config_and_certificate_with_the_same_pods();
        fleet.outlives_the_active_control_plane_and_a_killed_sidecar();
        fleet.drains_a_deleted_pod_before_its_app_stops();
        fleet.keeps_its_bans_in_new_pods_with_mutual_tls(|| redis.call("FLUSHALL"));
    });
}
