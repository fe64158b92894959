//! Lists that are fetched on a timer. Whatever goes wrong, the last good list stays.

mod download;
mod file;

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use sidegate_lists::{self as lists, Format, Label, Reading};
use sidegate_shared::{
    problems::{Problem, Problems},
    table::Table,
    target_map::join,
    time::{Expiry, now_ms},
};
use tokio::task::{JoinSet, block_in_place};
use xxhash_rust::xxh3::xxh3_64;

use self::{download::Validators, file::Watch};
use crate::{
    config::FeedConfig,
    engine::Engine,
    ledger::{List, Notes, Record, Source, Stamp, Topic, longest_of_each},
};

const RETRY: Duration = Duration::from_mins(1);
/// A feed that gives the time that is left says the same expiry a little differently at each fetch.
const SAME_EXPIRY_MS: u64 = 10_000;

/// What is stored about a feed, beside its entries.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FeedNote {
    /// A hash of the settings that the validators and `content` were got under.
    settings: u64,
    #[serde(flatten)]
    validators: Validators,
    /// A hash of the list. One that gives durations must not be read again, or they would start anew.
    content: u64,
    format: Option<Format>,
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
    pub fn start(engine: &Arc<Engine>, problems: &Arc<Problems>, configs: Vec<FeedConfig>) -> Self {
        let task = |feed: &FeedConfig| {
            keep_fresh(engine.clone(), feed.clone(), problems.guard(problem_topic(&feed.name)))
        };
        Self { _tasks: configs.iter().map(task).collect(), configs }
    }
}

pub fn problem_topic(name: &str) -> String {
    format!("feed {name}")
}

async fn keep_fresh(engine: Arc<Engine>, feed: FeedConfig, problem: Problem) {
    let summary = format!("the feed {} failed, and its last good list stays", feed.name);
    let mut watch = Watch::default();
    loop {
        let outcome = refresh(&engine, &feed, &mut watch).await;
        let worked = problem.track(&summary, outcome).is_some();
        tokio::time::sleep(if worked { feed.every.0 } else { feed.every.0.min(RETRY) }).await;
    }
}

async fn refresh(engine: &Arc<Engine>, feed: &FeedConfig, watch: &mut Watch) -> Result<()> {
    let options = lists::Options {
        encoding: feed.encoding.clone(),
        column: feed.column.clone(),
        ignore: feed.ignore.clone(),
    };
    let settings = xxh3_64(format!("{:?}", (&feed.url, feed.format, &options)).as_bytes());
    let stored = FeedNote::stored(&engine.view().notes, &feed.name);
    let was_crowdsec = stored.as_ref().map(|note| note.format == Some(Format::Crowdsec));
    let stored = stored.filter(|note| note.settings == settings);
    let mut note = FeedNote { settings, ..FeedNote::default() };
    let (bytes, is_whole) = match feed.path() {
        Some(path) => watch.read(path).await?,
        None => {
            let known = stored.as_ref().map(|note| &note.validators);
            let Some((bytes, validators)) = download::fetch(feed, known).await? else {
                return Ok(());
            };
            note.validators = validators;
            (bytes, true)
        }
    };
    note.content = if is_whole { xxh3_64(&bytes) } else { 0 };
    if is_whole && stored.as_ref().is_some_and(|stored| stored.content == note.content) {
        return Ok(());
    }

    let (format, reading) = block_in_place(|| lists::read(&bytes, feed.format, &options))?;
    // CrowdSec's decisions come and go, so there an empty list is no sign of a fault.
    let is_crowdsec = match format {
        Format::Crowdsec => {
            reading.entries > 0 || feed.format.is_some() || was_crowdsec != Some(false)
        }
        Format::Json => was_crowdsec == Some(true) && bytes.trim_ascii() == b"[]",
        _ => false,
    };
    drop(bytes);
    note.format = Some(if is_crowdsec { Format::Crowdsec } else { format });
    note.unreadable = reading.unreadable.count;
    note.samples = samples(&reading);
    ensure!(reading.entries > 0 || is_crowdsec, "it has no entries");
    let tolerated = (reading.entries / 100).max(5).min(reading.entries);
    ensure!(
        note.unreadable <= tolerated && reading.exceptions == 0,
        "{} of its lines cannot be read as {format} ({})",
        note.unreadable,
        note.samples.join("; ")
    );

    let mut turn = engine.long_turn().await;
    let source = Source::Feed(feed.name.clone());
    let known = turn.view.list(&source);
    // An error page can hold an address, such as the asker's own.
    let before = known.live_count(now_ms());
    ensure!(
        reading.entries > 2 || before < 100 || is_crowdsec,
        "it shrank from {before} entries to {}; if that is right, give the feed a new name",
        reading.entries
    );
    let entries = block_in_place(|| difference(&known, reading, turn.stamp, is_whole));
    if !entries.is_empty() || stored.as_ref() != Some(&note) {
        turn.change.lists.insert(source, List { cleared: 0, entries: entries.into() });
        let note = serde_json::to_string(&note).ok();
        turn.change.notes.set(Topic::Feed, &feed.name, turn.stamp, note);
        turn.observe().await;
    }
    ensure!(is_whole, "its file never stops changing, so only additions apply");
    Ok(())
}

fn samples(reading: &Reading) -> Vec<String> {
    let lines = reading.unreadable.lines.iter().take(3);
    lines.map(|(line, cause)| format!("line {line}: {cause}")).collect()
}

/// The records that turn the known list into the one that was read. A part of a list removes nothing.
fn difference(known: &List, reading: Reading, stamp: Stamp, is_whole: bool) -> Table<Arc<Record>> {
    let listed = longest_of_each(reading.groups, |Label { reason, expires }| Record {
        expires: expires.unwrap_or(Expiry::NEVER),
        reason,
        ..Record::plain(stamp)
    });
    let now = now_ms();
    let is_live = |(_, record): &(_, &Arc<Record>)| record.is_live(now);
    let removal = Arc::new(Record::removal(stamp));
    let pairs = join(known.entries.iter().filter(is_live), listed.iter().filter(is_live));
    Table::from_sorted(pairs.filter_map(|(target, old, new)| match (old, new) {
        (Some(old), Some(new)) => {
            let same_end = old.expires.0.abs_diff(new.expires.0) < SAME_EXPIRY_MS;
            (!same_end || old.reason != new.reason).then_some((target, new))
        }
        (None, new) => Some((target, new?)),
        (Some(_), None) => is_whole.then_some((target, &removal)),
    }))
}
