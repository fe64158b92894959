//! Reads and copies an app's entry, a hash or a string that holds JSON. Each script touches one key.

use anyhow::Result;
use itertools::Itertools;
use serde_json::Value;
use sidegate_shared::{
    policy::Sessions,
    time::{millis, now_ms},
};
use xxhash_rust::xxh3::xxh3_64;

use super::lifetime::{self, Lifetime, SPRING_FIELDS};
use crate::redis::link::{Link, script};

const MAX_USER_BYTES: usize = 256;
const MAX_PERMISSIONS_BYTES: usize = 64 << 10;

/// ARGV are the fields that are wanted of a hash.
const READ: &str = r"
local kind, values = redis.call('TYPE', KEYS[1]).ok, {}
if kind == 'hash' then values = redis.call('HMGET', KEYS[1], unpack(ARGV))
elseif kind == 'string' then values = {redis.call('GET', KEYS[1])} end
return {kind, redis.call('PTTL', KEYS[1]), values}
";

/// Never lowers a TTL, or gives one to an entry that has none.
const EXTEND: &str = r"
local ttl = redis.call('PTTL', KEYS[1])
if ttl >= 0 and ttl < tonumber(ARGV[1]) then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end
";

const READ_WHOLE: &str = r"
local kind, values = redis.call('TYPE', KEYS[1]).ok, {}
if kind == 'hash' then values = redis.call('HGETALL', KEYS[1])
elseif kind == 'string' then values = {redis.call('GET', KEYS[1])} end
return {kind, redis.call('PTTL', KEYS[1]), values}
";

/// ARGV are what `READ_WHOLE` returned. A hash's other fields stay.
const WRITE: &str = r"
if ARGV[1] == 'string' then redis.call('SET', KEYS[1], ARGV[3]) else
  if redis.call('TYPE', KEYS[1]).ok ~= 'hash' then redis.call('DEL', KEYS[1]) end
  for i = 3, #ARGV, 2 do redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1]) end
end
if tonumber(ARGV[2]) >= 0 then redis.call('PEXPIRE', KEYS[1], ARGV[2]) else redis.call('PERSIST', KEYS[1]) end
";

/// An entry that counts as logged in.
#[derive(Debug, PartialEq)]
pub struct Entry {
    pub user: String,
    pub permissions: String,
    /// In Unix milliseconds.
    pub expires_ms: Option<u64>,
    /// Whether use may raise its TTL.
    pub is_extensible: bool,
}

pub async fn read(
    link: &Link,
    settings: &Sessions,
    key: &str,
    extend: bool,
) -> Result<Option<Entry>> {
    let mut read = script(READ, &[key]);
    let [user_field, permissions_field] = [&settings.user_field, &settings.permissions_field]
        .map(|field| field.as_deref().unwrap_or_default());
    read.arg(user_field).arg(permissions_field).arg(&SPRING_FIELDS);
    let (kind, ttl, values): (String, i64, Vec<Option<Vec<u8>>>) = link.query(&read).await?;
    let now = now_ms();
    let mut entry = interpret(settings, &kind, &values, u64::try_from(ttl).ok(), now);
    if let Some(Entry { is_extensible: true, expires_ms: Some(expires_ms), .. }) = &mut entry
        && let Some(idle_ms) = settings.idle_timeout.map(|timeout| millis(timeout.0))
        && extend
        && *expires_ms < now + idle_ms
    {
        link.query::<()>(script(EXTEND, &[key]).arg(idle_ms)).await?;
        *expires_ms = now + idle_ms;
    }
    Ok(entry)
}

