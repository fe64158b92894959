//! A request's head, kept for as many attempts as it takes.
//!
//! The first attempt gets the head itself. For any later one it is rebuilt from a flat copy,
//! which costs far less to make than a clone of the header map, and is rarely needed.

use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version, request::Parts};

pub struct Draft {
    headers: Option<HeaderMap>,
    /// `name:value` and a line feed for each header; neither can hold one.
    copy: Vec<u8>,
    method: Method,
    uri: Uri,
    pub version: Version,
}

impl Draft {
    pub fn new(Parts { headers, method, uri, version, .. }: Parts) -> Self {
        let mut copy = Vec::with_capacity(1024);
        for (name, value) in &headers {
            copy.extend_from_slice(name.as_str().as_bytes());
            copy.push(b':');
            copy.extend_from_slice(value.as_bytes());
            copy.push(b'\n');
        }
        Self { headers: Some(headers), copy, method, uri, version }
    }

    pub fn headers(&mut self) -> &mut HeaderMap {
        self.headers.get_or_insert_with(|| {
            let field = |line: &[u8]| {
                let (name, value) = line.split_at(line.iter().position(|&byte| byte == b':')?);
                Some((
                    HeaderName::from_bytes(name).ok()?,
                    HeaderValue::from_bytes(&value[1..]).ok()?,
                ))
            };
            self.copy.split(|&byte| byte == b'\n').filter_map(field).collect()
        })
    }

    pub fn take(&mut self) -> Parts {
        let (mut head, ()) = Request::new(()).into_parts();
        (head.method, head.uri, head.version) =
            (self.method.clone(), self.uri.clone(), self.version);
        std::mem::swap(&mut head.headers, self.headers());
        self.headers = None;
        head
    }
}
