//! What a client's connection is doing, and so which timeout runs.

use std::{
    cell::Cell,
    task::{Context, Poll},
    time::Duration,
};

use sidegate_shared::policy::Bounds;

use crate::worker::alarms::Alarm;

/// How soon an idle HTTP/1 socket is taken back from hyper, and from its buffers.
pub const PARK_AFTER: Duration = Duration::from_millis(500);
/// A client that has stopped sending may still be reading, or may be gone. It gets an answer that comes this soon.
const HALF_CLOSED: Duration = Duration::from_secs(2);

/// How long an HTTP/2 client that has nothing left to receive gets to close its side.
pub const FAREWELL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Http1,
    Http2,
    Tunnel,
}

/// Why the alarm rang.
#[derive(Clone, Copy, PartialEq)]
pub enum Lull {
    Idle,
    SlowHeader,
    SlowReader,
    HalfClosed,
}

pub struct Activity {
    alarm: Alarm,
    header_timeout: Duration,
    pub idle_timeout: Cell<Duration>,
    client_timeout: Duration,
    pub mode: Cell<Mode>,
    requests: Cell<u32>,
    reading_head: Cell<bool>,
    write_blocked: Cell<bool>,
    half_closed: Cell<bool>,
    /// The last request's body was not read to its end, so the next bytes may not start a request.
    pub body_unread: Cell<bool>,
}

impl Activity {
    /// Starts with a request's header under way.
    pub fn new(alarm: Alarm, bounds: &Bounds, mode: Mode) -> Self {
        alarm.set(bounds.header_timeout.0);
        Self {
            alarm,
            header_timeout: bounds.header_timeout.0,
            idle_timeout: Cell::new(bounds.idle_timeout.0),
            client_timeout: bounds.client_timeout.0,
            mode: Cell::new(mode),
            requests: Cell::new(0),
            reading_head: Cell::new(true),
            write_blocked: Cell::new(false),
            half_closed: Cell::new(false),
            body_unread: Cell::new(false),
        }
    }

    fn timeout(&self) -> Option<(Lull, Duration)> {
        let busy = self.requests.get() > 0;
        Some(match self.mode.get() {
            Mode::Tunnel => (Lull::Idle, self.idle_timeout.get()),
            _ if self.write_blocked.get() => (Lull::SlowReader, self.client_timeout),
            _ if self.half_closed.get() => {
                (Lull::HalfClosed, if busy { HALF_CLOSED } else { Duration::ZERO })
            }
            _ if busy => return None,
            _ if self.reading_head.get() => (Lull::SlowHeader, self.header_timeout),
            Mode::Http1 => (Lull::Idle, PARK_AFTER),
            Mode::Http2 => (Lull::Idle, self.idle_timeout.get()),
        })
    }

    pub fn restart(&self) {
        match self.timeout() {
            Some((_, after)) => self.alarm.set(after),
            None => self.alarm.clear(),
        }
    }

    pub fn poll_lull(&self, cx: &Context<'_>) -> Poll<Lull> {
        self.alarm.poll(cx).map(|()| self.timeout().map_or(Lull::Idle, |(lull, _)| lull))
    }

    pub fn request_began(&self) {
        self.requests.update(|requests| requests + 1);
        self.reading_head.set(false);
        self.restart();
    }

    pub fn request_ended(&self) {
        self.requests.update(|requests| requests - 1);
        self.restart();
    }

    /// Returns whether these bytes start a request, which blank lines do not.
    pub fn bytes_read(&self, blank: bool) -> bool {
        let starts_head = self.mode.get() == Mode::Http1
            && !blank
            && self.requests.get() == 0
            && !self.reading_head.replace(true);
        if starts_head || self.mode.get() == Mode::Tunnel {
            self.restart();
        }
        starts_head && !self.body_unread.get()
    }

    /// Whether to keep an end of input from hyper, which would drop the answer that is under way.
    pub fn withholds_end(&self) -> bool {
        let withheld =
            self.mode.get() == Mode::Http1 && (self.requests.get() > 0 || self.write_blocked.get());
        if withheld && !self.half_closed.replace(true) {
            self.restart();
        }
        withheld
    }

    pub fn write_polled(&self, blocked: bool) {
        let was_blocked = self.write_blocked.replace(blocked);
        if was_blocked != blocked
            || (!blocked && (self.half_closed.get() || self.mode.get() == Mode::Tunnel))
        {
            self.restart();
        }
    }
}
