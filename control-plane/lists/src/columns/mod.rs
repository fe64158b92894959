//! An address and the cells beside it, as plain lists, CSV and JSON all have them.

mod evidence;

use sidegate_shared::target::Target;

use self::evidence::{Doubt, Evidence};
use crate::{
    label::Label,
    reading::{NotAList, Options, Reading},
    roles::{Role, is_mask},
    text::simplified,
    words::{Meaning, meaning, names_allowlist, truth},
};

pub const MAX_COLUMNS: usize = 1000;

struct Column {
    /// What `--ignore` calls it: its name, or else its number.
    title: String,
    role: Role,
    evidence: Evidence,
    meaning: Meaning,
}

pub struct Columns {
    columns: Vec<Column>,
    ignored: Vec<String>,
    has_ranges: bool,
    /// The column that holds the address.
    pub address: usize,
}

/// What the cells of one row say.
#[derive(Default)]
struct Entry<'a> {
    last: &'a str,
    mask: &'a str,
    reason: &'a str,
    /// A cell, and the column that it is from.
    expires: Option<(&'a str, usize)>,
    meaning: Meaning,
    scope: &'a str,
}

impl Columns {
    pub fn new(options: &Options) -> Self {
        let ignored = options.ignore.iter().map(|name| simplified(name)).collect();
        Self { columns: Vec::new(), ignored, has_ranges: false, address: 0 }
    }

    pub fn count(&self) -> usize {
        self.columns.len()
    }

    /// Adds the next column, and returns its index. `name` is empty where there is no header.
    pub fn add(&mut self, name: &str) -> usize {
        let index = self.columns.len();
        let number = (index + 1).to_string();
        let simple = simplified(name);
        let is_ignored = self.ignored.contains(&simple) || self.ignored.contains(&number);
        self.columns.push(Column {
            role: if is_ignored { Role::Ignored } else { Role::of(&simple) },
            evidence: Evidence::new(&simple),
            meaning: if names_allowlist(&simple) { Meaning::Allow } else { Meaning::Ban },
            title: if simple.is_empty() { number } else { simple },
        });
        index
    }

    pub fn role(&self, column: usize) -> Role {
        self.columns[column].role
    }

    /// What the name of a column says of the addresses in it.
    pub fn meaning(&self, column: usize) -> Meaning {
        self.columns[column].meaning
    }

    pub fn set_role(&mut self, column: usize, role: Role) {
        self.columns[column].role = role;
    }

    /// `cells` are all but the address, each with the index of its column. `outer` is what the list says of all its rows.
    pub fn read_row<'a>(
        &mut self,
        line: usize,
        address: &str,
        cells: impl Iterator<Item = (usize, &'a str)>,
        outer: Meaning,
        reading: &mut Reading,
    ) {
        let written = address.parse::<Target>();
        let mut entry = Entry { meaning: outer, ..Entry::default() };
        for (index, cell) in cells {
            let cell = cell.trim();
            if !cell.is_empty() && !entry.take(cell, index, self.columns[index].role) {
                let Ok(target) = written else { continue };
                let column = &mut self.columns[index];
                match column.evidence.weigh(line, target, cell, column.role == Role::Verdict) {
                    Ok(meaning) => entry.meaning = entry.meaning.max(meaning),
                    Err(doubt) => return reading.unreadable.note(line, self.ask(&doubt, index)),
                }
            }
        }

        self.has_ranges |= !entry.last.is_empty();
        let target = entry.target(address, written.map_err(|error| error.to_string()));
        let is_elsewhere = |scope: &&str| entry.scope.eq_ignore_ascii_case(scope);
        match entry.meaning {
            Meaning::Allow => reading.allow(line, target),
            Meaning::Inactive => reading.skipped.note(line, "it is not a ban that is in force"),
            Meaning::Ban if target.is_err() && ["country", "as"].iter().any(is_elsewhere) => {
                reading
                    .skipped
                    .note(line, format_args!("{} {address:?} is no address", entry.scope))
            }
            Meaning::Ban => reading.ban(line, target, self.label(&entry)),
        }
    }

