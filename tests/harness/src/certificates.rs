//! A certificate authority, made with openssl.

use std::process::Command;

use tempfile::TempDir;

use crate::process::{output, wrapped};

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
        authority.cert = authority.make("ca", "", "+0").cert;
        authority
    }
}

impl Authority {
    /// Valid for `name` and for 127.0.0.1, on servers and on clients.
    pub fn issue(&self, name: &str) -> Pair {
        self.issue_at(name, "+0")
    }

    /// Valid for two days from another time, as in `-3d`.
    pub fn issue_at(&self, name: &str, offset: &str) -> Pair {
        self.make(name, &format!("-CA ca.crt -CAkey ca.key -addext subjectAltName=DNS:{name},IP:127.0.0.1 -addext basicConstraints=CA:FALSE"), offset)
    }

    /// As a plain `openssl req -x509` makes it: it calls itself an authority, and has no alternative name.
    pub fn self_signed(&self, name: &str, offset: &str) -> Pair {
        self.make(name, "", offset)
    }

    /// Signed with no extensions, which makes it X.509 version 1.
    pub fn issue_version_1(&self, name: &str) -> Pair {
        let pair = self.self_signed(name, "+0");
        for arguments in [
            format!("req -new -key {name}.key -subj /CN={name} -out {name}.csr"),
            format!("x509 -req -in {name}.csr -CA ca.crt -CAkey ca.key -days 2 -out {name}.crt"),
        ] {
            output(
                Command::new("openssl").args(arguments.split(' ')).current_dir(self.folder.path()),
            );
        }
        pair
    }

    fn make(&self, name: &str, more: &str, offset: &str) -> Pair {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} -out {name}.crt -keyout {name}.key {more}"
        );
        let mut openssl = wrapped(&["faketime", "-f", offset], &Command::new("openssl"));
        output(openssl.args(arguments.split_whitespace()).current_dir(self.folder.path()));
        let path = |ending| format!("{}/{name}.{ending}", self.folder.path().display());
        Pair { cert: path("crt"), key: path("key") }
    }
}
