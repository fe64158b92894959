//! Lists in columns, as spreadsheets and logs export them.

use csv::{ReaderBuilder, StringRecord};
use itertools::Itertools;

use super::{
    ADDRESS_NAMES, EXPIRY_NAMES, Label, MASK_NAMES, NotAList, Options, REASON_NAMES, Reading,
    is_comment, is_mask, lines, looks_like_formula, numbered, says_allow, simplified, with_mask,
};
use crate::target::Target;

/// How many rows the layout is worked out from.
const SAMPLE: usize = 200;
const RANGE_NAMES: [(&str, &str); 4] =
    [("start", "end"), ("first", "last"), ("from", "to"), ("begin", "end")];

pub(super) struct Layout {
    delimiter: u8,
    /// Where the data starts: the offset, and the number of that line.
    start: (usize, usize),
    titles: Vec<usize>,
    first: usize,
    /// The other end of a range.
    last: Option<usize>,
    mask: Option<usize>,
    reason: Option<usize>,
    expires: Option<usize>,
}

fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = StringRecord> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes())
        .into_records()
        .flatten()
}

fn is_target(cell: &str) -> bool {
    cell.parse::<Target>().is_ok()
}

impl Layout {
    /// `None` for a list that is read line by line.
    pub fn detect(text: &str, options: &Options) -> Result<Option<Self>, NotAList> {
        let mut content = numbered(text)
            .filter(|(_, line)| !is_comment(line) && !line.starts_with("; "))
            .take(SAMPLE)
            .peekable();
        let mut above = content
            .peeking_take_while(|(_, line)| lines::is_title(line) && !lines::is_directive(line))
            .collect_vec();
        // Rows with no address can follow the header, which is then the last line that names an address column.
        let is_address_name = |name: String| {
            ADDRESS_NAMES.contains(&name.as_str())
                || RANGE_NAMES.iter().any(|(first, _)| name == *first)
        };
        let names_column =
            |line: &str| line.split([',', ';', '\t', '|']).map(simplified).any(is_address_name);
        above.truncate(
            above
                .iter()
                .rposition(|(_, line)| names_column(line))
                .map_or(above.len(), |header| header + 1),
        );
        let Some((number, line)) = content.next().filter(|(_, line)| !lines::is_directive(line))
        else {
            return Ok(None);
        };
        if above.is_empty() && line.split_once('#').is_some_and(|(code, _)| is_target(code)) {
            return Ok(None);
        }
        let (number, line) = above
            .last()
            .and_then(|&(header, _)| numbered(text).nth(header))
            .unwrap_or((number, line));
        let offset = text[..line.as_ptr().addr() - text.as_ptr().addr()]
            .rfind(['\n', '\r'])
            .map_or(0, |at| at + 1);

        // The right delimiter sets addresses apart in the most rows, and splits the header too.
        let split = |line: &str, delimiter| rows(line, delimiter).next().unwrap_or_default();
        let sample = |delimiter| {
            rows(&text[offset..], delimiter)
                .take(SAMPLE)
                .filter(|row| !is_comment(row.as_slice()))
                .collect_vec()
        };
        let score = |&delimiter: &u8| {
            let with_address = sample(delimiter)
                .iter()
                .filter(|row| row.len() > 1 && row.iter().any(is_target))
                .count();
            (with_address, above.last().map(|(_, header)| split(header, delimiter).len()))
        };
        let delimiter = [b' ', b'|', b';', b',', b'\t']
            .into_iter()
            .filter(|&delimiter| delimiter != b' ' || options.column.is_some())
            .max_by_key(score)
            .unwrap_or(b',');
        let (sample, header) = (
            sample(delimiter),
            above.last().map(|(_, header)| split(header, delimiter)).unwrap_or_default(),
        );
        let (header, width) = (
            header.iter().map(simplified).collect_vec(),
            sample.iter().map(StringRecord::len).max().unwrap_or(0),
        );
        // An address with a port is no ban, but its column competes.
        let is_address =
            |cell: &str| is_target(cell) || cell.trim().parse::<std::net::SocketAddr>().is_ok();
        let is_mostly = |column: usize, is_such: &dyn Fn(&str) -> bool| {
            let filled = sample
                .iter()
                .filter_map(|row| row.get(column))
                .filter(|cell| !cell.trim().is_empty())
                .collect_vec();
            !filled.is_empty()
                && filled.iter().filter(|cell| is_such(cell)).count() * 2 >= filled.len()
        };
        let name = |column: usize| header.get(column).map_or("", String::as_str);
        let mask = (0..width)
            .find(|&column| MASK_NAMES.contains(&name(column)) && is_mostly(column, &is_mask));
        let columns = (0..width)
            .filter(|&column| Some(column) != mask && !REASON_NAMES.contains(&name(column)))
            .filter(|&column| is_mostly(column, &is_address))
            .collect_vec();
        let is_tabular =
            (header.len() > 1 && width > 1) || columns.iter().any(|&column| column > 0);
        if options.column.is_none() && (!is_tabular || columns.is_empty()) {
            return Ok(None);
        }

        let is_range = |first, last| {
            RANGE_NAMES.iter().any(|(a, b)| name(first).contains(a) && name(last).contains(b))
        };
        let (first, last) = match (&options.column, &columns[..]) {
            (Some(wanted), _) => {
                let find = |wanted: &str| {
                    header.iter().position(|name| *name == simplified(wanted)).or_else(|| {
                        wanted
                            .parse::<usize>()
                            .ok()?
                            .checked_sub(1)
                            .filter(|&column| column < width)
                    })
                };
                let range = || {
                    wanted
                        .split_once('-')
                        .and_then(|(first, last)| Some((find(first)?, Some(find(last)?))))
                };
                find(wanted).map(|column| (column, None)).or_else(range).ok_or_else(|| {
                    NotAList(format!("there is no column {wanted:?} among the {width}: {header:?}"))
                })?
            }
            (None, &[only]) => (only, None),
            (None, &[first, last]) if is_range(first, last) => (first, Some(last)),
            (None, &[last, first]) if is_range(first, last) => (first, Some(last)),
            (None, several) => {
                let several = several
                    .iter()
                    .map(|&column| format!("{} {}", column + 1, name(column)).trim_end().to_owned())
                    .join(", ");
                return Err(NotAList(format!(
                    "several columns hold addresses ({several}): choose one with --column, or a range's ends as in --column 1-2"
                )));
            }
        };
        let named = |names: &[&str]| header.iter().position(|name| names.contains(&name.as_str()));
        let titles = above.iter().rev().skip(1).rev().map(|&(number, _)| number).collect();
        Ok(Some(Self {
            delimiter,
            start: (offset, number),
            titles,
            first,
            last,
            mask,
            reason: named(&REASON_NAMES),
            expires: named(&EXPIRY_NAMES),
        }))
    }

