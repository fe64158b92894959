//! One target a line, perhaps with a comment or more cells after it.

use std::net::IpAddr;

use itertools::Itertools;
use sidegate_shared::target::{Target, TargetError};

use crate::{
    columns::{Columns, MAX_COLUMNS},
    reading::{NotAList, Options, Reading},
    roles::is_mask,
    text::{MAX_TITLE_LINES, SEPARATORS, code, is_comment, is_title, numbered},
    words::{Meaning, meaning},
};

pub fn fits(line: &str) -> bool {
    split(uncommented(line)).0.parse::<Target>().is_ok()
}

pub fn read(text: &str, options: &Options, reading: &mut Reading) -> Result<(), NotAList> {
    let mut columns = Columns::new(options);
    let mut titles = Vec::new();
    reading.take_lines(numbered(text), |reading, number, line| {
        if let Ok(address) = line.parse::<IpAddr>() {
            reading.ban_plainly(number, Ok::<_, TargetError>(address.into()));
        } else if is_comment(line) || line.starts_with(';') {
        } else if reading.entries == 0 && titles.len() < MAX_TITLE_LINES && is_title(line) {
            titles.push((number, line));
        } else if line.starts_with(char::is_alphabetic) && is_title(line) && says_allowed(line) {
            skip_titles(&[(number, line)], reading);
        } else {
            read_line(number, uncommented(line), &mut columns, reading);
        }
    })?;
    if reading.entries + reading.skipped.count + reading.unreadable.count == 0 && !titles.is_empty()
    {
        return Err("this is not a list: it has no address".into());
    }
    skip_titles(&titles, reading);
    columns.finish()
}

fn says_allowed(title: &str) -> bool {
    title.split([' ', '_', '-']).filter_map(meaning).min() == Some(Meaning::Allow)
}

pub fn skip_titles(titles: &[(usize, &str)], reading: &mut Reading) {
    for &(number, title) in titles {
        if says_allowed(title) {
            reading.exceptions += 1;
            reading.unreadable.note(number, "this title says that what follows is allowed: see `sidegate allow add`, or give --skip-invalid to ban it all the same");
        } else {
            reading.skipped.note(number, "it is taken for a title");
        }
    }
}

fn uncommented(line: &str) -> &str {
    // A line that starts with the mark and is no comment is a spreadsheet's failed formula.
    let line = if line.starts_with('#') { line } else { code(line) };
    let line = split_at_mark(line, "//").map_or(line, |(before, _)| before);
    // After a space, a semicolon starts a comment, unless what follows it reads as a cell.
    match split_at_mark(line, ";") {
        Some((before, after)) if meaning(after).is_none() && !is_mask(after) => before.trim_end(),
        _ => line,
    }
}

/// Around the first such mark that follows a space.
fn split_at_mark<'a>(line: &'a str, mark: &str) -> Option<(&'a str, &'a str)> {
    let mut spaces = line.bytes().positions(|byte| byte == b' ');
    spaces.find_map(|at| Some((&line[..at], line[at + 1..].strip_prefix(mark)?)))
}

/// The target, which may have spaces in it, and what follows it.
fn split(line: &str) -> (&str, &str) {
    let (cell, rest) = line.split_at(line.find(SEPARATORS).unwrap_or(line.len()));
    let ends = cell.match_indices(' ').map(|(at, _)| at).take(16);
    let is_joint = |c: char| matches!(c, '-' | '–' | '/');
    let mut ends = ends.filter(|&at| {
        !cell[..at].trim_end().ends_with(is_joint) && !cell[at..].trim_start().starts_with(is_joint)
    });
    ends.next().map_or((cell, rest), |at| line.split_at(at))
}

/// A number or a mask that stands before words is a cell of its own.
fn cells(rest: &str) -> impl Iterator<Item = &str> {
    let rest = rest.trim_start_matches(' ');
    let cells = rest.strip_prefix(SEPARATORS).unwrap_or(rest).split(SEPARATORS);
    cells.flat_map(|cell| {
        let mut rest = Some(cell.trim_matches([' ', '"']));
        std::iter::from_fn(move || match rest?.split_once(' ') {
            Some((number, words)) if is_mask(number) => {
                rest = Some(words.trim_start());
                Some(number)
            }
            _ => rest.take(),
        })
    })
}

fn read_line(number: usize, line: &str, columns: &mut Columns, reading: &mut Reading) {
    // Some lists put the verdict first, and pf marks an exception with a `!`.
    let (line, said) = match line.split_once(' ') {
        _ if let Some(rest) = line.strip_prefix('!') => (rest, Meaning::Allow),
        Some((word, rest))
            if word.starts_with(char::is_alphabetic)
                && let Some(meaning) = meaning(word) =>
        {
            (rest, meaning)
        }
        _ => (line, Meaning::Ban),
    };
    let (target, rest) = split(line.trim_start());
    // A line from one of nginx's geo blocks, with a value that means no.
    let said = if matches!(rest.trim(), "0;" | "\"\";" | "'';") { Meaning::Allow } else { said };
    let count = 1 + cells(rest).count();
    if count > MAX_COLUMNS {
        return reading.unreadable.note(number, format_args!("it has over {MAX_COLUMNS} cells"));
    }
    while columns.count() < count {
        columns.add("");
    }
    columns.read_row(number, target, (1..).zip(cells(rest)), said, reading);
}
