//! Reads blocklists in the forms that people hold them, for imports and feeds alike.
//!
//! Each form is read by its own rules. Nothing becomes a ban just because it looks like an address.

mod json;
mod lines;
mod table;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    path::Path,
};

use encoding_rs::{Encoding, UTF_8};

use crate::{table::TargetSet, target::Target, time::Expiry};

/// The most that one file, feed, watched set or list may hold.
pub const MAX_ENTRIES: usize = 20_000_000;
pub const MAX_BYTES: u64 = 1 << 30;
pub const MAX_REASON_BYTES: usize = 1000;
/// Past this, remarks are only counted.
const MAX_REMARKS: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    /// A byte order mark outranks it.
    pub encoding: Option<String>,
    /// A name or a number from 1; or two of them around a dash, for the ends of a range.
    pub column: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotAList(String);

/// What a list says about its entries, apart from their targets.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label {
    pub reason: String,
    pub expires: Option<Expiry>,
}

#[derive(Debug, Default, serde::Serialize)]
pub struct Remarks {
    pub count: usize,
    /// The first thousand, each with its line's number.
    pub lines: Vec<(usize, String)>,
}

#[derive(Debug, Default)]
pub struct Reading {
    pub groups: BTreeMap<Label, TargetSet>,
    pub entries: usize,
    pub unreadable: Remarks,
    /// Lines that allow an address, and titles.
    pub skipped: Remarks,
}

pub const TOO_LARGE: &str = "it is larger than 1 GiB, which is the limit";

/// `size` is what is known beforehand, so that a file past the limit is refused unread.
pub fn load(source: impl Read, size: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if size > MAX_BYTES || source.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other(TOO_LARGE));
    }
    Ok(bytes)
}

pub fn load_file(path: &Path) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    load(&file, file.metadata()?.len())
}

pub fn read(bytes: &[u8], options: &Options) -> Result<Reading, NotAList> {
    let encoding =
        options.encoding.as_ref().map_or(Some(UTF_8), |name| Encoding::for_label(name.as_bytes()));
    let encoding = encoding.ok_or_else(|| {
        NotAList(
            "the encoding is not known: give a name such as gbk, windows-1252 or utf-16le"
                .to_owned(),
        )
    })?;
    let (text, ..) = encoding.decode(bytes);
    let start = text.trim_start().chars().take(1000).collect::<String>().to_lowercase();
    if start.starts_with('<')
        && ["<!doctype", "<html", "<head", "<title", "<body", "<?xml"]
            .iter()
            .any(|tag| start.contains(tag))
    {
        return Err(NotAList(
            "this is a web page, not a list: perhaps the download failed".to_owned(),
        ));
    }
    if start.contains('\0') {
        return Err(NotAList(
            "this is not a list in text: unpack it, save it as CSV, or give --encoding utf-16le"
                .to_owned(),
        ));
    }
    let mut reading = Reading::default();
    if json::is_json(&start) {
        json::read(&text, options, &mut reading)?;
    } else if let Some(layout) = table::Layout::detect(&text, options)? {
        layout.read(&text, &mut reading)?;
    } else {
        lines::read(&text, &mut reading)?;
    }
    Ok(reading)
}

impl Remarks {
    fn note(&mut self, line: usize, text: impl ToString) {
        self.count += 1;
        if self.lines.len() < MAX_REMARKS {
            self.lines.push((line, text.to_string()));
        }
    }
}

impl Reading {
    fn ban(
        &mut self,
        line: usize,
        target: Result<Target, impl ToString>,
        label: Result<Label, String>,
    ) -> Result<(), NotAList> {
        match (target, label) {
            (Ok(target), Ok(label)) => {
                self.groups.entry(label).or_default().insert(target);
                self.entries += 1;
            }
            (Err(cause), _) => self.unreadable.note(line, cause),
            (_, Err(cause)) => self.unreadable.note(line, cause),
        }
        if self.entries + self.unreadable.count > MAX_ENTRIES {
            return Err(NotAList(format!(
                "it has more than {MAX_ENTRIES} entries, which is the limit"
            )));
        }
        Ok(())
    }

    fn allow_line(&mut self, line: usize) {
        self.skipped
            .note(line, "it allows an address, so it is not a ban; see `sidegate allow add`");
    }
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
        let expires = match expires.trim() {
            "" | "never" => None,
            text => {
                let time: jiff::Timestamp = text.parse().map_err(|_| {
                    format!("expiry {text:?}: write it with its offset, as in 2027-01-31T12:00:00Z")
                })?;
                Some(Expiry(time.as_millisecond().max(1).unsigned_abs()))
            }
        };
        Ok(Self { reason: reason.to_owned(), expires })
    }
}

/// A column's or a key's name, without case, spaces or punctuation.
fn simplified(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

const ADDRESS_NAMES: [&str; 14] = [
    "target",
    "ip",
    "ipaddress",
    "address",
    "addr",
    "cidr",
    "network",
    "netblock",
    "prefix",
    "ipprefix",
    "ipv4prefix",
    "ipv6prefix",
    "range",
    "value",
];
const REASON_NAMES: [&str; 10] = [
    "reason",
    "comment",
    "note",
    "notes",
    "description",
    "remark",
    "remarks",
    "scenario",
    "原因",
    "备注",
];
const EXPIRY_NAMES: [&str; 1] = ["expiresat"];

/// Whether a word, such as the value of an `action` column, says that its address is welcome.
fn says_allow(word: &str) -> bool {
    const WORDS: [&str; 11] = [
        "allow",
        "allowed",
        "allowlist",
        "allowlisted",
        "accept",
        "permit",
        "pass",
        "whitelist",
        "whitelisted",
        "trusted",
        "unbanned",
    ];
    let word = word.trim_matches(|c: char| !c.is_alphanumeric());
    WORDS.iter().any(|known| word.eq_ignore_ascii_case(known))
}

/// Spreadsheets run a cell that starts like a formula, so an export puts a quote before it, and an import takes that away.
pub fn looks_like_formula(cell: &str) -> bool {
    cell.trim_start_matches('\'').starts_with(['=', '+', '-', '@', '\t', '\r'])
}

/// With any line ending, numbered from 1.
fn numbered(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let first_break = text.find(['\r', '\n']).map(|at| &text[at..]);
    let separator = if first_break.is_some_and(|rest| {
        rest.starts_with('\r') && !rest.trim_start_matches('\r').starts_with('\n')
    }) {
        '\r'
    } else {
        '\n'
    };
    (1..).zip(
        text.split(separator)
            .map(|line| line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')),
    )
}

fn is_comment(line: &str) -> bool {
    let is_failed_formula = ["#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!"]
        .iter()
        .any(|error| line.starts_with(error));
    (line.starts_with(['#', '!']) && !is_failed_formula)
        || line.starts_with("//")
        || line.chars().all(|c| c.is_whitespace() || ",;|\"".contains(c))
}
