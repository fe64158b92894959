//! Fetches a feed over HTTP. Errors leave out the URL, which may hold a key.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use reqwest::redirect::Policy;
use serde::{Deserialize, Serialize};
use sidegate_lists::{MAX_BYTES, TOO_LARGE};
use sidegate_proto::connect::Secret;

use crate::config::FeedConfig;

const TIMEOUT: Duration = Duration::from_mins(2);

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Validators {
    etag: Option<String>,
    last_modified: Option<String>,
}

fn own_headers(feed: &FeedConfig) -> Result<HeaderMap> {
    let Some(file) = &feed.headers_file else { return Ok(HeaderMap::new()) };
    let parse = |line: &String| {
        let (name, value) = line.split_once(':')?;
        Some((HeaderName::try_from(name.trim()).ok()?, HeaderValue::try_from(value.trim()).ok()?))
    };
    let headers: Option<_> = Secret::File(file.clone()).values()?.iter().map(parse).collect();
    headers.context("each line of headers_file must read as \"Name: value\"")
}

/// `None` if it has not changed since it had the `known` validators.
pub async fn fetch(
    feed: &FeedConfig,
    known: Option<&Validators>,
) -> Result<Option<(Vec<u8>, Validators)>> {
    let mut headers = own_headers(feed)?;
    // A redirect could carry the key to another host.
    let redirects = if headers.is_empty() { Policy::default() } else { Policy::none() };
    if let Some(Validators { etag, last_modified }) = known {
        let conditions =
            [(header::IF_NONE_MATCH, etag), (header::IF_MODIFIED_SINCE, last_modified)];
        for (name, value) in conditions {
            if let Some(Ok(value)) = value.as_deref().map(HeaderValue::from_str) {
                headers.insert(name, value);
            }
        }
    }
    let client = reqwest::Client::builder()
        .user_agent(concat!("sidegate/", env!("CARGO_PKG_VERSION")))
        .timeout(TIMEOUT)
        .redirect(redirects)
        .https_only(feed.url.starts_with("https:"))
        .build()?;
    let mut response =
        client.get(&feed.url).headers(headers).send().await.map_err(reqwest::Error::without_url)?;
    if response.status() == StatusCode::NOT_MODIFIED && known.is_some() {
        return Ok(None);
    }
    ensure!(response.status() == StatusCode::OK, "it answered {}", response.status());
    ensure!(response.content_length().is_none_or(|length| length <= MAX_BYTES), TOO_LARGE);
    let [etag, last_modified] = [header::ETAG, header::LAST_MODIFIED]
        .map(|name| Some(response.headers().get(name)?.to_str().ok()?.to_owned()));
    let framed = response.content_length().is_some()
        || response.headers().contains_key(header::TRANSFER_ENCODING);
    let mut bytes = Vec::new();
    while let Some(chunk) =
        response.chunk().await.map_err(reqwest::Error::without_url).context("it was cut off")?
    {
        bytes.extend_from_slice(&chunk);
        ensure!(bytes.len() as u64 <= MAX_BYTES, TOO_LARGE);
    }
    let ends_well = matches!(bytes.last(), None | Some(b'\n' | b'\0' | b'}' | b']'));
    ensure!(framed || ends_well || bytes == b"null", "it was cut off in the middle of a line");
    Ok(Some((bytes, Validators { etag, last_modified })))
}
