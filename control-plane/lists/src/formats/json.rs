//! Lists in JSON: one document, or one value a line.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    rc::Rc,
};

use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use sidegate_shared::target::Target;

use crate::{
    columns::{Columns, MAX_COLUMNS},
    reading::{NotAList, Options, Reading},
    roles::{Role, is_mask},
    text::{is_comment, numbered, simplified},
    words::{Meaning, meaning, names_allowlist, truth},
};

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
pub fn fits(text: &str) -> bool {
    let text = text.trim_start();
    text.starts_with('{')
        || text
            .strip_prefix('[')
            .is_some_and(|rest| rest.trim_start().starts_with(['{', '[', '"', ']']))
}

pub fn broken(error: serde_json::Error) -> NotAList {
    format!("the JSON is broken or cut off: {error}").into()
}

/// Finds the line of a value, by counting from that of the last one.
pub struct Lines<'a> {
    text: &'a str,
    offset: usize,
    line: usize,
}

impl<'a> Lines<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, offset: 0, line: 1 }
    }

    pub fn of(&mut self, value: &RawValue) -> usize {
        let offset = self.text.substr_range(value.get()).map_or(self.offset, |range| range.start);
        if offset < self.offset {
            self.line -= self.text[offset..self.offset].matches('\n').count();
        } else {
            self.line += self.text[self.offset..offset].matches('\n').count();
        }
        self.offset = offset;
        self.line
    }
}

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

struct Field<'a> {
    key: Rc<str>,
    column: usize,
    value: &'a RawValue,
    /// Of a string, a number or a boolean.
    text: Option<Cow<'a, str>>,
}

struct Walker<'a> {
    lines: Lines<'a>,
    /// The key that `--column` names.
    chosen: Option<String>,
    columns: Columns,
    /// Each key as it is written, with its simple form and its column.
    by_key: HashMap<String, (Rc<str>, usize)>,
    reading: &'a mut Reading,
}

pub fn read(text: &str, options: &Options, reading: &mut Reading) -> Result<(), NotAList> {
    let mut walker = Walker {
        lines: Lines::new(text),
        chosen: None,
        columns: Columns::new(options),
        by_key: HashMap::new(),
        reading,
    };
    if let Some(column) = &options.column {
        walker.choose(column)?;
    }
    match serde_json::from_str(text) {
        Ok(document) => walker.walk(document, 0, Meaning::Ban)?,
        Err(error) => walker.walk_lines(text, error)?,
    }
    walker.columns.finish()
}

