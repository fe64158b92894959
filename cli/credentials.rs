//! Finds the state folder, tokens and TLS files that the flags point to.

use std::{
    fs::{self, File},
    io::Write,
    net::SocketAddr,
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
};

use anyhow::{Context, Result, bail};
use sidegate_proto::connect::{ClientTls, Secret, control_url};
use sidegate_shared::state_folder;
use tonic::transport::Uri;

use crate::flags::{Common, ProxyToken};

/// One of the two tokens that flags can give.
pub struct TokenFlags<'a> {
    pub name: &'static str,
    value: Option<&'a String>,
    file: Option<&'a PathBuf>,
}

impl ProxyToken {
    pub fn flags(&self) -> TokenFlags<'_> {
        TokenFlags {
            name: "proxy",
            value: self.proxy_token.as_ref(),
            file: self.proxy_token_file.as_ref(),
        }
    }
}

impl Common {
    pub fn admin_flags(&self) -> TokenFlags<'_> {
        TokenFlags {
            name: "admin",
            value: self.admin_token.as_ref(),
            file: self.admin_token_file.as_ref(),
        }
    }

    pub fn state_root(&self) -> Result<PathBuf> {
        let platform = || Some(dirs::state_dir().or_else(dirs::data_local_dir)?.join("sidegate"));
        self.state_dir
            .clone()
            .or_else(platform)
            .context("this account has no home folder: give --state-dir")
    }

    pub fn client_tls(&self) -> ClientTls {
        ClientTls {
            ca: self.control_ca.clone(),
            identity: self.control_cert.clone().zip(self.control_key.clone()),
        }
    }
}

/// The socket address of a URL on this host's loopback.
pub fn loopback_address(url: &str) -> Option<SocketAddr> {
    let url: Uri = url.parse().ok()?;
    let host = if url.host()? == "localhost" { "127.0.0.1" } else { url.host()? };
    format!("{host}:{}", url.port_u16().unwrap_or(80))
        .parse()
        .ok()
        .filter(|address: &SocketAddr| address.ip().is_loopback())
}

impl TokenFlags<'_> {
    pub fn given(&self) -> Option<Secret> {
        self.file.cloned().map(Secret::File).or(self.value.cloned().map(Secret::Given))
    }

    pub fn how_to_give(&self) -> String {
        format!(
            "set SIDEGATE_{}_TOKEN or give --{}-token-file",
            self.name.to_uppercase(),
            self.name
        )
    }

    fn generated_path(&self, common: &Common) -> Result<PathBuf> {
        Ok(common.state_root()?.join(format!("{}-token", self.name)))
    }

    /// For a client. A generated token belongs to a control plane on this host, and is sent nowhere else.
    pub fn find(&self, common: &Common) -> Result<Secret> {
        if let Some(secret) = self.given() {
            return Ok(secret);
        }
        if let Some(url) = common.control.iter().find(|url| loopback_address(url).is_none()) {
            control_url(url)?;
            bail!("a control plane on another host needs a token: {}", self.how_to_give());
        }
        self.generated_path(common).map(Secret::File)
    }

    /// For a control plane on loopback: the token from an earlier run, or a new one.
    pub fn generate(&self, common: &Common) -> Result<Secret> {
        let path = self.generated_path(common)?;
        if !path.exists() {
            state_folder::create(&common.state_root()?)?;
            let mut random = [0; 32];
            getrandom::fill(&mut random).ok().context("the system gives no random numbers")?;
            let token: String = random.iter().map(|byte| format!("{byte:02x}")).collect();
            let draft = path.with_extension(std::process::id().to_string());
            let write = || {
                let mut file = File::options()
                    .write(true)
                    .create(true)
                    .truncate(true)
                    .mode(0o600)
                    .open(&draft)?;
                writeln!(file, "{token}")?;
                file.sync_all()?;
                fs::rename(&draft, &path)
            };
            write().with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(Secret::File(path))
    }
}
