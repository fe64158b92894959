//! Finds a table's titles, its header, its delimiter and its columns of addresses.

use std::net::SocketAddr;

use csv::{ReaderBuilder, StringRecord};
use itertools::Itertools;
use sidegate_shared::target::Target;

use crate::{
    formats::SAMPLE,
    roles::{Role, is_mask},
    text::{SEPARATORS, content, is_comment, is_title, numbered, simplified},
};

pub struct Layout<'a> {
    pub titles: Vec<(usize, &'a str)>,
    /// Simplified names; none without a header.
    pub header: Vec<String>,
    pub delimiter: u8,
    pub width: usize,
    /// Where the data starts, and the number of that line.
    pub offset: usize,
    pub line: usize,
    sample: Vec<StringRecord>,
}

pub fn parser(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes())
}

fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = StringRecord> {
    parser(text, delimiter).into_records().flatten()
}

fn is_target(cell: &str) -> bool {
    cell.parse::<Target>().is_ok()
}

fn names_address(line: &str) -> bool {
    line.split(SEPARATORS).any(|name| Role::of(&simplified(name)).holds_address())
}

impl<'a> Layout<'a> {
    /// `None` if no line has an address. Spaces separate columns only with `by_spaces`.
    pub fn find(text: &'a str, by_spaces: bool) -> Option<Self> {
        let mut lines = content(text).take(SAMPLE).peekable();
        let mut titles = lines.peeking_take_while(|(_, line)| is_title(line)).collect_vec();
        // Rows with no address can follow the header, which is then the last line that names an address column.
        if let Some(header) = titles.iter().rposition(|(_, line)| names_address(line)) {
            titles.truncate(header + 1);
        }
        let first_address = lines.next()?;
        let header = titles.pop();
        let (line, start) =
            header.and_then(|(number, _)| numbered(text).nth(number)).unwrap_or(first_address);
        let before = &text[..text.substr_range(start)?.start];
        let offset = before.rfind(['\n', '\r']).map_or(0, |at| at + 1);

        let sample = |delimiter| {
            let rows = rows(&text[offset..], delimiter).take(SAMPLE);
            rows.filter(|row| !is_comment(row.as_slice())).collect_vec()
        };
        let names = |delimiter| {
            let row = header.and_then(|(_, line)| rows(line, delimiter).next());
            row.map_or_default(|row| row.iter().map(simplified).collect_vec())
        };
        // The right delimiter sets addresses apart in the most rows, and splits the header too.
        let score = |&delimiter: &u8| {
            let has_address = |row: &&StringRecord| row.len() > 1 && row.iter().any(is_target);
            (sample(delimiter).iter().filter(has_address).count(), names(delimiter).len())
        };
        let delimiter = b" |;,\t"[usize::from(!by_spaces)..].iter().copied().max_by_key(score)?;
        let sample = sample(delimiter);
        let width = sample.iter().map(StringRecord::len).max().unwrap_or(0);
        Some(Self { titles, header: names(delimiter), delimiter, width, offset, line, sample })
    }

    fn name(&self, column: usize) -> &str {
        self.header.get(column).map_or("", String::as_str)
    }

    /// Those in which most cells are addresses. One with a port is no ban, but its column competes.
    pub fn address_columns(&self) -> impl Iterator<Item = usize> {
        let is_address = |cell: &&str| {
            let is_dotted_mask =
                is_mask(cell) && format!("0.0.0.0/{cell}").parse::<Target>().is_ok();
            (is_target(cell) && !is_dotted_mask) || cell.parse::<SocketAddr>().is_ok()
        };
        (0..self.width).filter(move |&column| {
            let cells = self.sample.iter().filter_map(|row| row.get(column)).map(str::trim);
            let cells = cells.filter(|cell| !cell.is_empty()).collect_vec();
            !cells.is_empty() && cells.iter().copied().filter(is_address).count() * 2 >= cells.len()
        })
    }

    pub fn is_tabular(&self) -> bool {
        let has_header = self.header.len() > 1 && self.width > 1;
        // In a plain list, a comment can have anything in it.
        let has_comment = |row: &StringRecord| {
            row.get(0)
                .and_then(|cell| cell.split_once('#'))
                .is_some_and(|(code, _)| is_target(code))
        };
        let is_plain = self.header.is_empty() && self.sample.first().is_some_and(has_comment);
        !is_plain && self.address_columns().any(|column| has_header || column > 0)
    }

    pub fn names_address(&self) -> bool {
        self.header.len() > 1
            && self.address_columns().any(|column| Role::of(self.name(column)).holds_address())
    }

    /// By its name, or its number from 1.
    pub fn column(&self, wanted: &str) -> Option<usize> {
        let numbered = || wanted.parse::<usize>().ok()?.checked_sub(1);
        let named = self.header.iter().position(|name| *name == simplified(wanted));
        named.or_else(numbered).filter(|&column| column < self.width)
    }

    pub fn describe(&self, columns: &[usize]) -> String {
        let one = |&column: &usize| format!("{} {}", column + 1, self.name(column));
        columns.iter().map(|column| one(column).trim_end().to_owned()).join(", ")
    }
}
