//! Finds a session's id in a request and in a response, and makes sure that the upstream sees only the one that was checked.

use std::borrow::Cow;

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use percent_encoding::{percent_decode, percent_decode_str};
use sidegate_shared::{
    policy::{CookieFormat, Sessions},
    sessions::{IdHash, is_id, signature_hash},
    time::now_ms,
};
use smallvec::SmallVec;

use crate::wire::{Head, Name};

/// A session's id, and the cookie's value that carries it.
#[derive(Clone)]
pub struct SessionCookie {
    pub value: String,
    pub hash: IdHash,
    format: CookieFormat,
}

fn decode(value: &str, format: CookieFormat) -> Option<Cow<'_, str>> {
    let value = value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(value);
    let id = match format {
        // PHP percent-encodes the comma that its ids can hold.
        CookieFormat::Plain => percent_decode_str(value).decode_utf8().ok()?,
        CookieFormat::Base64 => {
            String::from_utf8(BASE64_STANDARD_NO_PAD.decode(value.trim_end_matches('=')).ok()?)
                .ok()?
                .into()
        }
        CookieFormat::Express => {
            let signed = percent_decode_str(value).decode_utf8().ok()?;
            signed.strip_prefix("s:")?.rsplit_once('.')?.0.to_owned().into()
        }
    };
    (is_id(&id) && value.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"\\;".contains(&byte)))
        .then_some(id)
}

impl SessionCookie {
    pub fn parse(value: &[u8], format: CookieFormat) -> Option<Self> {
        let value = str::from_utf8(value).ok()?;
        Some(Self { hash: IdHash::of(&decode(value, format)?), value: value.to_owned(), format })
    }

    /// Whether the app would accept its signature, if the format has one.
    pub fn is_signed(&self, valid: &[u64]) -> bool {
        self.format != CookieFormat::Express || {
            let signed = percent_decode_str(self.value.trim_matches('"')).decode_utf8_lossy();
            valid.contains(&signature_hash(signed.trim_prefix("s:")))
        }
    }

    pub fn id(&self) -> String {
        decode(&self.value, self.format).unwrap_or_default().into_owned()
    }
}

/// Each `name=value` of a request, as its name, its value and the whole.
fn pairs(request: &Head) -> impl Iterator<Item = (&[u8], &[u8], &[u8])> {
    let pairs = request.all(Name::Cookie).flat_map(|line| line.split(|&byte| byte == b';'));
    pairs.map(<[u8]>::trim_ascii).filter(|pair| !pair.is_empty()).map(|pair| {
        let (name, value) =
            pair.split_at(pair.iter().position(|&byte| byte == b'=').unwrap_or(pair.len()));
        (name, value.get(1..).unwrap_or_default(), pair)
    })
}

/// Whether some server could read a session cookie out of this pair: in another case, with PHP's
/// underscores, or after a comma or a space.
fn could_carry(pair: &[u8], cookie: &[u8]) -> bool {
    let alike = |a: &u8, b: &u8| {
        a.eq_ignore_ascii_case(b) || !(a.is_ascii_alphanumeric() || b.is_ascii_alphanumeric())
    };
    pair.iter().enumerate().filter(|(_, byte)| **byte == b'=').any(|(at, _)| {
        let before = pair[..at].trim_ascii_end();
        let Some((rest, name)) =
            before.len().checked_sub(cookie.len()).map(|start| before.split_at(start))
        else {
            return false;
        };
        name.iter().zip(cookie).all(|(a, b)| alike(a, b))
            && rest.last().is_none_or(|byte| b", \t\"".contains(byte))
    })
}

/// What a request says about its session.
#[derive(Default)]
pub struct Presented {
    pub cookies: SmallVec<SessionCookie, 1>,
    pub in_url: bool,
    pub affinity: Option<u64>,
    /// The request can go on as it is, provided that its one cookie is kept.
    pub is_plain: bool,
}

