//! Runs a pod that the API server holds, doing the kubelet's part: volumes, variables, probes and hooks.

use std::{collections::BTreeMap, fs, os::unix::fs::symlink, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;
use sidegate_harness::wait::eventually;

use super::{
    cluster::Cluster,
    container::{Container, Running, volume},
    fields, items, text, words,
};
use crate::network::{Host, status};

pub struct Pod {
    pub object: Value,
    pub running: BTreeMap<String, Running>,
    pub host: Host,
}

impl Pod {
    pub fn new(object: Value) -> Self {
        Self { object, running: BTreeMap::new(), host: Host::new() }
    }

    pub fn name(&self) -> &str {
        text(&self.object["metadata"]["name"])
    }

    pub fn matches(&self, selector: &Value) -> bool {
        let labels = &self.object["metadata"]["labels"];
        selector.is_object() && fields(selector).all(|(name, value)| labels[name] == *value)
    }

    pub fn spec(&self, name: &str) -> &Value {
        let spec = &self.object["spec"];
        let mut all = items(&spec["initContainers"]).chain(items(&spec["containers"]));
        all.find(|container| container["name"] == name).unwrap()
    }

    /// Brings the volumes of ConfigMaps and Secrets up to date.
    pub fn sync(&self, cluster: &Cluster) {
        let namespace = text(&self.object["metadata"]["namespace"]);
        for source in items(&self.object["spec"]["volumes"]) {
            let get = |kind, name: &str| cluster.get(&format!("-n {namespace} {kind} {name}"));
            let folder = volume(&self.host, text(&source["name"]));
            if let Some(name) = source["configMap"]["name"].as_str() {
                project(&folder, &get("configmap", name)["data"], |data| data.into());
            } else if let Some(name) = source["secret"]["secretName"].as_str() {
                let decode = |data: &str| BASE64_STANDARD.decode(data).unwrap();
                project(&folder, &get("secret", name)["data"], decode);
            }
        }
    }

    /// Returns once its startup probe passes. `names` are lines of `/etc/hosts`.
    pub fn start(&mut self, name: &str, names: &str) {
        let spec = self.spec(name);
        let mut container = match text(&spec["image"]) {
            image if image.contains("/sidegate:") => Container::sidegate(),
            _ => Container::system(""),
        };
        let user = spec["securityContext"].get("runAsUser");
        container.user =
            user.unwrap_or(&self.object["spec"]["securityContext"]["runAsUser"]).to_string();
        container.hostname = self.name().to_owned();
        for variable in items(&spec["env"]) {
            let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
                Some(path) => text(path.split('.').fold(&self.object, |at, key| &at[key])).into(),
                None => expand(text(&variable["value"]), &container.environment),
            };
            container.environment.insert(text(&variable["name"]).to_owned(), value);
        }
        for mount in items(&spec["volumeMounts"]) {
            assert!(mount["subPath"].is_null());
            let source = volume(&self.host, text(&mount["name"]));
            container.mount(&source, text(&mount["mountPath"]), mount["readOnly"] != true);
        }
        container.resolve(&self.host, names);
        if spec["command"].is_array() {
            container.entrypoint = words(&spec["command"]);
        }
        let arguments = items(&spec["args"]).map(|word| expand(text(word), &container.environment));
        let running =
            container.start(&self.host, &Vec::from_iter(arguments), &format!("{name}.log"));
        let has_probe = spec["startupProbe"].is_object();
        self.running.insert(name.to_owned(), running);
        eventually("it has started", || !has_probe || self.passes(name, "startupProbe"));
    }

    /// A container's port, by its name or number.
    pub fn port(&self, name: &str, port: &Value) -> std::net::SocketAddr {
        let mut ports = items(&self.spec(name)["ports"]);
        let found = ports.find(|own| own["name"] == *port || own["containerPort"] == *port);
        self.host.port(found.unwrap()["containerPort"].as_u64().unwrap() as u16)
    }

    pub fn passes(&self, name: &str, probe: &str) -> bool {
        let get = &self.spec(name)[probe]["httpGet"];
        status(self.port(name, &get["port"]), text(&get["path"])) == Some(200)
    }

    pub fn run_stop_hook(&self, name: &str) {
        let hook = &self.spec(name)["lifecycle"]["preStop"];
        self.running[name].exec(&words(&hook["exec"]["command"])).expect(0, "");
    }
}

fn expand(text: &str, variables: &BTreeMap<String, String>) -> String {
    variables
        .iter()
        .fold(text.to_owned(), |text, (name, value)| text.replace(&format!("$({name})"), value))
}

/// Each key is a link through `..data`, which is swapped for a link to a new folder.
fn project(folder: &Path, data: &Value, decode: impl Fn(&str) -> Vec<u8>) {
    let (version, old) = (format!("..{}", fastrand::u64(..)), fs::read_link(folder.join("..data")));
    fs::create_dir(folder.join(&version)).unwrap();
    for (key, value) in fields(data) {
        fs::write(folder.join(&version).join(key), decode(text(value))).unwrap();
        if !folder.join(key).is_symlink() {
            symlink(format!("..data/{key}"), folder.join(key)).unwrap();
        }
    }
    symlink(version, folder.join("..new")).unwrap();
    fs::rename(folder.join("..new"), folder.join("..data")).unwrap();
    old.into_iter().for_each(|old| fs::remove_dir_all(folder.join(old)).unwrap());
}
