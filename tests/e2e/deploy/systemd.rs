//! A VM for the systemd units. systemd's own tools read them, and their commands run as the units describe.

use std::{fs, path::PathBuf, process::Command};

use sidegate_harness::fleet::Outcome;

use super::{
    container::{Container, Running, volume},
    repository,
};
use crate::network::Host;

pub struct Vm {
    pub host: Host,
    name: String,
}

impl Vm {
    pub fn new(name: &str) -> Self {
        let vm = Self { host: Host::new(), name: name.to_owned() };
        for folder in ["etc/systemd/system", "usr/local/bin", "root", "run", "tmp"] {
            volume(&vm.host, folder);
        }
        // A user namespace has one account, so the services' names are aliases of it.
        let accounts = ["root", "sidegate-control", "sidegate-proxy"];
        let table = |rest| accounts.map(|name| format!("{name}:x:0:{rest}\n")).concat();
        fs::write(vm.path("/etc/passwd"), table("0::/:/bin/false")).unwrap();
        fs::write(vm.path("/etc/group"), table("")).unwrap();
        vm
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.host.folder.path().join(path.trim_start_matches('/'))
    }

    fn system(&self, writable: bool) -> Container {
        let mut system = Container::system(&self.name);
        for folder in ["/etc", "/usr/local", "/run", "/tmp"] {
            system.mount(&self.path(folder), folder, writable);
        }
        system
    }

    /// As root, in its home. `systemctl enable --now` only enables.
    pub fn run(&self, script: &str) -> Outcome {
        let mut system = self.system(true);
        system.mount(&self.path("/root"), "/root", true);
        let script = format!("cd /root\n{}", script.replace("enable --now", "--root=/ enable"));
        let arguments = ["bash", "-euo", "pipefail", "-c", &script].map(str::to_owned);
        Outcome::of(&mut self.host.inside(&system.command(&arguments)))
    }

    /// The values of a key in a unit, which must be enabled.
    fn settings(&self, unit: &str, key: &str) -> Vec<String> {
        let link =
            self.path(&format!("/etc/systemd/system/multi-user.target.wants/{unit}.service"));
        let file = self.path(fs::read_link(link).unwrap().to_str().unwrap());
        let (file, start) = (fs::read_to_string(file).unwrap(), format!("{key}="));
        file.lines().filter_map(|line| Some(line.strip_prefix(&start)?.to_owned())).collect()
    }

    /// Only its state folder is writable, as with `ProtectSystem=strict`.
    pub fn start(&self, unit: &str) -> Running {
        let (mut service, setting) = (self.system(false), |key| self.settings(unit, key).concat());
        let accounts = fs::read_to_string(self.path("/etc/sysusers.d/sidegate.conf")).unwrap();
        assert!(accounts.contains(&format!("\nu {} ", setting("User"))));
        let file =
            fs::read_to_string(self.path(setting("EnvironmentFile").trim_start_matches('-')));
        let (defaults, file) = (self.settings(unit, "Environment"), file.unwrap());
        for line in defaults.iter().map(String::as_str).chain(file.lines()) {
            let (name, value) = line.split_once('=').unwrap();
            service.environment.insert(name.to_owned(), value.to_owned());
        }
        let state = format!("/var/lib/{}", setting("StateDirectory"));
        service.mount(&volume(&self.host, &state[1..]), &state, true);
        let command: Vec<_> = setting("ExecStart").split(' ').map(str::to_owned).collect();
        service.start(&self.host, &command, &format!("{unit}.log"))
    }

    pub fn reload(&self, unit: &str, running: &Running) -> Outcome {
        let line = self.settings(unit, "ExecReload").concat();
        running.exec(&["sh", "-c", &format!("MAINPID=1; exec {line}")])
    }
}

#[test]
fn systemd_rates_the_units_as_well_confined() {
    for unit in ["control", "proxy"] {
        let mut analyze = Command::new("systemd-analyze");
        // An exposure of at most 2.0, where a unit with no confinement has 9.6.
        analyze.args(["security", "--offline=true", "--threshold=20"]);
        analyze.arg(repository(&format!("deploy/systemd/sidegate-{unit}.service")));
        Outcome::of(&mut analyze).expect(0, "Overall exposure level");
    }
}
