//! A TCP relay that stands for the network between two processes.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    sync::Arc,
    thread,
};

use parking_lot::Mutex;

use crate::{process::free_address, upstream::Server};

struct Settings {
    to: SocketAddr,
    silent: bool,
    /// Each connection is closed once it has carried this much towards its client.
    byte_limit: usize,
}

pub struct Relay {
    pub address: SocketAddr,
    pub server: Server,
    settings: Arc<Mutex<Settings>>,
}

impl Relay {
    pub fn to(to: SocketAddr) -> Self {
        let settings = Arc::new(Mutex::new(Settings { to, silent: false, byte_limit: usize::MAX }));
        let shared = settings.clone();
        let server = Server::start(free_address(), move |client| {
            let to = shared.lock().to;
            let Ok(server) = TcpStream::connect(to) else { return };
            let _ = server.set_nodelay(true);
            thread::scope(|scope| {
                scope.spawn(|| pump(client, &server, &shared, false));
                pump(&server, client, &shared, true);
            });
        });
        Self { address: server.address, server, settings }
    }

    /// Drops all bytes, and even a close, as a failed link does. Healing it resets the connections that it broke.
    pub fn set_silent(&self, silent: bool) {
        if !silent {
            self.server.close_connections();
        }
        self.settings.lock().silent = silent;
    }

    pub fn set_byte_limit(&self, limit: usize) {
        self.settings.lock().byte_limit = limit;
    }

    /// Like moving a virtual address: connections that are open stay where they are.
    pub fn redirect(&self, to: SocketAddr) {
        self.settings.lock().to = to;
    }
}

fn pump(mut from: &TcpStream, mut to: &TcpStream, settings: &Mutex<Settings>, limited: bool) {
    let (mut buffer, mut carried) = (vec![0; 16 << 10], 0);
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        carried += count;
        let Settings { silent, byte_limit, .. } = *settings.lock();
        if !silent && ((limited && carried > byte_limit) || to.write_all(&buffer[..count]).is_err())
        {
            break;
        }
    }
    if !settings.lock().silent {
        let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
    }
}
