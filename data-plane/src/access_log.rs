//! The access log. Workers queue entries, and a thread of its own formats and writes them.

use std::{
    fmt::Write as _,
    fs::File,
    io::{self, BufWriter, Write},
    net::IpAddr,
    os::{fd::AsFd, unix::fs::OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{
        Arc,
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use http::{HeaderValue, Method, Version, header, request::Parts};
use prometheus_client::metrics::counter::Counter;
use sidegate_shared::problems::Problems;

use crate::{metrics::Decision, upstream::server::Server};

const QUEUE: usize = 8192;
const MAX_FIELD_BYTES: usize = 2048;

#[derive(Clone, Copy, Debug)]
pub enum Format {
    Combined,
    Json,
}

#[derive(Default)]
pub struct Entry {
    client: Option<IpAddr>,
    method: Method,
    version: Version,
    /// Target, host, referer, user agent and request id. Copies, since a reference would keep a whole buffer alive.
    fields: [Vec<u8>; 5],
    decision: Option<Decision>,
    reason: String,
    pub upstream: Option<Arc<Server>>,
    pub status: u16,
    pub bytes: usize,
    ended: jiff::Timestamp,
    duration: Duration,
}

enum Message {
    Entry(Box<Entry>),
    Reopen,
    /// Answered by dropping it, once all that came before is written.
    Flush(SyncSender<()>),
}

#[derive(Clone)]
pub struct AccessLog {
    queue: SyncSender<Message>,
    dropped: Counter,
}

/// An entry that is queued when its request ends, however that happens.
pub struct Line {
    pub entry: Box<Entry>,
    started: Instant,
    log: AccessLog,
}

impl Line {
    pub fn decided(&mut self, decision: Decision, reason: &str) {
        (self.entry.decision, self.entry.reason) = (Some(decision), reason.to_owned());
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        (self.entry.ended, self.entry.duration) = (jiff::Timestamp::now(), self.started.elapsed());
        if self.log.queue.try_send(Message::Entry(std::mem::take(&mut self.entry))).is_err() {
            self.log.dropped.inc();
        }
    }
}

impl AccessLog {
    /// The path `-` is standard output.
    pub fn start(
        path: PathBuf,
        format: Format,
        dropped: Counter,
        problems: Arc<Problems>,
    ) -> Result<Self> {
        let (file, (queue, messages)) = (open(&path)?, sync_channel(QUEUE));
        std::thread::Builder::new()
            .name("access-log".to_owned())
            .spawn(move || write_all(&path, file, format, &messages, &problems))?;
        Ok(Self { queue, dropped })
    }

    pub fn begin(
        &self,
        head: &Parts,
        client: IpAddr,
        id: &HeaderValue,
        started: Instant,
    ) -> Box<Line> {
        let get = |name| head.headers.get(name).map_or(&b""[..], HeaderValue::as_bytes);
        let target = head.uri.path_and_query().map_or("", |target| target.as_str()).as_bytes();
        let fields = [
            target,
            get(header::HOST),
            get(header::REFERER),
            get(header::USER_AGENT),
            id.as_bytes(),
        ];
        let entry = Entry {
            client: Some(client),
            method: head.method.clone(),
            version: head.version,
            fields: fields.map(|field| field[..field.len().min(MAX_FIELD_BYTES)].to_vec()),
            ..Entry::default()
        };
        Box::new(Line { entry: Box::new(entry), started, log: self.clone() })
    }

    /// For after the file was rotated. Blocks while the queue is full.
    pub fn reopen(&self) {
        let _ = self.queue.send(Message::Reopen);
    }

    /// Blocks for a second at most.
    pub fn flush(&self) {
        let (done, written) = sync_channel(0);
        let _ = self.queue.try_send(Message::Flush(done));
        let _ = written.recv_timeout(Duration::from_secs(1));
    }
}

fn open(path: &Path) -> Result<BufWriter<File>> {
    let file = match path.to_str() {
        Some("-") => io::stdout().as_fd().try_clone_to_owned().map(File::from),
        _ => File::options().append(true).create(true).mode(0o640).open(path),
    };
    Ok(BufWriter::with_capacity(
        64 << 10,
        file.with_context(|| format!("cannot open the access log {}", path.display()))?,
    ))
}

fn write_all(
    path: &Path,
    mut file: BufWriter<File>,
    format: Format,
    messages: &Receiver<Message>,
    problems: &Problems,
) {
    while let Ok(first) = messages.recv() {
        let (mut outcome, mut waiting) = (Ok(()), Vec::new());
        for message in [first].into_iter().chain(messages.try_iter().take(QUEUE)) {
            match message {
                Message::Entry(entry) => {
                    outcome = outcome.and(file.write_all(entry.render(format).as_bytes()))
                }
                Message::Reopen => {
                    file = problems
                        .track("access log file", "the old file stays in use", open(path))
                        .unwrap_or(file)
                }
                Message::Flush(done) => waiting.push(done),
            }
        }
        problems.track("access log", "cannot write the access log", outcome.and(file.flush()));
        drop(waiting);
        // While this thread sleeps, queueing an entry costs a worker no system call.
        std::thread::sleep(Duration::from_millis(10));
    }
}

impl Entry {
    fn render(&self, format: Format) -> String {
        let [target, host, referer, agent, id] =
            self.fields.each_ref().map(|field| String::from_utf8_lossy(field));
        let (target, referer) = (without_session_ids(&target), without_session_ids(&referer));
        let client = self.client.map(|client| client.to_string()).unwrap_or_default();
        let upstream = self.upstream.as_ref().map_or("", |server| &server.address);
        // nginx's codes for a client that left first, and for a connection that was closed on purpose.
        let (decision, status) = match (self.decision, self.status) {
            (None, _) => ("abandoned", 499),
            (Some(decision), 0) => (decision.name(), 444),
            (Some(decision), status) => (decision.name(), status),
        };
        match format {
            Format::Json => {
                let line = serde_json::json!({
                    "time": format!("{:.3}", self.ended), "client": client, "method": self.method.as_str(), "host": host,
                    "target": target, "protocol": format!("{:?}", self.version), "status": status, "bytes": self.bytes,
                    "duration_ms": self.duration.as_micros() as f64 / 1000.0, "referer": referer, "user_agent": agent,
                    "decision": decision, "reason": self.reason, "upstream": upstream, "request_id": id,
                });
                format!("{line}\n")
            }
            Format::Combined => format!(
                "{client} - - [{}] \"{} {} {:?}\" {status} {} \"{}\" \"{}\" {decision} \"{}\" \"{}\"\n",
                self.ended.strftime("%d/%b/%Y:%H:%M:%S +0000"),
                self.method,
                escaped(&target),
                self.version,
                self.bytes,
                escaped(&referer),
                escaped(&agent),
                escaped(&self.reason),
                escaped(&id),
            ),
        }
    }
}

/// As nginx escapes a field, so that a client cannot end it or start a line.
fn escaped(text: &str) -> String {
    let mut out = String::from(if text.is_empty() { "-" } else { "" });
    for byte in text.bytes() {
        match byte {
            b' '..=b'~' if byte != b'"' && byte != b'\\' => out.push(byte.into()),
            _ => drop(write!(out, "\\x{byte:02X}")),
        }
    }
    out
}

/// Blanks each path or query parameter whose name suggests a session id, also inside an encoded URL.
fn without_session_ids(url: &str) -> String {
    let mut out = String::with_capacity(url.len());
    for part in url.split_inclusive([';', '?', '&', '#', '/']) {
        let lower = part.to_ascii_lowercase();
        let hint = lower.find("sess");
        let equals_signs = lower.match_indices('=').chain(lower.match_indices("%3d"));
        let secret_from = equals_signs
            .filter(|&(at, _)| hint.is_some_and(|hint| hint < at) || lower[..at].ends_with("sid"))
            .map(|(at, sign)| at + sign.len())
            .min();
        match secret_from {
            Some(at) => out.extend([
                &part[..at],
                "-",
                part.matches([';', '?', '&', '#', '/']).next().unwrap_or_default(),
            ]),
            None => out.push_str(part),
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn session_ids_are_blanked_and_the_rest_is_kept() {
        for (url, logged) in [
            ("/a;jsessionid=SECRET/b?x=1", "/a;jsessionid=-/b?x=1"),
            ("/a?PHPSESSID=SECRET&x=1&sid=SECRET", "/a?PHPSESSID=-&x=1&sid=-"),
            ("/login?next=%2Fa%3Bjsessionid%3DSECRET&y=é", "/login?next=%2Fa%3Bjsessionid%3D-&y=é"),
            ("/sessions/list?q=session", "/sessions/list?q=session"),
        ] {
            assert_eq!(without_session_ids(url), logged);
        }
    }
}
