//! What `sidegate up` shows a new user: a page to front, and commands to try.

use std::{
    env,
    io::{self, Write},
    net::{Ipv4Addr, SocketAddr},
};

use anyhow::Result;
use axum::{Router, http::HeaderMap};
use tokio::net::TcpListener;

use crate::flags::{Common, DEFAULT_CONTROL};

pub async fn serve_page() -> Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?;
    let page = async |headers: HeaderMap| {
        let client =
            headers.get("x-real-ip").and_then(|address| address.to_str().ok()).unwrap_or("unknown");
        format!("Sidegate let you through. Your address is {client}.\n")
    };
    tokio::spawn(axum::serve(listener, Router::new().fallback(page)).into_future());
    Ok(address)
}

pub fn print(common: &Common, mut address: SocketAddr, tls: bool, demo: bool) -> Result<()> {
    let scheme = if tls { "https" } else { "http" };
    let mut out = io::stdout().lock();
    writeln!(out, "Sidegate is up at {scheme}://{address}")?;
    let token = if common.admin_flags().given().is_some() {
        "your admin token".to_owned()
    } else {
        format!("the token in {}", common.state_root()?.join("admin-token").display())
    };
    writeln!(out, "Its console is at {}; sign in with {token}", common.control.concat())?;
    if !demo {
        return Ok(());
    }
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let (sidegate, you) = (
        invocation(common)?,
        if address.ip().is_loopback() && address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            address.ip()
        },
    );
    let curl = format!("curl -i{} {scheme}://{address}/", if tls { "k" } else { "" });
    writeln!(
        out,
        "\nIt fronts a built-in page. In another terminal, fetch the page:\n\n  {curl}\n"
    )?;
    writeln!(
        out,
        "Ban yourself for 30 seconds, and get a 403:\n\n  {sidegate} ban add {you} --for 30s\n  {curl}\n  {sidegate} why {you}\n"
    )?;
    writeln!(out, "Lift the ban:\n\n  {sidegate} ban remove {you}\n  {curl}\n")?;
    writeln!(out, "To front your own server, start again with --upstream HOST:PORT.")?;
    Ok(())
}

/// How to reach this very process from a fresh shell in any folder.
fn invocation(common: &Common) -> Result<String> {
    let binary = env::current_exe()?;
    let first_on_path = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .find_map(|folder| folder.join("sidegate").canonicalize().ok());
    let mut words = vec![if first_on_path.as_ref() == Some(&binary) {
        "sidegate".to_owned()
    } else {
        binary.display().to_string()
    }];
    if common.control != [DEFAULT_CONTROL] {
        words.push(format!("--control={}", common.control.join(",")));
    }
    for (flag, path) in
        [("state-dir", &common.state_dir), ("admin-token-file", &common.admin_token_file)]
    {
        if let Some(path) = path {
            words.push(format!("--{flag}={}", std::path::absolute(path)?.display()));
        }
    }
    let plain = |word: &String| {
        word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-=:".contains(&byte))
    };
    let quoted = words
        .into_iter()
        .map(|word| if plain(&word) { word } else { format!("'{}'", word.replace('\'', r"'\''")) });
    Ok(quoted.collect::<Vec<_>>().join(" "))
}
