//! The lines of a list, and those of them that hold no entry.

pub type Lines<'a> = Box<dyn Iterator<Item = (usize, &'a str)> + 'a>;

pub const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];
pub const MAX_TITLE_LINES: usize = 10;

/// With any line ending, numbered from 1, and trimmed.
pub fn numbered(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let first_break = text.find(['\r', '\n']).map_or("", |at| &text[at..]);
    let only_returns =
        first_break.starts_with('\r') && !first_break.trim_start_matches('\r').starts_with('\n');
    let lines = text.split(if only_returns { '\r' } else { '\n' });
    (1..).zip(lines.map(|line| line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')))
}

/// The lines that are neither empty nor comments.
pub fn content(text: &str) -> Lines<'_> {
    Box::new(numbered(text).filter(|(_, line)| !is_comment(line) && !line.starts_with("; ")))
}

pub fn is_comment(line: &str) -> bool {
    const FAILED_FORMULAS: [&str; 6] = ["#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!"];
    match line.as_bytes() {
        [b'#', ..] => !FAILED_FORMULAS.iter().any(|error| line.starts_with(error)),
        // Before an address, the mark makes an exception.
        [b'!', ..] => !line[1..].split_whitespace().next().is_some_and(looks_like_address),
        [b'/', b'/', ..] => true,
        _ => line.chars().all(|c| c.is_whitespace() || ",;|\"".contains(c)),
    }
}

/// A line without its `#` comment.
pub fn code(line: &str) -> &str {
    line.split('#').next().unwrap_or_default().trim_end()
}

/// Also true of a mistyped one.
pub fn looks_like_address(word: &str) -> bool {
    (word.matches('.').count() >= 3 || word.contains("::") || word.matches(':').count() >= 3)
        && word.contains(|c: char| c.is_ascii_digit())
}

/// Words that may stand before the first entry, since none could be a mistyped address.
pub fn is_title(line: &str) -> bool {
    let mut words = line.split([' ', '\t', ',', ';']).peekable();
    let is_numeric =
        |word: &&str| word.contains('.') && word.starts_with(|c: char| c.is_ascii_digit());
    !words.peek().is_some_and(is_numeric) && !words.any(looks_like_address)
}

/// A name or a word, without case, spaces or punctuation.
pub fn simplified(name: &str) -> String {
    let mut simple = String::with_capacity(name.len());
    for c in name.chars().filter(|c| c.is_alphanumeric()) {
        match c.is_ascii() {
            true => simple.push(c.to_ascii_lowercase()),
            false => simple.extend(c.to_lowercase()),
        }
    }
    simple
}
