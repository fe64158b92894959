//! A real API server with etcd and the controllers that make pods. It has no nodes, and must run in a network of its own.

use std::{fs, process::Command};

use serde_json::{Value, json};
use sidegate_harness::{
    certificates::Authority,
    fleet::Outcome,
    process::{Process, output},
    wait::eventually,
};
use tempfile::TempDir;

use super::{
    items,
    manual::{shell, workplace},
};
use crate::network::GATEWAY;

pub struct Cluster {
    _servers: Vec<Process>,
    /// The home of a reader whose kubectl is set up for it.
    pub folder: TempDir,
    _authority: Authority,
}

impl Cluster {
    pub fn start() -> Self {
        let (folder, authority) = (workplace(), Authority::default());
        let (pair, home) = (authority.issue("api"), folder.path().to_owned());
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{ "name": "test", "cluster": { "server": "https://127.0.0.1:6443", "certificate-authority": authority.cert } }],
            "users": [{ "name": "test", "user": { "token": "token-for-tests" } }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
        });
        fs::create_dir(home.join(".kube")).unwrap();
        fs::write(home.join(".kube/config"), config.to_string()).unwrap();
        fs::write(home.join("users.csv"), "token-for-tests,test,1,system:masters\n").unwrap();
        let start = |line: &str| {
            let log = home.join(format!("{}.log", line.split(' ').next().unwrap()));
            Process::spawn(&mut shell(&home, &format!("exec {}", line.replace('\n', " "))), &log)
        };
        let (cert, key) = (&pair.cert, &pair.key);
        let mut servers = vec![
            start(
                "etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
                 --listen-peer-urls http://127.0.0.1:2380",
            ),
            start(&format!(
                "kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address {GATEWAY}
                 --tls-cert-file {cert} --tls-private-key-file {key} --token-auth-file users.csv --authorization-mode RBAC
                 --service-account-key-file {cert} --service-account-signing-key-file {key} --service-account-issuer test
                 --service-cluster-ip-range 198.19.0.0/24"
            )),
        ];
        eventually("the API server is ready", || {
            assert!(!servers.iter_mut().any(Process::has_exited));
            Outcome::of(&mut shell(&home, "kubectl get --raw /readyz")).code == 0
        });
        servers.push(start(
            "kube-controller-manager --kubeconfig .kube/config --secure-port 0 --leader-elect=false
             --controllers statefulset,deployment,replicaset,serviceaccount,disruption",
        ));
        Self { _servers: servers, folder, _authority: authority }
    }

    pub fn shell(&self, script: &str) -> Command {
        shell(self.folder.path(), script)
    }

    /// It must succeed, and draw no warning from the API server.
    #[track_caller]
    pub fn run(&self, script: &str) {
        let said = Outcome::of(&mut self.shell(script)).expect(0, "");
        assert!(!said.contains("Warning:"), "{said}");
    }

    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&output(&mut self.shell(&format!("kubectl get -o json {what}"))))
            .unwrap()
    }

    pub fn list(&self, what: &str) -> Vec<Value> {
        items(&self.get(what)["items"]).cloned().collect()
    }

    /// Only pods that passed admission exist.
    pub fn await_pods<const N: usize>(&self, namespace: &str) -> [Value; N] {
        let mut pods = Vec::new();
        eventually(&format!("{namespace} has {N} pods"), || {
            pods = self.list(&format!("pods -n {namespace}"));
            pods.len() == N
        });
        pods.try_into().unwrap()
    }
}
