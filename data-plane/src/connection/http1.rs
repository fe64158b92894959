//! Serves HTTP/1 on a connection until it goes idle, ends, or turns into a tunnel.

use std::{future::poll_fn, pin::Pin, rc::Rc, task::Poll, time::Duration};

use bytes::Bytes;
use hyper::{server::conn::http1::Builder, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;

use super::{
    Client, Tunnel,
    activity::{Lull, Mode},
    socket::{Socket, Watched},
};
use crate::{metrics::Bound, request};

/// How long the rest of an unwanted body is read and dropped, so that the client gets to see the answer.
const LINGER: Duration = Duration::from_secs(5);
const TIMED_OUT: &[u8] =
    b"HTTP/1.1 408 Request Timeout\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";

/// Returns the socket if it is idle, with the start of a next request if one was read already.
pub async fn serve(
    client: Rc<Client>,
    socket: Socket,
    unread: Bytes,
    header_size: usize,
) -> Option<(Socket, Bytes)> {
    let title_case = client.worker.with_snapshot(|snapshot| {
        snapshot.is_some_and(|snapshot| snapshot.policy.service.title_case_headers)
    });
    let mut builder = Builder::new();
    builder
        .title_case_headers(title_case)
        .max_headers(request::headers::MAX_HEADER_LINES)
        .max_header_size(header_size)
        .max_buf_size(header_size.max(256 << 10));
    let (io, caller) = (TokioIo::new(Watched::new(socket, unread, client.clone())), client.clone());
    let mut connection = builder
        .serve_connection(io, service_fn(move |request| request::serve(caller.begin(), request)));
    let ended = poll_fn(|cx| match Pin::new(&mut connection).poll(cx) {
        Poll::Ready(outcome) => Poll::Ready(Ok(outcome)),
        Poll::Pending => client.activity.poll_lull(cx).map(Err),
    });
    let ended = ended.await;
    let parts = connection.into_parts();
    let mut watched = parts.io.into_inner();
    watched.unread = [parts.read_buf, watched.unread].concat().into();
    let (metrics, body_unread) =
        (&client.worker.sidecar.metrics, client.activity.body_unread.get());
    match ended {
        Err(Lull::Idle) if !body_unread => return Some((watched.socket, watched.unread)),
        Ok(Ok(())) if let Some(tunnel) = client.tunnel.take() => {
            Box::pin(relay(watched, tunnel)).await
        }
        Ok(Ok(())) if body_unread || !watched.unread.is_empty() => {
            watched.socket.close_after(b"", LINGER).await
        }
        Ok(Ok(())) | Err(Lull::Idle) => watched.socket.close(),
        Ok(Err(error)) if error.is_parse() => {
            if error.is_parse_too_large() {
                metrics.bound_reached(Bound::HeaderSize);
            }
            watched.socket.close_after(b"", LINGER).await;
        }
        Err(Lull::SlowHeader) => {
            metrics.bound_reached(Bound::HeaderTimeout);
            watched.socket.close_after(TIMED_OUT, Duration::from_millis(250)).await;
        }
        Err(Lull::SlowReader) => {
            metrics.bound_reached(Bound::ClientTimeout);
            watched.socket.reset();
        }
        // To an HTTP/1.0 client a plain close would look like the end of the body.
        Ok(Err(_)) | Err(Lull::HalfClosed) if client.spoke_http10.get() => watched.socket.reset(),
        Ok(Err(_)) | Err(Lull::HalfClosed) => {}
    }
    None
}

async fn relay(mut watched: Watched, mut tunnel: Box<Tunnel>) {
    let client = watched.client.clone();
    client.activity.mode.set(Mode::Tunnel);
    client.activity.restart();
    let copying = async {
        watched.write_all(&tunnel.unread).await?;
        watched.flush().await?;
        tokio::io::copy_bidirectional(&mut watched, &mut tunnel.upstream).await
    };
    tokio::select! {
        _ = copying => {}
        _ = poll_fn(|cx| client.activity.poll_lull(cx)) => {}
    }
}
