//! Turns HTTP/2's messages into heads and back, so that all else is written once for both versions.

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Response, Uri, Version,
    header::{COOKIE, HOST},
    request, response,
    uri::{Authority, PathAndQuery, Scheme},
};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::{Flaw, Framing, Head, Name, normalise};

/// What HTTP/1 clients send in a target, and HTTP/2 libraries refuse.
const ODD_IN_TARGET: &AsciiSet = &CONTROLS.add(b'"').add(b'<').add(b'>').add(b'`');

pub fn read_request(parts: request::Parts, has_ended: bool) -> Head {
    let target = parts.uri.path_and_query().map_or("", PathAndQuery::as_str);
    let mut head = Head::request(parts.method, target.as_bytes());
    head.version = Version::HTTP_2;
    let authority = parts.uri.authority();
    if let Some(authority) = authority {
        head.push(Name::Host, b"host", normalise::without_user(authority.as_str().as_bytes()));
    }
    let is_kept = |name: &HeaderName| name != COOKIE && (name != HOST || authority.is_none());
    add_fields(&mut head, parts.headers.iter().filter(|(name, _)| is_kept(name)));
    // A client may send each cookie as a field of its own, and HTTP/1 servers read only one.
    let cookies: Vec<_> = parts.headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if !cookies.is_empty() {
        head.push(Name::Cookie, b"cookie", &cookies.join(&b"; "[..]));
    }
    normalise::request(&mut head);
    match head.body {
        Framing::Length(_) if has_ended => head.flaw = Some(Flaw::Length),
        Framing::Empty if !has_ended => head.body = open_framing(&head),
        _ => {}
    }
    head
}

pub fn read_answer(
    parts: &response::Parts,
    has_ended: bool,
    to_head_request: bool,
) -> Result<Head, Flaw> {
    let mut head = Head::answer(parts.status);
    head.version = Version::HTTP_2;
    add_fields(&mut head, parts.headers.iter());
    normalise::answer(&mut head, to_head_request)?;
    match head.body {
        Framing::UntilClose if has_ended => {
            head.set_length(0);
            head.body = Framing::Empty;
        }
        Framing::Empty if !has_ended && head.get(Name::ContentLength) == Some(b"0") => {
            head.body = open_framing(&head);
        }
        _ => {}
    }
    Ok(head)
}

/// For a stream that is still open, though it has no length or one of zero. Trailers may follow.
fn open_framing(head: &Head) -> Framing {
    if head.has(Name::ContentLength) { Framing::Length(0) } else { Framing::Chunked }
}

pub fn read_trailers(fields: &HeaderMap) -> Head {
    let mut head = Head::default();
    add_fields(&mut head, fields.iter());
    head
}

fn add_fields<'a>(
    head: &mut Head,
    fields: impl Iterator<Item = (&'a HeaderName, &'a HeaderValue)>,
) {
    for (name, value) in fields {
        let spelling = name.as_str().as_bytes();
        head.push(Name::of(spelling), spelling, value.as_bytes().trim_ascii());
    }
}

pub fn write_request(head: &Head, scheme: Scheme) -> Result<Request<()>, Flaw> {
    let authority = Authority::try_from(head.get(Name::Host).unwrap_or_default());
    let target = PathAndQuery::try_from(head.target())
        .or_else(|_| percent_encode(head.target(), ODD_IN_TARGET).to_string().try_into());
    let uri = Uri::builder().scheme(scheme).authority(authority.map_err(|_| Flaw::Host)?);
    let uri = uri.path_and_query(target.map_err(|_| Flaw::Target)?).build();
    let mut request = Request::new(());
    *request.method_mut() = head.method.clone();
    *request.uri_mut() = uri.map_err(|_| Flaw::Target)?;
    *request.version_mut() = Version::HTTP_2;
    *request.headers_mut() = write_fields(head);
    Ok(request)
}

pub fn write_answer(head: &Head) -> Response<()> {
    let mut response = Response::new(());
    *response.status_mut() = head.status;
    *response.headers_mut() = write_fields(head);
    response
}

/// Leaves out what HTTP/2 says in other ways, or forbids.
pub fn write_fields(head: &Head) -> HeaderMap {
    // The values are slices of this one copy.
    let bytes = Bytes::copy_from_slice(&head.bytes);
    let mut fields = HeaderMap::try_with_capacity(head.lines.len()).unwrap_or_default();
    for line in &head.lines {
        if line.name == Name::Host || (line.name.is_hop_by_hop() && line.name != Name::Te) {
            continue;
        }
        let name = HeaderName::from_bytes(&bytes[line.start as usize..line.colon as usize]);
        let value = bytes.slice(line.value as usize..line.end as usize);
        if let (Ok(name), Ok(value)) = (name, HeaderValue::from_maybe_shared(value)) {
            // A map is full only past the 24,000 names that h2 cannot have delivered.
            let _ = fields.try_append(name, value);
        }
    }
    fields
}
