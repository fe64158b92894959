//! Server certificates for both planes, picked up again when their files change.

use std::{
    ops::RangeInclusive,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use arc_swap::ArcSwap;
use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};
use rustls::{
    RootCertStore, ServerConfig,
    client::verify_server_name,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::{ClientHello, ParsedCertificate, ResolvesServerCert, WebPkiClientVerifier},
    sign::CertifiedKey,
};
use x509_parser::{extensions::GeneralName, parse_x509_certificate};

use crate::{
    problems::Problems,
    time::{now_ms, rfc3339},
};

#[derive(Clone, Debug)]
pub struct TlsFiles {
    /// Certificate chains and their keys. The first serves clients that name no other.
    pub pairs: Vec<(PathBuf, PathBuf)>,
    /// When set, clients must present a certificate from this authority.
    pub client_ca: Option<PathBuf>,
}

pub struct Certificates {
    client_ca: Option<PathBuf>,
    pairs: Arc<ByName>,
    /// The config, and the content of `client_ca` that it was built from.
    config: ArcSwap<(Arc<ServerConfig>, Vec<u8>)>,
}

impl Certificates {
    pub fn load(TlsFiles { pairs, client_ca }: TlsFiles) -> Result<Self> {
        let pairs = pairs.into_iter().map(|(cert, key)| {
            let content = [read(&cert)?, read(&key)?];
            Ok(ArcSwap::from_pointee(Pair::parse(cert, key, content)?))
        });
        let pairs = Arc::new(ByName(pairs.collect::<Result<_>>()?));
        let config = ArcSwap::from_pointee(config(client_ca.as_deref(), &pairs)?);
        Ok(Self { client_ca, pairs, config })
    }

    pub fn config(&self) -> Arc<ServerConfig> {
        self.config.load().0.clone()
    }

    pub fn register_expiries(&self, registry: &mut Registry) {
        let expiries = Family::<_, Gauge>::default();
        for pair in self.pairs.0.iter().map(ArcSwap::load) {
            let file = pair.cert.display().to_string().replace(['"', '\\', '\n'], "_");
            expiries.get_or_create(&[("file", file)]).set((pair.valid.end() / 1000).cast_signed());
        }
        registry.register(
            "certificate_expiry_seconds",
            "When each certificate in use expires, in Unix time",
            expiries,
        );
    }

    /// Whatever cannot be used, such as a certificate whose key is not written yet, leaves the last good one in place.
    pub fn reload(&self, problems: &Problems) {
        for pair in &self.pairs.0 {
            let renewed = pair.load().renewed();
            let problem = match renewed {
                Err(error) => Some(format!("the last good certificate stays: {error:#}")),
                Ok(renewed) => {
                    if let Some(renewed) = renewed {
                        tracing::info!("certificates reloaded: {}", renewed.cert.display());
                        pair.store(Arc::new(renewed));
                    }
                    pair.load()
                        .fault()
                        .map(|fault| format!("clients will refuse a certificate: {fault}"))
                }
            };
            problems.set(&format!("certificate {}", pair.load().cert.display()), problem);
        }
        problems.track("client authority", "the last good one stays", self.reload_client_ca());
    }

