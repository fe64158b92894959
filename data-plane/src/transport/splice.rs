//! Moves bytes from one TCP socket to another inside the kernel, through one pipe for each thread.

use std::{
    cell::Cell,
    io::{self, PipeReader, PipeWriter, Read},
    task::{Context, Poll, ready},
};

use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};
use tokio::io::Interest;

use super::{Stream, buffers::LARGE};

thread_local! {
    /// It is here only while it is empty, so that one client's bytes can never reach another.
    static PIPE: Cell<Option<(PipeReader, PipeWriter)>> = const { Cell::new(None) };
}

fn open_pipe() -> io::Result<(PipeReader, PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    // A smaller one works too.
    let _ = fcntl_setpipe_size(&writer, LARGE);
    Ok((reader, writer))
}

/// Says how many bytes it took from the source; none if they must be read instead, as must the end of the input.
/// Neither stream may hold bytes. What the sink does not take at once is queued in it.
pub fn poll_splice(
    cx: &mut Context<'_>,
    source: &Stream,
    sink: &mut Stream,
    wanted: u64,
) -> Poll<io::Result<usize>> {
    let Some((from, to)) = source.socket.plain().zip(sink.socket.plain()) else {
        return Poll::Ready(Ok(0));
    };
    // A sink that is not clear gets the bytes by a write, which waits for it.
    if to.poll_clear(cx).is_pending() {
        return Poll::Ready(Ok(0));
    }
    let (from, to) = (from.socket(), to.socket());
    ready!(from.poll_read_ready(cx))?;
    let Ok((mut reader, writer)) = PIPE.take().map_or_else(open_pipe, Ok) else {
        return Poll::Ready(Ok(0));
    };
    let wanted = wanted.min(LARGE as u64) as usize;
    let fill = || Ok(splice(from, None, &writer, None, wanted, SpliceFlags::NONBLOCK)?);
    let taken = from.try_io(Interest::READABLE, fill).unwrap_or(0);
    if taken > 0 {
        // A failure shows when the rest is flushed.
        let sent = splice(&reader, None, to, None, taken, SpliceFlags::NONBLOCK).unwrap_or(0);
        if sent < taken {
            let output = sink.output();
            let start = output.len();
            output.resize(start + taken - sent, 0);
            if let Err(error) = reader.read_exact(&mut output[start..]) {
                output.truncate(start);
                return Poll::Ready(Err(error));
            }
        }
    }
    PIPE.set(Some((reader, writer)));
    Poll::Ready(Ok(taken))
}
