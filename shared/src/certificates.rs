//! Server certificates for both planes, picked up again when their files change.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwap;
use rustls::{
    RootCertStore, ServerConfig,
    client::verify_server_name,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::{ClientHello, ParsedCertificate, ResolvesServerCert, WebPkiClientVerifier},
    sign::CertifiedKey,
};

#[derive(Clone, Debug)]
pub struct TlsFiles {
    /// Certificate chains and their keys. The first serves clients that name no other.
    pub pairs: Vec<(PathBuf, PathBuf)>,
    /// When set, clients must present a certificate from this authority.
    pub client_ca: Option<PathBuf>,
}

pub struct Certificates {
    files: TlsFiles,
    /// The config, and the file contents that it was built from.
    loaded: ArcSwap<(Arc<ServerConfig>, Vec<Vec<u8>>)>,
}

impl Certificates {
    pub fn load(files: TlsFiles) -> Result<Self> {
        let contents = files.contents()?;
        Ok(Self { loaded: ArcSwap::from_pointee((files.config()?, contents)), files })
    }

    pub fn config(&self) -> Arc<ServerConfig> {
        self.loaded.load().0.clone()
    }

    /// On an error, such as a new certificate whose key is not written yet, the last good ones stay.
    pub fn reload(&self) -> Result<()> {
        let contents = self.files.contents()?;
        if contents != self.loaded.load().1 {
            self.loaded.store(Arc::new((self.files.config()?, contents)));
            tracing::info!("certificates reloaded");
        }
        Ok(())
    }
}

impl TlsFiles {
    fn contents(&self) -> Result<Vec<Vec<u8>>> {
        let paths = self.pairs.iter().flat_map(|(cert, key)| [cert, key]).chain(&self.client_ca);
        paths
            .map(|path| {
                std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
            })
            .collect()
    }

    fn config(&self) -> Result<Arc<ServerConfig>> {
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?;
        let builder = match &self.client_ca {
            Some(ca) => builder.with_client_cert_verifier(
                WebPkiClientVerifier::builder_with_provider(roots(ca)?.into(), provider())
                    .build()?,
            ),
            None => builder.with_no_client_auth(),
        };
        let keys =
            self.pairs.iter().map(|(cert, key)| certified_key(cert, key)).collect::<Result<_>>()?;
        let mut config = builder.with_cert_resolver(Arc::new(ByName(keys)));
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        // Without tickets, rustls lets only the last hundred or so clients resume.
        config.ticketer = aws_lc_rs::Ticketer::new()?;
        Ok(Arc::new(config))
    }
}

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

fn read_chain(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let chain: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read certificates from {}", path.display()))?;
    ensure!(!chain.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(chain)
}

/// The authorities in a PEM file.
pub fn roots(path: &Path) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let (added, _) = roots.add_parsable_certificates(read_chain(path)?);
    ensure!(added > 0, "{} holds no usable certificate", path.display());
    Ok(roots)
}

fn certified_key(cert: &Path, key: &Path) -> Result<Arc<CertifiedKey>> {
    // The parser's own error can quote a line of the key.
    let secret = PrivateKeyDer::from_pem_file(key).ok();
    let secret = secret
        .with_context(|| format!("{} holds no unencrypted PEM private key", key.display()))?;
    let pair = CertifiedKey::from_der(read_chain(cert)?, secret, &provider())
        .with_context(|| format!("{} is not a usable key for {}", key.display(), cert.display()))?;
    Ok(Arc::new(pair))
}

#[derive(Debug)]
struct ByName(Vec<Arc<CertifiedKey>>);

impl ResolvesServerCert for ByName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello
            .server_name()
            .filter(|_| self.0.len() > 1)
            .and_then(|name| ServerName::try_from(name).ok());
        let covers = |key: &CertifiedKey| {
            let name = name.as_ref()?;
            verify_server_name(&ParsedCertificate::try_from(key.cert.first()?).ok()?, name).ok()
        };
        self.0.iter().find(|key| covers(key).is_some()).or(self.0.first()).cloned()
    }
}
