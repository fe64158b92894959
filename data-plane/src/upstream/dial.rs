//! Opens connections to a server: TCP or a Unix socket, with or without TLS.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use rustls::{
    ClientConfig, RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::ServerName,
};
use sidegate_shared::{certificates, pinning::PinnedOrSigned, policy::UpstreamTls};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use crate::transport::{Socket, Tcp};

/// What the kernel holds of an upload that a server is not reading. It would otherwise hold megabytes.
const UNSENT_BYTES: u32 = 128 << 10;

pub enum Dialer {
    Tcp(SocketAddr),
    Tls(SocketAddr, Tls),
    Unix(PathBuf),
}

#[derive(Clone)]
pub struct Tls {
    name: ServerName<'static>,
    http1: TlsConnector,
    http2: TlsConnector,
}

impl Tls {
    pub fn new(host: &str, settings: &UpstreamTls) -> Result<Self> {
        let verifier: Arc<dyn ServerCertVerifier> = match &settings.ca_file {
            Some(file) => Arc::new(PinnedOrSigned::load(file)?),
            None => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
                ensure!(
                    !roots.is_empty(),
                    "this host has no certificate authorities: set upstream_tls.ca_file"
                );
                WebPkiServerVerifier::builder_with_provider(roots.into(), certificates::provider())
                    .build()?
            }
        };
        let connector = |protocol: &[u8]| -> Result<TlsConnector> {
            let builder = ClientConfig::builder_with_provider(certificates::provider())
                .with_safe_default_protocol_versions()?;
            let mut config = builder
                .dangerous()
                .with_custom_certificate_verifier(verifier.clone())
                .with_no_client_auth();
            config.alpn_protocols = vec![protocol.to_vec()];
            Ok(Arc::new(config).into())
        };
        let name = settings.server_name.as_deref().unwrap_or(host);
        let name = ServerName::try_from(name.to_owned())
            .with_context(|| format!("TLS server name {name:?}"))?;
        Ok(Self { name, http1: connector(b"http/1.1")?, http2: connector(b"h2")? })
    }
}

impl Dialer {
    pub fn scheme(&self) -> http::uri::Scheme {
        if matches!(self, Self::Tls(..)) {
            http::uri::Scheme::HTTPS
        } else {
            http::uri::Scheme::HTTP
        }
    }

    pub async fn dial(&self, http2: bool) -> io::Result<Socket> {
        Ok(match self {
            Self::Tcp(address) => Socket::Tcp(connect(*address).await?),
            Self::Unix(path) => Socket::Unix(Box::new(UnixStream::connect(path).await?)),
            Self::Tls(address, tls) => {
                let connector = if http2 { &tls.http2 } else { &tls.http1 };
                let socket = connector.connect(tls.name.clone(), connect(*address).await?).await?;
                Socket::Tls(Box::new(socket.into()))
            }
        })
    }
}

async fn connect(address: SocketAddr) -> io::Result<Tcp> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    socket2::SockRef::from(&socket).set_tcp_notsent_lowat(UNSENT_BYTES)?;
    Ok(Tcp::new(socket))
}

pub fn is_unreachable(error: &io::Error) -> bool {
    use ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable, NotFound, TimedOut};
    matches!(
        error.kind(),
        ConnectionRefused | HostUnreachable | NetworkUnreachable | NotFound | TimedOut
    )
}
