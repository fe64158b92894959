//! Starts the workers. The first one accepts, and gives each connection to the worker that has the fewest.

use std::{
    io,
    net::SocketAddr,
    os::fd::OwnedFd,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::net::{SocketFlags, acceptfrom_with};
use sidegate_shared::target::canonical;
use tokio::{
    io::Interest,
    net::TcpStream,
    runtime::{Builder, LocalOptions},
    sync::mpsc,
    task::spawn_local,
};

use super::Accepted;
use crate::{
    listen::Listener,
    report::metrics::{Bound, Counts},
    sidecar::Sidecar,
    worker::Worker,
};

#[derive(Clone)]
struct Inbox {
    load: Arc<AtomicUsize>,
    sockets: mpsc::Sender<(Accepted, Load)>,
}

/// Counts one connection against a worker and against the sidecar.
pub struct Load(Arc<AtomicUsize>, Arc<Sidecar>);

impl Load {
    fn new(inbox: &Inbox, sidecar: &Arc<Sidecar>) -> Self {
        inbox.load.fetch_add(1, Relaxed);
        sidecar.census.open.fetch_add(1, Relaxed);
        Self(inbox.load.clone(), sidecar.clone())
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
        self.1.census.open.fetch_sub(1, Relaxed);
    }
}

pub fn start_workers(sidecar: &Arc<Sidecar>, listeners: Vec<Listener>) -> Result<()> {
    let (inboxes, receivers): (Vec<_>, Vec<_>) = (sidecar.metrics.workers.iter())
        .map(|_| mpsc::channel(1024))
        .map(|(sockets, receiver)| (Inbox { load: Arc::default(), sockets }, receiver))
        .unzip();
    let mut listeners = Some(listeners);
    for (index, (receiver, counts)) in
        receivers.into_iter().zip(sidecar.metrics.workers.clone()).enumerate()
    {
        let sidecar = sidecar.clone();
        let inboxes = inboxes.clone();
        let listeners = listeners.take().unwrap_or_default();
        let (started, outcome) = std::sync::mpsc::channel();
        let run = move || {
            let runtime =
                Builder::new_current_thread().enable_all().build_local(LocalOptions::default());
            match runtime {
                Ok(runtime) => {
                    runtime.block_on(work(sidecar, counts, listeners, inboxes, receiver, started))
                }
                Err(error) => drop(started.send(Err(error))),
            }
        };
        std::thread::Builder::new().name(format!("worker-{index}")).spawn(run)?;
        outcome.recv()?.context("cannot start a worker")?;
    }
    Ok(())
}

async fn work(
    sidecar: Arc<Sidecar>,
    counts: Arc<Counts>,
    listeners: Vec<Listener>,
    inboxes: Vec<Inbox>,
    mut receiver: mpsc::Receiver<(Accepted, Load)>,
    started: std::sync::mpsc::Sender<io::Result<()>>,
) {
    let worker = Worker::start(sidecar, counts);
    let listening = listeners.into_iter().try_for_each(|Listener { socket, tls }| {
        // As a stream, the runtime says when it is ready without accepting from it.
        let socket = TcpStream::from_std(OwnedFd::from(socket).into())?;
        spawn_local(accept(worker.clone(), socket, tls, inboxes.clone()));
        Ok(())
    });
    let _ = started.send(listening);

    // The worker's own inbox is among `inboxes`, so this lasts as long as the process.
    while let Some((accepted, load)) = receiver.recv().await {
        super::spawn(&worker, accepted, load);
    }
}

async fn accept(worker: Rc<Worker>, listener: TcpStream, tls: bool, inboxes: Vec<Inbox>) {
    let sidecar = &worker.sidecar;
    let accepting = async {
        sidecar.stages.serving.cancelled().await;
        loop {
            let accepted =
                match listener.async_io(Interest::READABLE, || accept_one(&listener, tls)).await {
                    Ok(accepted) => accepted,
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                    // Out of file descriptors or memory, which passes as connections close.
                    Err(_) => {
                        sidecar.metrics.bound_reached(Bound::FileDescriptors);
                        sidecar.review.send_replace(());
                        tokio::time::sleep(Duration::from_millis(50)).await;
                        continue;
                    }
                };
            let Some((index, inbox)) =
                inboxes.iter().enumerate().min_by_key(|(_, inbox)| inbox.load.load(Relaxed))
            else {
                return;
            };
            let load = Load::new(inbox, sidecar);
            if index == 0 {
                super::spawn(&worker, accepted, load);
            } else {
                let _ = inbox.sockets.send((accepted, load)).await;
            }
        }
    };
    sidecar.stages.closed.run_until_cancelled(accepting).await;
}

/// Unlike the runtime's own accept, this leaves it to the connection's worker to register the socket.
fn accept_one(listener: &TcpStream, is_tls: bool) -> io::Result<Accepted> {
    let (socket, peer) = acceptfrom_with(listener, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC)?;
    let peer = peer
        .and_then(|peer| SocketAddr::try_from(peer).ok())
        .ok_or(io::ErrorKind::ConnectionAborted)?;
    Ok(Accepted { socket: socket.into(), address: canonical(peer.ip()), is_tls })
}
