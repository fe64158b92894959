//! Lists with one statement a line: plain addresses, and the configs of nginx, Apache, ipset and TCP wrappers.

use super::{Label, NotAList, Reading, is_comment, numbered, says_allow};
use crate::target::{Target, TargetError};

const MAX_TITLE_LINES: usize = 10;

enum Statement<'a> {
    /// Servers take the first octets alone for a network.
    Deny(Vec<&'a str>, &'a str),
    Allow,
    /// Part of the form, with no address of its own.
    Structure,
    Unsupported(&'static str),
}

pub(super) fn read(text: &str, reading: &mut Reading) -> Result<(), NotAList> {
    let mut titles = Vec::new();
    for (number, line) in numbered(text) {
        if let Ok(target) = line.parse::<std::net::IpAddr>() {
            reading.ban(number, Ok::<_, TargetError>(target.into()), Ok(Label::default()))?;
        } else if is_comment(line) || line.starts_with(';') {
        } else if let Some(statements) = directives(line) {
            for statement in statements {
                match statement {
                    Statement::Deny(targets, reason) => {
                        targets.into_iter().try_for_each(|target| {
                            reading.ban(number, partial(target), Label::new(reason, ""))
                        })?
                    }
                    Statement::Allow => reading.allow_line(number),
                    Statement::Structure => {}
                    Statement::Unsupported(why) => reading.unreadable.note(number, why),
                }
            }
        } else if reading.entries == 0 && titles.len() < MAX_TITLE_LINES && is_title(line) {
            titles.push(number);
        } else {
            plain(number, line, reading)?;
        }
    }
    if reading.entries + reading.skipped.count == 0 && !titles.is_empty() {
        return Err(NotAList("this is not a list: it has no address".to_owned()));
    }
    titles.into_iter().for_each(|number| reading.skipped.note(number, "it is taken for a title"));
    Ok(())
}

/// Words before the first entry, none of which could be a mistyped address.
pub(super) fn is_title(line: &str) -> bool {
    let like_address = |word: &str| {
        word.matches('.').count() >= 3 || word.contains("::") || word.matches(':').count() >= 3
    };
    let first = line.split([' ', '\t', ',', ';']).next().unwrap_or_default();
    let numeric = first.contains('.') && first.starts_with(|c: char| c.is_ascii_digit());
    !numeric
        && !line
            .split([' ', '\t', ',', ';'])
            .any(|word| like_address(word) && word.contains(|c: char| c.is_ascii_digit()))
}

/// A target, and then perhaps a comment or more columns.
fn plain(number: usize, line: &str, reading: &mut Reading) -> Result<(), NotAList> {
    let line = line.split('#').next().unwrap_or_default();
    let mut cells =
        line.split([',', ';', '\t', '|']).map(str::trim).filter(|cell| !cell.is_empty());
    let first = cells.next().unwrap_or_default();
    let (target, next) = match (first.parse::<Target>(), first.split_once(char::is_whitespace)) {
        (Err(_), Some((word, rest)))
            if word.parse::<Target>().is_ok()
                && !rest.trim_start().starts_with(['-', '–', '/'])
                || first.contains(" //") =>
        {
            (word.parse(), rest.split_whitespace().next())
        }
        (whole, _) => (whole, cells.next()),
    };
    match next.filter(|_| target.is_ok()) {
        Some(next) if next.parse::<Target>().is_ok() => reading.unreadable.note(number, "it has two addresses: write one a line or a range with a dash, or choose with --column"),
        // In nginx's geo blocks, 0 is what the default is.
        Some(next) if says_allow(next) || (next == "0" && line.trim_end().ends_with(';')) => reading.allow_line(number),
        _ => reading.ban(number, target, Ok(Label::default()))?,
    }
    Ok(())
}

/// `198.51.100` and `198.51.100.` are a /24.
fn partial(text: &str) -> Result<Target, TargetError> {
    text.parse().or_else(|error| {
        let stem = text.trim_end_matches('.');
        let octets = stem.split('.').count();
        if octets < 4 {
            format!("{stem}{}/{}", ".0".repeat(4 - octets), octets * 8).parse().or(Err(error))
        } else {
            Err(error)
        }
    })
}

