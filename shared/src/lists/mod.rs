//! Reads blocklists in the forms that people hold them, for imports and feeds alike.
//!
//! Each form is read by its own rules. Nothing becomes a ban just because it looks like an address.

mod json;
mod label;
mod lines;
mod table;
#[cfg(test)]
mod tests;

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    path::Path,
};

use encoding_rs::{Encoding, UTF_8};
use itertools::Itertools;

pub use self::label::{Label, MAX_REASON_BYTES};
use crate::{
    table::TargetSet,
    target::{Target, TargetError},
};

/// The most that one file, feed, watched set or list may hold.
pub const MAX_ENTRIES: usize = 20_000_000;
pub const MAX_BYTES: u64 = 1 << 30;
/// Past this, remarks are only counted.
const MAX_REMARKS: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    /// A byte order mark outranks it.
    pub encoding: Option<String>,
    /// A name or a number from 1; or two of them around a dash, for the ends of a range.
    pub column: Option<String>,
    /// Reasons and expiry times are not kept, so they need not be readable.
    pub targets_only: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotAList(String);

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
    /// What those lines allow, each with its line's number.
    allowed: Vec<(Target, usize)>,
    targets_only: bool,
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
    let mut reading = Reading { targets_only: options.targets_only, ..Reading::default() };
    if json::is_json(&start) {
        json::read(&text, options, &mut reading)?;
    } else if let Some(layout) = table::Layout::detect(&text, options)? {
        layout.read(&text, &mut reading)?;
    } else {
        lines::read(&text, &mut reading)?;
    }
    reading.find_exceptions();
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
        match (target, if self.targets_only { Ok(Label::default()) } else { label }) {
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

    fn allow_line(&mut self, line: usize, targets: impl IntoIterator<Item = Target>) {
        self.skipped
            .note(line, "it allows an address, so it is not a ban; see `sidegate allow add`");
        let room = MAX_ENTRIES - self.allowed.len();
        self.allowed.extend(targets.into_iter().take(room).map(|target| (target, line)));
    }

    /// A line that allows part of a banned network cannot be skipped, or its addresses would be refused.
    fn find_exceptions(&mut self) {
        let mut allowed = std::mem::take(&mut self.allowed);
        if allowed.is_empty() {
            return;
        }
        allowed.sort_unstable();
        let bans = self.groups.values().flat_map(TargetSet::ranges);
        let mut bans = bans.sorted_unstable().peekable();
        // Of the bans that start at or before a target, the one that ends last.
        let (mut widest, mut found) = (None::<Target>, Vec::new());
        for &(target, line) in &allowed {
            let starting = bans.peeking_take_while(|ban| ban.first() <= target.first());
            widest = starting.chain(widest).max_by_key(|ban| (ban.last(), Reverse(ban.first())));
            let covers = |ban: &Target| *ban != target && ban.last() >= target.last();
            found.extend(widest.filter(covers).map(|ban| (line, target, ban)));
        }
        for (line, target, ban) in found.into_iter().sorted_unstable() {
            self.unreadable.note(line, format!(
                "it excepts {target} from the ban of {ban}, which a list cannot do: run `sidegate allow add {target}`, and leave this line out"
            ));
        }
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
const EXPIRY_NAMES: [&str; 9] = [
    "expiresat",
    "expireat",
    "expires",
    "expire",
    "expiry",
    "expiration",
    "until",
    "validuntil",
    "banneduntil",
];
const MASK_NAMES: [&str; 9] = [
    "mask",
    "netmask",
    "subnetmask",
    "masklen",
    "prefixlength",
    "prefixlen",
    "prefix",
    "cidr",
    "bits",
];

/// A prefix length or a dotted mask, which some lists keep apart from its address.
fn is_mask(text: &str) -> bool {
    let text = text.trim().trim_start_matches('/');
    text.parse::<f64>().is_ok() || (text.starts_with("255.") && !text.contains('/'))
}

fn with_mask(address: &str, mask: &str) -> Result<Target, TargetError> {
    match mask.trim().trim_start_matches('/') {
        mask if mask.is_empty() || address.contains('/') => address.parse(),
        // A column with gaps is often saved as 24.0.
        mask if let Ok(length) = mask.parse::<f64>() => format!("{address}/{length}").parse(),
        mask => format!("{address}/{mask}").parse(),
    }
}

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
