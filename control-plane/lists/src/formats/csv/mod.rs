//! Lists in columns, as spreadsheets and logs export them.

mod layout;

use sidegate_shared::target::Target;

use self::layout::{Layout, parser};
use super::plain::skip_titles;
use crate::{
    columns::{Columns, MAX_COLUMNS},
    reading::{NotAList, Options, Reading},
    roles::Role,
    text::is_comment,
};

/// Spreadsheets run a cell that starts like a formula, so an export puts a quote before it, and an import takes that away.
pub fn looks_like_formula(cell: &str) -> bool {
    cell.trim_start_matches('\'').starts_with(['=', '+', '-', '@', '\t', '\r'])
}

/// Whether the addresses stand under a header of several columns, or after another column.
pub fn fits(text: &str) -> bool {
    Layout::find(text, false).is_some_and(|layout| layout.is_tabular())
}

/// Whether a header names the column of addresses.
pub fn has_header(text: &str) -> bool {
    Layout::find(text, false).is_some_and(|layout| layout.names_address())
}

pub fn read(text: &str, options: &Options, reading: &mut Reading) -> Result<(), NotAList> {
    let layout = Layout::find(text, options.column.is_some())
        .ok_or("this is not a list: it has no address")?;
    let mut columns = Columns::new(options);
    for name in layout.header.iter().take(MAX_COLUMNS) {
        columns.add(name);
    }
    while columns.count() < layout.width.min(MAX_COLUMNS) {
        columns.add("");
    }
    let address = layout.choose(options.column.as_deref(), &mut columns)?;
    columns.address = address;
    skip_titles(&layout.titles, reading);

    let data = &text[layout.offset..];
    let mut number = layout.line;
    let mut counted = 0;
    let (mut parser, mut row) = (parser(data, layout.delimiter), csv::StringRecord::new());
    while parser.read_record(&mut row).map_err(|error| error.to_string())? {
        // The parser's position is that of the blank lines before a row.
        let position = row.position().map_or(0, |position| position.byte() as usize);
        let start = data.len() - data[position..].trim_start_matches(['\r', '\n']).len();
        let passed = &data[std::mem::replace(&mut counted, start)..start];
        let count = |end| passed.bytes().filter(|&byte| byte == end).count();
        number += count(b'\n').max(count(b'\r'));

        let target = row.get(address).unwrap_or_default();
        if is_comment(row.as_slice().trim_start()) {
            if target.parse::<Target>().is_ok() {
                reading.skipped.note(number, "it starts like a comment");
            }
        } else if row.as_slice().contains('\n')
            && row.iter().any(|cell| swallows_rows(cell, layout.delimiter, address))
        {
            reading.unreadable.note(number, "a quote is not closed");
        } else if row.len() > MAX_COLUMNS {
            reading.unreadable.note(number, format_args!("it has over {MAX_COLUMNS} cells"));
        } else {
            while columns.count() < row.len() {
                columns.add("");
            }
            let cells =
                row.iter().map(unguarded).enumerate().filter(|&(index, _)| index != address);
            columns.read_row(number, target, cells, columns.meaning(address), reading);
        }
        reading.check_size()?;
    }
    columns.finish()
}

fn unguarded(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|rest| looks_like_formula(rest)).unwrap_or(cell)
}

/// An open quote would otherwise hide the rows after it.
fn swallows_rows(cell: &str, delimiter: u8, address: usize) -> bool {
    cell.lines().skip(1).any(|line| {
        let mut cells = line.split(char::from(delimiter));
        line.contains(char::from(delimiter))
            && cells.nth(address).is_some_and(|cell| cell.parse::<Target>().is_ok())
    })
}

impl Layout<'_> {
    /// Returns the column of addresses. The other columns that hold some get their roles.
    fn choose(&self, wanted: Option<&str>, columns: &mut Columns) -> Result<usize, NotAList> {
        let candidates: Vec<_> = (self.address_columns())
            .filter(|&column| {
                column < columns.count()
                    && !matches!(columns.role(column), Role::Ignored | Role::Reason | Role::Last)
            })
            .collect();
        let Some(wanted) = wanted else {
            return match candidates[..] {
                [only] => Ok(only),
                [] => self.address_columns().next().ok_or("no column holds addresses".into()),
                _ => Err(format!(
                    "several columns hold addresses ({}): choose one with --column, or a range's ends as in --column 1-2",
                    self.describe(&candidates)
                ).into()),
            };
        };
        let pair = |joint, role| {
            let (first, second) = wanted.split_once(joint)?;
            Some((self.column(first)?, Some((self.column(second)?, role))))
        };
        let (address, second) = (self.column(wanted).map(|column| (column, None)))
            .or_else(|| pair('-', Role::Last))
            .or_else(|| pair('/', Role::Mask))
            .filter(|&(first, second)| first.max(second.map_or(0, |(at, _)| at)) < columns.count())
            .ok_or_else(|| {
                format!("there is no column {wanted:?} among the {}: {:?}", self.width, self.header)
            })?;
        for rival in candidates {
            columns.set_role(rival, Role::Ignored);
        }
        if let Some((column, role)) = second {
            columns.set_role(column, role);
        }
        Ok(address)
    }
}
