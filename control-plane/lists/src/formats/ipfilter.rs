//! The `ipfilter.dat` of eMule and BitTorrent clients: `first - last , level , description`.

use sidegate_shared::target::Target;

use crate::{
    reading::{NotAList, Reading},
    text::{Lines, SEPARATORS},
};

/// A range with a higher access level is permitted.
const HIGHEST_BANNED: u8 = 127;

fn split(line: &str) -> Option<(&str, &str)> {
    let mut cells = line.split(SEPARATORS).map(|cell| cell.trim_matches([' ', '"']));
    cells.next().zip(cells.next())
}

pub fn fits(line: &str) -> bool {
    split(line).is_some_and(|(range, level)| {
        let is_level = level.len() == 3 && level.parse::<u8>().is_ok();
        is_level && range.contains('-') && range.parse::<Target>().is_ok()
    })
}

pub fn read(lines: Lines<'_>, reading: &mut Reading) -> Result<(), NotAList> {
    reading.take_lines(lines, |reading, number, line| {
        match split(line).map(|(range, level)| (range.parse::<Target>(), level.parse::<u8>())) {
            Some((range, Ok(..=HIGHEST_BANNED))) => reading.ban_plainly(number, range),
            Some((range, Ok(_))) => reading.allow(number, range),
            _ => reading.unreadable.note(number, "it has no access level from 0 to 255"),
        }
    })
}
