//! Runs the real `sidegate` binary: control planes, sidecars and commands.

use std::{
    cell::RefCell,
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use serde_json::Value;
use tempfile::TempDir;

use crate::{
    grpc,
    http::{self, Connection},
    process::{Process, Signal, free_address},
    wait::eventually,
};

pub const ADMIN_TOKEN: &str = "admin-token-for-tests";
pub const PROXY_TOKEN: &str = "proxy-token-for-tests";

thread_local! {
    static OTHER_BINARY: RefCell<Option<PathBuf>> = const { RefCell::new(None) };
}

/// Has `work` start this binary wherever it would start Cargo's.
pub fn with_binary<T>(binary: Option<PathBuf>, work: impl FnOnce() -> T) -> T {
    OTHER_BINARY.set(binary);
    let outcome = work();
    OTHER_BINARY.set(None);
    outcome
}

/// The binary that Cargo built for the running test, with none of the caller's `SIDEGATE_*` variables.
pub fn sidegate() -> Command {
    let binary = OTHER_BINARY.with_borrow(Clone::clone);
    let binary = binary.or_else(|| std::env::var_os("CARGO_BIN_EXE_sidegate").map(PathBuf::from));
    let mut command = Command::new(binary.expect("Cargo names the binary, so run this through it"));
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("SIDEGATE_")) {
        command.env_remove(name);
    }
    command
}

/// A service called `shop` that trusts 127.0.0.1, with more keys and tables after it.
pub fn shop(upstreams: &[SocketAddr], more: &str) -> String {
    let upstreams: Vec<_> = upstreams.iter().map(SocketAddr::to_string).collect();
    format!(
        "[services.shop]\nupstreams = {upstreams:?}\ntrusted_proxies = [\"127.0.0.1\"]\n{more}\n"
    )
}

pub struct Outcome {
    pub code: i32,
    /// Standard output, then standard error.
    pub text: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            code: output.status.code().unwrap(),
            text: String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(),
        }
    }

    #[track_caller]
    pub fn expect(self, code: i32, words: &str) -> String {
        assert!(
            self.code == code && self.text.contains(words),
            "expected {code} and {words:?}, got {} and:\n{}",
            self.code,
            self.text
        );
        self.text
    }
}

/// A `sidegate` server that can be killed and started again with the same state.
pub struct Node {
    pub address: SocketAddr,
    pub ops: SocketAddr,
    pub process: Process,
    pub command: Command,
    pub folder: Arc<TempDir>,
}

impl Node {
    fn start(mut command: Command, address: SocketAddr, ops: SocketAddr, folder: TempDir) -> Self {
        let process = Process::listening(&mut command, &folder.path().join("log"), ops);
        Self { address, ops, process, command, folder: Arc::new(folder) }
    }

    /// It has the config in `sidegate.toml`, and may not be active yet.
    pub fn control(config: &str, address: SocketAddr, flags: &[&str]) -> Self {
        let (folder, ops, mut command) = (tempfile::tempdir().unwrap(), free_address(), sidegate());
        fs::write(folder.path().join("sidegate.toml"), config).unwrap();
        command
            .args(["control", "--listen", &address.to_string(), "--ops-listen", &ops.to_string()])
            .args(flags);
        command
            .arg("--config")
            .arg(folder.path().join("sidegate.toml"))
            .arg("--state-dir")
            .arg(folder.path());
        command.env("SIDEGATE_ADMIN_TOKEN", ADMIN_TOKEN).env("SIDEGATE_PROXY_TOKEN", PROXY_TOKEN);
        Self::start(command, address, ops, folder)
    }

    /// It may not be ready yet. `adapt` may add flags to the command, or wrap it.
    pub fn sidecar(control_urls: &str, adapt: impl FnOnce(Command, &Path) -> Command) -> Self {
        let (folder, address, ops, mut command) =
            (tempfile::tempdir().unwrap(), free_address(), free_address(), sidegate());
        command
            .arg("proxy")
            .env("SIDEGATE_STATE_DIR", folder.path())
            .env("SIDEGATE_CONTROL", control_urls)
            .env("SIDEGATE_PROXY_TOKEN", PROXY_TOKEN);
        command
            .env("SIDEGATE_LISTEN", address.to_string())
            .env("SIDEGATE_OPS_LISTEN", ops.to_string());
        command.env("SIDEGATE_WORKERS", "2").env("SIDEGATE_NAME", address.port().to_string());
        Self::start(adapt(command, folder.path()), address, ops, folder)
    }

