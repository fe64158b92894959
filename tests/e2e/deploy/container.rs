//! Runs a command as a container engine would: as process 1, with no capabilities, on a read-only root.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use sidegate_harness::{
    fleet::Outcome,
    process::{Process, output},
    wait::eventually,
};

use super::{manual::binary, read};
use crate::network::Host;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Those of the base image's libraries that a Rust program may use.
const LIBRARIES: [&str; 4] = ["ld-linux", "libc.so", "libm.so", "libgcc_s.so"];

/// The arguments of the first such instruction in the Dockerfile's last stage.
#[track_caller]
pub fn instruction(start: &str) -> String {
    let file = read("deploy/Dockerfile");
    let mut stage = file.rsplit("\nFROM ").next().unwrap().lines();
    stage.find_map(|line| line.strip_prefix(start)).unwrap().trim().to_owned()
}

/// The JSON array in an instruction.
pub fn exec_form(start: &str) -> Vec<String> {
    let arguments = instruction(start);
    serde_json::from_str(&arguments[arguments.find('[').unwrap()..]).unwrap()
}

#[derive(Clone, Default)]
pub struct Container {
    pub user: String,
    pub hostname: String,
    pub entrypoint: Vec<String>,
    pub environment: BTreeMap<String, String>,
    /// Arguments of `bwrap`.
    mounts: Vec<String>,
}

impl Container {
    /// What the Dockerfile's last stage describes, with the tests' binary.
    pub fn sidegate() -> Self {
        let (user, variable) = (instruction("USER"), instruction("ENV"));
        let (name, value) = variable.split_once('=').unwrap();
        let mut image = Self {
            user: user.split(':').next().unwrap().to_owned(),
            hostname: "container".to_owned(),
            entrypoint: exec_form("ENTRYPOINT"),
            environment: [(name.to_owned(), value.to_owned())].into(),
            mounts: Vec::new(),
        };
        image.mount(&binary(), &instruction("COPY --from=build /sidegate"), false);
        let linked = output(Command::new("ldd").arg(binary()));
        for library in linked.split_whitespace().filter(|word| word.starts_with('/')) {
            assert!(LIBRARIES.iter().any(|name| library.contains(name)), "{library} is not there");
            image.mount(Path::new(library), library, false);
        }
        image
    }

    /// This machine's programs, which stand in for another image or for a VM.
    pub fn system(hostname: &str) -> Self {
        let mut image = Self { user: "0".into(), hostname: hostname.into(), ..Self::default() };
        for folder in ["/usr", "/bin", "/sbin", "/lib", "/lib64"] {
            image.mounts.extend(["--ro-bind-try", folder, folder].map(str::to_owned));
        }
        image
    }

    pub fn mount(&mut self, source: &Path, target: &str, writable: bool) {
        let flag = if writable { "--bind" } else { "--ro-bind" };
        self.mounts.extend([flag, source.to_str().unwrap(), target].map(str::to_owned));
    }

    /// Gives it lines of `/etc/hosts`, in the place of DNS.
    pub fn resolve(&mut self, host: &Host, names: &str) {
        let file = host.folder.path().join("hosts");
        fs::write(&file, format!("127.0.0.1 localhost\n{names}")).unwrap();
        self.mount(&file, "/etc/hosts", false);
    }

    pub fn command(&self, arguments: &[String]) -> Command {
        let mut command = Command::new("bwrap");
        command.args(["--unshare-user", "--uid", &self.user, "--gid", &self.user]);
        command.args(["--unshare-uts", "--hostname", &self.hostname, "--cap-drop", "ALL"]);
        command.args(["--unshare-pid", "--as-pid-1", "--die-with-parent"]).args(&self.mounts);
        command.args(["--proc", "/proc", "--dev", "/dev", "--remount-ro", "/"]);
        command.args(["--clearenv", "--setenv", "PATH", PATH]);
        for (name, value) in &self.environment {
            command.args(["--setenv", name, value]);
        }
        command.args(&self.entrypoint).args(arguments);
        command
    }

    pub fn start(&self, host: &Host, arguments: &[String], log: &str) -> Running {
        let mut process = host.spawn(&self.command(arguments), log);
        let children = format!("/proc/{0}/task/{0}/children", process.id());
        let mut first = String::new();
        eventually("the container's program runs", || {
            assert!(!process.has_exited());
            first = fs::read_to_string(&children).unwrap().trim().to_owned();
            let name = fs::read_to_string(format!("/proc/{first}/comm"));
            name.is_ok_and(|name| name != "bwrap\n")
        });
        Running { process, first, environment: self.environment.clone() }
    }
}

pub struct Running {
    pub process: Process,
    /// Its process 1, as the test sees it.
    first: String,
    environment: BTreeMap<String, String>,
}

impl Running {
    pub fn exec(&self, command: &[impl AsRef<str>]) -> Outcome {
        let mut enter = Command::new("nsenter");
        enter.args(["-n", "-m", "-p", "-r", "-w", "-t", &self.first]);
        enter.args(command.iter().map(AsRef::as_ref));
        Outcome::of(enter.env_clear().env("PATH", PATH).envs(&self.environment))
    }

    pub fn run(&self, line: &str) -> Outcome {
        self.exec(&Vec::from_iter(line.split_whitespace()))
    }

    pub fn terminate(&self) {
        output(Command::new("kill").arg(&self.first));
    }

    /// It must end cleanly.
    pub fn stop(&mut self) {
        self.terminate();
        assert!(self.process.exit_status().success());
    }
}

/// A folder of the host's, which is made on first use.
pub fn volume(host: &Host, name: &str) -> PathBuf {
    let folder = host.folder.path().join(name);
    fs::create_dir_all(&folder).unwrap();
    folder
}
