//! How the CLI, sidecars and standbys reach a control plane. Files are read at
//! each connection, so that tokens and certificates rotate without a restart.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tonic::{
    Code, Request, Status,
    metadata::AsciiMetadataValue,
    service::Interceptor,
    transport::{Certificate, ClientTlsConfig, Endpoint, Identity, Uri},
};

/// The files behind an `https://` URL.
#[derive(Clone, Debug, Default)]
pub struct ClientTls {
    /// Trusted instead of the system's authorities.
    pub ca: Option<PathBuf>,
    /// A certificate and its key, for mutual TLS.
    pub identity: Option<(PathBuf, PathBuf)>,
}

pub fn control_url(url: &str) -> Result<Uri> {
    ensure!(!url.contains('@'), "a control plane's URL cannot hold a password: use a token");
    ensure!(
        url.starts_with("http://") || url.starts_with("https://"),
        "control plane URL {url:?} must start with http:// or https://"
    );
    url.parse().with_context(|| format!("control plane URL {url:?}"))
}

impl ClientTls {
    pub fn endpoint(&self, url: &str) -> Result<Endpoint> {
        let url = control_url(url)?;
        self.endpoint_at(&url, url.clone())
    }

    /// One for each address of the name, in a fixed order. A frozen control plane still accepts
    /// connections, so taking the first address that does would never get past it.
    pub async fn at_each_address(&self, url: &Uri) -> Result<Vec<Endpoint>> {
        let scheme = url.scheme_str().unwrap_or_default();
        let port = url.port_u16().unwrap_or(if scheme == "https" { 443 } else { 80 });
        let addresses: BTreeSet<_> = tokio::net::lookup_host((host(url), port))
            .await
            .context("check the name in --control")?
            .collect();
        ensure!(!addresses.is_empty(), "its name has no address");
        let at = |address| self.endpoint_at(url, format!("{scheme}://{address}").parse()?);
        addresses.into_iter().map(at).collect()
    }

    fn endpoint_at(&self, url: &Uri, address: Uri) -> Result<Endpoint> {
        let endpoint = Endpoint::from(address)
            .origin(url.clone())
            .connect_timeout(Duration::from_secs(2))
            .http2_keep_alive_interval(crate::HEARTBEAT)
            .keep_alive_timeout(crate::SILENCE);
        if url.scheme_str() == Some("http") {
            return Ok(endpoint);
        }
        let mut tls = ClientTlsConfig::new().domain_name(host(url)).timeout(Duration::from_secs(2));
        tls = match &self.ca {
            Some(ca) => tls.ca_certificate(Certificate::from_pem(read(ca)?)),
            None => tls.with_native_roots(),
        };
        if let Some((cert, key)) = &self.identity {
            tls = tls.identity(Identity::from_pem(read(cert)?, read(key)?));
        }
        endpoint.tls_config(tls).context("cannot set up TLS to the control plane")
    }
}

fn host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Where a secret comes from. It has no `Debug`, so that it cannot reach a log.
#[derive(Clone)]
pub enum Secret {
    Given(String),
    /// One value a line. A server accepts all of them, and a client sends the first.
    File(PathBuf),
}

impl Secret {
    /// Every value; there is at least one.
    pub fn values(&self) -> Result<Vec<String>> {
        let (text, place) = match self {
            Self::Given(text) => (text.clone(), "the token".to_owned()),
            Self::File(path) => (read(path)?, path.display().to_string()),
        };
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let values: Vec<_> = lines.filter(|line| !line.is_empty()).map(str::to_owned).collect();
        ensure!(!values.is_empty(), "{place} is empty");
        Ok(values)
    }

    pub fn first(&self) -> Result<String> {
        Ok(self.values()?.swap_remove(0))
    }

    pub fn bearer(&self) -> Result<Bearer> {
        let mut value: AsciiMetadataValue = format!("Bearer {}", self.first()?)
            .parse()
            .context("a token must be printable ASCII")?;
        value.set_sensitive(true);
        Ok(Bearer(value))
    }
}

/// Adds a token to each call.
#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}

/// A failed call in words: the server's message, or the root cause of a transport error.
pub fn describe(status: &Status) -> String {
    match anyhow::Chain::new(status).skip(1).last() {
        Some(cause) => cause.to_string(),
        None => status.message().to_owned(),
    }
}

/// Why a connection could not be made.
pub fn describe_connecting(error: tonic::transport::Error) -> String {
    match anyhow::Error::from(error).root_cause().to_string() {
        cause if cause.contains("InvalidContentType") => {
            "it does not speak TLS, so write http://".to_owned()
        }
        cause => cause,
    }
}

/// A connection's first call is where a server of another kind shows.
pub fn describe_first_call(status: &Status) -> String {
    let cause = describe(status);
    let is_foreign = matches!(status.code(), Code::Internal | Code::Unimplemented | Code::Unknown);
    if is_foreign && !cause.contains("alert") {
        format!(
            "it does not answer as a control plane does, so the scheme or the port may be wrong: {cause}"
        )
    } else {
        cause
    }
}
