//! The access log. Workers queue entries, and a thread of its own formats and writes them.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    os::{fd::AsFd, unix::fs::OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{
        Arc,
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use prometheus_client::metrics::counter::Counter;
use sidegate_shared::problems::Problems;

use super::entry::{Entry, Format, Printer};

const QUEUE: usize = 8192;

enum Message {
    Entry(Entry),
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
pub struct Line<'a> {
    pub entry: Entry,
    started: Instant,
    log: &'a AccessLog,
}

impl Drop for Line<'_> {
    fn drop(&mut self) {
        self.entry.ended = jiff::Timestamp::now();
        self.entry.duration = self.started.elapsed();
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

    pub fn begin(&self, entry: Entry, started: Instant) -> Box<Line<'_>> {
        Box::new(Line { entry, started, log: self })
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
    let mut printer = Printer::new(format);
    while let Ok(first) = messages.recv() {
        let mut outcome = Ok(());
        let mut waiting = Vec::new();
        for message in [first].into_iter().chain(messages.try_iter().take(QUEUE)) {
            match message {
                Message::Entry(entry) => {
                    outcome = outcome.and(file.write_all(printer.print(&entry)))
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
