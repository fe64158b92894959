//! An HTTP/1 server that records what it gets, and behaves as well or as badly as a test wants.

use std::{
    io::{self, BufReader, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
};

use parking_lot::Mutex;
use socket2::SockRef;

use crate::{http::Message, process::free_address};

/// One request, with its connection.
pub struct Call<'a> {
    pub request: Message,
    /// How many requests came before it on this connection.
    pub reused: usize,
    pub socket: &'a mut BufReader<TcpStream>,
}

impl Call<'_> {
    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.socket.get_mut().write_all(bytes.as_ref())
    }

    pub fn answer(&mut self, status: u16, body: &str) -> io::Result<()> {
        self.write(format!("HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n{body}", body.len()))
    }

    pub fn hang_up(&mut self) -> io::Result<()> {
        Err(io::ErrorKind::ConnectionAborted.into())
    }

    /// Says nothing until the other side gives up.
    pub fn hang(&mut self) -> io::Result<()> {
        io::copy(self.socket, &mut io::sink())?;
        self.hang_up()
    }
}

/// Accepts on a thread, and serves each connection on another. Dropping it closes them all.
pub struct Server {
    pub address: SocketAddr,
    listener: Arc<TcpListener>,
    stopped: Arc<AtomicBool>,
    sockets: Arc<Mutex<Vec<std::sync::Weak<TcpStream>>>>,
    accepting: Option<JoinHandle<()>>,
}

impl Server {
    pub fn start(address: SocketAddr, serve: impl Fn(&TcpStream) + Send + Sync + 'static) -> Self {
        let (listener, serve) = (Arc::new(TcpListener::bind(address).unwrap()), Arc::new(serve));
        let (stopped, sockets) =
            (Arc::new(AtomicBool::new(false)), Arc::new(Mutex::new(Vec::new())));
        let (door, stop, open) = (listener.clone(), stopped.clone(), sockets.clone());
        let accepting = thread::spawn(move || {
            for socket in door.incoming().take_while(|_| !stop.load(SeqCst)).flatten() {
                let (socket, serve) = (Arc::new(socket), serve.clone());
                let _ = socket.set_nodelay(true);
                open.lock().push(Arc::downgrade(&socket));
                thread::spawn(move || serve(&socket));
            }
        });
        Self { address, listener, stopped, sockets, accepting: Some(accepting) }
    }

    pub fn accepted(&self) -> usize {
        self.sockets.lock().len()
    }

    pub fn close_connections(&self) {
        self.sockets
            .lock()
            .iter()
            .filter_map(std::sync::Weak::upgrade)
            .for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stopped.store(true, SeqCst);
        // This wakes `accept`. Unlike a close, it also stops the copy that a starting child holds.
        let _ = SockRef::from(&*self.listener).shutdown(Shutdown::Both);
        self.accepting.take().map(JoinHandle::join);
        self.close_connections();
    }
}

pub struct Upstream {
    pub address: SocketAddr,
    pub server: Server,
    seen: Arc<Mutex<Vec<Message>>>,
}

impl Upstream {
    /// Answers every request with its name.
    pub fn named(name: &str) -> Self {
        Self::named_at(name, free_address())
    }

    pub fn named_at(name: &str, address: SocketAddr) -> Self {
        let name = name.to_owned();
        Self::at(address, move |call| call.answer(200, &name))
    }

    /// The body is read first, unless the path starts with `/raw`. An error closes the connection.
    pub fn new(behave: impl Fn(&mut Call<'_>) -> io::Result<()> + Send + Sync + 'static) -> Self {
        Self::at(free_address(), behave)
    }

    fn at(
        address: SocketAddr,
        behave: impl Fn(&mut Call<'_>) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let record = seen.clone();
        let converse = move |socket: &TcpStream| -> io::Result<()> {
            let mut socket = BufReader::new(socket.try_clone()?);
            (0..).try_for_each(|reused| {
                let mut request = Message::read_head(&mut socket)?;
                if !request.target().starts_with("/raw") {
                    request.read_body(&mut socket)?;
                }
                record.lock().push(request.clone());
                behave(&mut Call { request, reused, socket: &mut socket })
            })
        };
        Self { address, server: Server::start(address, move |socket| drop(converse(socket))), seen }
    }

    pub fn seen(&self) -> Vec<Message> {
        self.seen.lock().clone()
    }

    pub fn last(&self) -> Message {
        self.seen.lock().last().cloned().expect("the upstream got no request")
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// How often `holds` is false while children start, each with a brief copy of every open socket.
    fn failures_among_children(holds: impl Fn() -> bool + Sync) -> usize {
        thread::scope(|scope| {
            let tries = scope.spawn(|| (0..3000).filter(|_| !holds()).count());
            while !tries.is_finished() {
                Command::new("true").status().unwrap();
            }
            tries.join().unwrap()
        })
    }

    #[test]
    fn a_free_address_can_be_listened_on_while_children_start() {
        assert_eq!(failures_among_children(|| TcpListener::bind(free_address()).is_ok()), 0);
    }

    #[test]
    fn a_stopped_server_refuses_connections_while_children_start() {
        let refuses = || {
            let address = free_address();
            drop(Server::start(address, |_| ()));
            TcpStream::connect(address).is_err()
        };
        assert_eq!(failures_among_children(refuses), 0);
    }
}
