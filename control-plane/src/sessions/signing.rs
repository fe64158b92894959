//! The signatures that Express puts on its cookies. The secrets never leave the control plane.

use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use sidegate_shared::sessions::signature_hash;

pub struct Signer {
    pub secrets: Vec<String>,
    keys: Vec<hmac::Key>,
}

impl Signer {
    pub fn new(secrets: Vec<String>) -> Self {
        let key = |secret: &String| hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
        Self { keys: secrets.iter().map(key).collect(), secrets }
    }

    /// What a sidecar needs to know each valid cookie of this id.
    pub fn signatures(&self, id: &str) -> Vec<u64> {
        let signed =
            |key| format!("{id}.{}", BASE64_STANDARD_NO_PAD.encode(hmac::sign(key, id.as_bytes())));
        self.keys.iter().map(|key| signature_hash(&signed(key))).collect()
    }
}
