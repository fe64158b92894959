//! The `hosts.deny` of TCP wrappers: `daemons: clients`, and perhaps `: options`.

use sidegate_shared::target::Target;

use super::apache::partial;
use crate::{
    reading::{NotAList, Reading},
    text::{Lines, code},
    words::{Meaning, meaning},
};

struct Rule<'a> {
    clients: Vec<&'a str>,
    options: &'a str,
}

pub fn fits(line: &str) -> bool {
    parse(line).is_some_and(|rule| rule.clients.iter().any(|client| is_address(client)))
}

/// A short form needs its trailing dot here, or "version: 1.2" would be a ban.
fn is_address(client: &str) -> bool {
    client.parse::<Target>().is_ok() || (client.ends_with('.') && partial(client).is_ok())
}

fn parse(line: &str) -> Option<Rule<'_>> {
    let (daemons, rest) = code(line).split_once(':')?;
    // Daemons have lower-case names, so "Contact: 192.0.2.1" is prose.
    let is_daemon = |name: &str| {
        let is_name = name.starts_with(|c: char| c.is_ascii_lowercase())
            && name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '.' | '_' | '-'))
            && !name.chars().all(|c| c.is_ascii_hexdigit());
        name == "ALL" || (is_name && meaning(name).is_none())
    };
    daemons.split(',').map(str::trim).all(is_daemon).then_some(())?;
    let mut in_brackets = false;
    let end = rest.find(|c| {
        in_brackets = (in_brackets || c == '[') && c != ']';
        c == ':' && !in_brackets
    });
    let (clients, options) = rest.split_at(end.unwrap_or(rest.len()));
    let clients = clients.split([',', ' ', '\t']).filter(|client| !client.is_empty()).collect();
    Some(Rule { clients, options })
}

pub fn read(lines: Lines<'_>, reading: &mut Reading) -> Result<(), NotAList> {
    reading.take_lines(lines, |reading, number, line| {
        let Some(Rule { clients, options }) = parse(line) else {
            return reading.unreadable.note(number, "this is no line of hosts.deny");
        };
        if options.split(':').any(|option| meaning(option) == Some(Meaning::Allow)) {
            reading.allow(number, clients.into_iter().flat_map(partial));
        } else if clients.iter().any(|client| client.eq_ignore_ascii_case("except")) {
            reading.unreadable.note(number, "EXCEPT cannot be read: list the bans alone");
        } else if clients.iter().all(|client| is_address(client)) {
            clients.into_iter().for_each(|client| reading.ban_plainly(number, partial(client)));
        } else if clients != ["ALL"] {
            reading.unreadable.note(number, "only addresses and networks can be banned");
        }
    })
}
