//! How a set writes its members, where that is not the plain way.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr},
};

use itertools::Itertools;
use sidegate_shared::{
    table::{Table, TargetSet},
    target::Target,
};

const SAMPLES: usize = 5;
const MAX_SPELLED: usize = 10_000;
/// Each one makes asking about a client cost as much again, so only the commonest are used.
const FORMS_ASKED: usize = 3;
const FORMS_COUNTED: usize = 64;

/// How an IPv6 address is written. An IPv4 one is always `Plain`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Digits {
    Plain,
    /// With no `::`, as Java does.
    AllGroups,
    /// With four digits in each group.
    Padded,
}

/// A way to write single addresses of one family, such as in quotes or with `/32`.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Form {
    is_v6: bool,
    digits: Digits,
    is_upper_case: bool,
    before: String,
    after: String,
}

fn written(address: IpAddr, digits: Digits, is_upper_case: bool) -> String {
    let text = match (address, digits) {
        (IpAddr::V6(v6), Digits::AllGroups) => format!("{:x}", v6.segments().iter().format(":")),
        (IpAddr::V6(v6), Digits::Padded) => format!("{:04x}", v6.segments().iter().format(":")),
        _ => address.to_string(),
    };
    if is_upper_case { text.to_uppercase() } else { text }
}

impl Form {
    fn of(member: &str, address: IpAddr) -> Option<Self> {
        let ways = [false, true].into_iter().cartesian_product([
            Digits::Plain,
            Digits::AllGroups,
            Digits::Padded,
        ]);
        ways.into_iter().find_map(|(is_upper_case, digits)| {
            let (before, after) = member.split_once(&written(address, digits, is_upper_case))?;
            Some(Self {
                is_v6: address.is_ipv6(),
                digits,
                is_upper_case,
                before: before.to_owned(),
                after: after.to_owned(),
            })
        })
    }
}

/// What a scan has found out.
#[derive(Default)]
pub struct Spellings {
    pub unreadable: usize,
    pub samples: Vec<String>,
    /// A JSON serializer puts every member in quotes, so these are kept compactly.
    in_quotes: Table<()>,
    others: HashMap<Target, Vec<String>>,
    /// Commonest first. `None` until a scan has had a member.
    forms: Option<Vec<Form>>,
}

impl Spellings {
    /// How the set spells a member.
    pub fn of(&self, target: Target) -> Vec<String> {
        let mut spellings = self.others.get(&target).cloned().unwrap_or_default();
        spellings.extend(self.in_quotes.get(target).map(|()| format!("\"{target}\"")));
        spellings.insert(0, target.to_string());
        spellings
    }

    /// A set that is empty for a moment will be written as before.
    pub fn or_forms_of(self, earlier: &Self) -> Self {
        Self { forms: self.forms.or_else(|| earlier.forms.clone()), ..self }
    }

    /// How the set may spell an address that it has just been given.
    pub fn likely(&self, address: IpAddr) -> impl Iterator<Item = String> {
        let forms = self.forms.iter().flatten().filter(move |form| form.is_v6 == address.is_ipv6());
        let others = forms.take(FORMS_ASKED).map(move |form| {
            format!(
                "{}{}{}",
                form.before,
                written(address, form.digits, form.is_upper_case),
                form.after
            )
        });
        let guess = self.forms.is_none().then(|| format!("\"{address}\""));
        [address.to_string()].into_iter().chain(others).chain(guess)
    }
}

/// Reads a scan's members, and notes how they are written.
#[derive(Default)]
pub struct MemberReader {
    spellings: Spellings,
    in_quotes: TargetSet,
    forms: HashMap<Form, usize>,
    has_read: bool,
}

impl MemberReader {
    pub fn read(&mut self, member: &[u8]) -> Option<Target> {
        self.has_read = true;
        let text = String::from_utf8_lossy(member);
        if let Ok(address) = text.parse::<Ipv4Addr>() {
            return Some(Target::V4(address.into(), address.into()));
        }
        let Ok(target) = text.parse::<Target>() else {
            self.spellings.unreadable += 1;
            if self.spellings.samples.len() < SAMPLES {
                self.spellings.samples.push(text.chars().take(60).collect());
            }
            return None;
        };
        let plain = target.to_string();
        if text == plain || text.len() >= 200 {
            return Some(target);
        }
        if target.first() == target.last()
            && let Some(form) = Form::of(&text, target.first())
            && (self.forms.len() < FORMS_COUNTED || self.forms.contains_key(&form))
        {
            *self.forms.entry(form).or_default() += 1;
        }
        if text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) == Some(&plain) {
            self.in_quotes.insert(target);
        } else if self.spellings.others.len() < MAX_SPELLED {
            self.spellings.others.entry(target).or_default().push(text.into_owned());
        }
        Some(target)
    }

    pub fn finish(self) -> Spellings {
        let forms = self.forms.into_iter().sorted_by_key(|&(_, count)| std::cmp::Reverse(count));
        Spellings {
            in_quotes: self.in_quotes.into_table(),
            forms: self.has_read.then(|| forms.map(|(form, _)| form).collect()),
            ..self.spellings
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_address_is_asked_about_in_the_way_that_members_of_its_family_are_written() {
        for (member, address, expected) in [
            ("\"192.0.2.1\"", "192.0.2.9", "\"192.0.2.9\""),
            ("192.0.2.1/32", "192.0.2.9", "192.0.2.9/32"),
            ("::ffff:192.0.2.1", "192.0.2.9", "::ffff:192.0.2.9"),
            ("2001:db8:0:0:0:0:0:1", "2001:db8::a", "2001:db8:0:0:0:0:0:a"),
            (
                "2001:0DB8:0000:0000:0000:0000:0000:0001",
                "::a",
                "0000:0000:0000:0000:0000:0000:0000:000A",
            ),
            ("192.0.2.1/32", "2001:db8::a", ""),
            ("\"192.0.2.0/24\"", "192.0.2.9", ""),
        ] {
            let mut reader = MemberReader::default();
            assert!(reader.read(member.as_bytes()).is_some(), "{member}");
            let likely = reader.finish().likely(address.parse().unwrap()).join(" ");
            assert_eq!(likely, format!("{address} {expected}").trim_end());
        }
    }
}
