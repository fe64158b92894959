//! Finds a session's id in a request and in a response, and makes sure that the upstream sees only the one that was checked.

use std::borrow::Cow;

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use compact_str::CompactString;
use http::{HeaderMap, HeaderValue, Uri, header};
use percent_encoding::percent_decode_str;
use sidegate_shared::{
    policy::{CookieFormat, Sessions},
    sessions::{IdHash, is_id, signature_hash},
    time::now_ms,
};
use smallvec::SmallVec;

/// A session's id, and the cookie's value that carries it.
#[derive(Clone)]
pub struct Ticket {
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

impl Ticket {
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
fn pairs(headers: &HeaderMap) -> impl Iterator<Item = (&[u8], &[u8], &[u8])> {
    let pairs = headers
        .get_all(header::COOKIE)
        .into_iter()
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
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
    pub tickets: SmallVec<Ticket, 1>,
    pub in_url: bool,
    pub affinity: Option<u64>,
    /// The request can go on as it is, provided that its one ticket is kept.
    pub is_plain: bool,
}

pub fn presented(
    headers: &HeaderMap,
    uri: &Uri,
    settings: &Sessions,
    affinity_cookie: &str,
) -> Presented {
    let (mut found, mut carriers) = (Presented::default(), 0);
    for (name, value, pair) in pairs(headers) {
        if name == affinity_cookie.as_bytes() {
            found.affinity =
                str::from_utf8(value).ok().and_then(|value| u64::from_str_radix(value, 16).ok());
        }
        if could_carry(pair, settings.cookie.as_bytes()) {
            carriers += 1;
            found.tickets.extend(
                Ticket::parse(value, settings.cookie_format)
                    .filter(|_| name == settings.cookie.as_bytes() && carriers <= 8),
            );
        }
    }
    let in_url = split_target(uri, &settings.cookie).map(|(_, id)| id);
    found.is_plain = carriers == found.tickets.len() && carriers <= 1 && in_url.is_none();
    if let Some(id) = in_url.filter(|_| settings.ids_in_url && found.tickets.is_empty()) {
        found.tickets.extend(Ticket::parse(id.as_bytes(), settings.cookie_format));
        found.in_url = true;
    }
    found
}

/// If the target carries ids, as `;jsessionid=` or as a parameter named like the cookie: the target without them, and the last of them.
fn split_target(uri: &Uri, cookie: &str) -> Option<(String, CompactString)> {
    fn id_in<'a>(parameter: &'a str, names: &[&str]) -> Option<&'a str> {
        let (name, value) = parameter.split_once('=')?;
        let name = percent_decode_str(name).decode_utf8_lossy();
        names.iter().any(|wanted| name.eq_ignore_ascii_case(wanted)).then_some(value)
    }
    let in_query = || uri.query().into_iter().flat_map(|query| query.split('&'));
    if !uri.path().contains(';')
        && !in_query().any(|parameter| id_in(parameter, &[cookie]).is_some())
    {
        return None;
    }
    let mut id = None;
    let mut keep = |parameter: &str, names: &[&str]| {
        id_in(parameter, names).map(|found| id = Some(found.into())).is_none()
    };
    let query: Vec<_> = in_query().filter(|parameter| keep(parameter, &[cookie])).collect();
    let segments = uri.path().split('/').map(|segment| {
        let parts = segment
            .split(';')
            .enumerate()
            .filter(|&(index, part)| index == 0 || keep(part, &[cookie, "jsessionid"]));
        parts.map(|(_, part)| part).collect::<Vec<_>>().join(";")
    });
    let path = segments.collect::<Vec<_>>().join("/");
    Some((if query.is_empty() { path } else { format!("{path}?{}", query.join("&")) }, id?))
}

