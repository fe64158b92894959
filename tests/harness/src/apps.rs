//! Real web frameworks, with their sessions in Redis.

use std::{net::SocketAddr, path::Path, process::Command};

use tempfile::TempDir;

use crate::{
    process::{Process, free_address},
    redis::Redis,
};

const APPS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../apps");

pub struct App {
    pub address: SocketAddr,
    pub process: Process,
    command: Command,
    folder: TempDir,
}

impl App {
    fn start(mut command: Command, address: SocketAddr) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let process = Process::listening(&mut command, &folder.path().join("app.log"), address);
        Self { address, process, command, folder }
    }

    pub fn express(redis: &Redis, secrets: &Path) -> Self {
        let address = free_address();
        let mut command = Command::new("node");
        command.arg(format!("{APPS}/express/app.ts"));
        command.args([address.port().to_string(), redis.url()]).arg(secrets);
        Self::start(command, address)
    }

    pub fn php(redis: &Redis) -> Self {
        let address = free_address();
        let mut command = Command::new("php");
        let store = format!("session.save_path=tcp://{}", redis.address);
        command.args([
            "-d",
            "session.save_handler=redis",
            "-d",
            &store,
            "-d",
            "output_buffering=0",
        ]);
        command.args(["-S", &address.to_string(), &format!("{APPS}/php/app.php")]);
        command.env("PHP_CLI_SERVER_WORKERS", "4");
        Self::start(command, address)
    }

    pub fn restart(&mut self) {
        self.process.kill();
        let log = self.folder.path().join("app.log");
        self.process = Process::listening(&mut self.command, &log, self.address);
    }
}
