//! A request's path as the upstream will resolve it.
//!
//! Servers disagree about `..;`, `%2f`, backslashes and dot segments. Such a
//! path has several readings, and a rule is chosen only if all of them agree.

use std::borrow::Cow;

use itertools::iproduct;
use percent_encoding::percent_decode;

/// Decoded once, with no `;parameters`, empty segments or trailing slash. The root is empty.
#[derive(Debug)]
pub struct CanonicalPath<'a> {
    /// Tomcat's reading.
    main: Cow<'a, [u8]>,
    others: Vec<Vec<u8>>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("servers read this path in different ways")]
pub struct Ambiguous;

#[derive(Clone, Copy, PartialEq)]
enum Dots {
    EvenWithParameters,
    OnlyBare,
    Never,
}

#[derive(Clone, Copy)]
struct Reading {
    dots: Dots,
    encoded_slash: bool,
    backslash: bool,
    /// Whether `..` can take back an empty segment, as in RFC 3986.
    empty_segments: bool,
}

const TOMCAT: Reading = Reading {
    dots: Dots::EvenWithParameters,
    encoded_slash: false,
    backslash: false,
    empty_segments: false,
};

impl<'a> CanonicalPath<'a> {
    pub fn parse(raw: &'a [u8]) -> Self {
        let odd = |pair: &[u8]| matches!(pair, [_, b'%' | b';' | b'\\'] | [b'/', b'/' | b'.']);
        if !raw.windows(2).any(odd) {
            return Self { main: raw.strip_suffix(b"/").unwrap_or(raw).into(), others: Vec::new() };
        }
        let main = TOMCAT.resolve(raw);
        let mut others = Vec::new();
        if is_disputed(raw) {
            let both = [false, true];
            let all = iproduct!(
                [Dots::EvenWithParameters, Dots::OnlyBare, Dots::Never],
                both,
                both,
                both
            );
            for (dots, encoded_slash, backslash, empty_segments) in all {
                let reading =
                    Reading { dots, encoded_slash, backslash, empty_segments }.resolve(raw);
                if reading != main && !others.contains(&reading) {
                    others.push(reading);
                }
            }
        }
        Self { main: main.into(), others }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.main
    }

    /// What `choose` makes of the path, provided that every reading leads to the same choice.
    pub fn select<T: PartialEq>(&self, choose: impl Fn(&[u8]) -> T) -> Result<T, Ambiguous> {
        let choice = choose(&self.main);
        if self.others.iter().all(|other| choose(other) == choice) {
            Ok(choice)
        } else {
            Err(Ambiguous)
        }
    }
}

fn is_disputed(raw: &[u8]) -> bool {
    let slashes = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'/').count();
    let decoded = Cow::from(percent_decode(raw));
    decoded.contains(&b'\\')
        || slashes(&decoded) != slashes(raw)
        || decoded.windows(2).any(|pair| pair == b"/.")
}

impl Reading {
    fn resolve(self, raw: &[u8]) -> Vec<u8> {
        let separated = self.separate(raw);
        let mut segments = Vec::new();
        for segment in separated.split(|&byte| byte == b'/') {
            let bare = segment.split(|&byte| byte == b';').next().unwrap_or_default();
            let name = Cow::from(percent_decode(bare));
            let resolves = match self.dots {
                Dots::EvenWithParameters => true,
                Dots::OnlyBare => bare.len() == segment.len(),
                Dots::Never => false,
            };
            match &*name {
                b"." if resolves => {}
                b".." if resolves => drop(segments.pop()),
                b"" if !self.empty_segments => {}
                _ => segments.push(name),
            }
        }
        let mut path = Vec::with_capacity(raw.len());
        for segment in segments.iter().filter(|segment| !segment.is_empty()) {
            path.push(b'/');
            for byte in segment.iter() {
                // A slash that this reading takes as data must not split the segment for rules.
                path.extend_from_slice(if *byte == b'/' {
                    b"%2f"
                } else {
                    std::slice::from_ref(byte)
                });
            }
        }
        path
    }

    /// Writes everything that this reading takes for a separator as a slash.
    fn separate(self, mut raw: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(raw.len());
        loop {
            let (byte, rest) = match raw {
                [] => return out,
                [b'%', b'2', b'f' | b'F', rest @ ..] if self.encoded_slash => (b'/', rest),
                [b'%', b'5', b'c' | b'C', rest @ ..] if self.encoded_slash && self.backslash => {
                    (b'/', rest)
                }
                [b'\\', rest @ ..] if self.backslash => (b'/', rest),
                [byte, rest @ ..] => (*byte, rest),
            };
            out.push(byte);
            raw = rest;
        }
    }
}

/// A path from the config, which matches on whole segments.
#[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Prefix(Vec<u8>);

impl TryFrom<String> for Prefix {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if !text.starts_with('/') || text.contains(['?', '*', '#']) {
            return Err(format!(
                "path {text:?}: write a prefix such as \"/api\", with no wildcard or query"
            ));
        }
        Ok(Self(TOMCAT.resolve(text.as_bytes())))
    }
}

impl Prefix {
    /// Its length, if the path is it or lies below it.
    pub fn covers(&self, path: &[u8], ignoring_case: bool) -> Option<usize> {
        let (start, rest) = path.split_at_checked(self.0.len())?;
        let is_same =
            || if ignoring_case { start.eq_ignore_ascii_case(&self.0) } else { start == self.0 };
        (self.0.is_empty() || (matches!(rest, [] | [b'/', ..]) && is_same())).then_some(start.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn under_admin(path: &str) -> Result<bool, Ambiguous> {
        let admin = Prefix::try_from("/admin/".to_owned()).unwrap();
        CanonicalPath::parse(path.as_bytes()).select(|path| admin.covers(path, true).is_some())
    }

    #[test]
    fn spellings_of_one_page_are_one_path() {
        for path in ["/a", "//a", "/%61", "/a;x=1", "/a/", "/./a", "/b/../a"] {
            assert_eq!(CanonicalPath::parse(path.as_bytes()).as_bytes(), b"/a", "{path}");
        }
    }

    #[test]
    fn a_prefix_matches_whole_segments_however_they_are_spelled() {
        for path in [
            "/admin",
            "/ADMIN/x",
            "/admin;a=b/x",
            "//admin//x",
            "/%61dmin/x",
            "/admin/x;login.action",
        ] {
            assert_eq!(under_admin(path), Ok(true), "{path}");
        }
        for path in [
            "/",
            "/administrator",
            "/x/admin",
            "/%2561dmin",
            "/api/group%2fproject",
            "/a/../b",
            "*",
        ] {
            assert_eq!(under_admin(path), Ok(false), "{path}");
        }
    }

    #[test]
    fn readings_that_choose_different_rules_are_ambiguous() {
        for path in [
            "/public/..;/admin/x",
            "/public/%2e%2e;/admin/x",
            "/admin%2fx",
            "/admin\\x",
            "/admin/../public",
            "/public;%2f..%2fadmin",
            "/x/../admin//../y",
            "/x%5c..%5cadmin",
        ] {
            assert_eq!(under_admin(path), Err(Ambiguous), "{path}");
        }
    }
}
