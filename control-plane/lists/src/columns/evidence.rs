//! Tells a score or a comment from text that could change the size or the meaning of an entry.
//!
//! It only ever leads to a question. What it finds doubtful is never taken for one thing or the other.

use std::{net::IpAddr, ops::Range};

use sidegate_shared::{
    target::Target,
    time::{now_ms, parse_duration, rfc3339},
};

use crate::{
    label::midnight,
    roles::Hint,
    text::simplified,
    words::{Meaning, meaning, names_threat, truth},
};

const TEN_YEARS: f64 = 3650.0 * 86400.0;

pub enum Doubt {
    Size(String),
    SecondAddress(String),
    Expiry(String),
    Meaning(String),
}

impl Doubt {
    /// Names the flags that settle it.
    pub fn ask(&self, column: &str, address: &str) -> String {
        match self {
            Self::Size(cell) => format!(
                "{cell:?} could be the size of a network: give --column {address}/{column} if it is a prefix length, or --ignore {column} if it is a score"
            ),
            Self::SecondAddress(cell) => format!(
                "it has two addresses, and {cell:?} could end a range: write one a line or a range with a dash, choose with --column, or give --ignore {column}"
            ),
            Self::Expiry(cell) => format!(
                "{cell:?} could be when the ban ends: call its column \"expires\" in a header, or give --ignore {column}"
            ),
            Self::Meaning(cell) => format!(
                "{cell:?} could say that this is no ban: write \"deny\" or \"allow\" there, or give --ignore {column} to ban every row"
            ),
        }
    }
}

/// A line, and the cell in it.
type Example = Option<(usize, String)>;

fn keep_first(example: &mut Example, line: usize, cell: &str) {
    example.get_or_insert_with(|| (line, cell.to_owned()));
}

/// What the cells of one column have been.
#[derive(Default)]
pub struct Evidence {
    hint: Hint,
    /// Unix times, in seconds, that could be the end of a ban.
    future: Range<f64>,
    /// The latest date anywhere on Earth, so that no time zone makes a time of sighting look like the future.
    today: String,
    is_nameless: bool,
    /// Its name, if any, is in a script that we have few words of.
    is_foreign: bool,
    all_numbers: usize,
    /// Those beside a single address.
    numbers: usize,
    /// Numbers that fit their address as a prefix length, and as that or a count.
    fitting_lengths: usize,
    fitting_sizes: usize,
    network: Example,
    future_numbers: usize,
    future_number: Example,
    addresses: usize,
    higher_addresses: usize,
    higher: Example,
    known_words: usize,
    has_exemptions: bool,
    unknown_words: usize,
    /// The first three different ones.
    unknown: Vec<(usize, String)>,
}

impl Evidence {
    pub fn new(name: &str) -> Self {
        let now = (now_ms() / 1000) as f64;
        Self {
            hint: Hint::of(name),
            today: rfc3339(now_ms() + 14 * 3_600_000).chars().take(10).collect(),
            future: now..now + TEN_YEARS,
            is_nameless: name.is_empty(),
            is_foreign: !name.is_ascii(),
            ..Self::default()
        }
    }

    /// What a cell means for its own row. `is_verdict` says that the column's name promises a known word.
    pub fn weigh(
        &mut self,
        line: usize,
        target: Target,
        cell: &str,
        is_verdict: bool,
    ) -> Result<Meaning, Doubt> {
        match self.hint {
            Hint::Expiry => return Err(Doubt::Expiry(cell.to_owned())),
            Hint::Exemption if truth(cell) != Some(false) => {
                return Err(Doubt::Meaning(cell.to_owned()));
            }
            _ => {}
        }
        if let Some(number) = number_in(cell) {
            if is_verdict && truth(cell).is_some() {
                return Err(Doubt::Meaning(cell.to_owned()));
            }
            self.weigh_number(line, target, cell, number);
        } else if let Some(meaning) = meaning(cell) {
            self.known_words += 1;
            self.has_exemptions |= meaning != Meaning::Ban;
            return Ok(meaning);
        } else if is_verdict {
            return Err(Doubt::Meaning(cell.to_owned()));
        } else if date_in(cell).is_some_and(|date| *date > *self.today && midnight(date).is_some())
            || (!self.is_nameless && is_duration(cell))
        {
            return Err(Doubt::Expiry(cell.to_owned()));
        } else if self.is_nameless {
            weigh_prose(cell)?;
            self.weigh_word(line, cell);
        } else if let Some(other) = address_in(cell) {
            self.addresses += 1;
            self.higher_addresses += usize::from(other.last() >= target.last());
            if other.last() > target.last() {
                keep_first(&mut self.higher, line, cell);
            }
        } else {
            self.weigh_word(line, cell);
        }
        Ok(Meaning::Ban)
    }

