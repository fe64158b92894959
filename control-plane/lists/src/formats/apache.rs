//! Apache's `Require not ip` and `Deny from`.

use sidegate_shared::target::{Target, TargetError};

use crate::{
    reading::{NotAList, Reading},
    text::{Lines, code, looks_like_address},
};

pub fn fits(line: &str) -> bool {
    let line = line.get(..12).unwrap_or(line).to_ascii_lowercase();
    ["deny from ", "allow from ", "require ", "order ", "<require"]
        .iter()
        .any(|start| line.starts_with(start))
}

pub fn read(lines: Lines<'_>, reading: &mut Reading) -> Result<(), NotAList> {
    // Inside <RequireNone>, whoever meets a requirement is refused.
    let mut negated = false;
    reading.take_lines(lines, |reading, number, line| {
        let line = code(line).to_ascii_lowercase();
        let words: Vec<_> = line.split_whitespace().collect();
        let (targets, bans) = match words[..] {
            ["<requirenone>" | "</requirenone>"] => return negated = !negated,
            ["deny" | "allow", "from", "all"] | ["require", "all", _] => return,
            ["deny", "from", _, ..] => (&words[2..], true),
            ["allow", "from", _, ..] => (&words[2..], false),
            ["require", "not", "ip", _, ..] => (&words[3..], !negated),
            ["require", "ip", _, ..] => (&words[2..], negated),
            ["deny", ..] | ["require", "not", ..] => {
                return reading
                    .unreadable
                    .note(number, "only addresses and networks can be banned");
            }
            ["<virtualhost" | "listen", ..] => return,
            _ if words.iter().any(|word| looks_like_address(word)) => {
                return reading.unreadable.note(
                    number,
                    "it has an address, but is no `Require`, `Deny` or `Allow` line of Apache",
                );
            }
            _ => return,
        };
        if bans {
            targets.iter().for_each(|target| reading.ban_plainly(number, partial(target)));
        } else {
            reading.allow(number, targets.iter().flat_map(|target| partial(target)));
        }
    })
}

/// Servers take the first octets alone for a network: `198.51.100` and `198.51.100.` are a /24.
pub fn partial(text: &str) -> Result<Target, TargetError> {
    text.parse().or_else(|error| {
        let stem = text.trim_suffix('.');
        match stem.split('.').count() {
            octets @ ..4 => {
                format!("{stem}{}/{}", ".0".repeat(4 - octets), octets * 8).parse().or(Err(error))
            }
            _ => Err(error),
        }
    })
}