pub(super) fn is_directive(line: &str) -> bool {
    directives(line).is_some()
}

fn directives(line: &str) -> Option<Vec<Statement<'_>>> {
    if line.starts_with(|c: char| c.is_ascii_digit()) {
        return None;
    }
    if line.starts_with("add ") || line.starts_with("-A ") {
        return Some(vec![ipset(line)?]);
    }
    let code = line.split('#').next().unwrap_or_default().trim();
    if code.starts_with('<') && code.ends_with('>') {
        return Some(Vec::new());
    }
    let statements = code
        .split_inclusive([';', '{', '}'])
        .map(str::trim)
        .filter(|statement| !statement.is_empty());
    statements.map(server_statement).collect::<Option<_>>().or_else(|| Some(vec![wrappers(code)?]))
}

fn server_statement(statement: &str) -> Option<Statement<'_>> {
    let words: Vec<_> = statement.trim_end_matches([';', '}']).split_whitespace().collect();
    let lower: Vec<_> = words.iter().take(3).map(|word| word.to_lowercase()).collect();
    Some(match lower.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        _ if statement.ends_with('{') => Statement::Structure,
        [] | ["ranges"] | ["default", _] | ["order" | "satisfy" | "create" | "flush", _, ..] => {
            Statement::Structure
        }
        ["deny" | "allow", "all"] | ["deny" | "allow", "from", "all"] | ["require", "all", _] => {
            Statement::Structure
        }
        ["allow", _, ..] | ["require", "ip", _] => Statement::Allow,
        ["deny", "from", _] => Statement::Deny(words[2..].to_vec(), ""),
        ["require", "not", "ip"] => Statement::Deny(words[3..].to_vec(), ""),
        // nginx has no short form, so a missing octet there is a slip.
        ["deny", target] if target.parse::<Target>().is_err() => {
            Statement::Unsupported("deny takes one address or network")
        }
        ["deny", _] => Statement::Deny(vec![words[1]], ""),
        _ => return None,
    })
}

fn ipset(line: &str) -> Option<Statement<'_>> {
    let (before, comment) = line.split_once(" comment ").unwrap_or((line, ""));
    let [_, set, target, ref options @ ..] = before.split_whitespace().collect::<Vec<_>>()[..]
    else {
        return None;
    };
    if options.contains(&"nomatch")
        || ["allow", "white", "trust"].iter().any(|word| set.to_lowercase().contains(word))
    {
        return Some(Statement::Allow);
    }
    if target.parse::<Target>().is_err() {
        return Some(Statement::Unsupported("only sets of addresses and networks can be read"));
    }
    Some(Statement::Deny(vec![target], comment.split('"').nth(1).unwrap_or_default()))
}

/// `daemons: clients`, and perhaps `: options`.
fn wrappers(line: &str) -> Option<Statement<'_>> {
    let (daemons, rest) = line.split_once(':')?;
    let is_name = daemons.starts_with(|c: char| c.is_ascii_alphabetic())
        && !daemons.chars().all(|c| c.is_ascii_hexdigit());
    let is_list = daemons.split(',').all(|daemon| {
        daemon.trim().chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    });
    let mut in_brackets = false;
    let end = rest.find(|c| {
        in_brackets = (in_brackets || c == '[') && c != ']';
        c == ':' && !in_brackets
    });
    let (clients, options) = rest.split_at(end.unwrap_or(rest.len()));
    let clients: Vec<_> =
        clients.split([',', ' ', '\t']).filter(|client| !client.is_empty()).collect();
    let has_address = clients
        .iter()
        .any(|client| *client == "ALL" || (client.contains(['.', '[']) && partial(client).is_ok()));
    (is_name && is_list && has_address).then(|| match () {
        () if options.split(':').any(says_allow) => Statement::Allow,
        () if clients.iter().any(|client| client.eq_ignore_ascii_case("except")) => {
            Statement::Unsupported("EXCEPT cannot be read: list the bans alone")
        }
        () if clients == ["ALL"] => Statement::Structure,
        () => Statement::Deny(clients, ""),
    })
}
