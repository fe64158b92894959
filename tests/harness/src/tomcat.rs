//! Debian's Tomcat with the example shop, and a browser's cookie jar.

use std::{
    collections::BTreeMap, net::SocketAddr, path::PathBuf, process::Command, sync::LazyLock,
};

use tempfile::TempDir;

use crate::{
    http::{Connection, Message, request},
    process::{Process, output, wrapped},
    wait::eventually,
};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/example/tomcat");

/// Built once for each run, beside the test's own binary. A test that runs that binary again
/// builds its own, since a Tomcat that loads a half-written class never tries it again.
static APPS: LazyLock<PathBuf> = LazyLock::new(|| {
    let name = std::env::var("INSIDE_OWN_NETWORK").unwrap_or("all".to_owned());
    let folder = std::env::current_exe().unwrap().with_file_name(format!("tomcat-apps-{name}"));
    output(
        Command::new(SCRIPT)
            .arg("build")
            .arg(&folder)
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/src/Quirks.java")),
    );
    folder
});

pub struct Tomcat {
    pub address: SocketAddr,
    pub process: Process,
    command: Command,
    folder: TempDir,
}

impl Tomcat {
    /// It may not answer yet. `route` is its `jvmRoute`, or empty.
    pub fn start(
        name: &str,
        address: SocketAddr,
        redis: SocketAddr,
        route: &str,
        wrapper: &[&str],
    ) -> Self {
        let (folder, mut command) = (tempfile::tempdir().unwrap(), Command::new(SCRIPT));
        command.arg("run").arg(&*APPS).arg(folder.path()).args([
            name,
            &address.to_string(),
            &redis.to_string(),
            route,
        ]);
        let mut command = wrapped(&[&["env"], wrapper].concat(), &command);
        Self {
            address,
            process: Process::spawn(&mut command, &folder.path().join("tomcat.log")),
            command,
            folder,
        }
    }

    pub fn await_ready(&self) {
        let ask = || {
            Connection::try_open(self.address, None)?.try_send(request(
                "GET",
                "/shop/static/x",
                &[],
                "",
            ))
        };
        eventually("Tomcat answers", || ask().is_ok_and(|answer| answer.status() == 200));
    }

    /// With SIGKILL, if it is still running.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = Process::spawn(&mut self.command, &self.folder.path().join("tomcat.log"));
        self.await_ready();
    }
}

#[derive(Clone, Default)]
pub struct Browser {
    pub cookies: BTreeMap<String, String>,
    /// Sent as `X-Forwarded-For`.
    pub address: String,
}

impl Browser {
    pub fn id(&self) -> &str {
        &self.cookies["JSESSIONID"]
    }

    /// A form makes it a POST.
    pub fn try_visit(
        &mut self,
        proxy: SocketAddr,
        target: &str,
        form: &str,
    ) -> std::io::Result<Message> {
        let cookies: Vec<_> =
            self.cookies.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let headers = [
            format!("Cookie: {}", cookies.join("; ")),
            format!("X-Forwarded-For: {}", self.address),
            "Content-Type: application/x-www-form-urlencoded".to_owned(),
        ];
        let request = request(
            if form.is_empty() { "GET" } else { "POST" },
            target,
            &headers.each_ref().map(String::as_str),
            form,
        );
        let answer = Connection::try_open(proxy, None)?.try_send(request)?;
        for line in answer.all("set-cookie") {
            let (name, value) = line.split(';').next().unwrap().split_once('=').unwrap();
            self.cookies.remove(name);
            self.cookies
                .extend((!line.contains("Max-Age=0")).then(|| (name.to_owned(), value.to_owned())));
        }
        Ok(answer)
    }

    #[track_caller]
    pub fn visit(&mut self, proxy: SocketAddr, target: &str, form: &str) -> Message {
        self.try_visit(proxy, target, form).unwrap()
    }
}

/// A `name=value` of the shop's answer; empty if it is not there.
pub fn field(answer: &Message, name: &str) -> String {
    answer
        .text()
        .split_whitespace()
        .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
        .unwrap_or_default()
        .to_owned()
}
