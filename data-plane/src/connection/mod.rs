//! A client's connection, from accept to close. While it is idle it holds a socket and little else.

pub mod accept;
mod http1;
mod http2;
mod linger;
mod open;
mod proxy_protocol;

use std::{
    future::poll_fn,
    net::{IpAddr, TcpStream},
    pin::pin,
    rc::Rc,
    task::Poll,
    time::Instant,
};

use self::{accept::Load, open::Opened};
use crate::{
    exchange::Client,
    transport::{Timer, http1::Http1},
    worker::{Worker, tasks::Doing},
};

/// What a connection's task holds besides its socket.
struct Connection {
    client: Client,
    timer: Timer,
}

struct Accepted {
    socket: TcpStream,
    address: IpAddr,
    is_tls: bool,
}

fn spawn(worker: &Rc<Worker>, accepted: Accepted, load: Load) {
    tokio::task::spawn_local(run(Box::new((worker.clone(), accepted)), load));
}

/// All that an idle connection does not need is boxed, so that it does not pay for it.
async fn run(start: Box<(Rc<Worker>, Accepted)>, _load: Load) {
    let task = start.0.tasks.join(Doing::Overhead(Instant::now())).await;
    let mut serving = pin!(async {
        let (mut connection, mut http1) = Box::pin(async {
            let (worker, accepted) = *start;
            match open::open(&worker, accepted, &task).await? {
                Opened::Http1(connection, stream) => Some((connection, Http1::new(stream))),
                Opened::Http2(connection, stream) => {
                    Box::pin(http2::serve(connection, stream, &task)).await;
                    None
                }
            }
        })
        .await?;
        http1::serve(&mut connection, &mut http1, &task).await;
        Some(())
    });
    poll_fn(|cx| match serving.as_mut().poll(cx) {
        Poll::Pending if !task.is_dismissed() => Poll::Pending,
        _ => Poll::Ready(()),
    })
    .await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_connection_holds_a_small_future() {
        fn size_of_future<A, B, F>(_: impl Fn(A, B) -> F) -> usize {
            size_of::<F>()
        }
        let size = size_of_future(run);
        // With the runtime's own part, this fills four cache lines of 128 bytes.
        assert!(size <= 400, "{size} bytes");
    }
}
