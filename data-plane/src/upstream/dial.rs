//! Opens connections to a server: TCP or a Unix socket, with or without TLS.

use std::{
    io::{self, ErrorKind, IoSlice},
    net::SocketAddr,
    path::PathBuf,
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
};

use anyhow::{Context, Result, ensure};
use rustls::{
    ClientConfig, RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::ServerName,
};
use sidegate_shared::{certificates, pinning::PinnedOrSigned, policy::UpstreamTls};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpStream, UnixStream},
};
use tokio_rustls::TlsConnector;
use tokio_util::either::Either;

pub trait Duplex: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}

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

    /// `wrap` goes around a TCP socket, and under TLS.
    pub async fn dial<S: Duplex>(
        &self,
        http2: bool,
        wrap: fn(TcpStream) -> S,
    ) -> io::Result<impl Duplex + use<S>> {
        let tcp = async |address| {
            TcpStream::connect(address)
                .await
                .and_then(|socket| socket.set_nodelay(true).map(|()| wrap(socket)))
        };
        Ok(match self {
            Self::Tcp(address) => Either::Left(tcp(*address).await?),
            Self::Unix(path) => Either::Right(Either::Left(UnixStream::connect(path).await?)),
            Self::Tls(address, tls) => {
                let connector = if http2 { &tls.http2 } else { &tls.http1 };
                Either::Right(Either::Right(Box::new(
                    connector.connect(tls.name.clone(), tcp(*address).await?).await?,
                )))
            }
        })
    }
}

/// Lets HTTP/1 read the answer of a server that refuses an upload and closes without reading it.
pub struct Forgiving(pub Socket);

/// The read side has the answer, or else the error.
fn unless_closed<T>(written: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
    match written {
        Poll::Ready(Err(error))
            if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) =>
        {
            Poll::Pending
        }
        other => other,
    }
}

impl AsyncRead for Forgiving {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Forgiving {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        unless_closed(Pin::new(&mut self.0).poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        unless_closed(Pin::new(&mut self.0).poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        unless_closed(Pin::new(&mut self.0).poll_flush(cx))
    }

    /// The socket is dropped next, which closes it.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
