//! The Compose stack: read by Compose, and then run service by service.

use std::{collections::BTreeMap, fs, path::Path, process::Command};

use serde_json::Value;
use sidegate_harness::{fleet::Outcome, http, nginx, process::output, wait::eventually};

use super::{
    container::{Container, Running, volume},
    fields, items,
    manual::{block, shell},
    repository, text, words,
};
use crate::network::{GATEWAY, Host, in_own_network, status};

fn start(stack: &Value, name: &str, hosts: &BTreeMap<&str, Host>) -> Running {
    let (service, host) = (&stack["services"][name], &hosts[name]);
    let mut arguments = words(&service["command"]);
    let mut container = if name == "redis" {
        // As its image sets them.
        arguments.extend(["--protected-mode", "no", "--dir", "/data"].map(str::to_owned));
        Container::system(name)
    } else {
        let build = &service["build"];
        assert!(Path::new(text(&build["context"])).join(text(&build["dockerfile"])).exists());
        let mut image = Container::sidegate();
        image.hostname = text(&service["hostname"]).to_owned();
        image
    };
    let settings = fields(&service["environment"]);
    container.environment.extend(settings.map(|(name, value)| (name.clone(), text(value).into())));
    for mount in items(&service["volumes"]) {
        let source = text(&mount["source"]);
        let source = if mount["type"] == "bind" { source.into() } else { volume(host, source) };
        container.mount(&source, text(&mount["target"]), mount["read_only"] != true);
    }
    for secret in items(&service["secrets"]) {
        let file = text(&stack["secrets"][text(&secret["source"])]["file"]);
        container.mount(Path::new(file), text(&secret["target"]), false);
    }
    let near = hosts.iter().filter(|(other, _)| share_a_network(stack, name, other));
    let names: String = near.map(|(other, host)| format!("{} {other}\n", host.address)).collect();
    container.resolve(host, &names);
    container.start(host, &arguments, "log")
}

fn share_a_network(stack: &Value, one: &str, other: &str) -> bool {
    let networks = |name| &stack["services"][name]["networks"];
    fields(networks(one)).any(|(network, _)| networks(other).get(network).is_some())
}

#[test]
#[ignore = "needs Compose 2, which Debian 12 does not package; tests/run includes it when it can"]
fn the_compose_stack_serves_bans_and_follows_its_config() {
    in_own_network(|| {
        let folder = tempfile::tempdir().unwrap();
        output(Command::new("cp").arg("-r").arg(repository("deploy")).arg(folder.path()));
        let steps = block("docs/deploy-vms.md", "One host, with Compose", "sh");
        let (preparation, uses) = steps.split_once("docker compose up --build --wait\n").unwrap();
        let script = format!("{{ {preparation} }} >&2; docker-compose config --format json");
        let stack: Value =
            serde_json::from_str(&output(&mut shell(folder.path(), &script))).unwrap();
        let services = &stack["services"];
        assert!(services["app"]["ports"].is_null() && services["redis"]["ports"].is_null());
        assert!(
            !share_a_network(&stack, "redis", "app") && !share_a_network(&stack, "redis", "proxy")
        );

        let hosts: BTreeMap<_, _> =
            fields(services).map(|(name, _)| (name.as_str(), Host::new())).collect();
        let page = "server { listen 80; return 200 app; }";
        let app = nginx::command(hosts["app"].folder.path(), "master_process off;", page);
        let _app = hosts["app"].spawn(&app, "log");
        let mut running = BTreeMap::from(
            ["redis", "control", "proxy"].map(|name| (name, start(&stack, name, &hosts))),
        );
        for name in ["control", "proxy"] {
            let check = words(&services[name]["healthcheck"]["test"]);
            eventually("it is healthy", || running[name].exec(&check[1..]).code == 0);
        }
        let site =
            hosts["proxy"].port(services["proxy"]["ports"][0]["target"].as_u64().unwrap() as u16);
        eventually("the app answers", || http::get(site, "/").text() == "app");

        for line in uses.lines() {
            let exec = line.strip_prefix("docker compose exec ").unwrap();
            let (service, command) = exec.split_once(' ').unwrap();
            running[service].run(command).expect(0, "");
        }
        let ops = hosts["proxy"].port(7601);
        eventually("the sidecar has both bans", || http::metric(ops, "sidegate_bans") == 2.0);

        let edit = "cd deploy/compose/config; sed -i '$a refusal = { status = 410 }' sidegate.toml";
        Outcome::of(&mut shell(folder.path(), edit)).expect(0, "");
        running["control"].run(&format!("sidegate ban add {GATEWAY}")).expect(0, "on 1 sidecar");
        eventually("the new config is in force", || status(site, "/") == Some(410));

        let renew = shell(folder.path(), preparation).output().unwrap();
        assert!(renew.status.success());
        eventually("the new certificate is in use", || {
            running["control"].process.log().contains("certificates reloaded")
        });

        running.get_mut("control").unwrap().stop();
        drop(running.remove("proxy"));
        let _proxy = start(&stack, "proxy", &hosts);
        eventually("a new container serves from the volume", || status(site, "/") == Some(410));
        assert!(
            fs::exists(volume(&hosts["control"], "control").join("control/store.redb")).unwrap()
        );
    });
}
