//! `probe` and `stop`: what a container's health check and stop hook need, in an image with no curl and no shell.

use std::{
    fs,
    io::{self, Read, Write},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::{flags::Common, output::Text};

const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ANSWER: u64 = 64 << 10;

pub fn probe(common: &Common, mut address: SocketAddr, live: bool) -> Result<()> {
    // The address may come from the server's own SIDEGATE_OPS_LISTEN.
    if address.ip().is_unspecified() {
        let v4 = address.is_ipv4();
        address.set_ip(if v4 { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    let answer = fetch(address, if live { "/healthz" } else { "/readyz" })
        .with_context(|| format!("no answer from {address}; give the server's --ops-listen"))?;
    let (head, body) = answer.split_once("\r\n\r\n").unwrap_or_default();
    let (status, body) = (head.split(' ').nth(1), body.trim());
    ensure!(status != Some("503"), "{body}");
    ensure!(
        status == Some("200") && matches!(body, "ok" | "ready"),
        "{address} does not serve Sidegate's probes in plaintext; give the server's --ops-listen"
    );
    let mut text = Text::default();
    text.line(body);
    text.print(common, &serde_json::json!({ "status": body }))
}

fn fetch(address: SocketAddr, path: &str) -> io::Result<String> {
    let (mut socket, mut answer) = (TcpStream::connect_timeout(&address, TIMEOUT)?, Vec::new());
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    match socket.take(MAX_ANSWER).read_to_end(&mut answer) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            Err(io::ErrorKind::TimedOut.into())
        }
        outcome => outcome.map(|_| String::from_utf8_lossy(&answer).into_owned()),
    }
}

/// In a pod whose containers share their processes, number 1 is not the sidecar, and must be left alone.
pub fn stop(pid: i32) -> Result<()> {
    let name = |process: &str| fs::read_to_string(format!("/proc/{process}/comm"));
    let found = name(&pid.to_string()).ok().zip(Pid::from_raw(pid));
    let (found, process) = found.with_context(|| format!("there is no process {pid}"))?;
    ensure!(found == name("self")?, "process {pid} is {}, not sidegate", found.trim());
    kill_process(process, Signal::TERM).with_context(|| format!("cannot signal process {pid}"))
}
