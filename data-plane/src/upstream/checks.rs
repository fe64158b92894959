//! Active health checks.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{Request, Uri, header};
use http_body_util::Empty;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use sidegate_shared::policy::Health;

use super::server::Server;

pub async fn run(server: Arc<Server>, health: Health, http2: bool) {
    // A server that fails its very first check has earned no patience.
    let (mut passes, mut failures) = (0u16, health.fall.get() - 1);
    loop {
        let outcome = tokio::time::timeout(health.timeout.0, check(&server, &health, http2)).await;
        match outcome.context("no answer in time").flatten() {
            Ok(()) => {
                (passes, failures) = (passes.saturating_add(1), 0);
                if passes >= health.rise.get() {
                    server.answered();
                    if server.set_failing_checks(false) {
                        tracing::info!("upstream {} passes its health check again", server.address);
                    }
                }
            }
            Err(error) => {
                (passes, failures) = (0, failures.saturating_add(1));
                if failures >= health.fall.get() && server.set_failing_checks(true) {
                    tracing::warn!("upstream {} fails its health check: {error:#}", server.address);
                }
            }
        }
        tokio::time::sleep(health.every.0).await;
    }
}

async fn check(server: &Server, health: &Health, http2: bool) -> Result<()> {
    let socket = TokioIo::new(server.dialer.dial(http2).await?);
    let host = health.host.as_ref().unwrap_or(&server.host);
    let request = Request::builder().header(header::USER_AGENT, "sidegate-health");
    // Each connection's task ends when its sender is dropped.
    let response = if http2 {
        let uri = Uri::builder()
            .scheme(server.dialer.scheme())
            .authority(host.as_bytes())
            .path_and_query(health.path.clone())
            .build()?;
        let (mut sender, connection) = http2::handshake(TokioExecutor::new(), socket).await?;
        tokio::spawn(connection);
        sender.send_request(request.uri(uri).body(Empty::<Bytes>::new())?).await?
    } else {
        let request = request
            .uri(health.path.clone())
            .header(header::HOST, host)
            .header(header::CONNECTION, "close");
        let (mut sender, connection) = http1::handshake(socket).await?;
        tokio::spawn(connection);
        sender.send_request(request.body(Empty::<Bytes>::new())?).await?
    };
    ensure!(
        response.status().is_success() || response.status().is_redirection(),
        "it answered {}",
        response.status()
    );
    Ok(())
}
