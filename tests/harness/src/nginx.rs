//! A real nginx with one worker.

use std::{fs, net::SocketAddr, path::Path, process::Command};

use tempfile::TempDir;

use crate::process::Process;

pub struct Nginx {
    pub process: Process,
    _folder: TempDir,
}

/// `modules` goes at the top of the config, and `http` inside its `http` block.
pub fn command(folder: &Path, modules: &str, http: &str) -> Command {
    let paths: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    // As root, the worker would otherwise run as a user that cannot enter the folder.
    let user = if rustix::process::geteuid().is_root() { "user root;" } else { "" };
    let config = format!(
        "{modules} {user} daemon off; pid nginx.pid; error_log stderr error; worker_processes 1; worker_rlimit_nofile 16384;
         events {{ worker_connections 16384; }}
         http {{ access_log off; {paths} {http} }}"
    );
    fs::write(folder.join("nginx.conf"), config).unwrap();
    let mut command = Command::new("nginx");
    command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder);
    command
}

impl Nginx {
    pub fn start(address: SocketAddr, http: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let process = Process::listening(
            &mut command(folder.path(), "", http),
            &folder.path().join("nginx.log"),
            address,
        );
        Self { process, _folder: folder }
    }
}
