//! A regional registry's delegation file: `registry|country|type|start|size|date|status`.

use std::net::Ipv4Addr;

use sidegate_shared::target::Target;

use crate::{
    reading::{NotAList, Reading},
    text::Lines,
};

pub fn fits(line: &str) -> bool {
    let cells: Vec<_> = line.split('|').take(6).collect();
    matches!(cells[..], [_, _, "ipv4" | "ipv6" | "asn", _, size, _] if size.parse::<u32>().is_ok())
}

pub fn read(lines: Lines<'_>, reading: &mut Reading) -> Result<(), NotAList> {
    reading.take_lines(lines, |reading, number, line| {
        match line.split('|').take(6).collect::<Vec<_>>()[..] {
            [.., "summary"] => {}
            [_, _, "ipv4", start, count, ..] => reading.ban_plainly(number, counted(start, count)),
            [_, _, "ipv6", start, length, ..] => {
                reading.ban_plainly(number, format!("{start}/{length}").parse::<Target>())
            }
            [_, _, "asn", ..] => reading.skipped.note(number, "an AS number is no address"),
            [version, _, _, _, _, _] if version.parse::<f32>().is_ok() => {}
            _ => reading.unreadable.note(number, "this is no line of a delegation file"),
        }
    })
}

/// The size of an IPv4 block is a count, which need not be a power of two.
fn counted(start: &str, count: &str) -> Result<Target, String> {
    let range = || {
        let first = start.parse::<Ipv4Addr>().ok()?.to_bits();
        Some(Target::V4(first, first.checked_add(count.parse::<u32>().ok()?.checked_sub(1)?)?))
    };
    range().ok_or_else(|| format!("{start:?} and {count:?} are no IPv4 address and count"))
}
