//! What an entry says about its own end. Where it says anything, the app manages its life, and Sidegate never extends it.

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lifetime {
    Unstated,
    /// The app keeps the key's TTL right.
    AsItsKey,
    /// In Unix milliseconds.
    Until(u64),
}

/// Spring Session's fields. Its indexed repository keeps the key for five minutes after the end.
pub const SPRING_FIELDS: [&str; 2] = ["maxInactiveInterval", "lastAccessedTime"];

pub fn of_spring(interval: Option<&[u8]>, last_access: Option<&[u8]>) -> Lifetime {
    let Some(seconds) = interval.and_then(number) else { return Lifetime::Unstated };
    match (u64::try_from(seconds), last_access.and_then(number)) {
        (Ok(0), _) => Lifetime::Until(0),
        (Ok(seconds), Some(last)) => {
            Lifetime::Until(last.max(0).unsigned_abs().saturating_add(seconds.saturating_mul(1000)))
        }
        _ => Lifetime::AsItsKey,
    }
}

/// As text, or as Java serializes an `Integer` or a `Long`, with the value last.
fn number(bytes: &[u8]) -> Option<i64> {
    let class = bytes.strip_prefix(b"\xac\xed\x00\x05sr\x00");
    match class {
        Some(rest) if rest.starts_with(b"\x11java.lang.Integer") => {
            Some(i32::from_be_bytes(*rest.last_chunk()?).into())
        }
        Some(rest) if rest.starts_with(b"\x0ejava.lang.Long") => {
            Some(i64::from_be_bytes(*rest.last_chunk()?))
        }
        _ => str::from_utf8(bytes).ok()?.parse().ok(),
    }
}

pub fn of_json(document: &Value, ttl_ms: Option<u64>) -> Lifetime {
    let until = |time: &Value| {
        let time: jiff::Timestamp = time.as_str()?.parse().ok()?;
        Some(Lifetime::Until(time.as_millisecond().max(0).unsigned_abs()))
    };
    if let Some(django) = document.get("_session_expiry").filter(|expiry| !expiry.is_null()) {
        return until(django).unwrap_or(Lifetime::AsItsKey);
    }
    let cookie = &document["cookie"];
    let Some(stated) = until(&cookie["expires"]) else { return Lifetime::Unstated };
    // Express renews a session by setting its TTL to the cookie's age again, in whole seconds, and leaves the old date in the entry.
    let age_ms = cookie["originalMaxAge"].as_u64().map(|age| age.saturating_add(1000));
    if ttl_ms.is_some() && ttl_ms <= age_ms { Lifetime::AsItsKey } else { stated }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Lifetime::*, *};

    #[test]
    fn an_entry_ends_when_its_framework_would_end_it() {
        let spring = |interval: &str| of_spring(Some(interval.as_bytes()), Some(b"5000"));
        assert_eq!([spring("0"), spring("60"), spring("-1")], [Until(0), Until(65_000), AsItsKey]);
        assert_eq!(of_spring(None, None), Unstated);

        let express =
            json!({ "cookie": { "originalMaxAge": 60_000, "expires": "1970-01-01T00:00:09Z" } });
        assert_eq!(
            [Some(60_000), Some(900_000), None].map(|ttl| of_json(&express, ttl)),
            [AsItsKey, Until(9000), Until(9000)]
        );
        assert_eq!(of_json(&json!({ "cookie": { "expires": null } }), Some(5)), Unstated);
        assert_eq!(of_json(&json!({ "_session_expiry": 300 }), Some(5)), AsItsKey);
    }
}
