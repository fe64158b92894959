//! What `ipset save` writes.

use std::collections::HashMap;

use sidegate_shared::target::Target;

use crate::{
    label::Label,
    reading::{NotAList, Reading},
    text::Lines,
    words::names_allowlist,
};

pub fn fits(line: &str) -> bool {
    match words(line)[..] {
        ["create" | "-N", _, kind, ..] => kind.contains(':'),
        ["add" | "-A", _, target, ..] => !target.starts_with('-'),
        _ => false,
    }
}

/// What a set's `create` line says of all its entries.
#[derive(Clone, Copy, Default)]
struct Set<'a> {
    mask: Option<&'a str>,
    timeout: Option<&'a str>,
}

/// Up to the comment, which may hold any word.
fn words(line: &str) -> Vec<&str> {
    let code = line.split('"').next().unwrap_or_default().trim_prefix("ipset ");
    code.split_whitespace().filter(|word| !matches!(*word, "-exist" | "-!")).collect()
}

fn option<'a>(options: &[&'a str], name: &str) -> Option<&'a str> {
    options.array_windows().find_map(|&[option, value]| (option == name).then_some(value))
}

pub fn read(lines: Lines<'_>, reading: &mut Reading) -> Result<(), NotAList> {
    let mut sets = HashMap::new();
    reading.take_lines(lines, |reading, number, line| match words(line)[..] {
        ["create" | "-N", name, ref options @ ..] => {
            let mask = option(options, "netmask").or(option(options, "bitmask"));
            sets.insert(name, Set { mask, timeout: option(options, "timeout") });
        }
        ["flush", ..] => {}
        ["add" | "-A", name, entry, ref options @ ..] => {
            let set = sets.get(name).copied().unwrap_or_default();
            let Ok(target) = set.target(entry) else {
                return reading.unreadable.note(
                    number,
                    format_args!("{entry:?}: only sets of addresses and networks can be read"),
                );
            };
            if line.split_whitespace().any(|word| word == "nomatch") || names_allowlist(name) {
                return reading.allow(number, [target]);
            }
            let seconds = option(options, "timeout").or(set.timeout).filter(|&left| left != "0");
            let left = seconds.map_or_default(|seconds| format!("{seconds}s"));
            let reason = line.split('"').nth(1).unwrap_or_default();
            reading.ban(number, Ok::<_, &str>(target), Label::new(reason, &left));
        }
        _ => reading.unreadable.note(number, "this is no `create` or `add` line of ipset"),
    })
}

impl Set<'_> {
    /// With a mask, each address stands for the network around it.
    fn target(self, entry: &str) -> Result<Target, sidegate_shared::target::TargetError> {
        let target: Target = entry.parse()?;
        let Some(mask) = self.mask else { return Ok(target) };
        let around = |address| format!("{address}/{mask}").parse::<Target>();
        format!("{}-{}", around(target.first())?.first(), around(target.last())?.last()).parse()
    }
}
