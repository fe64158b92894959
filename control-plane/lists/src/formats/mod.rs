//! The formats, and the one step that tells which a list has.

mod apache;
mod crowdsec;
pub mod csv;
mod first_match;
mod hosts_deny;
mod ipfilter;
mod ipset;
mod json;
mod nginx;
mod plain;
mod postfix;
mod rir;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use crate::{
    reading::{NotAList, Options, Reading},
    text::{Lines, MAX_TITLE_LINES, content, is_title},
};

/// How many lines the format is worked out from.
const SAMPLE: usize = 200;

#[derive(
    Clone, Copy, Debug, PartialEq, Display, EnumString, VariantNames, Serialize, Deserialize,
)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    Plain,
    Csv,
    Json,
    Crowdsec,
    Nginx,
    Apache,
    Ipset,
    HostsDeny,
    Postfix,
    Ipfilter,
    Rir,
}

type Fits = fn(&str) -> bool;

/// The formats that show in single lines. A line counts for the last that it fits, and so does a tie.
const BY_LINE: [(Format, Fits); 8] = [
    (Format::Plain, plain::fits),
    (Format::HostsDeny, hosts_deny::fits),
    (Format::Nginx, nginx::fits),
    (Format::Apache, apache::fits),
    (Format::Ipset, ipset::fits),
    (Format::Postfix, postfix::fits),
    (Format::Ipfilter, ipfilter::fits),
    (Format::Rir, rir::fits),
];

impl Format {
    pub const NAMES: &[&str] = Self::VARIANTS;

    pub(crate) fn detect(text: &str, options: &Options) -> Self {
        if crowdsec::fits(text) && options.column.is_none() {
            return Self::Crowdsec;
        } else if json::fits(text) {
            return Self::Json;
        } else if options.column.is_some() {
            return Self::Csv;
        }
        let mut votes = BY_LINE.map(|(format, _)| (0, format));
        for (_, line) in content(text).take(SAMPLE) {
            if let Some(index) = BY_LINE.iter().rposition(|(_, fits)| fits(line)) {
                votes[index].0 += 1;
            }
        }
        match votes.into_iter().max_by_key(|&(votes, _)| votes) {
            Some((1.., format)) if format != Self::Plain && !csv::has_header(text) => format,
            _ if csv::fits(text) => Self::Csv,
            _ => Self::Plain,
        }
    }

    pub(crate) fn read(
        self,
        text: &str,
        options: &Options,
        reading: &mut Reading,
    ) -> Result<(), NotAList> {
        if options.column.is_some() && !matches!(self, Self::Csv | Self::Json) {
            return Err(format!("--column is for csv and json, and not for {self}").into());
        }
        match self {
            Self::Plain => plain::read(text, options, reading),
            Self::Csv => csv::read(text, options, reading),
            Self::Json => json::read(text, options, reading),
            Self::Crowdsec => crowdsec::read(text, options, reading),
            Self::Nginx => nginx::read(after_titles(text, reading), options, reading),
            Self::Apache => apache::read(content(text), reading),
            Self::Ipset => ipset::read(after_titles(text, reading), reading),
            Self::HostsDeny => hosts_deny::read(after_titles(text, reading), reading),
            Self::Postfix => postfix::read(after_titles(text, reading), reading),
            Self::Ipfilter => ipfilter::read(after_titles(text, reading), reading),
            Self::Rir => rir::read(after_titles(text, reading), reading),
        }
    }
}

/// Skips the words that people put above a list, and that none of the formats could mean anything by.
fn after_titles<'a>(text: &'a str, reading: &mut Reading) -> Lines<'a> {
    let is_prose = |&(_, line): &(usize, &str)| {
        let is_statement =
            line.ends_with([';', '{']) || line.contains('|') || line.starts_with("ALL");
        is_title(line) && !is_statement && !BY_LINE.iter().any(|(_, fits)| fits(line))
    };
    let titles: Vec<_> = content(text).take(MAX_TITLE_LINES).take_while(is_prose).collect();
    plain::skip_titles(&titles, reading);
    Box::new(content(text).skip(titles.len()))
}
