//! Values with units, as the config spells them.

use std::time::Duration;

use http::{HeaderValue, StatusCode, uri::PathAndQuery};
use serde::{Deserialize, Deserializer, de::Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Period(pub Duration);

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        crate::time::parse_duration(&text).map(Self)
    }
}

/// In bytes. As in nginx, `k`, `m` and `g` are powers of 1024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Size(pub u64);

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (number, unit) =
            text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let unit = match unit.trim().to_ascii_lowercase().as_str() {
            "" | "b" => Some(1),
            "k" | "kb" | "kib" => Some(1 << 10),
            "m" | "mb" | "mib" => Some(1 << 20),
            "g" | "gb" | "gib" => Some(1 << 30),
            _ => None,
        };
        let bytes = number
            .parse::<u64>()
            .ok()
            .zip(unit)
            .and_then(|(number, unit)| number.checked_mul(unit));
        let size = bytes.filter(|&bytes| bytes > 0).map(Self);
        size.ok_or_else(|| {
            format!("size {text:?}: write a whole number above 0 and a unit, as in 64KiB or 10MiB, or leave the key out")
        })
    }
}

pub(super) fn status<'de, D: Deserializer<'de>>(input: D) -> Result<Option<StatusCode>, D::Error> {
    let code = u16::deserialize(input)?;
    match StatusCode::from_u16(code) {
        Ok(status) if (400..600).contains(&code) => Ok(Some(status)),
        _ => Err(D::Error::custom(format!(
            "status {code}: a refusal's status must be from 400 to 599"
        ))),
    }
}

pub(super) fn header_value<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<HeaderValue>, D::Error> {
    let text = String::deserialize(input)?;
    text.parse()
        .map(Some)
        .map_err(|_| D::Error::custom(format!("{text:?} cannot be a header's value")))
}

pub(super) fn request_target<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<PathAndQuery, D::Error> {
    let text = String::deserialize(input)?;
    let target = text.parse().ok().filter(|_| text.starts_with('/'));
    target.ok_or_else(|| {
        D::Error::custom(format!("path {text:?}: write a path such as \"/healthz\""))
    })
}

pub(super) fn optional_target<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<PathAndQuery>, D::Error> {
    request_target(input).map(Some)
}
