//! Lists in JSON: one document, or one value a line.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::value::RawValue;

use super::{
    ADDRESS_NAMES, EXPIRY_NAMES, Label, MASK_NAMES, NotAList, Options, REASON_NAMES, Reading,
    is_comment, is_mask, numbered, says_allow, simplified, with_mask,
};
use crate::target::Target;

const LIST_KEYS: [&str; 20] = [
    "data",
    "entries",
    "items",
    "results",
    "bans",
    "banned",
    "deny",
    "blocked",
    "blocklist",
    "blacklist",
    "decisions",
    "ips",
    "addresses",
    "networks",
    "cidrs",
    "ranges",
    "prefixes",
    "ipv6prefixes",
    "ipv4",
    "ipv6",
];
const MAX_DEPTH: usize = 8;

/// A list of IPv6 addresses in brackets starts like an array.
pub(super) fn is_json(start: &str) -> bool {
    start.starts_with('{')
        || start
            .strip_prefix('[')
            .is_some_and(|rest| rest.trim_start().starts_with(['{', '[', '"', ']']))
}

struct Walker<'a> {
    text: &'a str,
    column: Option<String>,
    reading: &'a mut Reading,
    /// An offset into the text, and its line.
    place: (usize, usize),
}

pub(super) fn read(text: &str, options: &Options, reading: &mut Reading) -> Result<(), NotAList> {
    let mut walker =
        Walker { text, column: options.column.as_deref().map(simplified), reading, place: (0, 1) };
    let error = match serde_json::from_str(text) {
        Ok(document) => return walker.walk(document, 0),
        Err(error) => error,
    };
    let mut lines = numbered(text).filter(|(_, line)| !is_comment(line)).peekable();
    if lines.peek().is_none_or(|(_, line)| serde_json::from_str::<&RawValue>(line).is_err()) {
        return Err(NotAList(format!("the JSON is broken or cut off: {error}")));
    }
    for (number, line) in lines {
        match serde_json::from_str(line) {
            Ok(value) => walker.walk(value, 0)?,
            Err(_) => walker.reading.unreadable.note(number, "it is not valid JSON"),
        }
    }
    Ok(())
}

impl Walker<'_> {
    fn line_of(&mut self, value: &RawValue) -> usize {
        let offset = value.get().as_ptr().addr() - self.text.as_ptr().addr();
        let ((from, line), breaks) = (self.place, |text: &str| text.matches('\n').count());
        self.place = (
            offset,
            if offset < from {
                line - breaks(&self.text[offset..from])
            } else {
                line + breaks(&self.text[from..offset])
            },
        );
        self.place.1
    }

    fn walk(&mut self, value: &RawValue, depth: usize) -> Result<(), NotAList> {
        let (line, raw) = (self.line_of(value), value.get());
        match raw.as_bytes().first().filter(|_| depth < MAX_DEPTH) {
            Some(b'[') => serde_json::from_str::<Vec<&RawValue>>(raw)
                .unwrap_or_default()
                .into_iter()
                .try_for_each(|item| self.walk(item, depth + 1)),
            Some(b'{') => {
                let fields: BTreeMap<String, &RawValue> =
                    serde_json::from_str(raw).unwrap_or_default();
                self.object(
                    line,
                    &fields.into_iter().map(|(key, value)| (simplified(&key), value)).collect_vec(),
                    depth,
                )
            }
            _ => self.reading.ban(
                line,
                text_of(value).unwrap_or_else(|| raw.to_owned()).parse::<Target>(),
                Ok(Label::default()),
            ),
        }
    }

    fn object(
        &mut self,
        line: usize,
        fields: &[(String, &RawValue)],
        depth: usize,
    ) -> Result<(), NotAList> {
        let texts = fields
            .iter()
            .filter_map(|(key, value)| Some((key.as_str(), text_of(value)?)))
            .collect_vec();
        let named = |names: &[&str]| {
            texts.iter().find(|(key, _)| names.contains(key)).map_or("", |(_, text)| text.as_str())
        };
        let mask = texts.iter().find(|(key, text)| MASK_NAMES.contains(key) && is_mask(text));
        let target = |address: &str| with_mask(address, mask.map_or("", |(_, mask)| mask));
        // A CrowdSec decision calls the time that it has left its duration.
        let expires = match named(&EXPIRY_NAMES) {
            "" if !named(&["scenario", "origin", "scope"]).is_empty() => named(&["duration"]),
            expires => expires,
        };
        let mut addresses = texts
            .iter()
            .filter(|&field| Some(field) != mask && field.1.parse::<f64>().is_err())
            .filter(|(key, _)| {
                self.column.as_ref().map_or(ADDRESS_NAMES.contains(key), |column| column == key)
            })
            .collect_vec();
        if addresses.iter().any(|(_, text)| text.parse::<Target>().is_ok()) {
            addresses.retain(|(_, text)| text.parse::<Target>().is_ok());
        }
        let is_list = |key: &str, value: &RawValue| {
            value.get().starts_with(['[', '{'])
                && (LIST_KEYS.contains(&key) || self.column.as_deref() == Some(key))
        };
        let (lists, others): (Vec<_>, Vec<_>) =
            fields.iter().partition(|(key, value)| is_list(key, value));
        let allows =
            texts.iter().any(|(key, text)| !REASON_NAMES.contains(key) && says_allow(text));
        let is_error = |(key, value): &(String, &RawValue)| {
            matches!(key.as_str(), "error" | "errors")
                && !matches!(value.get(), "null" | "false" | "0" | "[]" | "\"\"")
        };
        for (key, value) in others
            .into_iter()
            .filter(|(_, value)| depth == 0 && addresses.is_empty() && value.get().starts_with('['))
        {
            let line = self.line_of(value);
            self.reading.skipped.note(
                line,
                format!(
                    "the key {key:?} is not known to hold bans: name it with --column if it does"
                ),
            );
        }
        match addresses[..] {
            _ if depth == 0 && fields.iter().any(is_error) => {
                return Err(NotAList("this is an error message, not a list".to_owned()));
            }
            _ if allows && addresses.len() + lists.len() > 0 => {
                self.reading.allow_line(line, addresses.iter().flat_map(|(_, text)| target(text)))
            }
            [(_, text)] => {
                self.reading.ban(line, target(text), Label::new(named(&REASON_NAMES), expires))?
            }
            [] if !lists.is_empty() => {
                lists.into_iter().try_for_each(|(_, list)| self.walk(list, depth + 1))?
            }
            [] if simplified(named(&["type"])) == "metadata" => {}
            _ => {
                let keys = fields.iter().map(|(key, _)| key).take(10).join(", ");
                self.reading.unreadable.note(
                    line,
                    format!(
                        "it is not clear which key holds the address ({keys}): choose with --column"
                    ),
                );
            }
        }
        Ok(())
    }
}

/// Of a string or a number.
fn text_of(value: &RawValue) -> Option<String> {
    match value.get().as_bytes().first()? {
        b'"' => serde_json::from_str(value.get()).ok(),
        b'0'..=b'9' => Some(value.get().to_owned()),
        _ => None,
    }
}