    fn reload_client_ca(&self) -> Result<()> {
        if let Some(file) = &self.client_ca
            && read(file)? != self.config.load().1
        {
            self.config.store(Arc::new(config(Some(file), &self.pairs)?));
        }
        Ok(())
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn config(client_ca: Option<&Path>, pairs: &Arc<ByName>) -> Result<(Arc<ServerConfig>, Vec<u8>)> {
    let content = client_ca.map(read).transpose()?.unwrap_or_default();
    let builder =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = match client_ca {
        Some(ca) => builder.with_client_cert_verifier(
            WebPkiClientVerifier::builder_with_provider(roots(ca)?.into(), provider()).build()?,
        ),
        None => builder.with_no_client_auth(),
    };
    let mut config = builder.with_cert_resolver(pairs.clone());
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    // Without tickets, rustls lets only the last hundred or so clients resume.
    config.ticketer = aws_lc_rs::Ticketer::new()?;
    Ok((Arc::new(config), content))
}

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

pub(crate) fn read_chain(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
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

/// A certificate chain and its key.
struct Pair {
    cert: PathBuf,
    key: PathBuf,
    /// What the two files held.
    content: [Vec<u8>; 2],
    certified: Arc<CertifiedKey>,
    names: Vec<String>,
    /// In Unix milliseconds.
    valid: RangeInclusive<u64>,
}

impl Pair {
    fn parse(cert: PathBuf, key: PathBuf, content: [Vec<u8>; 2]) -> Result<Self> {
        // The parser's own error can quote a line of the key.
        let secret = PrivateKeyDer::from_pem_slice(&content[1]).ok();
        let secret = secret
            .with_context(|| format!("{} holds no unencrypted PEM private key", key.display()))?;
        let certified = CertifiedKey::from_der(read_chain(&cert)?, secret, &provider())
            .with_context(|| {
                format!("{} is not a usable key for {}", key.display(), cert.display())
            })?;
        let (_, leaf) = parse_x509_certificate(certified.end_entity_cert()?)
            .with_context(|| format!("cannot read the certificate in {}", cert.display()))?;
        let alternatives = leaf.subject_alternative_name().ok().flatten();
        let names = alternatives.iter().flat_map(|extension| &extension.value.general_names);
        let names = names.filter_map(|name| match name {
            GeneralName::DNSName(name) => Some(name.to_string()),
            _ => None,
        });
        let names = names.collect();
        let [from, until] = [leaf.validity().not_before, leaf.validity().not_after]
            .map(|time| u64::try_from(time.timestamp()).unwrap_or(0) * 1000);
        Ok(Self { cert, key, content, certified: Arc::new(certified), names, valid: from..=until })
    }

    /// Why clients would refuse it now.
    fn fault(&self) -> Option<String> {
        let file = self.cert.display();
        match now_ms() {
            now if now > *self.valid.end() => {
                Some(format!("{file} expired at {}", rfc3339(*self.valid.end())))
            }
            now if now < *self.valid.start() => {
                Some(format!("{file} is not valid before {}", rfc3339(*self.valid.start())))
            }
            _ => None,
        }
    }

    /// What the files hold now, if they have changed.
    fn renewed(&self) -> Result<Option<Self>> {
        let content = [read(&self.cert)?, read(&self.key)?];
        if content == self.content {
            return Ok(None);
        }
        let renewed = Self::parse(self.cert.clone(), self.key.clone(), content)?;
        if let (Some(fault), None) = (renewed.fault(), self.fault()) {
            bail!(fault);
        }
        Ok(Some(renewed))
    }

    /// How well it fits a name: a valid one beats one that is not, and then an exact name a wildcard.
    fn rank(&self, name: &str) -> Option<(bool, bool)> {
        let leaf = ParsedCertificate::try_from(self.certified.cert.first()?).ok()?;
        verify_server_name(&leaf, &ServerName::try_from(name).ok()?).ok()?;
        let is_exact = self.names.iter().any(|own| own.eq_ignore_ascii_case(name));
        Some((self.valid.contains(&now_ms()), is_exact))
    }
}

struct ByName(Vec<ArcSwap<Pair>>);

/// It holds keys, so it shows nothing.
impl std::fmt::Debug for ByName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("ByName")
    }
}

impl ResolvesServerCert for ByName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().filter(|_| self.0.len() > 1);
        // Of several that rank alike, the last of this order is taken, which is the first that was given.
        let pairs = self.0.iter().rev().map(ArcSwap::load);
        let best = pairs.max_by_key(|pair| name.and_then(|name| pair.rank(name)))?;
        Some(best.certified.clone())
    }
}
