//! The alert rules and the dashboard.

use std::{collections::BTreeSet, fs, process::Command};

use serde_json::{Value, json};
use sidegate_harness::{
    certificates::Authority,
    fleet::{Node, Outcome, shop},
    http,
    process::{Process, free_address},
    wait::eventually,
};

use super::{items, manual::section, read, repository, text};
use crate::network::status;
use crate::setup::{Site, curl, limit};

const RULES: &str = "deploy/monitoring/alerts.yaml";
const UNIT_TESTS: &str = "tests/e2e/deploy/alerts.test.yaml";

#[test]
fn each_alert_fires_when_it_should_and_is_in_the_manual() {
    let promtool = |arguments: &[&str], file| {
        Outcome::of(Command::new("promtool").args(arguments).arg(repository(file)))
    };
    promtool(&["check", "rules", "--lint-fatal"], RULES).expect(0, "SUCCESS");
    promtool(&["test", "rules"], UNIT_TESTS).expect(0, "SUCCESS");
    let manual = section("docs/operation.md", "Alerts and the dashboard");
    for rest in read(RULES).split("- alert: Sidegate").skip(1) {
        let name = rest.lines().next().unwrap();
        assert!(read(UNIT_TESTS).contains(&format!("\"Sidegate{name}\"")), "{name} has no test");
        assert!(manual.contains(&format!("| `{name}` |")), "{name} is not in the manual");
    }
}

/// Each metric in a text, once for each value that it demands of a label.
fn selectors(text: &str) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for (start, _) in text.match_indices("sidegate_") {
        let end = text[start..].find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap();
        let (name, rest) = text[start..].split_at(end);
        found.insert(name.to_owned());
        let labels = rest.strip_prefix('{').and_then(|rest| rest.split_once("\"}"));
        if let Some((label, values)) = labels.and_then(|(labels, _)| labels.split_once("=~\"")) {
            found.extend(values.split('|').map(|value| format!("{name}{{{label}=\"{value}\"}}")));
        }
    }
    found
}

#[test]
fn prometheus_has_data_for_every_rule_and_panel() {
    // The second automatic ban finds no room, which gives the control plane a bound to report.
    let banning = limit("rate = \"1/h\"\nban = { after = 1, within = \"1m\", for = \"1h\" }");
    let site = Site::new(&format!("{banning}[blacklist]\nmax_auto_bans = 1"));
    // Only a node with a certificate has its expiry to report.
    let identity = Authority::default();
    let pair = identity.issue("shop.example");
    let tls = ["--tls-cert", &pair.cert, "--tls-key", &pair.key];
    let secure_sidecar = Node::sidecar_with(&site.control.url(), &tls).ready();
    let secure_control = Node::control(&shop(&[free_address()], ""), free_address(), &tls);
    let (address, file) = (free_address(), site.control.path("prometheus.json"));
    let job = |name, ops| json!({ "job_name": name, "static_configs": [{ "targets": [ops] }] });
    let config = json!({
        "global": { "scrape_interval": "250ms", "evaluation_interval": "250ms" },
        "rule_files": [repository(RULES)],
        "scrape_configs": [job("control", site.control.ops), job("shop", site.sidecar.ops), job("secure-control", secure_control.ops), job("secure-shop", secure_sidecar.ops)],
    });
    fs::write(&file, config.to_string()).unwrap();
    let mut command = Command::new("prometheus");
    command.arg(format!("--web.listen-address={address}")).arg("--config.file").arg(file);
    command.arg("--storage.tsdb.path").arg(site.control.path("prometheus"));
    let _prometheus = Process::spawn(&mut command, &site.control.path("prometheus.log"));
    eventually("Prometheus is ready", || status(address, "/-/ready") == Some(200));

    let await_data = |query: &str| {
        fs::write(site.control.path("query"), query).unwrap();
        let file = site.control.path("query").display().to_string();
        eventually(&format!("there is data for {query}"), || {
            site.statuses(["192.0.2.1", "192.0.2.2"]);
            let oversized = format!("X-Large: {}", "x".repeat(65 << 10));
            let _ = site.sidecar.connect().try_send(http::request("GET", "/", &[&oversized], ""));
            let answer =
                curl(&format!("--data-urlencode query@{file} http://{address}/api/v1/query"));
            let answer: Value = serde_json::from_str(&answer.expect(0, "\"success\"")).unwrap();
            items(&answer["data"]["result"]).count() > 0
        });
    };
    let dashboard: Value = serde_json::from_str(&read("deploy/monitoring/dashboard.json")).unwrap();
    let queries = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]));
    let queries: Vec<_> = queries
        .map(|query| text(&query["expr"]).replace("$job", "shop").replace("$__rate_interval", "1m"))
        .collect();
    let named = selectors(
        &[&read(RULES), &queries.join("\n"), &dashboard["templating"].to_string()]
            .map(String::as_str)
            .join("\n"),
    );
    assert!(queries.len() > 15 && named.contains("sidegate_requests_total{decision=\"failed\"}"));
    named.iter().chain(&queries).for_each(|query| await_data(query));
    await_data("ALERTS{alertname=\"SidegateControlTableFull\", bound=\"auto_bans\"}");
}
