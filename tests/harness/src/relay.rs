//! A TCP relay that stands for the network between two processes.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    sync::Arc,
    thread,
};

use parking_lot::Mutex;

use crate::{process::free_address, upstream::Server};

type Action = Box<dyn FnOnce() + Send>;

struct Settings {
    to: SocketAddr,
    silent: bool,
    /// Each connection is closed once it has carried this much towards its client.
    byte_limit: usize,
    last_words: Option<&'static str>,
    ambush: Option<(&'static str, Action)>,
}

pub struct Relay {
    pub address: SocketAddr,
    pub server: Server,
    settings: Arc<Mutex<Settings>>,
}

impl Relay {
    pub fn to(to: SocketAddr) -> Self {
        let settings = Arc::new(Mutex::new(Settings {
            to,
            silent: false,
            byte_limit: usize::MAX,
            last_words: None,
            ambush: None,
        }));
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

    /// Passes on the next bytes that hold this text, and nothing after them.
    pub fn fall_silent_after(&self, text: &'static str) {
        self.settings.lock().last_words = Some(text);
    }

    /// Runs `action` just before the next bytes that hold this text are passed on.
    pub fn before(&self, text: &'static str, action: impl FnOnce() + Send + 'static) {
        self.settings.lock().ambush = Some((text, Box::new(action)));
    }

    pub fn is_silent(&self) -> bool {
        self.settings.lock().silent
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
        {
            let settings = &mut *settings.lock();
            let holds = |text: &str| String::from_utf8_lossy(&buffer[..count]).contains(text);
            settings.silent |= settings.last_words.take_if(|words| holds(words)).is_some();
            settings
                .ambush
                .take_if(|(text, _)| holds(text))
                .into_iter()
                .for_each(|(_, action)| action());
        }
        if !silent && ((limited && carried > byte_limit) || to.write_all(&buffer[..count]).is_err())
        {
            break;
        }
    }
    if !settings.lock().silent {
        let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
    }
}
