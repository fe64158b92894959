//! Lists that are fetched on a timer. Whatever goes wrong, the last good list stays.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use serde::{Deserialize, Serialize};
use sidegate_proto::connect::Secret;
use sidegate_shared::{
    lists::{self, MAX_BYTES},
    table::Table,
    target_map::join,
};
use tokio::task::{JoinSet, block_in_place};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Plane,
    config::FeedConfig,
    ledger::{List, Notes, Record, Source, Topic},
};

const TIMEOUT: Duration = Duration::from_secs(120);
const RETRY: Duration = Duration::from_secs(60);

/// What is stored about a feed, beside its entries.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct FeedNote {
    /// A hash of the settings that the validators were got under.
    settings: u64,
    etag: Option<String>,
    last_modified: Option<String>,
    pub unreadable: usize,
    pub samples: Vec<String>,
}

impl FeedNote {
    pub fn stored(notes: &Notes, name: &str) -> Option<Self> {
        serde_json::from_str(notes.get(Topic::Feed, name)?).ok()
    }
}

/// The feeds of the active control plane. They stop when this is dropped.
pub struct Feeds {
    pub configs: Vec<FeedConfig>,
    _tasks: JoinSet<()>,
}

impl Feeds {
    pub fn start(plane: &Arc<Plane>, configs: Vec<FeedConfig>) -> Self {
        plane.problems.forget("feed ");
        Self {
            _tasks: configs.iter().map(|feed| keep_fresh(plane.clone(), feed.clone())).collect(),
            configs,
        }
    }
}

async fn keep_fresh(plane: Arc<Plane>, feed: FeedConfig) {
    let (topic, summary) = (
        format!("feed {}", feed.name),
        format!("the feed {} failed, and its last good list stays", feed.name),
    );
    loop {
        let worked = plane.problems.track(&topic, &summary, refresh(&plane, &feed).await).is_some();
        tokio::time::sleep(if worked { feed.every.0 } else { feed.every.0.min(RETRY) }).await;
    }
}

async fn refresh(plane: &Plane, feed: &FeedConfig) -> Result<()> {
    let settings = xxh3_64(format!("{:?}", (&feed.url, &feed.encoding, &feed.column)).as_bytes());
    let stored = FeedNote::stored(&plane.engine.view().notes, &feed.name)
        .filter(|note| note.settings == settings);
    let mut note = FeedNote { settings, ..FeedNote::default() };
    let bytes = match feed.path() {
        Some(path) => Some(
            block_in_place(|| lists::load_file(path))
                .with_context(|| format!("cannot read {}", path.display()))?,
        ),
        None => download(feed, stored.as_ref(), &mut note).await?,
    };
    let Some(bytes) = bytes else { return Ok(()) };
    ensure!(bytes.len() as u64 <= MAX_BYTES, lists::TOO_LARGE);

    let reading = block_in_place(|| {
        lists::read(
            &bytes,
            &lists::Options {
                encoding: feed.encoding.clone(),
                column: feed.column.clone(),
                targets_only: true,
            },
        )
    })?;
    drop(bytes);
    note.unreadable = reading.unreadable.count;
    note.samples = reading
        .unreadable
        .lines
        .iter()
        .take(3)
        .map(|(line, cause)| format!("line {line}: {cause}"))
        .collect();
    ensure!(reading.entries > 0, "it has no entries");
    let tolerated = (reading.entries / 100).max(5).min(reading.entries);
    ensure!(
        note.unreadable <= tolerated,
        "{} of its lines cannot be read ({})",
        note.unreadable,
        note.samples.join("; ")
    );
    let listed: Table<()> = block_in_place(|| {
        reading.groups.into_values().flat_map(|targets| targets.into_sorted()).collect()
    });

    let (mut turn, source) = (plane.engine.turn().await, Source::Feed(feed.name.clone()));
    let known = turn.ledger().lists.get(&source).cloned().unwrap_or_default();
    // An error page can hold an address, such as the asker's own.
    let before = known.live_count(0);
    ensure!(
        listed.len() > 2 || before < 100,
        "it shrank from {before} entries to {}; if that is right, give the feed a new name",
        listed.len()
    );
    let [added, removed] = [Record::plain(turn.stamp), Record::removal(turn.stamp)].map(Arc::new);
    let difference = join(known.live_targets(0).map(|target| (target, ())), listed.iter())
        .filter_map(|(target, before, now)| match (before, now) {
            (None, _) => Some((target, &added)),
            (_, None) => Some((target, &removed)),
            _ => None,
        });
    let entries: Table<Arc<Record>> = block_in_place(|| Table::from_sorted(difference));
    if !entries.is_empty() || stored.as_ref() != Some(&note) {
        turn.change.lists.insert(source, List { cleared: 0, entries: entries.into() });
        turn.change.notes.set(
            Topic::Feed,
            &feed.name,
            turn.stamp,
            serde_json::to_string(&note).ok(),
        );
        turn.observe().await;
    }
    Ok(())
}

