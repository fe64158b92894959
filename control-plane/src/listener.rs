//! Accepts connections, and serves HTTP/1.1 and HTTP/2 on them, with or without TLS.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use axum::Router;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
    service::TowerToHyperService,
};
use sidegate_proto::SILENCE;
use sidegate_shared::certificates::Certificates;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;

use crate::metrics::{Bound, Metrics};

const MAX_CONNECTIONS: usize = 30_000;
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping this closes every connection.
pub async fn serve(
    metrics: Arc<Metrics>,
    listener: TcpListener,
    router: Router,
    certificates: Option<Arc<Certificates>>,
) {
    let mut connections = JoinSet::new();
    loop {
        let accepted = listener.accept().await;
        while connections.try_join_next().is_some() {}
        match accepted {
            Ok((socket, _)) if connections.len() < MAX_CONNECTIONS => {
                let router = router.clone();
                let certificates = certificates.clone();
                connections.spawn(async move {
                    if let Err(error) = serve_one(socket, router, certificates).await {
                        tracing::debug!("a connection ended: {error:#}");
                    }
                });
            }
            // Out of room or of file descriptors; either passes as connections close.
            _ => {
                metrics.bound_reached(Bound::Connections);
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }
}

async fn serve_one(
    socket: TcpStream,
    router: Router,
    certificates: Option<Arc<Certificates>>,
) -> Result<()> {
    socket.set_nodelay(true)?;
    tokio::time::timeout(GREETING_TIMEOUT * 6, socket.readable()).await??;
    let io = match certificates {
        Some(certificates) => Either::Left(
            tokio::time::timeout(
                GREETING_TIMEOUT,
                TlsAcceptor::from(certificates.config()).accept(socket),
            )
            .await??,
        ),
        None => Either::Right(socket),
    };
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(GREETING_TIMEOUT);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(SILENCE)
        .keep_alive_timeout(GREETING_TIMEOUT)
        .max_concurrent_streams(512)
        .max_send_buf_size(128 << 10);
    builder
        .serve_connection(TokioIo::new(io), TowerToHyperService::new(router))
        .await
        .map_err(anyhow::Error::from_boxed)
}
