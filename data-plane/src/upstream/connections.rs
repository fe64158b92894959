//! One worker's connections to one server.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    io,
    pin::Pin,
    rc::{Rc, Weak},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use hyper::client::conn::http2;
use hyper_util::rt::{TokioIo, TokioTimer};

use super::{dial::Socket, http1::Http1, server::Server};
use crate::{
    request::upload::UploadBody,
    worker::{LocalExecutor, outbox::Batched},
};

pub const SWEEP_EVERY: Duration = Duration::from_millis(500);
const MAX_IDLE: usize = 512;
const IDLE_SWEEPS: u32 = 60;
/// Servers close idle connections after 2 s at the soonest. A request that cannot be
/// sent twice only takes a connection that is younger, so it never races that close.
const FRESH_SWEEPS: u32 = 2;
/// On one connection, unless the server allows fewer.
const HTTP2_STREAMS: usize = 100;

pub struct Connections {
    pub server: Arc<Server>,
    /// The most recently used is last.
    #[expect(
        clippy::vec_box,
        reason = "a connection is large, and moves in and out for every request"
    )]
    idle: RefCell<Vec<Box<Http1>>>,
    /// Each stream holds a reference. The lock makes requests share a connection that is being opened.
    http2: tokio::sync::Mutex<Vec<Rc<Http2>>>,
}

pub struct Http2 {
    pub sender: http2::SendRequest<UploadBody>,
    /// It belongs to the task that polls it, and it alone knows how many streams the server allows.
    driver: Weak<RefCell<http2::Connection<TokioIo<Socket>, UploadBody, LocalExecutor>>>,
    idle_sweeps: Cell<u32>,
    /// It failed a request and takes no new ones. Its other streams go on.
    pub retired: Cell<bool>,
}

impl Http2 {
    fn max_streams(&self) -> usize {
        self.driver
            .upgrade()
            .map_or(0, |driver| driver.borrow().current_max_send_streams().clamp(1, HTTP2_STREAMS))
    }

    fn is_usable(&self) -> bool {
        !self.retired.get() && !self.sender.is_closed()
    }
}

pub enum Channel {
    Http1(Box<Http1>),
    Http2(Rc<Http2>),
}

/// Counts a request against its server for as long as it lives.
pub struct Lease(Rc<Connections>);

impl Lease {
    pub fn new(connections: Rc<Connections>) -> Self {
        connections.server.in_flight.0.fetch_add(1, Relaxed);
        Self(connections)
    }
}

impl std::ops::Deref for Lease {
    type Target = Connections;

    fn deref(&self) -> &Connections {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.server.in_flight.0.fetch_sub(1, Relaxed);
    }
}

impl Connections {
    pub fn new(server: Arc<Server>) -> Self {
        Self { server, idle: RefCell::default(), http2: tokio::sync::Mutex::default() }
    }

    pub fn reuse(&self, http2: bool, repeatable: bool) -> Option<Channel> {
        if http2 {
            return with_room(&self.http2.try_lock().ok()?);
        }
        loop {
            let mut connection = self.idle.borrow_mut().pop()?;
            if !repeatable && connection.idle_sweeps > FRESH_SWEEPS {
                return None;
            }
            if connection.is_idle() {
                return Some(Channel::Http1(connection));
            }
        }
    }

    async fn dial(&self, http2: bool) -> io::Result<Socket> {
        let socket = self.server.dialer.dial(http2, |socket| Batched::new(socket, None)).await?;
        self.server.canary.connections.fetch_add(1, Relaxed);
        Ok(Box::new(socket))
    }

    /// Also says whether the connection is one that was open already, as an HTTP/2 one may be.
    pub async fn open(&self, http2: bool) -> io::Result<(Channel, bool)> {
        if !http2 {
            return Ok((
                Channel::Http1(
                    Http1::handshake(self.dial(false).await?, &self.server)
                        .await
                        .map_err(io::Error::other)?,
                ),
                false,
            ));
        }
        let mut open = self.http2.lock().await;
        if let Some(channel) = with_room(&open) {
            return Ok((channel, true));
        }
        let socket = TokioIo::new(self.dial(true).await?);
        let mut builder = http2::Builder::new(LocalExecutor);
        // The connection's window covers all its streams', so one slow client cannot stall the others.
        builder
            .timer(TokioTimer::new())
            .initial_stream_window_size(256 << 10)
            .initial_connection_window_size((HTTP2_STREAMS as u32 + 1) << 18);
        let (sender, connection) = builder
            .max_header_list_size(256 << 10)
            .handshake(socket)
            .await
            .map_err(io::Error::other)?;
        let polled = Rc::new(RefCell::new(connection));
        let driver = Rc::downgrade(&polled);
        tokio::task::spawn_local(poll_fn(move |cx| Pin::new(&mut *polled.borrow_mut()).poll(cx)));
        let connection =
            Rc::new(Http2 { sender, driver, idle_sweeps: 0.into(), retired: false.into() });
        open.push(connection.clone());
        Ok((Channel::Http2(connection), false))
    }

    pub fn give_back(&self, mut connection: Box<Http1>) {
        if connection.is_idle() && self.idle.borrow().len() < MAX_IDLE {
            connection.idle_sweeps = 0;
            self.idle.borrow_mut().push(connection);
        }
    }

    /// Drops connections that were closed, or have long been idle.
    pub fn sweep(&self) {
        self.idle.borrow_mut().retain_mut(|connection| {
            connection.idle_sweeps += 1;
            connection.idle_sweeps < IDLE_SWEEPS && connection.is_idle()
        });
        if let Ok(mut open) = self.http2.try_lock() {
            open.retain(|connection| {
                connection
                    .idle_sweeps
                    .update(|sweeps| if Rc::strong_count(connection) > 1 { 0 } else { sweeps + 1 });
                connection.idle_sweeps.get() < IDLE_SWEEPS && connection.is_usable()
            });
        }
    }
}

fn with_room(open: &[Rc<Http2>]) -> Option<Channel> {
    let connection = open.iter().find(|connection| {
        connection.is_usable() && Rc::strong_count(connection) <= connection.max_streams()
    })?;
    connection.idle_sweeps.set(0);
    Some(Channel::Http2(connection.clone()))
}
