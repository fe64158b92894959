//! What a list says about its entries, apart from their targets.

use std::cmp::Ordering;

use jiff::Timestamp;
use sidegate_shared::time::{Expiry, parse_duration};

pub const MAX_REASON_BYTES: usize = 1000;
/// As a number of seconds since 1970 it is in 2001, and as milliseconds so is a thousand times it.
const BILLION: u64 = 1_000_000_000;

#[derive(Clone, Debug, Default, Eq)]
pub struct Label {
    pub reason: String,
    pub expires: Option<Expiry>,
}

impl Label {
    pub fn new(reason: &str, expires: &str) -> Result<Self, String> {
        if reason.contains(char::REPLACEMENT_CHARACTER) {
            return Err(
                "the reason is not UTF-8: give --encoding, such as gbk or windows-1252".to_owned()
            );
        }
        if reason.len() > MAX_REASON_BYTES {
            return Err(format!("the reason is longer than {MAX_REASON_BYTES} bytes"));
        }
        Ok(Self { reason: reason.to_owned(), expires: expiry(expires.trim())? })
    }

    /// An empty string points at no memory, which makes glibc's `memcmp` very slow on some processors.
    fn key(&self) -> (Option<&str>, Option<Expiry>) {
        ((!self.reason.is_empty()).then_some(&self.reason), self.expires)
    }
}

impl Ord for Label {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key().cmp(&other.key())
    }
}

impl PartialOrd for Label {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Label {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

/// A time with its offset, a date, a Unix time, the time that is left, or a word for never.
fn expiry(text: &str) -> Result<Option<Expiry>, String> {
    const NEVER: [&str; 7] =
        ["never", "forever", "for ever", "permanent", "permanently", "indefinite", "永久"];
    let unix_ms = match (text, text.parse::<u64>()) {
        ("" | "0", _) => return Ok(None),
        (_, Ok(seconds)) if (BILLION..10 * BILLION).contains(&seconds) => seconds * 1000,
        (_, Ok(ms)) if (BILLION..10 * BILLION).contains(&(ms / 1000)) => ms,
        _ if NEVER.iter().any(|word| text.eq_ignore_ascii_case(word)) => Expiry::NEVER.0,
        _ if let Some(time) = text.parse().ok().or_else(|| midnight(text)) => {
            time.as_millisecond().max(1).unsigned_abs()
        }
        // In whole seconds, so that entries with the same time left share a label.
        _ if let Ok(left) = parse_duration(text) => Expiry::after(left).0 / 1000 * 1000,
        _ if text == "0s"
            || text.strip_prefix('-').is_some_and(|ago| parse_duration(ago).is_ok()) =>
        {
            1
        }
        _ => {
            return Err(format!(
                "expiry {text:?}: write it with its offset, as in 2027-01-31T12:00:00Z, or as the time left, as in 4h"
            ));
        }
    };
    Ok(Some(Expiry(unix_ms)))
}

/// The start, in UTC, of a bare date such as 2027-01-31.
pub fn midnight(date: &str) -> Option<Timestamp> {
    (date.len() == 10).then_some(())?;
    format!("{date}T00:00:00Z").parse().ok()
}