/// `None` if it has not changed. Errors leave out the URL, which may hold a key.
async fn download(
    feed: &FeedConfig,
    stored: Option<&FeedNote>,
    note: &mut FeedNote,
) -> Result<Option<Vec<u8>>> {
    let mut headers = HeaderMap::new();
    for line in feed
        .headers_file
        .iter()
        .map(|file| Secret::File(file.clone()).values())
        .next()
        .transpose()?
        .unwrap_or_default()
    {
        let parse = |(name, value): (&str, &str)| {
            Some((
                HeaderName::try_from(name.trim()).ok()?,
                HeaderValue::try_from(value.trim()).ok()?,
            ))
        };
        headers.extend([line
            .split_once(':')
            .and_then(parse)
            .context("each line of headers_file must read as \"Name: value\"")?]);
    }
    // A redirect could carry the key to another host.
    let redirects = if headers.is_empty() {
        reqwest::redirect::Policy::default()
    } else {
        reqwest::redirect::Policy::none()
    };
    let validators = stored.map(|note| {
        [(header::IF_NONE_MATCH, &note.etag), (header::IF_MODIFIED_SINCE, &note.last_modified)]
    });
    headers.extend(
        validators
            .into_iter()
            .flatten()
            .filter_map(|(name, value)| Some((name, value.as_ref()?.parse::<HeaderValue>().ok()?))),
    );
    let client = reqwest::Client::builder()
        .user_agent(concat!("sidegate/", env!("CARGO_PKG_VERSION")))
        .timeout(TIMEOUT)
        .redirect(redirects);
    let client = client.https_only(feed.url.starts_with("https:")).build()?;
    let mut response =
        client.get(&feed.url).headers(headers).send().await.map_err(reqwest::Error::without_url)?;
    if response.status() == StatusCode::NOT_MODIFIED && stored.is_some() {
        return Ok(None);
    }
    ensure!(response.status() == StatusCode::OK, "it answered {}", response.status());
    ensure!(
        response.content_length().is_none_or(|length| length <= MAX_BYTES),
        "it is larger than 1 GiB, which is the limit"
    );
    [note.etag, note.last_modified] = [header::ETAG, header::LAST_MODIFIED]
        .map(|name| Some(response.headers().get(name)?.to_str().ok()?.to_owned()));
    let framed = response.content_length().is_some()
        || response.headers().contains_key(header::TRANSFER_ENCODING);
    let mut bytes = Vec::new();
    while bytes.len() as u64 <= MAX_BYTES
        && let Some(chunk) =
            response.chunk().await.map_err(reqwest::Error::without_url).context("it was cut off")?
    {
        bytes.extend_from_slice(&chunk);
    }
    ensure!(
        framed || matches!(bytes.last(), None | Some(b'\n' | b'\0' | b'}' | b']')),
        "it was cut off in the middle of a line"
    );
    Ok(Some(bytes))
}