impl Walker<'_> {
    /// A key may itself have a dash, so the two parts of `--column` only add to it as a whole.
    fn choose(&mut self, column: &str) -> Result<(), NotAList> {
        self.chosen = Some(simplified(column));
        if let Some(at) = column.find(['-', '/'])
            && !self.lines.text.contains(&format!("{column:?}"))
        {
            self.chosen = Some(simplified(&column[..at]));
            let (_, second) = self.column(&column[at..])?;
            let role = if column[at..].starts_with('-') { Role::Last } else { Role::Mask };
            self.columns.set_role(second, role);
        }
        Ok(())
    }

    fn column(&mut self, key: &str) -> Result<(Rc<str>, usize), NotAList> {
        if let Some(known) = self.by_key.get(key) {
            return Ok(known.clone());
        }
        if self.by_key.len() == MAX_COLUMNS {
            return Err(format!("it has over {MAX_COLUMNS} different keys: write each entry as a string, or as an object with a key such as \"ip\"").into());
        }
        let simple = simplified(key);
        let known = self.by_key.values().find(|(known, _)| **known == simple).cloned();
        let column = known.unwrap_or_else(|| (simple.into(), self.columns.add(key)));
        self.by_key.insert(key.to_owned(), column.clone());
        Ok(column)
    }

    fn walk_lines(&mut self, text: &str, as_a_whole: serde_json::Error) -> Result<(), NotAList> {
        let mut lines = numbered(text).filter(|(_, line)| !is_comment(line)).peekable();
        if lines.peek().is_none_or(|(_, line)| serde_json::from_str::<&RawValue>(line).is_err()) {
            return Err(broken(as_a_whole));
        }
        for (number, line) in lines {
            match serde_json::from_str(line) {
                Ok(value) => self.walk(value, 0, Meaning::Ban)?,
                Err(_) => self.reading.unreadable.note(number, "it is not valid JSON"),
            }
        }
        Ok(())
    }

    /// `outer` is what the objects around the value say of all that is in them.
    fn walk(&mut self, value: &RawValue, depth: usize, outer: Meaning) -> Result<(), NotAList> {
        let line = self.lines.of(value);
        match value.get().as_bytes().first().filter(|_| depth < MAX_DEPTH) {
            Some(b'[') => {
                let items: Vec<&RawValue> = serde_json::from_str(value.get()).unwrap_or_default();
                for item in items {
                    if item.get().starts_with('[') && is_pair(item) {
                        let line = self.lines.of(item);
                        self.reading.unreadable.note(line, "a pair could be the ends of a range: write a range with a dash, or one flat list");
                    } else {
                        self.walk(item, depth + 1, outer)?;
                    }
                }
            }
            Some(b'{') => self.object(line, value, depth, outer)?,
            _ => {
                let address = text_of(value).unwrap_or(value.get().into());
                self.columns.read_row(line, &address, std::iter::empty(), outer, self.reading);
            }
        }
        self.reading.check_size()
    }

    fn object(
        &mut self,
        line: usize,
        object: &RawValue,
        depth: usize,
        outer: Meaning,
    ) -> Result<(), NotAList> {
        let fields: BTreeMap<Key<'_>, &RawValue> =
            serde_json::from_str(object.get()).unwrap_or_default();
        let fields = fields.into_iter().map(|(Key(key), value)| {
            let (key, column) = self.column(&key)?;
            Ok(Field { column, key, value, text: text_of(value) })
        });
        let fields: Vec<Field<'_>> = fields.collect::<Result<_, NotAList>>()?;
        if depth == 0 && fields.iter().any(Field::is_error) {
            return Err("this is an error message, not a list".into());
        }
        let holds_address = |field: &Field<'_>| match &self.chosen {
            Some(chosen) => *chosen == *field.key,
            None => self.columns.role(field.column).holds_address(),
        };
        let mut addresses = fields
            .iter()
            .filter(|field| holds_address(field))
            .filter_map(|field| Some((field.column, field.text.as_deref()?)))
            .filter(|(_, text)| !is_mask(text) || text.parse::<Target>().is_ok())
            .collect_vec();
        if addresses.len() > 1 {
            // A dotted mask reads as an address too.
            addresses.retain(|(_, text)| text.parse::<Target>().is_ok() && !is_mask(text));
        }
        if let [(column, address)] = addresses[..] {
            if let Some(field) = fields.iter().find(|field| self.hides_something(field)) {
                self.reading.unreadable.note(line, format_args!("what is nested under {0:?} could change this ban: write it beside the address, or give --ignore {0}", field.key));
                return Ok(());
            }
            let is_rival = |field: &Field<'_>, text: &str| {
                self.columns.role(field.column).holds_address() && !is_mask(text)
            };
            let cells = fields.iter().filter(|field| field.column != column).filter_map(|field| {
                let text = field.text.as_deref().filter(|text| !is_rival(field, text))?;
                Some((field.column, text))
            });
            let cells = cells.collect_vec();
            self.columns.address = column;
            let outer = outer.max(self.columns.meaning(column));
            self.columns.read_row(line, address, cells.into_iter(), outer, self.reading);
            return Ok(());
        }
        let has_lists = addresses.is_empty() && self.lists(line, &fields, depth, outer)?;
        let is_metadata = |field: &Field<'_>| {
            *field.key == *"type" && field.text.as_deref().is_some_and(|text| text == "metadata")
        };
        if !has_lists && !fields.iter().any(is_metadata) {
            let keys = fields.iter().map(|field| &field.key).take(10).join(", ");
            self.reading.unreadable.note(
                line,
                format_args!(
                    "it is not clear which key holds the address ({keys}): choose with --column"
                ),
            );
        }
        Ok(())
    }

    fn hides_something(&self, field: &Field<'_>) -> bool {
        field.value.get().starts_with(['[', '{'])
            && !matches!(self.columns.role(field.column), Role::Ignored | Role::Reason)
            && serde_json::from_str(field.value.get())
                .is_ok_and(|value| qualifies(&field.key, &value))
    }

    /// Walks the lists in an object that is no entry, and says whether it had any.
    fn lists(
        &mut self,
        line: usize,
        fields: &[Field<'_>],
        depth: usize,
        mut outer: Meaning,
    ) -> Result<bool, NotAList> {
        let is_list = |field: &Field<'_>| {
            LIST_KEYS.contains(&&*field.key) || self.chosen.as_deref() == Some(&field.key)
        };
        let nested = fields.iter().filter(|field| field.value.get().starts_with(['[', '{']));
        let (lists, others): (Vec<_>, Vec<_>) = nested.partition(|field| is_list(field));
        for field in fields.iter().filter(|_| !lists.is_empty()) {
            let Some(text) = field.text.as_deref() else { continue };
            outer = outer.max(match self.columns.role(field.column) {
                Role::Expiry | Role::Seconds | Role::Mask => {
                    return Err(format!(
                        "line {line}: the key {0:?} could hold for every entry: write it in each, or give --ignore {0}",
                        field.key
                    ).into());
                }
                Role::Switch(ban) if truth(text) == Some(!ban) => Meaning::Inactive,
                Role::Reason | Role::Ignored => Meaning::Ban,
                // An API says this of its own answer.
                _ if text.eq_ignore_ascii_case("ok") => Meaning::Ban,
                _ => meaning(text).unwrap_or_default(),
            });
        }
        for field in others.iter().filter(|field| field.value.get().starts_with('[')) {
            if self.columns.role(field.column) == Role::Ignored {
            } else if names_allowlist(&field.key) || meaning(&field.key) == Some(Meaning::Allow) {
                self.walk(field.value, depth + 1, Meaning::Allow)?;
            } else if depth == 0 {
                let line = self.lines.of(field.value);
                self.reading.skipped.note(
                    line,
                    format_args!(
                        "the key {:?} is not known to hold bans: name it with --column if it does",
                        field.key
                    ),
                );
            }
        }
        lists.iter().try_for_each(|list| self.walk(list.value, depth + 1, outer))?;
        Ok(!lists.is_empty())
    }
}

