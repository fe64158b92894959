//! Reads bans, allow entries and the audit trail. Searches by address use the lists' order, not a scan.

use std::sync::Arc;

use itertools::{Either, Itertools};
use sidegate_proto as pb;
use sidegate_shared::{
    blacklist::{Layer, Verdict},
    target::Target,
    time::{Expiry, now_ms, rfc3339},
};
use tokio::task::block_in_place;
use tonic::Status;

use super::bans::Kind;
use crate::{
    engine::{Engine, View},
    ledger::{Audit, Record, SetNote, Source, Topic},
    role::Roles,
    stats::traffic::Traffic,
};

type Found<'a> = (Target, &'a Source, &'a Record);

/// The view, unless it is that of a store that was never read, which would pass for an empty list.
pub fn readable(roles: &Roles) -> Result<Arc<View>, Status> {
    let view = roles.view();
    if view.notes.get(Topic::Store, "id").is_none() {
        roles.active()?;
    }
    Ok(view)
}

/// Live entries from `from` on, by target and then by source.
pub fn search(
    view: &View,
    wanted: impl Fn(&Source) -> bool,
    within: Option<Target>,
    from: Target,
) -> impl Iterator<Item = Found<'_>> {
    let now = now_ms();
    let lists = view.sources().filter(|(source, ..)| wanted(source)).map(|(source, list, _)| {
        let entries = match within {
            Some(within) => Either::Left(list.entries.overlapping(within, from)),
            None => Either::Right(list.entries.iter_from(from)),
        };
        entries
            .filter(move |(_, record)| record.is_live(now))
            .map(move |(target, record)| (target, source, &**record))
    });
    lists.kmerge()
}

pub fn expires_at(record: &Record) -> String {
    if record.expires == Expiry::NEVER { String::new() } else { rfc3339(record.expires.0) }
}

fn describe(roles: &Roles, view: &View, (target, source, record): Found<'_>) -> pb::Entry {
    let mut entry = pb::Entry {
        target: target.to_string(),
        source: source.to_string(),
        reason: record.reason.clone(),
        author: record.author.clone(),
        expires_at: expires_at(record),
        ..pb::Entry::default()
    };
    let mut notes = Vec::from_iter(
        view.holds_back(source, target).map(|hazard| format!("held back: {hazard}")),
    );
    if view.layer_of(source) == Some(Layer::DryRun) {
        notes.push("dry run".to_owned());
    }
    if view.has_left(source) {
        notes.push(
            "its source has left the config; `sidegate status` says what it waits for".to_owned(),
        );
    }
    match source {
        Source::Set(key) => {
            let findings = roles.findings(key);
            if findings.missing.get(target).is_none() {
                entry.removal_commands = view
                    .config
                    .set(key)
                    .map(|set| findings.removal_commands(set, target))
                    .unwrap_or_default();
            } else if SetNote::stored(&view.notes, key).is_some_and(|note| note.hold.is_some()) {
                notes.push(format!(
                    "gone from Redis, but the set is on hold: `sidegate ban release {key}` lifts it"
                ));
            } else {
                notes.push("gone from Redis; its removal is waiting for the set to be quiet, or for its tag to change".to_owned());
            }
        }
        Source::Feed(_) => {}
        _ => entry.created_at = rfc3339(record.since_ms()),
    }
    entry.note = notes.join("; ");
    entry
}

/// Up to 100 entries that share an address with any of the targets.
pub fn overlapping(
    roles: &Roles,
    kind: Kind,
    targets: impl Iterator<Item = Target>,
) -> Vec<pb::Entry> {
    let view = roles.view();
    let found = targets.flat_map(|target| {
        search(&view, |source| kind.includes(source), Some(target), Target::MIN)
    });
    found
        .unique_by(|&(target, source, _)| (target, source))
        .take(100)
        .map(|found| describe(roles, &view, found))
        .collect()
}

pub fn page_size(asked: u32) -> usize {
    if asked == 0 { 100 } else { asked.min(1000) as usize }
}

fn optional<T: std::str::FromStr<Err: ToString>>(text: &str) -> Result<Option<T>, Status> {
    (!text.is_empty())
        .then(|| text.parse())
        .transpose()
        .map_err(|error: T::Err| Status::invalid_argument(error.to_string()))
}

