//! Refuses requests that upstreams could read in two ways.

use std::net::Ipv6Addr;

use http::{HeaderValue, Method, Version, header, request::Parts};

use super::refusal::Refusal;

pub const BAD_HOST: Refusal = Refusal::Malformed("the request must have one valid Host");

/// Leaves the target in origin form, with the host in `Host`.
pub fn normalise(head: &mut Parts) -> Result<(), Refusal> {
    if head.method == Method::CONNECT || !head.uri.path().starts_with('/') {
        return Err(Refusal::Malformed("the request's target must be a path"));
    }
    let mut hosts = head.headers.get_all(header::HOST).iter();
    let (host, another) = (hosts.next(), hosts.next());
    if another.is_some() || host.is_some_and(|host| !is_host(host.as_bytes())) {
        return Err(BAD_HOST);
    }
    if let Some(authority) = head.uri.authority() {
        let host = authority.as_str().rsplit('@').next().filter(|host| is_host(host.as_bytes()));
        let host = host.and_then(|host| HeaderValue::from_str(host).ok()).ok_or(BAD_HOST)?;
        head.headers.insert(header::HOST, host);
        let target = head.uri.path_and_query().filter(|target| target.as_str().starts_with('/'));
        head.uri = match target {
            Some(target) => target.clone().into(),
            None => {
                format!("/?{}", head.uri.query().unwrap_or_default()).parse().unwrap_or_default()
            }
        };
    } else if host.is_none() && head.version != Version::HTTP_10 {
        return Err(BAD_HOST);
    }
    let mut codings = head.headers.get_all(header::TRANSFER_ENCODING).iter();
    if codings.next().is_some_and(|coding| !is_chunked(coding) || codings.next().is_some()) {
        return Err(Refusal::UnknownCoding);
    }
    Ok(())
}

pub fn is_chunked(coding: &HeaderValue) -> bool {
    coding.as_bytes().eq_ignore_ascii_case(b"chunked")
}

/// A name or a bracketed IPv6 address, and perhaps a port (RFC 3986, 3.2.2).
fn is_host(host: &[u8]) -> bool {
    let digits = host.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    let in_name = |byte: &u8| {
        byte.is_ascii_alphanumeric()
            || matches!(byte, b'!' | b'$'..=b'.' | b';' | b'=' | b'_' | b'~')
    };
    match host[..host.len() - digits].strip_suffix(b":").unwrap_or(host) {
        [] => false,
        [b'[', address @ .., b']'] => {
            str::from_utf8(address).is_ok_and(|address| address.parse::<Ipv6Addr>().is_ok())
        }
        name => name.iter().all(in_name),
    }
}

#[cfg(test)]
mod tests {
    use super::is_host;

    #[test]
    fn a_host_is_a_name_or_an_address_with_at_most_a_port() {
        for host in ["a", "a_b.example.", "192.0.2.1", "192.0.2.1:80", "a:", "[::1]", "[::1]:80"] {
            assert!(is_host(host.as_bytes()), "{host}");
        }
        for host in
            ["", ":80", "a:x.b", "a:80:90", "::1", "[::1", "[a]", "<a>", "a/b", "a@b", "a b"]
        {
            assert!(!is_host(host.as_bytes()), "{host}");
        }
    }
}
