//! Lists with one statement a line: plain addresses, and the configs of nginx, Apache, ipset and TCP wrappers.

use super::{Label, NotAList, Reading, is_comment, numbered, says_allow, simplified};
use crate::target::{Target, TargetError};

const MAX_TITLE_LINES: usize = 10;

enum Statement<'a> {
    /// Servers take the first octets alone for a network.
    Deny(Vec<&'a str>, Result<Label, String>),
    Allow(Vec<&'a str>),
    /// Starts an nginx block whose lines give values to addresses, and says whether its name is that of an allowlist.
    Values {
        allows: bool,
    },
    /// Part of the form, with no address of its own.
    Structure,
    Unsupported(&'static str),
}

pub(super) fn read(text: &str, reading: &mut Reading) -> Result<(), NotAList> {
    let (mut titles, mut in_allowlist) = (Vec::new(), false);
    for (number, line) in numbered(text) {
        if let Ok(target) = line.parse::<std::net::IpAddr>() {
            reading.ban(number, Ok::<_, TargetError>(target.into()), Ok(Label::default()))?;
        } else if is_comment(line) || line.starts_with(';') {
        } else if let Some(statements) = directives(line) {
            for statement in statements {
                match statement {
                    Statement::Deny(targets, label) => {
                        targets.into_iter().try_for_each(|target| {
                            reading.ban(number, partial(target), label.clone())
                        })?
                    }
                    Statement::Allow(targets) => {
                        reading.allow_line(number, targets.into_iter().flat_map(partial))
                    }
                    Statement::Values { allows } => in_allowlist = allows,
                    Statement::Structure => {}
                    Statement::Unsupported(why) => reading.unreadable.note(number, why),
                }
            }
        } else if reading.entries == 0 && titles.len() < MAX_TITLE_LINES && is_title(line) {
            titles.push(number);
        } else {
            plain(number, line, in_allowlist, reading)?;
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
fn plain(
    number: usize,
    line: &str,
    in_allowlist: bool,
    reading: &mut Reading,
) -> Result<(), NotAList> {
    let line = line.split('#').next().and_then(|code| code.split(" //").next()).unwrap_or_default();
    let mut cells =
        line.split([',', ';', '\t', '|']).map(str::trim).filter(|cell| !cell.is_empty());
    let first = cells.next().unwrap_or_default();
    let (target, words) = match (first.parse::<Target>(), first.split_once(char::is_whitespace)) {
        (Err(_), Some((word, rest))) if !rest.trim_start().starts_with(['-', '–', '/']) => {
            (word.parse(), rest)
        }
        // The parser drops stray quotes, but here they may be a value.
        (whole, Some((_, rest))) if matches!(rest.trim_start(), "\"\"" | "''") => (whole, rest),
        (whole, _) => (whole, ""),
    };
    let rest: Vec<_> = words.split_whitespace().take(2).chain(cells).collect();
    // In nginx's geo blocks, these values mean no.
    let is_off = line.trim_end().ends_with(';')
        && matches!(rest[..], ["0" | "\"\"" | "''" | "no" | "off" | "false"]);
    let near = if words.is_empty() { 1 } else { 2 };
    if target.is_ok() && (in_allowlist || is_off || rest.iter().any(|cell| says_allow(cell))) {
        reading.allow_line(number, target);
    } else if target.is_ok() && rest.iter().take(near).any(|cell| cell.parse::<Target>().is_ok()) {
        reading.unreadable.note(number, "it has two addresses: write one a line or a range with a dash, or choose with --column");
    } else {
        reading.ban(number, target, Ok(Label::default()))?;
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
    // Comments do not get here, so a leading # is a spreadsheet's failed formula.
    if line.starts_with(|c: char| c.is_ascii_digit() || c == '#') {
        return None;
    }
    if line.starts_with("add ") || line.starts_with("-A ") {
        return Some(vec![ipset(line)?]);
    }
    let code = line.split('#').next().unwrap_or_default().trim();
    let section = code
        .strip_prefix('<')
        .filter(|_| code.ends_with('>'))
        .map(|tag| tag.trim_start_matches('/').to_lowercase());
    if section.is_some_and(|tag| {
        ["require", "if", "limit", "directory", "location", "files", "virtualhost"]
            .iter()
            .any(|known| tag.starts_with(known))
    }) {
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
        ["geo" | "map", ..] if statement.ends_with('{') => Statement::Values {
            allows: words
                .iter()
                .rfind(|word| word.starts_with('$'))
                .is_some_and(|name| names_allowlist(name)),
        },
        _ if statement.ends_with('{') => Statement::Structure,
        [] | ["ranges"] | ["default", _] | ["order" | "satisfy" | "create" | "flush", _, ..] => {
            Statement::Structure
        }
        ["deny" | "allow", "all"] | ["deny" | "allow", "from", "all"] | ["require", "all", _] => {
            Statement::Structure
        }
        ["allow", _, ..] | ["require", "ip", _] => Statement::Allow(words),
        ["deny", "from", _] => Statement::Deny(words[2..].to_vec(), Ok(Label::default())),
        ["require", "not", "ip"] => Statement::Deny(words[3..].to_vec(), Ok(Label::default())),
        // nginx has no short form, so a missing octet there is a slip.
        ["deny", target] if target.parse::<Target>().is_err() => {
            Statement::Unsupported("deny takes one address or network")
        }
        ["deny", _] => Statement::Deny(vec![words[1]], Ok(Label::default())),
        _ => return None,
    })
}

fn ipset(line: &str) -> Option<Statement<'_>> {
    let (before, comment) = line.split_once(" comment ").unwrap_or((line, ""));
    let [_, set, target, ref options @ ..] = before.split_whitespace().collect::<Vec<_>>()[..]
    else {
        return None;
    };
    if options.contains(&"nomatch") || names_allowlist(set) {
        return Some(Statement::Allow(vec![target]));
    }
    if target.parse::<Target>().is_err() {
        return Some(Statement::Unsupported("only sets of addresses and networks can be read"));
    }
    let left = options.array_windows().find_map(|&[option, seconds]| {
        (option == "timeout" && seconds != "0").then(|| format!("{seconds}s"))
    });
    let reason = comment.split('"').nth(1).unwrap_or_default();
    Some(Statement::Deny(vec![target], Label::new(reason, &left.unwrap_or_default())))
}

/// The name of a set or a variable, such as `$trusted` but not `$untrusted`.
fn names_allowlist(name: &str) -> bool {
    let name = simplified(name);
    ["allow", "white", "trust"]
        .iter()
        .filter_map(|word| name.split_once(word))
        .any(|(before, _)| !["dis", "not", "un"].iter().any(|negation| before.ends_with(negation)))
}

/// A short form needs its trailing dot here, or "Version: 1.2" would be a ban.
fn is_wrappers_address(client: &str) -> bool {
    client.parse::<Target>().is_ok() || (client.ends_with('.') && partial(client).is_ok())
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
    let has_address =
        clients.iter().any(|client| *client == "ALL" || (is_wrappers_address(client)));
    (is_name && is_list && has_address).then(|| match () {
        () if says_allow(daemons) || options.split(':').any(says_allow) => {
            Statement::Allow(clients)
        }
        () if clients.iter().any(|client| client.eq_ignore_ascii_case("except")) => {
            Statement::Unsupported("EXCEPT cannot be read: list the bans alone")
        }
        () if clients == ["ALL"] => Statement::Structure,
        () if !clients.iter().all(|client| is_wrappers_address(client)) => {
            Statement::Unsupported("only addresses and networks can be banned")
        }
        // Daemons have lower-case names, so "Contact: 192.0.2.1" is prose.
        () if daemons
            .split(',')
            .any(|daemon| daemon.trim() != "ALL" && daemon.contains(char::is_uppercase)) =>
        {
            Statement::Unsupported("it is neither a ban nor a comment")
        }
        () => Statement::Deny(clients, Ok(Label::default())),
    })
}