impl Field<'_> {
    fn is_error(&self) -> bool {
        matches!(&*self.key, "error" | "errors")
            && !matches!(self.value.get(), "null" | "false" | "0" | "[]" | "\"\"")
    }
}

/// Whether a value under a key, at any depth, speaks of a size, an end or an exemption.
fn qualifies(key: &str, value: &Value) -> bool {
    let text = match value {
        Value::Null => return false,
        Value::Array(items) => return items.iter().any(|item| qualifies(key, item)),
        Value::Object(fields) => {
            return fields.iter().any(|(key, value)| qualifies(&simplified(key), value));
        }
        Value::String(text) => Cow::from(text),
        scalar => scalar.to_string().into(),
    };
    match Role::of(key) {
        Role::Ignored | Role::Reason => false,
        Role::Expiry | Role::Seconds | Role::Mask => true,
        Role::Switch(ban) => truth(&text) != Some(ban),
        _ => meaning(&text) > Some(Meaning::Ban),
    }
}

fn is_pair(array: &RawValue) -> bool {
    serde_json::from_str::<[String; 2]>(array.get()).is_ok()
}

fn text_of(value: &RawValue) -> Option<Cow<'_, str>> {
    let raw = value.get();
    match raw.as_bytes().first()? {
        b'"' if !raw.contains('\\') => raw.strip_circumfix('"', '"').map(Cow::from),
        b'"' => serde_json::from_str::<String>(raw).ok().map(Cow::from),
        b'n' | b'[' | b'{' => None,
        _ => Some(raw.into()),
    }
}