    pub fn read(&self, text: &str, reading: &mut Reading) -> Result<(), NotAList> {
        self.titles
            .iter()
            .for_each(|&number| reading.skipped.note(number, "it is taken for a title"));
        let (data, mut counted, mut number) = (&text[self.start.0..], 0, self.start.1);
        for row in rows(data, self.delimiter) {
            // The parser's position is that of the blank lines before a row.
            let position = row.position().map_or(0, |position| position.byte() as usize);
            let start = data.len() - data[position..].trim_start_matches(['\r', '\n']).len();
            let passed = &data[std::mem::replace(&mut counted, start)..start];
            number += passed.matches('\n').count().max(passed.matches('\r').count());

            let cell = |column: Option<usize>| {
                column.and_then(|column| row.get(column)).unwrap_or_default()
            };
            if is_comment(row.as_slice().trim_start()) {
                if is_target(cell(Some(self.first))) {
                    reading.skipped.note(number, "it starts like a comment");
                }
                continue;
            }
            let target = match self.last.filter(|&last| !cell(Some(last)).trim().is_empty()) {
                Some(_) => format!("{}-{}", cell(Some(self.first)), cell(self.last)).parse(),
                None => with_mask(cell(Some(self.first)), cell(self.mask)),
            };
            if row
                .iter()
                .enumerate()
                .any(|(column, cell)| Some(column) != self.reason && says_allow(cell))
            {
                reading.allow_line(number, target);
                continue;
            }
            // An open quote would otherwise hide the rows that it swallows.
            let swallowed = |cell: &str| {
                cell.lines().skip(1).any(|line| {
                    line.split(char::from(self.delimiter)).nth(self.first).is_some_and(is_target)
                        && line.contains(char::from(self.delimiter))
                })
            };
            if row.iter().any(swallowed) {
                reading.unreadable.note(number, "a quote is not closed");
                continue;
            }
            let reason = cell(self.reason);
            let reason = reason
                .strip_prefix('\'')
                .filter(|rest| looks_like_formula(rest))
                .unwrap_or(reason.trim());
            reading.ban(number, target, Label::new(reason, cell(self.expires)))?;
        }
        Ok(())
    }
}