/// Removes every id from a request, and puts in the one given.
pub fn present(
    headers: &mut HeaderMap,
    uri: &mut Uri,
    settings: &Sessions,
    ticket: Option<&Ticket>,
    in_url: bool,
) {
    let own =
        ticket.filter(|_| !in_url).map(|ticket| format!("{}={}", settings.cookie, ticket.value));
    let others = pairs(headers)
        .map(|(.., pair)| pair)
        .filter(|pair| !could_carry(pair, settings.cookie.as_bytes()));
    let line = own.iter().map(String::as_bytes).chain(others).collect::<Vec<_>>().join(&b"; "[..]);
    match HeaderValue::try_from(line) {
        Ok(line) if !line.is_empty() => drop(headers.insert(header::COOKIE, line)),
        _ => drop(headers.remove(header::COOKIE)),
    }
    let Some((mut target, _)) = split_target(uri, &settings.cookie) else { return };
    if let Some(ticket) =
        ticket.filter(|ticket| in_url && !ticket.value.contains(['/', '?', '#', '&']))
    {
        let name = if settings.cookie == "JSESSIONID" { "jsessionid" } else { &settings.cookie };
        match uri.path().contains(';') {
            true => target.insert_str(
                target.find('?').unwrap_or(target.len()),
                &format!(";{name}={}", ticket.value),
            ),
            false => {
                target += &format!(
                    "{}{}={}",
                    if target.contains('?') { '&' } else { '?' },
                    settings.cookie,
                    ticket.value
                )
            }
        }
    }
    *uri = target.parse().unwrap_or_default();
}

/// What a `Set-Cookie` does to the session.
pub enum Issued {
    /// With the header that says so.
    Id(Ticket, String),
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
            Ticket::parse(cookie.value().as_bytes(), settings.cookie_format)?,
            line.to_owned(),
        ))
    }

    /// A response may end one cookie and set another, with a different path. The one that it sets counts.
    pub fn find(headers: &HeaderMap, settings: &Sessions) -> Option<Self> {
        let lines = headers
            .get_all(header::SET_COOKIE)
            .into_iter()
            .filter_map(|line| str::from_utf8(line.as_bytes()).ok());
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
            assert_eq!(Ticket::parse(value.as_bytes(), format).unwrap().id(), id);
        }
        for value in ["", "a:b", "a b", "{a}", "a%3Ab", "a%0Ab"] {
            assert!(Ticket::parse(value.as_bytes(), CookieFormat::Plain).is_none(), "{value}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

        #[test]
        fn only_the_checked_id_is_left_in_a_request(
            cookies in vec("(a=1|SIDEGATE_shop=1|b=\"x|,| |;|; |JSESSIONID=EVIL|jsessionid = EVIL){0,3}", 0..4),
            target in "/(a|/|;b=1|;jsessionid=EVIL|;JSessionID=EVIL){0,5}(\\?(c=1|JSESSIONID=EVIL)(&d=2|&JSESSIONID=EVIL)?)?",
        ) {
            let (settings, mut headers, mut uri) = (Sessions::default(), HeaderMap::new(), target.parse::<Uri>().unwrap());
            cookies.iter().for_each(|line| _ = headers.append(header::COOKIE, line.parse().unwrap()));
            headers.append(header::COOKIE, "JSESSIONID=GOOD".parse().unwrap());
            if !presented(&headers, &uri, &settings, "SIDEGATE_shop").is_plain {
                present(&mut headers, &mut uri, &settings, Ticket::parse(b"GOOD", CookieFormat::Plain).as_ref(), false);
            }
            let line = headers.get_all(header::COOKIE).iter().map(|line| line.to_str().unwrap()).collect::<Vec<_>>().join(";").replace(" = ", "=");
            prop_assert!(line.contains("JSESSIONID=GOOD") && !uri.to_string().contains("EVIL"), "{line} {uri}");
            prop_assert!(!line.split([';', ',', ' ', '"']).any(|pair| pair.to_uppercase().starts_with("JSESSIONID=EVIL")), "{line}");
        }
    }
}
