//! Arrangements that many tests share.

use std::{
    net::SocketAddr,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use sidegate_harness::{
    fleet::{Node, Outcome, pair, shop},
    http::{Connection, Message, request},
    upstream::Upstream,
};

/// One upstream, one control plane and one sidecar.
pub struct Site {
    pub app: Upstream,
    pub control: Node,
    pub sidecar: Node,
}

impl Site {
    pub fn new(more_config: &str) -> Self {
        Self::before(Upstream::named("app"), more_config)
    }

    pub fn before(app: Upstream, more_config: &str) -> Self {
        let (control, sidecar) = pair(&shop(&[app.address], more_config));
        Self { app, control, sidecar }
    }

    pub fn reconfigure(&self, more_config: &str) {
        self.control.reconfigure(&shop(&[self.app.address], more_config));
    }

    #[track_caller]
    pub fn statuses<const N: usize>(&self, clients: [&str; N]) -> [u16; N] {
        clients.map(|client| self.sidecar.status_for(client))
    }
}

pub fn redis_at(url: &str) -> String {
    format!("[redis]\nurl = \"{url}\"\n")
}

pub const NO_PUSHES: &str =
    "user default on nopass ~* &* +@all -client -config -psubscribe -subscribe";
pub const TAGGED_SET: &str =
    "[[blacklist.redis_sets]]\nkey = \"deny:ips\"\ntag_key = \"deny:tag\"\n";
pub const UNTAGGED_SET: &str = "[[blacklist.redis_sets]]\nkey = \"deny:ips\"\n";

pub fn limit(settings: &str) -> String {
    format!("[[services.shop.limits]]\nname = \"test\"\n{settings}\n")
}

/// How often a bound was reached.
pub fn reached(sidecar: &Node, bound: &str) -> f64 {
    sidecar.metric(&format!("sidegate_bound_reached_total{{bound=\"{bound}\"}}"))
}

pub fn curl(arguments: &str) -> Outcome {
    Outcome::of(
        Command::new("curl")
            .args(["-sS", "--noproxy", "*", "--max-time", "60"])
            .args(arguments.split(' ')),
    )
}

/// Runs `step` again and again on other threads for as long as `work` takes. A failure of either fails the test.
pub fn meanwhile<S: FnMut()>(
    threads: usize,
    make_step: impl Fn() -> S + Sync,
    work: impl FnOnce(),
) {
    struct Finish<'a>(&'a AtomicBool);
    impl Drop for Finish<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }

    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let _finish = Finish(&done);
        for _ in 0..threads {
            scope.spawn(|| {
                let mut step = make_step();
                step();
                while !done.load(SeqCst) {
                    thread::sleep(std::time::Duration::from_millis(1));
                    step();
                }
            });
        }
        work();
    });
}

/// A keep-alive client that sends POSTs, reconnects when it is told to, and takes nothing but `status` for an answer.
pub fn steady_client(address: SocketAddr, client: &'static str, status: u16) -> impl FnMut() {
    let mut kept = None;
    move || {
        let mut connection = kept.take().unwrap_or_else(|| Connection::open(address));
        let answer: Message =
            connection.send(request("POST", "/", &[&format!("X-Forwarded-For: {client}")], "x"));
        assert_eq!(answer.status(), status, "{}", answer.text());
        kept = (answer.header("connection") != Some("close")).then_some(connection);
    }
}

/// One stream whose window is never opened leaves the others room.
pub async fn http2_client(site: &Site) -> h2::client::SendRequest<bytes::Bytes> {
    http2_over(site.sidecar.connect()).await
}

pub async fn http2_over(connection: Connection) -> h2::client::SendRequest<bytes::Bytes> {
    let socket = connection.0.into_inner();
    socket.set_nonblocking(true).unwrap();
    let socket = tokio::net::TcpStream::from_std(socket).unwrap();
    let mut builder = h2::client::Builder::new();
    let (sender, connection) =
        builder.initial_connection_window_size(1 << 20).handshake(socket).await.unwrap();
    tokio::spawn(connection);
    sender
}
