//! Time as bans use it.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rustix::time::{ClockId, clock_gettime};

/// The last millisecond that RFC 3339 can spell.
const END_OF_9999: u64 = 253_402_300_799_999;

/// A step of the system's clock that is too small to matter.
const TOLERANCE_MS: u64 = 2000;
/// One that an operator should hear of.
const NOTABLE_MS: u64 = 30_000;

/// The process's own, which is set when it is first read.
pub static CLOCK: LazyLock<Clock> = LazyLock::new(Clock::default);

pub fn now_ms() -> u64 {
    CLOCK.now_ms()
}

/// Unix time that a jump of the system's clock cannot move forwards, and so cannot use to end a ban.
pub struct Clock {
    /// The Unix time of the host's start.
    boot_ms: AtomicU64,
}

fn system_ms() -> u64 {
    millis(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
}

/// Unlike `Instant`, it counts the time for which the host was suspended.
fn uptime_ms() -> u64 {
    Duration::try_from(clock_gettime(ClockId::Boottime)).map_or(0, millis)
}

impl Default for Clock {
    fn default() -> Self {
        Self { boot_ms: AtomicU64::new(system_ms().wrapping_sub(uptime_ms())) }
    }
}

impl Clock {
    pub fn set(&self, unix_ms: u64) {
        self.boot_ms.store(unix_ms.wrapping_sub(uptime_ms()), Relaxed);
    }

    /// The system's time, and the time by what has passed since this clock was set.
    fn read(&self) -> (u64, u64) {
        let system = system_ms();
        let steady = self.boot_ms.load(Relaxed).wrapping_add(uptime_ms());
        (system, if system.abs_diff(steady) <= TOLERANCE_MS { system } else { steady })
    }

    /// What goes by the time that has passed, whatever the system's clock did meanwhile.
    pub fn steady_ms(&self) -> u64 {
        self.read().1
    }

    /// The time that both agree has come.
    pub fn now_ms(&self) -> u64 {
        let (system, steady) = self.read();
        system.min(steady)
    }

    /// How far the system's clock is off, as in "2h ahead of", if that is notable.
    pub fn deviation(&self) -> Option<String> {
        let (system, steady) = self.read();
        let off = system.abs_diff(steady);
        // In whole minutes, so that the words stay the same from one call to the next.
        let rounded = humantime::format_duration(Duration::from_mins((off + 30_000) / 60_000));
        let side = if system > steady { "ahead of" } else { "behind" };
        (off > NOTABLE_MS).then(|| format!("{rounded} {side}"))
    }
}

pub fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}

pub fn rfc3339(unix_ms: u64) -> String {
    let time = UNIX_EPOCH + Duration::from_millis(unix_ms.min(END_OF_9999));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Reads a duration above zero, such as `30s` or `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // To humantime "1M" is a month, which is rarely what the writer of "30M" means.
    match humantime::parse_duration(text) {
        Ok(_) if text.contains('M') => {
            Err(format!("duration {text:?}: write m for minutes, or months"))
        }
        Ok(duration) if duration < Duration::from_millis(1) => {
            Err(format!("duration {text:?}: it must be at least 1ms"))
        }
        Ok(duration) if duration > Duration::from_secs(100 * 366 * 86_400) => {
            Err(format!("duration {text:?}: it must be at most 100 years"))
        }
        Ok(duration) => Ok(duration),
        Err(_) => Err(format!(
            "duration {text:?}: write a number and a unit, as in 500ms, 30s, 10m, 1h or 7d"
        )),
    }
}

/// When an entry ends, in Unix milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Expiry(pub u64);

impl Expiry {
    pub const NEVER: Self = Self(u64::MAX);

    pub fn after(duration: Duration) -> Self {
        Self(CLOCK.steady_ms().saturating_add(millis(duration)))
    }

    pub fn is_after(self, unix_ms: u64) -> bool {
        self.0 > unix_ms
    }

    /// Messages spell "never" as 0, which takes no bytes.
    pub fn from_wire(unix_ms: u64) -> Self {
        if unix_ms == 0 { Self::NEVER } else { Self(unix_ms) }
    }

    pub fn to_wire(self) -> u64 {
        if self == Self::NEVER { 0 } else { self.0 }
    }
}
