//! Reads blocklists in the formats that people hold them, for imports and feeds alike.
//!
//! A list is read exactly, or refused with the cause. Each format has a reader of its own, and text
//! beside an address that could change its size or its meaning is never passed over.

mod columns;
mod formats;
mod label;
mod reading;
mod roles;
#[cfg(test)]
mod tests;
mod text;
mod words;

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use encoding_rs::{Encoding, UTF_8};

pub use crate::{
    formats::{Format, csv::looks_like_formula},
    label::{Label, MAX_REASON_BYTES},
    reading::{MAX_ENTRIES, NotAList, Options, Reading, Remarks},
};

pub const MAX_BYTES: u64 = 1 << 30;
pub const TOO_LARGE: &str = "it is larger than 1 GiB, which is the limit";

/// `size` is what is known beforehand, so that a file past the limit is refused unread.
pub fn load(source: impl Read, size: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if size > MAX_BYTES || source.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other(TOO_LARGE));
    }
    Ok(bytes)
}

pub fn load_file(path: &Path) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    load(&file, file.metadata()?.len())
}

/// Reads a list in the given format, or else in the one that its content shows, and says which that was.
pub fn read(
    bytes: &[u8],
    format: Option<Format>,
    options: &Options,
) -> Result<(Format, Reading), NotAList> {
    let encoding = match &options.encoding {
        Some(name) => Encoding::for_label(name.as_bytes()).ok_or(
            "the encoding is not known: give a name such as gbk, windows-1252 or utf-16le",
        )?,
        None => UTF_8,
    };
    let (text, ..) = encoding.decode(bytes);
    let start = text.trim_start().chars().take(1000).collect::<String>().to_lowercase();
    let page_tags = ["<!doctype", "<html", "<head", "<title", "<body", "<?xml"];
    if start.starts_with('<') && page_tags.iter().any(|tag| start.contains(tag)) {
        return Err("this is a web page, not a list: perhaps the download failed".into());
    }
    if start.contains('\0') {
        return Err(
            "this is not a list in text: unpack it, save it as CSV, or give --encoding utf-16le"
                .into(),
        );
    }
    let format = format.unwrap_or_else(|| Format::detect(&text, options));
    let mut reading = Reading::default();
    format.read(&text, options, &mut reading)?;
    reading.find_exceptions();
    Ok((format, reading))
}
