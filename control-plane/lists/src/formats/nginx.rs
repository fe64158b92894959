//! nginx's `deny` and `allow`, and the lines of its `geo` and `map` blocks.

use sidegate_shared::target::Target;

use super::first_match::FirstMatch;
use crate::{
    reading::{NotAList, Options, Reading},
    text::{Lines, code, looks_like_address},
    words::{Meaning, meaning, names_allowlist, truth},
};

/// Without its semicolon, a line could be a plain one or one of Apache's.
pub fn fits(line: &str) -> bool {
    let line = code(line);
    match line.trim_suffix(';').split_whitespace().collect::<Vec<_>>()[..] {
        ["geo" | "map" | "location" | "server", ..] if line.ends_with('{') => true,
        ["deny" | "allow" | "default", _, ..] => line.ends_with(';'),
        [target, value] => {
            line.ends_with(';') && !value.contains([',', ';']) && target.parse::<Target>().is_ok()
        }
        _ => false,
    }
}

struct Reader {
    earlier: FirstMatch,
    /// The block's variable is named like an allowlist.
    in_allowlist: bool,
    ignores_values: bool,
}

pub fn read(lines: Lines<'_>, options: &Options, reading: &mut Reading) -> Result<(), NotAList> {
    let mut reader = Reader {
        earlier: FirstMatch::default(),
        in_allowlist: false,
        ignores_values: options.ignore.iter().any(|name| name == "value"),
    };
    reading.take_lines(lines, |reading, number, line| {
        for statement in code(line).split_inclusive([';', '{', '}']) {
            reader.read(number, statement.trim(), reading);
        }
    })
}

impl Reader {
    fn read(&mut self, line: usize, statement: &str, reading: &mut Reading) {
        let words: Vec<_> = statement.trim_end_matches([';', '}']).split_whitespace().collect();
        match words[..] {
            ["geo" | "map", .., variable, "{"] => self.in_allowlist = names_allowlist(variable),
            ["geo" | "map", .., variable] if variable.ends_with('{') => {
                self.in_allowlist = names_allowlist(variable)
            }
            // Each block has rules of its own.
            _ if statement.ends_with('{') => self.earlier = FirstMatch::default(),
            [] | ["deny" | "allow", "all"] => {}
            ["allow", target] => self.earlier.allow(line, target.parse().ok(), reading),
            ["deny", target] => self.earlier.ban(line, target.parse(), reading),
            ["deny" | "allow", ..] => {
                reading.unreadable.note(line, "nginx takes one address or network here")
            }
            ["include", file] => {
                reading.skipped.note(line, format_args!("import {file} by itself"))
            }
            [target, value] if looks_like_address(target) => {
                self.read_value(line, target, value, reading)
            }
            [target] if looks_like_address(target) => {
                reading.ban_plainly(line, target.parse::<Target>())
            }
            [
                "listen" | "server" | "resolver" | "set_real_ip_from" | "proxy" | "proxy_pass"
                | "fastcgi_pass" | "server_name",
                ..,
            ] => {}
            _ if statement.ends_with(';') && !words.iter().any(|word| looks_like_address(word)) => {
            }
            _ => reading.unreadable.note(line, "this is no `deny`, `allow` or `geo` line of nginx"),
        }
    }

    fn read_value(&self, line: usize, target: &str, value: &str, reading: &mut Reading) {
        let target = target.parse::<Target>();
        let is_on = match value.trim_matches(['"', '\'']) {
            "" => Some(false),
            value => truth(value).or(meaning(value).map(|meaning| meaning == Meaning::Ban)),
        };
        match is_on.or(self.ignores_values.then_some(true)) {
            // In an allowlist, a value that means no takes an address out again.
            Some(false) if self.in_allowlist => reading.skipped.note(line, "it is not a ban"),
            _ if self.in_allowlist => reading.allow(line, target),
            Some(false) => reading.allow(line, target),
            Some(true) => reading.ban_plainly(line, target),
            None => reading.unreadable.note(line, format_args!(
                "the value {value} could say that this is no ban: write 1 or 0, or give --ignore value to ban it"
            )),
        }
    }
}
