//! A certificate authority, made with openssl.

use std::process::Command;

use tempfile::TempDir;

use crate::process::output;

pub struct Authority {
    pub cert: String,
    folder: TempDir,
}

/// The paths of a certificate and its key.
pub struct Pair {
    pub cert: String,
    pub key: String,
}

impl Default for Authority {
    fn default() -> Self {
        let mut authority = Self { cert: String::new(), folder: tempfile::tempdir().unwrap() };
        authority.cert = authority.make("ca", "").cert;
        authority
    }
}

impl Authority {
    /// Valid for `name` and for 127.0.0.1, on servers and on clients.
    pub fn issue(&self, name: &str) -> Pair {
        self.make(name, &format!("-CA ca.crt -CAkey ca.key -addext subjectAltName=DNS:{name},IP:127.0.0.1 -addext basicConstraints=CA:FALSE"))
    }

    fn make(&self, name: &str, more: &str) -> Pair {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} -out {name}.crt -keyout {name}.key {more}"
        );
        output(
            Command::new("openssl")
                .args(arguments.split_whitespace())
                .current_dir(self.folder.path()),
        );
        let path = |ending| format!("{}/{name}.{ending}", self.folder.path().display());
        Pair { cert: path("crt"), key: path("key") }
    }
}