fn interpret(
    settings: &Sessions,
    kind: &str,
    values: &[Option<Vec<u8>>],
    ttl_ms: Option<u64>,
    now_ms: u64,
) -> Option<Entry> {
    let ([user, permissions], lifetime) = match (kind, values) {
        ("hash", [user, permissions, interval, last_access]) => (
            [user, permissions].map(|value| value.as_deref().map(field_value)),
            lifetime::of_spring(interval.as_deref(), last_access.as_deref()),
        ),
        ("string", [Some(text)]) => {
            let document: Value = serde_json::from_slice(text).unwrap_or_default();
            let fields = [&settings.user_field, &settings.permissions_field].map(|field| {
                let field = field.as_deref()?;
                document
                    .get(field)
                    .or_else(|| field.split('.').try_fold(&document, |value, step| value.get(step)))
                    .cloned()
            });
            (fields, lifetime::of_json(&document, ttl_ms))
        }
        _ => return None,
    };
    let stated_end = match lifetime {
        Lifetime::Until(end) if end <= now_ms => return None,
        Lifetime::Until(end) => Some(end),
        Lifetime::Unstated | Lifetime::AsItsKey => None,
    };
    let user = if settings.any_entry { String::new() } else { user_name(user?)? };
    let permissions = match permissions.filter(|_| settings.permissions_field.is_some()) {
        // A comma inside one permission must not turn it into two.
        Some(Value::Array(items)) => {
            items.iter().filter_map(Value::as_str).filter(|item| !item.contains(',')).join(",")
        }
        Some(Value::String(list)) => list.split(',').map(str::trim).join(","),
        Some(Value::Number(level)) => level.to_string(),
        _ => String::new(),
    };
    Some(Entry {
        user,
        permissions: if permissions.len() <= MAX_PERMISSIONS_BYTES {
            permissions
        } else {
            String::new()
        },
        expires_ms: ttl_ms
            .map(|ttl| now_ms.saturating_add(ttl))
            .into_iter()
            .chain(stated_end)
            .min(),
        is_extensible: lifetime == Lifetime::Unstated,
    })
}

/// A hash's field is plain text, JSON from a serializer, or bytes from one such as Java's.
fn field_value(bytes: &[u8]) -> Value {
    let Ok(text) = str::from_utf8(bytes) else { return Value::String(stand_in(bytes)) };
    serde_json::from_str(text)
        .ok()
        .filter(|value: &Value| !value.is_number())
        .unwrap_or_else(|| text.into())
}

fn stand_in(bytes: &[u8]) -> String {
    format!("opaque-{:016x}", xxh3_64(bytes))
}

/// What is not a short plain name may hold secrets, and cannot be a header's value, so it is only hashed.
fn user_name(value: Value) -> Option<String> {
    let name = match value {
        Value::Null | Value::Bool(false) => return None,
        Value::Object(fields) if fields.is_empty() => return None,
        Value::Array(items) if items.is_empty() => return None,
        Value::Object(_) | Value::Array(_) => return Some(stand_in(value.to_string().as_bytes())),
        Value::String(name) => name,
        other => other.to_string(),
    };
    let plain =
        name.len() <= MAX_USER_BYTES && !name.contains(char::is_control) && name.trim() == name;
    (!name.is_empty()).then(|| if plain { name } else { stand_in(name.as_bytes()) })
}

/// A key's type, TTL in milliseconds, and its value or its fields and values.
pub async fn read_whole(link: &Link, key: &str) -> Result<(String, i64, Vec<Vec<u8>>)> {
    link.query(&script(READ_WHOLE, &[key])).await
}

pub async fn copy(link: &Link, from: &str, to: &str) -> Result<()> {
    let (kind, ttl, values) = read_whole(link, from).await?;
    if !values.is_empty() {
        link.query::<()>(script(WRITE, &[to]).arg(kind).arg(ttl).arg(&values)).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_entry_that_names_a_user_is_a_login() {
        let settings: Sessions =
            toml::from_str("user_field = 'passport.user'\npermissions_field = 'roles'").unwrap();
        let read = |kind, values: &[&str]| {
            let mut values =
                values.iter().map(|value| Some(value.as_bytes().to_vec())).collect_vec();
            if kind == "hash" {
                values.extend([None, None]);
            }
            interpret(&settings, kind, &values, None, 0)
                .map(|entry| format!("{} {}", entry.user, entry.permissions))
        };
        assert_eq!(read("hash", &["alice", "admin, editor"]).unwrap(), "alice admin,editor");
        assert_eq!(read("hash", &["\"alice\"", r#"["admin","a,b"]"#]).unwrap(), "alice admin");
        assert_eq!(read("hash", &["1e3", ""]).unwrap(), "1e3 ");
        assert_eq!(
            read("string", &[r#"{"passport":{"user":42},"roles":["admin"]}"#]).unwrap(),
            "42 admin"
        );
        for secretive in [
            read("string", &[r#"{"passport":{"user":{"password":"x"}}}"#]),
            read("hash", &["a\r\nX-Admin: 1", ""]),
        ] {
            assert!(secretive.unwrap().starts_with("opaque-"));
        }
        for anonymous in [
            r#"{"passport":{}}"#,
            r#"{"passport":{"user":null}}"#,
            r#"{"passport":{"user":""}}"#,
            "a:1:{php}",
        ] {
            assert_eq!(read("string", &[anonymous]), None);
        }
        assert_eq!(
            [read("hash", &["null", "admin"]), read("hash", &["", "admin"]), read("set", &[])],
            [None, None, None]
        );
    }
}
