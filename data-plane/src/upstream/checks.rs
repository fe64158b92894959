//! Requests of the sidecar's own, each on a connection of its own, and the health checks made of them.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, header, response::Parts, uri::PathAndQuery};
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use sidegate_shared::policy::Health;

use super::{http1, server::Server};
use crate::request::headers::address_to;

pub async fn run(server: Arc<Server>, health: Health, http2: bool) {
    // A server that fails its very first check has earned no patience.
    let (mut passes, mut failures) = (0u16, health.fall.get() - 1);
    loop {
        match check(&server, &health, http2).await {
            Ok(()) => {
                (passes, failures) = (passes.saturating_add(1), 0);
                if passes >= health.rise.get() {
                    server.pass_checks();
                }
            }
            Err(error) => {
                (passes, failures) = (0, failures.saturating_add(1));
                if failures >= health.fall.get() {
                    server.fail_checks(&error);
                }
            }
        }
        tokio::time::sleep(health.every.0).await;
    }
}

async fn check(server: &Server, health: &Health, http2: bool) -> Result<()> {
    let headers = health.host.iter().map(|host| (header::HOST, host.clone())).collect();
    let status = fetch(server, &health.path, headers, http2, health.timeout.0).await?.status;
    ensure!(status.is_success() || status.is_redirection(), "it answered {status}");
    Ok(())
}

/// GETs a path, and returns once the whole answer has come.
pub async fn fetch(
    server: &Server,
    path: &PathAndQuery,
    headers: HeaderMap,
    http2: bool,
    timeout: Duration,
) -> Result<Parts> {
    let (mut head, ()) = Request::get(path.clone()).body(())?.into_parts();
    head.headers = headers;
    head.headers.entry(header::HOST).or_insert(server.host.clone());
    head.headers.insert(header::USER_AGENT, HeaderValue::from_static("sidegate"));
    address_to(&mut head, server, http2, false).ok().context("the host is not valid")?;
    let mut request = Request::from_parts(head, Empty::<Bytes>::new());
    let exchange = async {
        let socket = TokioIo::new(server.dialer.dial(http2, std::convert::identity).await?);
        // Each connection's task ends when its sender and its answer are dropped.
        let response = if http2 {
            let (mut sender, connection) = http2::handshake(TokioExecutor::new(), socket).await?;
            tokio::spawn(connection);
            sender.send_request(request).await?
        } else {
            request.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            let (mut sender, connection) = http1::dialect(server).handshake(socket).await?;
            tokio::spawn(connection);
            sender.send_request(request).await?
        };
        let (head, mut body) = response.into_parts();
        while body.frame().await.transpose()?.is_some() {}
        Ok(head)
    };
    tokio::time::timeout(timeout, exchange).await.context("no answer in time")?
}