pub fn presented(request: &Head, settings: &Sessions, affinity_cookie: &str) -> Presented {
    let mut found = Presented::default();
    let mut carriers = 0;
    for (name, value, pair) in pairs(request) {
        if name == affinity_cookie.as_bytes() {
            found.affinity =
                str::from_utf8(value).ok().and_then(|value| u64::from_str_radix(value, 16).ok());
        }
        if could_carry(pair, settings.cookie.as_bytes()) {
            carriers += 1;
            found.cookies.extend(
                SessionCookie::parse(value, settings.cookie_format)
                    .filter(|_| name == settings.cookie.as_bytes() && carriers <= 8),
            );
        }
    }
    let in_url = split_target(request, &settings.cookie).map(|(_, id)| id);
    found.is_plain = carriers == found.cookies.len() && carriers <= 1 && in_url.is_none();
    if let Some(id) = in_url.filter(|_| settings.ids_in_url && found.cookies.is_empty()) {
        found.cookies.extend(SessionCookie::parse(id, settings.cookie_format));
        found.in_url = true;
    }
    found
}

/// If the target carries ids, as `;jsessionid=` or as a parameter named like the cookie: the target without them, and the last of them.
fn split_target<'a>(request: &'a Head, cookie: &str) -> Option<(Vec<u8>, &'a [u8])> {
    fn id_in<'a>(parameter: &'a [u8], names: &[&str]) -> Option<&'a [u8]> {
        let (name, value) = parameter.split_at(memchr::memchr(b'=', parameter)?);
        let name = Cow::from(percent_decode(name));
        names
            .iter()
            .any(|wanted| name.eq_ignore_ascii_case(wanted.as_bytes()))
            .then_some(&value[1..])
    }
    let in_query =
        || request.query().into_iter().flat_map(|query| query.split(|&byte| byte == b'&'));
    if !request.path().contains(&b';')
        && !in_query().any(|parameter| id_in(parameter, &[cookie]).is_some())
    {
        return None;
    }
    let mut id = None;
    let mut keep = |parameter: &'a [u8], names: &[&str]| {
        id_in(parameter, names).map(|found| id = Some(found)).is_none()
    };
    let query: Vec<_> = in_query().filter(|parameter| keep(parameter, &[cookie])).collect();
    let segments = request.path().split(|&byte| byte == b'/').map(|segment| {
        let parts = segment.split(|&byte| byte == b';').enumerate();
        let kept = parts.filter(|&(index, part)| index == 0 || keep(part, &[cookie, "jsessionid"]));
        kept.map(|(_, part)| part).collect::<Vec<_>>().join(&b';')
    });
    let mut target = segments.collect::<Vec<_>>().join(&b'/');
    if !query.is_empty() {
        target.push(b'?');
        target.extend(query.join(&b'&'));
    }
    Some((target, id?))
}

/// Removes every id from a request, and puts in the one that was checked.
pub fn present(
    request: &mut Head,
    settings: &Sessions,
    checked: Option<&SessionCookie>,
    in_url: bool,
) {
    let own =
        checked.filter(|_| !in_url).map(|checked| format!("{}={}", settings.cookie, checked.value));
    let others = pairs(request)
        .map(|(.., pair)| pair)
        .filter(|pair| !could_carry(pair, settings.cookie.as_bytes()));
    let line = own.iter().map(String::as_bytes).chain(others).collect::<Vec<_>>().join(&b"; "[..]);
    request.remove(Name::Cookie);
    if !line.is_empty() {
        request.add(Name::Cookie, &line);
    }
    let Some((mut target, _)) = split_target(request, &settings.cookie) else { return };
    if let Some(checked) =
        checked.filter(|checked| in_url && !checked.value.contains(['/', '?', '#', '&']))
    {
        let query = memchr::memchr(b'?', &target);
        if request.path().contains(&b';') {
            let name =
                if settings.cookie == "JSESSIONID" { "jsessionid" } else { &settings.cookie };
            let end = query.unwrap_or(target.len());
            target.splice(end..end, format!(";{name}={}", checked.value).into_bytes());
        } else {
            target.push(if query.is_some() { b'&' } else { b'?' });
            target.extend(format!("{}={}", settings.cookie, checked.value).bytes());
        }
    }
    request.set_target(&target);
}