    fn weigh_number(&mut self, line: usize, target: Target, cell: &str, number: f64) {
        self.all_numbers += 1;
        if self.future.contains(&number) || self.future.contains(&(number / 1000.0)) {
            self.future_numbers += 1;
            keep_first(&mut self.future_number, line, cell);
        }
        let (bits, zeros) = match target {
            Target::V4(first, last) if first == last => (32, first.trailing_zeros()),
            Target::V6(first, last) if first == last => (128, first.trailing_zeros()),
            _ => return,
        };
        let number = if number.fract() == 0.0 { number as u32 } else { 0 };
        let is_length = (8..=bits).contains(&number) && zeros >= bits - number;
        let is_count = number.is_power_of_two() && zeros >= number.ilog2();
        let is_block = number >= 256 && number.is_multiple_of(256) && zeros >= 8;
        self.numbers += 1;
        self.fitting_lengths += usize::from(is_length || is_block);
        self.fitting_sizes += usize::from(is_length || is_block || is_count);
        if (is_length && number < bits) || is_block || (is_count && number >= 8) {
            keep_first(&mut self.network, line, cell);
        }
    }

    fn weigh_word(&mut self, line: usize, cell: &str) {
        // Dates and the like are no verdicts.
        if cell.starts_with(char::is_alphabetic) {
            self.unknown_words += 1;
            if self.unknown.len() < 3 && self.unknown.iter().all(|(_, word)| word != cell) {
                self.unknown.push((line, cell.to_owned()));
            }
        }
    }

    /// What is doubtful about the column as a whole, and a line that shows it. `has_sizes` says that other columns give those.
    pub fn doubt(&self, has_sizes: bool) -> Option<(usize, Doubt)> {
        if let Some((line, cell)) = self.future_number.clone()
            && self.future_numbers == self.all_numbers
        {
            return Some((line, Doubt::Expiry(cell)));
        }
        if let Some((line, cell)) = self.network.clone()
            && !has_sizes
            && (self.fitting_lengths * 2 >= self.numbers || self.fitting_sizes == self.numbers)
        {
            return Some((line, Doubt::Size(cell)));
        }
        if let Some((line, cell)) = self.higher.clone()
            && self.higher_addresses == self.addresses
        {
            return Some((line, Doubt::SecondAddress(cell)));
        }
        let (line, word) = match &self.unknown[..] {
            [first, ..] if self.has_exemptions || self.known_words >= self.unknown_words => first,
            // A column that sorts the rows into two kinds may be a verdict in words that we do not know.
            [first, second] => {
                let is_yes_or_no = truth(&first.1).zip(truth(&second.1)).is_some();
                let is_comment = |text: &str| names_threat(text) || text.split(' ').count() > 2;
                let sorts = (self.is_nameless || self.is_foreign)
                    && self.unknown_words > 2
                    && !(is_comment(&first.1) && is_comment(&second.1));
                (is_yes_or_no || sorts).then_some(second)?
            }
            _ => return None,
        };
        Some((*line, Doubt::Meaning(word.clone())))
    }
}

fn number_in(text: &str) -> Option<f64> {
    let may_be_one = !text.starts_with(char::is_alphabetic) && date_in(text).is_none();
    may_be_one.then(|| text.parse::<u32>().map(f64::from).or_else(|_| text.parse()).ok())?
}

fn address_in(text: &str) -> Option<Target> {
    let may_be_one = text.len() >= 3 && date_in(text).is_none() && text.contains(['.', ':']);
    may_be_one.then(|| text.parse::<IpAddr>().map(Target::from).or_else(|_| text.parse()).ok())?
}

/// What may be a date such as 2027-01-31, at the start of a text.
fn date_in(text: &str) -> Option<&str> {
    text.get(..10).filter(|start| matches!(start.as_bytes(), [_, _, _, _, b'-', _, _, b'-', _, _]))
}

fn is_duration(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
        && text.ends_with(char::is_alphabetic)
        && date_in(text).is_none()
        && parse_duration(text).is_ok()
}

/// Looks at the ends of unmarked text, which is where a second column would be.
fn weigh_prose(cell: &str) -> Result<(), Doubt> {
    let mut words = cell.split_whitespace();
    for word in [words.next(), words.next(), words.next_back()].into_iter().flatten() {
        let is_length = |length: &str| length.parse::<u8>().is_ok();
        if address_in(word).is_some() {
            return Err(Doubt::SecondAddress(word.to_owned()));
        } else if word.strip_prefix('/').is_some_and(is_length) {
            return Err(Doubt::Size(word.to_owned()));
        } else if word.starts_with(|c: char| c.is_ascii_digit()) {
            if is_duration(word) {
                return Err(Doubt::Expiry(word.to_owned()));
            }
        } else if meaning(word) > Some(Meaning::Ban) || is_negation(word) {
            return Err(Doubt::Meaning(cell.to_owned()));
        }
    }
    Ok(())
}

fn is_negation(word: &str) -> bool {
    word.len() <= 6 && matches!(simplified(word).as_str(), "not" | "dont" | "false" | "off")
}