    pub fn sidecar_with(control_urls: &str, flags: &[&str]) -> Self {
        Self::sidecar(control_urls, |mut command, _| {
            command.args(flags);
            command
        })
    }

    pub fn name(&self) -> String {
        self.address.port().to_string()
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn snapshot_file(&self) -> PathBuf {
        self.path(&format!("proxy-{}/snapshot", self.name()))
    }

    pub fn is_ready(&self) -> bool {
        Connection::try_open(self.ops, None)
            .and_then(|mut ops| ops.try_send(http::request("GET", "/readyz", &[], "")))
            .is_ok_and(|answer| answer.status() == 200)
    }

    #[track_caller]
    pub fn ready(self) -> Self {
        self.await_ready();
        self
    }

    #[track_caller]
    pub fn await_ready(&self) {
        eventually("it is ready", || self.is_ready());
    }

    /// With SIGKILL, if it is still running.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process =
            Process::listening(&mut self.command, &self.folder.path().join("log"), self.ops);
    }

    pub fn stop(&mut self) {
        self.process.signal(Signal::TERM);
        assert!(self.process.exit_status().success());
    }

    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        http::metric(self.ops, series)
    }

    pub fn connect(&self) -> Connection {
        Connection::open(self.address)
    }

    /// The status that a client behind the trusted proxy gets.
    #[track_caller]
    pub fn status_for(&self, client: &str) -> u16 {
        let request = http::request("GET", "/", &[&format!("X-Forwarded-For: {client}")], "");
        self.connect().write(request).head().status()
    }

    /// Runs a command against this control plane. Arguments are separated by spaces.
    pub fn run(&self, line: &str) -> Outcome {
        run(&self.url(), line)
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        self.run(line).expect(0, "")
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{line} --json"))).unwrap()
    }

    #[track_caller]
    pub fn await_status(&self, words: &str) -> String {
        let mut status = String::new();
        let shown = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            eventually("status shows it", || {
                status = self.run("status").text;
                status.contains(words)
            });
        }));
        assert!(shown.is_ok(), "status never showed {words:?}:\n{status}");
        status
    }

    pub fn admin(&self) -> grpc::Admin {
        grpc::admin(&self.url(), ADMIN_TOKEN)
    }

    pub fn write_config(&self, config: &str) {
        fs::write(self.path("draft.toml"), config).unwrap();
        fs::rename(self.path("draft.toml"), self.path("sidegate.toml")).unwrap();
    }

    /// Changes the config, and waits until every sidecar has it.
    #[track_caller]
    pub fn reconfigure(&self, config: &str) {
        let reloads = || self.process.log().matches("config reloaded").count();
        let before = reloads();
        self.write_config(config);
        eventually("the config is reloaded", || reloads() > before);
        eventually("the sidecars have it", || {
            self.json("status")["sidecars"]
                .as_array()
                .unwrap()
                .iter()
                .all(|sidecar| sidecar["current"] == true)
        });
    }
}

pub fn cli(control_urls: &str) -> Command {
    let mut command = sidegate();
    command.env("SIDEGATE_CONTROL", control_urls).env("SIDEGATE_ADMIN_TOKEN", ADMIN_TOKEN);
    command
}

pub fn run(control_urls: &str, line: &str) -> Outcome {
    Outcome::of(cli(control_urls).args(line.split(' ')))
}

/// An active control plane.
pub fn control(config: &str) -> Node {
    Node::control(config, free_address(), &[]).ready()
}

/// A ready sidecar.
pub fn sidecar(control: &Node) -> Node {
    Node::sidecar_with(&control.url(), &[]).ready()
}

/// A control plane and a sidecar.
pub fn pair(config: &str) -> (Node, Node) {
    let control = control(config);
    let sidecar = sidecar(&control);
    (control, sidecar)
}