fn bad_page_token() -> Status {
    Status::invalid_argument("the page token is not one that this call gave out")
}

/// A target, a writer and a source, of which only the last can hold a space.
fn parse_page_token(token: &str) -> Option<(Target, Source)> {
    let [target, writer, source] = token.splitn(3, ' ').collect_array()?;
    Some((target.parse().ok()?, source.parse::<Source>().ok()?.by(Some(writer))))
}

pub fn list(
    roles: &Roles,
    kind: Kind,
    request: &pb::ListRequest,
) -> Result<pb::ListResponse, Status> {
    let view = readable(roles)?;
    let within: Option<Target> = optional(&request.target)?;
    let only: Option<Source> = optional(&request.source)?;
    if let Some(source @ (Source::List(..) | Source::Set(_) | Source::Feed(_))) = &only
        && (view.layer_of(source).is_none()
            || (!source.is_copy() && view.parts_of(source).next().is_none()))
    {
        return Err(Status::not_found(format!(
            "there is no source {source}; `sidegate status` lists them"
        )));
    }
    let start: (Target, Source) = match request.page_token.as_str() {
        "" => (Target::MIN, Source::Allow),
        token => parse_page_token(token).ok_or_else(bad_page_token)?,
    };
    let text = request.reason.to_lowercase();
    let has_reason = |record: &Record| {
        text.is_empty()
            || (record.reason.len() >= text.len() && record.reason.to_lowercase().contains(&text))
    };
    let wanted = |source: &Source| {
        kind.includes(source)
            && only.as_ref().is_none_or(|only| source.is_part_of(only))
            && view.lists[source].entries.values().any(|record| has_reason(record))
    };
    block_in_place(|| {
        let mut found =
            search(&view, wanted, within, start.0).filter(|&(target, source, record)| {
                (target, source) >= (start.0, &start.1) && has_reason(record)
            });
        Ok(pb::ListResponse {
            entries: found
                .by_ref()
                .take(page_size(request.page_size))
                .map(|found| describe(roles, &view, found))
                .collect(),
            next_page_token: found
                .next()
                .map(|(target, source, _)| {
                    format!("{target} {} {source}", source.writer().unwrap_or_default())
                })
                .unwrap_or_default(),
        })
    })
}

pub fn explain(
    roles: &Roles,
    traffic: &Traffic,
    address: &str,
) -> Result<pb::ExplainResponse, Status> {
    let target = optional::<Target>(address)?.filter(|target| target.first() == target.last());
    let target = target.ok_or_else(|| {
        Status::invalid_argument("give one address; `sidegate ban list NETWORK` searches a network")
    })?;
    let verdict = match readable(roles)?.blacklist.verdict(target.first(), now_ms) {
        Verdict::Allowed => "allowed",
        Verdict::Banned => "refused",
        Verdict::WouldBan => "would refuse",
        Verdict::Unlisted => "served",
    };
    Ok(pb::ExplainResponse {
        address: target.to_string(),
        verdict: verdict.to_owned(),
        bans: overlapping(roles, Kind::Ban, [target].into_iter()),
        allows: overlapping(roles, Kind::Allow, [target].into_iter()),
        traffic: traffic.of_client(target.first()),
    })
}

pub async fn audit(
    roles: &Roles,
    engine: &Engine,
    request: &pb::AuditRequest,
) -> Result<pb::AuditResponse, Status> {
    readable(roles)?;
    let newest: u64 =
        optional(&request.page_token).map_err(|_| bad_page_token())?.unwrap_or(u64::MAX);
    let size = page_size(request.page_size);
    let mut trail = engine.audit(newest, size + 1).await.into_iter();
    let entries = trail.by_ref().take(size).map(|(stamp, entry)| {
        let Audit { author, action, subject, reason } = entry;
        pb::AuditEntry { time: rfc3339(stamp / 1000), author, action, subject, reason }
    });
    Ok(pb::AuditResponse {
        entries: entries.collect(),
        next_page_token: trail.next().map(|(stamp, _)| stamp.to_string()).unwrap_or_default(),
    })
}
