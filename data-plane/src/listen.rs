//! Opens listening sockets, or takes them from a running sidecar so that no connection is refused in between.
//!
//! The old process sends its sockets over a Unix socket in the state folder. Both accept
//! until the new one says that it serves; the old one then stops, and gives up the folder.

use std::{
    io::{self, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use socket2::{Domain, Socket, Type};
use tokio::{io::AsyncReadExt, net::UnixListener};

const SOCKET_FILE: &str = "takeover";
const SPACE: usize = rustix::cmsg_space!(ScmRights(4));

pub struct Listener {
    pub socket: TcpListener,
    pub tls: bool,
}

/// `[::]` takes IPv4 too. Accepted sockets inherit `TCP_NODELAY`.
pub fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let open = || -> io::Result<TcpListener> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.set_tcp_nodelay(true)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(8192)?;
        Ok(socket.into())
    };
    open()
        .with_context(|| format!("cannot listen on {address}; choose another address with {flag}"))
}

/// Refuses an upstream that is the sidecar's own listener, since each request would go round until the connections ran out.
pub fn refuse_loop(upstream: SocketAddr, own: SocketAddr) -> Result<()> {
    let ip = upstream.ip().to_canonical();
    let own_ip = own.ip().to_canonical();
    // A connection to the unspecified address goes to loopback.
    let ip = match ip {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        other => other,
    };
    let on_all = own_ip.is_unspecified() && ip.is_loopback() && (own_ip.is_ipv6() || ip.is_ipv4());
    ensure!(
        upstream.port() != own.port() || !(on_all || ip == own_ip),
        "the sidecar listens on {own}, so it would forward to itself: give your server's address as the upstream, or change --listen"
    );
    Ok(())
}

/// The sidecar that this process is replacing.
pub struct Predecessor {
    stream: UnixStream,
    sockets: Vec<TcpListener>,
}

impl Predecessor {
    /// `None` if no sidecar runs in the folder.
    pub fn find(folder: &Path) -> Result<Option<Self>> {
        let Ok(stream) = UnixStream::connect(folder.join(SOCKET_FILE)) else { return Ok(None) };
        stream.set_read_timeout(Some(Duration::from_secs(10)))?;
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&stream, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)
            .context("the running sidecar does not hand over")?;
        let sockets = control.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => {
                descriptors.map(TcpListener::from).collect()
            }
            _ => Vec::new(),
        });
        Ok(Some(Self { sockets: sockets.collect(), stream }))
    }

    pub fn take(&mut self, address: SocketAddr) -> Option<TcpListener> {
        self.sockets
            .extract_if(.., |socket| socket.local_addr().is_ok_and(|bound| bound == address))
            .next()
    }

    /// Tells it to leave, and blocks until it has given up the folder.
    pub fn relieve(mut self) {
        // An error means that it is gone already.
        let _ = self.stream.write_all(&[1]).and_then(|()| self.stream.read(&mut [0]));
    }
}

/// Waits until a new process serves on these sockets. Dropping the result tells it that the folder is free.
pub async fn await_successor(
    folder: &Path,
    sockets: &[TcpListener],
) -> io::Result<tokio::net::UnixStream> {
    let path = folder.join(SOCKET_FILE);
    let _ = std::fs::remove_file(&path);
    let listener = UnixListener::bind(path)?;
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let descriptors: Vec<_> = sockets.iter().map(AsFd::as_fd).collect();
        let sent = {
            let mut space = [MaybeUninit::uninit(); SPACE];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
            sendmsg(&stream, &[IoSlice::new(&[1])], &mut control, SendFlags::empty())
        };
        // A successor that fails to start just hangs up, and this process carries on.
        if sent.is_ok() && stream.read_u8().await.is_ok() {
            return Ok(stream);
        }
    }
}
