//! Postfix's `cidr:` and `access` tables: a pattern, an action, and perhaps its text.

use super::{apache::partial, first_match::FirstMatch};
use crate::{
    reading::{NotAList, Reading},
    text::{Lines, looks_like_address},
    words::Meaning,
};

fn action(words: &[&str]) -> Option<Meaning> {
    match (words.first()?.to_ascii_uppercase().as_str(), words.len()) {
        ("REJECT" | "DEFER" | "DISCARD" | "DEFER_IF_PERMIT", _) => Some(Meaning::Ban),
        // DUNNO ends the search, so a later line does not refuse the address.
        ("OK" | "PERMIT" | "DUNNO", _) => Some(Meaning::Allow),
        ("HOLD" | "WARN" | "INFO" | "FILTER" | "PREPEND" | "REDIRECT" | "BCC", _) => {
            Some(Meaning::Inactive)
        }
        // A code with no text after it accepts.
        (code, 2..) if matches!(code.parse(), Ok(400..600u16)) => Some(Meaning::Ban),
        _ => None,
    }
}

pub fn fits(line: &str) -> bool {
    let words: Vec<_> = line.split_whitespace().take(3).collect();
    // Other numbers are more often a count, or the status of a web page.
    let is_unusual_code = |word: &str| {
        word.parse::<u16>()
            .is_ok_and(|code| !matches!(code, 421 | 450..=454 | 521 | 550..=554 | 571))
    };
    matches!(words[..], [pattern, verb, ..] if looks_like_address(pattern) && action(&words[1..]).is_some() && !is_unusual_code(verb))
}

pub fn read(lines: Lines<'_>, reading: &mut Reading) -> Result<(), NotAList> {
    let mut earlier = FirstMatch::default();
    reading.take_lines(lines, |reading, number, line| {
        let words: Vec<_> = line.split_whitespace().take(3).collect();
        let Some((pattern, rest)) = words.split_first() else { return };
        match action(rest) {
            Some(Meaning::Ban) => earlier.ban(number, partial(pattern), reading),
            Some(Meaning::Allow) => earlier.allow(number, partial(pattern).ok(), reading),
            Some(Meaning::Inactive) => reading.skipped.note(number, "its action refuses nobody"),
            None => reading.unreadable.note(
                number,
                "its action is none that Postfix has, such as REJECT or OK; give --format plain if this is no Postfix table",
            ),
        }
    })
}
