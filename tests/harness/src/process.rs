//! A child process, its log, and its use of CPU and memory.

use std::{
    fs::{self, File},
    io,
    net::{SocketAddr, TcpStream},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

pub use rustix::process::Signal;
use rustix::process::{
    Pid, Resource, Rlimit, getrlimit, kill_process, kill_process_group, setrlimit,
};
use socket2::{Domain, Socket, Type};

use crate::wait::eventually;

/// Below the kernel's range for outgoing connections, and never the same twice in one run.
pub fn free_address() -> SocketAddr {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let ports = std::iter::repeat_with(|| {
        10_000 + (std::process::id() % 20 * 1000 + TAKEN.fetch_add(1, Relaxed)) % 22_000
    });
    let mut addresses = ports.map(|port| SocketAddr::from(([127, 0, 0, 1], port as u16)));
    addresses.find(|&address| bound(address).is_ok()).unwrap()
}

/// A socket that does not listen yet, and so keeps no server off its address. A child that another
/// thread is starting holds a copy of every socket, so closing a listener does not free its port at once.
pub fn bound(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

pub fn allow_many_files() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
}

/// Runs a program to its end, and returns what it printed. It must succeed.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}; tests/run installs it"));
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(
        output.status.success(),
        "{command:?} failed: {text}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    text
}

/// The same command, run by a wrapper such as `taskset`.
pub fn wrapped(wrapper: &[&str], inner: &Command) -> Command {
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).arg(inner.get_program()).args(inner.get_args());
    command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}

/// The same command with `folder/hosts` as its hosts file, and no other way to resolve a name.
pub fn with_hosts(hosts: &str, folder: &Path, inner: &Command) -> Command {
    let files =
        [("hosts", hosts), ("nsswitch.conf", "hosts: files\n"), ("host.conf", "multi on\n")];
    let mounts = files.map(|(name, content)| {
        fs::write(folder.join(name), content).unwrap();
        format!("mount --bind {}/{name} /etc/{name} && ", folder.display())
    });
    let script = mounts.concat() + "exec \"$@\"";
    wrapped(&["unshare", "--map-root-user", "--mount", "sh", "-c", &script, "sh"], inner)
}

/// Makes each of the command's syncs to disk take this much longer.
pub fn slow_disk(command: &mut Command, folder: &Path, delay_ms: u32) {
    preload("slow_disk", command, folder, delay_ms);
}

/// Makes each look-up of a name that starts with `slow` take this much longer.
pub fn slow_names(command: &mut Command, folder: &Path, delay_ms: u32) {
    preload("slow_names", command, folder, delay_ms);
}

fn preload(name: &str, command: &mut Command, folder: &Path, delay_ms: u32) {
    let source = format!("{}/src/{name}.c", env!("CARGO_MANIFEST_DIR"));
    let library = folder.join(format!("{name}.so"));
    let flags = ["-shared", "-fPIC", &format!("-DDELAY_MS={delay_ms}"), &source, "-o"];
    output(Command::new("cc").args(flags).arg(&library));
    command.env("LD_PRELOAD", library);
}

/// The system's clock as one command sees it. Its monotonic clock stays true.
pub struct FakeClock(PathBuf);

impl FakeClock {
    pub fn new(command: &mut Command, folder: &Path) -> Self {
        let clock = Self(folder.join("clock"));
        clock.shift("+0");
        command.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1");
        command.env("FAKETIME_TIMESTAMP_FILE", &clock.0).env("FAKETIME_NO_CACHE", "1");
        command.env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        clock
    }

    /// From the true time, as in `+1d`.
    pub fn shift(&self, offset: &str) {
        fs::write(self.0.with_extension("new"), offset).unwrap();
        fs::rename(self.0.with_extension("new"), &self.0).unwrap();
    }
}

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn spawn(command: &mut Command, log: &Path) -> Self {
        let file = File::options().create(true).append(true).open(log).unwrap();
        command
            .stdin(Stdio::null())
            .stdout(file.try_clone().unwrap())
            .stderr(file)
            .process_group(0);
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("{command:?}: {error}; tests/run installs it"));
        Self { child, log: log.to_owned() }
    }

    pub fn listening(command: &mut Command, log: &Path, address: SocketAddr) -> Self {
        let mut process = Self::spawn(command, log);
        eventually(&format!("{command:?} listens"), || {
            assert!(!process.has_exited(), "{command:?} exited");
            TcpStream::connect(address).is_ok()
        });
        process
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn exit_status(&mut self) -> ExitStatus {
        eventually("the process exits", || self.has_exited());
        self.child.wait().unwrap()
    }

    /// Also ends its children, such as nginx's worker.
    pub fn kill(&mut self) {
        if !self.has_exited() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            self.child.wait().unwrap();
        }
    }

    /// The process that does the work: the only child if there is one, as with nginx.
    fn working(&self) -> PathBuf {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.id()))
            .unwrap_or_default();
        Path::new("/proc")
            .join(children.split_whitespace().next().unwrap_or(&self.id().to_string()))
    }

    /// A line of `/proc/PID/status`, such as `VmRSS`, in megabytes.
    pub fn memory(&self, field: &str) -> f64 {
        let status = fs::read_to_string(self.working().join("status")).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
    }

    /// User and system time, also of threads that have ended. Linux gives both in hundredths of a second.
    pub fn cpu(&self) -> Duration {
        let stat = fs::read_to_string(self.working().join("stat")).unwrap();
        let after_name = stat.rsplit(')').next().unwrap().split_whitespace();
        let ticks = after_name.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap());
        Duration::from_millis(ticks.sum::<u64>() * 10)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let tail: Vec<_> = log.lines().rev().take(15).collect();
            eprintln!(
                "--- {}\n{}",
                self.log.display(),
                tail.into_iter().rev().collect::<Vec<_>>().join("\n")
            );
        }
    }
}
