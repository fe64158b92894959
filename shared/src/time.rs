//! Wall-clock time as bans use it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The last millisecond that RFC 3339 can spell.
const END_OF_9999: u64 = 253_402_300_799_999;

pub fn now_ms() -> u64 {
    millis(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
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
        Self(now_ms().saturating_add(millis(duration)))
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
