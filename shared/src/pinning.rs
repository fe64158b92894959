//! Checks a server against a file that holds authorities, the server's own certificate, or both.

use std::{path::Path, sync::Arc};

use anyhow::Result;
use rustls::{
    CertificateError, DigitallySignedStruct, Error, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use x509_parser::{parse_x509_certificate, x509::X509Version};

use crate::certificates::{provider, read_chain, roots};

/// A certificate that is in the file byte for byte needs no chain and no name.
#[derive(Debug)]
pub struct PinnedOrSigned {
    pinned: Vec<CertificateDer<'static>>,
    signed: Arc<WebPkiServerVerifier>,
}

impl PinnedOrSigned {
    pub fn load(file: &Path) -> Result<Self> {
        let signed = WebPkiServerVerifier::builder_with_provider(roots(file)?.into(), provider());
        Ok(Self { pinned: read_chain(file)?, signed: signed.build()? })
    }
}

impl ServerCertVerifier for PinnedOrSigned {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let (_, parsed) =
            parse_x509_certificate(leaf).map_err(|_| CertificateError::BadEncoding)?;
        if parsed.version() == X509Version::V1 {
            let advice = "its certificate is X.509 version 1: issue it again with an extension, such as subjectAltName";
            return Err(Error::General(advice.to_owned()));
        }
        if !self.pinned.iter().any(|pinned| pinned == leaf) {
            return self.signed.verify_server_cert(leaf, chain, name, ocsp, now);
        }
        let validity = parsed.validity();
        match now.as_secs().cast_signed() {
            now if now < validity.not_before.timestamp() => {
                Err(CertificateError::NotValidYet.into())
            }
            now if now > validity.not_after.timestamp() => Err(CertificateError::Expired.into()),
            _ => Ok(ServerCertVerified::assertion()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.signed.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.signed.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.signed.supported_verify_schemes()
    }
}