    fn ask(&self, doubt: &Doubt, column: usize) -> String {
        doubt.ask(&self.columns[column].title, &self.columns[self.address].title)
    }

    fn label(&self, entry: &Entry<'_>) -> Result<Label, String> {
        let Some((expires, index)) = entry.expires else { return Label::new(entry.reason, "") };
        let Column { title, role, .. } = &self.columns[index];
        let label = match expires.parse::<i32>() {
            Ok(..=0) if *role == Role::Seconds => Label::new(entry.reason, ""),
            Ok(seconds @ ..1_000_000_000) if *role == Role::Seconds => {
                Label::new(entry.reason, &format!("{seconds}s"))
            }
            _ => Label::new(entry.reason, expires),
        };
        label.map_err(|cause| match cause.starts_with("expiry") {
            true => format!("{cause}; or give --ignore {title}"),
            false => cause,
        })
    }

    /// Refuses the list if some column, taken as a whole, could change what is banned.
    pub fn finish(self) -> Result<(), NotAList> {
        let doubts = self.columns.iter().enumerate().filter_map(|(index, column)| {
            let (line, doubt) = column.evidence.doubt(self.has_ranges)?;
            Some((line, self.ask(&doubt, index)))
        });
        doubts.min().map_or(Ok(()), |(line, doubt)| Err(format!("line {line}: {doubt}").into()))
    }
}

impl<'a> Entry<'a> {
    /// Takes a cell whose meaning is plain from its column's name or from its own form.
    fn take(&mut self, cell: &'a str, index: usize, role: Role) -> bool {
        let is_surely_mask = || {
            cell.strip_prefix('/').is_some_and(|length| length.parse::<u8>().is_ok())
                || (cell.starts_with("255.") && format!("0.0.0.0/{cell}").parse::<Target>().is_ok())
        };
        match role {
            Role::Ignored => {}
            Role::Reason if self.reason.is_empty() => self.reason = cell,
            Role::Reason => {}
            Role::Scope => self.scope = cell,
            // Of a time and a duration, the time is the one that does not depend on when the list was made.
            Role::Expiry | Role::Seconds if self.expires.is_none() || cell.contains(':') => {
                self.expires = Some((cell, index))
            }
            Role::Expiry | Role::Seconds => {}
            Role::Last if cell.parse::<Target>().is_ok() => self.last = cell,
            Role::Mask => self.mask = cell,
            Role::AddressOrMask if is_mask(cell) => self.mask = cell,
            Role::Switch(ban) if let Some(truth) = truth(cell) => {
                if truth != ban {
                    self.meaning = self.meaning.max(Meaning::Inactive);
                }
            }
            Role::Switch(_) if let Some(meaning) = meaning(cell) => {
                self.meaning = self.meaning.max(meaning)
            }
            Role::Unknown if is_surely_mask() => self.mask = cell,
            _ => return false,
        }
        true
    }

    fn target(&self, address: &str, written: Result<Target, String>) -> Result<Target, String> {
        let parse = |text: String| text.parse::<Target>().map_err(|error| error.to_string());
        let written = written?;
        let mask = self.mask.trim_prefix('/');
        let sized = match mask.parse::<f64>() {
            _ if !self.last.is_empty() => parse(format!("{}-{}", written.first(), self.last))?,
            _ if mask.is_empty() => return Ok(written),
            // A column with gaps is often saved as 24.0.
            Ok(length) => parse(format!("{}/{length}", written.first()))?,
            Err(_) => parse(format!("{}/{mask}", written.first()))?,
        };
        if written.first() != written.last() && sized != written {
            return Err(format!("{} has another size beside it: {sized}", address.trim()));
        }
        Ok(sized)
    }
}