/// What a `Set-Cookie` does to the session.
pub enum Issued {
    /// With the header that says so.
    Id(SessionCookie, String),
    Expiry(String),
}

impl Issued {
    pub fn parse(line: &str, settings: &Sessions) -> Option<Self> {
        line.trim_start().starts_with(&settings.cookie).then_some(())?;
        let cookie =
            cookie::Cookie::parse(line).ok().filter(|cookie| cookie.name() == settings.cookie)?;
        let ended = match cookie.max_age() {
            Some(age) => !age.is_positive(),
            None => cookie
                .expires_datetime()
                .is_some_and(|time| time.unix_timestamp() <= (now_ms() / 1000) as i64),
        };
        if ended || matches!(cookie.value_trimmed(), "" | "deleted") {
            return Some(Self::Expiry(line.to_owned()));
        }
        Some(Self::Id(
            SessionCookie::parse(cookie.value().as_bytes(), settings.cookie_format)?,
            line.to_owned(),
        ))
    }

    /// A response may end one cookie and set another, with a different path. The one that it sets counts.
    pub fn find(answer: &Head, settings: &Sessions) -> Option<Self> {
        let lines = answer.all(Name::SetCookie).filter_map(|line| str::from_utf8(line).ok());
        lines
            .filter_map(|line| Self::parse(line, settings))
            .max_by_key(|issued| matches!(issued, Self::Id(..)))
    }
}

/// What follows a `Set-Cookie`'s value, with its semicolon.
pub fn attributes(line: &str) -> &str {
    line.find(';').map_or("", |at| &line[at..])
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn the_cookies_of_real_frameworks_give_the_id_in_their_key() {
        for (format, value, id) in [
            (CookieFormat::Plain, "5F3A9C0E.node1", "5F3A9C0E.node1"),
            (CookieFormat::Plain, "\"abc%2Cdef\"", "abc,def"),
            (CookieFormat::Base64, "M2Y0YS1iYzEy", "3f4a-bc12"),
            (CookieFormat::Base64, "YQ==", "a"),
            (CookieFormat::Express, "s%3Aab-c_d.Sig%2Fna%2Bture", "ab-c_d"),
        ] {
            assert_eq!(SessionCookie::parse(value.as_bytes(), format).unwrap().id(), id);
        }
        for value in ["", "a:b", "a b", "{a}", "a%3Ab", "a%0Ab"] {
            assert!(
                SessionCookie::parse(value.as_bytes(), CookieFormat::Plain).is_none(),
                "{value}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

        #[test]
        fn only_the_checked_id_is_left_in_a_request(
            cookies in vec("(a=1|SIDEGATE_shop=1|b=\"x|,| |;|; |JSESSIONID=EVIL|jsessionid = EVIL){0,3}", 0..4),
            target in "/(a|/|;b=1|;jsessionid=EVIL|;JSessionID=EVIL){0,5}(\\?(c=1|JSESSIONID=EVIL)(&d=2|&JSESSIONID=EVIL)?)?",
        ) {
            let settings = Sessions::default();
            let mut request = Head::request(http::Method::GET, target.as_bytes());
            for line in cookies.iter().map(String::as_str).chain(["JSESSIONID=GOOD"]) {
                request.add(Name::Cookie, line.as_bytes());
            }
            if !presented(&request, &settings, "SIDEGATE_shop").is_plain {
                present(&mut request, &settings, SessionCookie::parse(b"GOOD", CookieFormat::Plain).as_ref(), false);
            }
            let uri = str::from_utf8(request.target()).unwrap();
            let line = request.all(Name::Cookie).map(|line| str::from_utf8(line).unwrap()).collect::<Vec<_>>().join(";").replace(" = ", "=");
            prop_assert!(line.contains("JSESSIONID=GOOD") && !uri.contains("EVIL"), "{line} {uri}");
            prop_assert!(!line.split([';', ',', ' ', '"']).any(|pair| pair.to_uppercase().starts_with("JSESSIONID=EVIL")), "{line}");
        }
    }
}
