//! Opens connections to a server: TCP or a Unix socket, with or without TLS.

use std::{io, net::SocketAddr, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};
use rustls::{ClientConfig, RootCertStore, pki_types::ServerName};
use sidegate_shared::{certificates, policy::UpstreamTls};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
};
use tokio_rustls::TlsConnector;

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

pub type Socket = Box<dyn Duplex>;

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
        let roots = Arc::new(match &settings.ca_file {
            Some(file) => certificates::roots(file)?,
            None => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
                ensure!(
                    !roots.is_empty(),
                    "this host has no certificate authorities: set upstream_tls.ca_file"
                );
                roots
            }
        });
        let connector = |protocol: &[u8]| -> Result<TlsConnector> {
            let builder = ClientConfig::builder_with_provider(certificates::provider())
                .with_safe_default_protocol_versions()?;
            let mut config = builder.with_root_certificates(roots.clone()).with_no_client_auth();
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
        let tcp = async |address| {
            TcpStream::connect(address)
                .await
                .and_then(|socket| socket.set_nodelay(true).map(|()| socket))
        };
        Ok(match self {
            Self::Tcp(address) => Box::new(tcp(address).await?),
            Self::Unix(path) => Box::new(UnixStream::connect(path).await?),
            Self::Tls(address, tls) => {
                let connector = if http2 { &tls.http2 } else { &tls.http1 };
                Box::new(connector.connect(tls.name.clone(), tcp(address).await?).await?)
            }
        })
    }
}
