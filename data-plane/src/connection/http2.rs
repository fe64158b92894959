//! Serves HTTP/2 on a connection. Each stream is a task, which a ban or a timeout can end alone.

use std::{future::poll_fn, pin::pin, rc::Rc};

use bytes::Bytes;
use hyper::{rt::Executor, server::conn::http2::Builder, service::service_fn};
use hyper_util::rt::TokioIo;
use sidegate_shared::policy::Bounds;

use super::{
    Client,
    activity::Lull,
    socket::{Socket, Watched},
};
use crate::{metrics::Bound, request, worker::alarms::Alarms};

/// The connection's window covers all its streams', so a stalled upload holds up no other.
const STREAM_WINDOW: u32 = 128 << 10;

#[derive(Clone)]
struct Guarded(Rc<Alarms>);

impl<F: Future + 'static> Executor<F> for Guarded {
    fn execute(&self, stream: F) {
        // Boxed, so that the wrappers around it copy a pointer and not the whole future.
        tokio::task::spawn_local(self.0.clone().guard(Box::pin(stream)));
    }
}

pub async fn serve(client: Rc<Client>, socket: Socket, unread: Bytes, bounds: Bounds) {
    let (sidecar, resets) = (&client.worker.sidecar, bounds.http2_resets.get() as usize);
    let mut builder = Builder::new(Guarded(client.worker.alarms.clone()));
    builder
        .max_concurrent_streams(bounds.http2_streams.get())
        .max_pending_accept_reset_streams(resets)
        .max_local_error_reset_streams(resets)
        .max_header_list_size(bounds.header_size.0 as u32)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(
            STREAM_WINDOW.saturating_mul(bounds.http2_streams.get()).min(i32::MAX as u32),
        )
        .max_send_buf_size(64 << 10);
    let (io, caller) = (TokioIo::new(Watched::new(socket, unread, client.clone())), client.clone());
    let mut connection =
        pin!(builder.serve_connection(
            io,
            service_fn(move |request| request::serve(caller.begin(), request))
        ));
    let mut closed = pin!(sidecar.stages.closed.cancelled());
    let lull = tokio::select! {
        biased;
        outcome = &mut connection => {
            let reason = outcome.err().and_then(|error| std::error::Error::source(&error)?.downcast_ref::<h2::Error>()?.reason());
            if reason == Some(h2::Reason::ENHANCE_YOUR_CALM) {
                sidecar.metrics.bound_reached(Bound::Http2Resets);
            }
            return;
        }
        lull = poll_fn(|cx| client.activity.poll_lull(cx)) => lull,
        () = &mut closed => Lull::Idle,
    };
    match lull {
        Lull::SlowReader => sidecar.metrics.bound_reached(Bound::ClientTimeout),
        Lull::SlowHeader => sidecar.metrics.bound_reached(Bound::HeaderTimeout),
        Lull::Idle | Lull::HalfClosed => {
            connection.as_mut().graceful_shutdown();
            // The end of an answer may still be waiting for the client to take it.
            client.activity.idle_timeout.set(bounds.client_timeout.0.min(bounds.idle_timeout.0));
            client.activity.restart();
            tokio::select! {
                _ = connection => {}
                _ = poll_fn(|cx| client.activity.poll_lull(cx)) => {}
            }
        }
    }
}
