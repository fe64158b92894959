//! Which requests a route, a limit or a session rule is for.

use http::Method;

use super::HostPattern;
use crate::path::Prefix;

/// Each list holds alternatives, and an empty one matches anything. All must match.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Match {
    pub methods: Vec<Method>,
    pub hosts: Vec<HostPattern>,
    /// These match on whole segments.
    pub prefixes: Vec<Prefix>,
    pub exact: Vec<Prefix>,
}

/// A request, under one reading of its path.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub method: &'a Method,
    pub host: &'a [u8],
    pub path: &'a [u8],
}

/// What a match does for a request. Either way, a doubt goes against the request.
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    Opens,
    /// It ignores a path's case, since some upstreams do.
    Closes,
}

/// Of several matches, the one with the most specific host wins, and then the longest path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    host: usize,
    path: usize,
}

impl Match {
    pub fn under(prefixes: impl IntoIterator<Item = Prefix>) -> Self {
        Self { prefixes: Vec::from_iter(prefixes), ..Self::default() }
    }

    pub fn page(path: Prefix, method: Option<Method>) -> Self {
        Self { exact: vec![path], methods: Vec::from_iter(method), ..Self::default() }
    }

    pub fn holds(&self, request: Subject<'_>, effect: Effect) -> bool {
        self.rank(request, effect).is_some()
    }

    #[inline]
    pub fn rank(&self, request: Subject<'_>, effect: Effect) -> Option<Rank> {
        // Servers answer HEAD with the code that answers GET.
        let is_method = |method: &Method| {
            method == request.method || (method == Method::GET && request.method == Method::HEAD)
        };
        let covered = |prefix: &Prefix| prefix.covers(request.path, effect == Effect::Closes);
        best(&self.methods, |method| is_method(method).then_some(0))?;
        let host = best(&self.hosts, |pattern| pattern.rank(request.host))?;
        let prefix = best(&self.prefixes, covered)?;
        let exact =
            best(&self.exact, |page| covered(page).filter(|&length| length == request.path.len()))?;
        Some(Rank { host, path: prefix.max(exact) })
    }
}

fn best<T>(alternatives: &[T], rank: impl Fn(&T) -> Option<usize>) -> Option<usize> {
    if alternatives.is_empty() { Some(0) } else { alternatives.iter().filter_map(rank).max() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prefix(text: &str) -> Prefix {
        text.to_owned().try_into().unwrap()
    }

    #[test]
    fn every_key_must_hold_and_a_doubt_goes_against_the_request() {
        let logout = Match::page(prefix("/out"), Some(Method::GET));
        let mut admin = Match::under([prefix("/admin"), prefix("/staff")]);
        admin.hosts.push("*.shop.example".to_owned().try_into().unwrap());
        for (rule, method, host, path, opens, closes) in [
            (&Match::default(), Method::PUT, "", "", true, true),
            (&logout, Method::HEAD, "a", "/out", true, true),
            (&logout, Method::POST, "a", "/out", false, false),
            (&logout, Method::GET, "a", "/out/x", false, false),
            (&logout, Method::GET, "a", "/OUT", false, true),
            (&admin, Method::GET, "A.shop.example:80", "/staff/x", true, true),
            (&admin, Method::GET, "a.shop.example", "/Admin", false, true),
            (&admin, Method::GET, "a.shop.example", "/administrator", false, false),
            (&admin, Method::GET, "shop.example", "/admin", false, false),
        ] {
            let request = Subject { method: &method, host: host.as_bytes(), path: path.as_bytes() };
            let found = [Effect::Opens, Effect::Closes].map(|effect| rule.holds(request, effect));
            assert_eq!(found, [opens, closes], "{method} {host} {path}");
        }
    }
}
