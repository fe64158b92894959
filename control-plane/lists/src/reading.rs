//! What a reader is told, and what it finds: bans, lines that are none, and lines that it cannot read.

use std::{cmp::Reverse, collections::BTreeMap, fmt::Display};

use itertools::Itertools;
use sidegate_shared::{table::TargetSet, target::Target};

use crate::label::Label;

/// The most that one file, feed, watched set or list may hold.
pub const MAX_ENTRIES: usize = 20_000_000;
/// Past this, remarks are only counted.
const MAX_REMARKS: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    /// A byte order mark outranks it.
    pub encoding: Option<String>,
    /// A name or a number from 1. Two around a dash are the ends of a range, and two around a slash
    /// are an address and its prefix length.
    pub column: Option<String>,
    /// Columns or keys that say nothing about the bans.
    pub ignore: Vec<String>,
}

/// Why a whole file is refused.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotAList(String);

impl<T: AsRef<str>> From<T> for NotAList {
    fn from(cause: T) -> Self {
        Self(cause.as_ref().to_owned())
    }
}

#[derive(Debug, Default, serde::Serialize)]
pub struct Remarks {
    pub count: usize,
    /// The first thousand, each with its line's number.
    pub lines: Vec<(usize, String)>,
}

impl Remarks {
    pub(crate) fn note(&mut self, line: usize, text: impl Display) {
        self.count += 1;
        if self.lines.len() < MAX_REMARKS {
            self.lines.push((line, text.to_string()));
        }
    }
}

#[derive(Debug, Default)]
pub struct Reading {
    pub groups: BTreeMap<Label, TargetSet>,
    pub entries: usize,
    pub unreadable: Remarks,
    /// Lines that are understood and ban nothing.
    pub skipped: Remarks,
    /// How many of the unreadable lines make an exception from a ban, so that leaving them out would refuse their addresses.
    pub exceptions: usize,
    /// What lines allow, each with its line's number.
    allowed: Vec<(Target, usize)>,
}

impl Reading {
    pub(crate) fn ban(
        &mut self,
        line: usize,
        target: Result<Target, impl Display>,
        label: Result<Label, String>,
    ) {
        match (target, label) {
            (Ok(target), Ok(label)) => {
                self.groups.entry(label).or_default().insert(target);
                self.entries += 1;
            }
            (Err(cause), _) => self.unreadable.note(line, cause),
            (_, Err(cause)) => self.unreadable.note(line, cause),
        }
    }

    /// With no reason and no expiry.
    pub(crate) fn ban_plainly(&mut self, line: usize, target: Result<Target, impl Display>) {
        self.ban(line, target, Ok(Label::default()));
    }

    pub(crate) fn allow(&mut self, line: usize, targets: impl IntoIterator<Item = Target>) {
        self.skipped
            .note(line, "it allows an address, so it is not a ban; see `sidegate allow add`");
        self.allowed.extend(targets.into_iter().map(|target| (target, line)));
    }

    pub(crate) fn check_size(&self) -> Result<(), NotAList> {
        if self.entries + self.unreadable.count + self.allowed.len() > MAX_ENTRIES {
            return Err(
                format!("it has more than {MAX_ENTRIES} entries, which is the limit").into()
            );
        }
        Ok(())
    }

    /// Hands each line to a reader, until the list is too large.
    pub(crate) fn take_lines<'a>(
        &mut self,
        mut lines: impl Iterator<Item = (usize, &'a str)>,
        mut read: impl FnMut(&mut Self, usize, &'a str),
    ) -> Result<(), NotAList> {
        lines.try_for_each(|(number, line)| {
            read(self, number, line);
            self.check_size()
        })
    }

    /// A line that allows a banned address cannot be skipped, or that address would be refused.
    pub(crate) fn find_exceptions(&mut self) {
        let mut allowed = std::mem::take(&mut self.allowed);
        if allowed.is_empty() {
            return;
        }
        allowed.sort_unstable();
        let mut bans = TargetSet::default();
        self.groups.values().flat_map(TargetSet::iter).for_each(|ban| bans.insert(ban));
        let mut bans = bans.sorted().peekable();
        // Of the bans that start at or before a target, the one that ends last.
        let mut widest = None::<Target>;
        let mut found = Vec::new();
        for &(target, line) in &allowed {
            let starting = bans.peeking_take_while(|ban| ban.first() <= target.first());
            widest = starting.chain(widest).max_by_key(|ban| (ban.last(), Reverse(ban.first())));
            let covers = |ban: &Target| ban.last() >= target.last();
            found.extend(widest.filter(covers).map(|ban| (line, target, ban)));
        }
        self.exceptions += found.len();
        for (line, target, ban) in found.into_iter().sorted_unstable() {
            self.unreadable.note(line, format_args!(
                "it excepts {target} from the ban of {ban}, which a list cannot do: run `sidegate allow add {target}`, and leave this line out"
            ));
        }
    }
}
