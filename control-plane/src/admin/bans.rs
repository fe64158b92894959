//! Adds and removes bans and allow entries.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;
use sidegate_proto as pb;
use sidegate_shared::{
    policy::{NAME_RULE, is_name},
    table::{Table, TargetSet},
    target::Target,
    time::{Expiry, now_ms},
};
use tokio::task::block_in_place;
use tonic::{Status, Streaming};

use super::{
    change::{Call, Patience, optional_duration},
    listing,
};
use crate::{
    MAX_LIST_ENTRIES,
    config::Config,
    ledger::{List, Record, Source},
};

const MAX_NAMED_LISTS: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Ban,
    Allow,
}

impl Kind {
    pub fn includes(self, source: &Source) -> bool {
        (*source == Source::Allow) == (self == Self::Allow)
    }

    fn action(self, verb: &str) -> String {
        format!("{} {verb}", if self == Self::Allow { "allow" } else { "ban" })
    }
}

/// Targets for one list, checked as they arrive and stored together.
pub struct Addition {
    source: Source,
    replace: bool,
    force: bool,
    duration: Option<std::time::Duration>,
    reason: String,
    patience: Patience,
    targets: TargetSet,
}

impl Addition {
    fn new(call: &Call, source: Source, request: &pb::ImportRequest) -> Result<Self, Status> {
        if request.force && !call.may_force {
            return Err(Status::permission_denied("force takes a token with the role admin"));
        }
        Ok(Self {
            source,
            replace: request.replace,
            force: request.force,
            duration: optional_duration(&request.duration)?,
            reason: request.reason.clone(),
            patience: Patience::of(request.wait.as_ref(), &request.reason)?,
            targets: TargetSet::default(),
        })
    }

    fn extend(&mut self, texts: &[String], config: &Config) -> Result<(), Status> {
        if self.targets.inserted() + texts.len() > MAX_LIST_ENTRIES {
            return Err(Status::resource_exhausted(format!(
                "one call takes at most {MAX_LIST_ENTRIES} targets; nothing was changed"
            )));
        }
        for text in texts {
            let target = parse(text, self.targets.inserted())?;
            // Allowing a trusted proxy is harmless, but allowing half the world is not.
            let hazard = config
                .hazard(target)
                .filter(|_| self.source != Source::Allow || target.is_very_wide());
            if let Some(hazard) = hazard.filter(|_| !self.force) {
                return Err(Status::failed_precondition(format!(
                    "{target}: {hazard}; use --force if you mean it; nothing was changed"
                )));
            }
            self.targets.insert(target);
        }
        Ok(())
    }

    pub async fn store(self, call: Call) -> Result<pb::AddResponse, Status> {
        let targets = block_in_place(|| self.targets.into_table());
        let (mut turn, view) = call.turn().await?;
        let (old, now) = (view.lists.get(&self.source).cloned().unwrap_or_default(), now_ms());
        let named = view
            .lists
            .iter()
            .filter(|(source, list)| matches!(source, Source::List(_)) && !list.entries.is_empty());
        if matches!(self.source, Source::List(_))
            && old.entries.is_empty()
            && named.count() >= MAX_NAMED_LISTS
        {
            return Err(Status::resource_exhausted(format!(
                "there can be at most {MAX_NAMED_LISTS} named lists"
            )));
        }

        if !self.replace && old.entries.len() + targets.len() > MAX_LIST_ENTRIES {
            call.plane.metrics.bound_reached("list_entries");
            return Err(Status::resource_exhausted(format!(
                "a list holds at most {MAX_LIST_ENTRIES} entries, counting those that ended in the last 30 days"
            )));
        }

        let expires = self.duration.map_or(Expiry::NEVER, Expiry::after);
        let record = Record {
            expires,
            reason: self.reason.clone(),
            author: call.author.clone(),
            ..Record::plain(turn.stamp)
        };
        let all = || targets.iter().map(|(target, ())| target);
        let (list, unchanged, removed) = block_in_place(|| {
            if self.replace {
                let kept = all().filter(|&target| old.live(target, now).is_some()).count();
                return (
                    List { cleared: turn.stamp, ..List::of(all(), record) },
                    kept,
                    old.live_count(now) - kept,
                );
            }
            // A shorter entry never cuts a longer one short. That one is stamped anew, so that no older removal undoes this call.
            let (record, mut renewed, mut unchanged) = (Arc::new(record), BTreeMap::new(), 0);
            let entries = Table::from_sorted(all().map(|target| {
                match old.live(target, now).filter(|old| old.expires >= expires) {
                    Some(longer) => {
                        unchanged += 1;
                        (
                            target,
                            Arc::clone(renewed.entry(longer).or_insert_with(|| {
                                Arc::new(Record { stamp: turn.stamp, ..longer.clone() })
                            })),
                        )
                    }
                    None => (target, record.clone()),
                }
            }));
            (List { cleared: 0, entries: entries.into() }, unchanged, 0)
        });
        let kind = if self.source == Source::Allow { Kind::Allow } else { Kind::Ban };
        if self.replace || !list.entries.is_empty() {
            let mut subject = summary(list.entries.targets(), list.entries.len());
            if let Source::List(name) = &self.source {
                subject += &format!(" in list {name}");
            }
            if let Some(duration) = self.duration {
                subject += &format!(" for {}", humantime::format_duration(duration));
            }
            turn.audit(
                &call.author,
                &kind.action(if self.replace { "replace" } else { "add" }),
                subject,
                &self.reason,
            );
            turn.change.lists.insert(self.source, list);
        }
        let version = call.commit(turn).await?;
        let outranked = all().take(if kind == Kind::Ban { 1000 } else { 0 });
        Ok(pb::AddResponse {
            added: (targets.len() - unchanged) as u64,
            unchanged: unchanged as u64,
            removed: removed as u64,
            allowed: listing::overlapping(&call.plane, Kind::Allow, outranked),
            enforcement: Some(call.enforcement(version, self.patience, &[]).await),
        })
    }
}

pub async fn add(
    call: Call,
    kind: Kind,
    request: pb::AddRequest,
) -> Result<pb::AddResponse, Status> {
    let pb::AddRequest { targets, duration, reason, force, wait } = request;
    require_targets(&targets)?;
    let source = if kind == Kind::Allow { Source::Allow } else { Source::Manual };
    let mut addition = Addition::new(
        &call,
        source,
        &pb::ImportRequest { duration, reason, force, wait, ..Default::default() },
    )?;
    addition.extend(&targets, &call.plane.engine.view().config)?;
    addition.store(call).await
}

pub async fn gather(
    call: &Call,
    mut requests: Streaming<pb::ImportRequest>,
) -> Result<Addition, Status> {
    let (view, _) = call.plane.engine.active()?;
    let first =
        requests.message().await?.ok_or_else(|| Status::invalid_argument("the stream is empty"))?;
    let source = match first.list.as_str() {
        "" if first.replace => {
            return Err(Status::invalid_argument("replace needs the name of a list"));
        }
        "" => Source::Manual,
        name if is_name(name) => Source::List(name.to_owned()),
        name => return Err(Status::invalid_argument(format!("list {name:?}: {NAME_RULE}"))),
    };
    let mut addition = Addition::new(call, source, &first)?;
    addition.extend(&first.targets, &view.config)?;
    while let Some(request) = requests.message().await? {
        addition.extend(&request.targets, &view.config)?;
    }
    // tonic shows a cancelled stream as one that ended. hyper drops this call at its next pause if it was cancelled.
    tokio::task::yield_now().await;
    Ok(addition)
}

pub async fn remove(
    call: Call,
    kind: Kind,
    request: pb::RemoveRequest,
) -> Result<pb::RemoveResponse, Status> {
    require_targets(&request.targets)?;
    let patience = Patience::of(request.wait.as_ref(), &request.reason)?;
    let targets: Table<()> =
        request.targets.iter().enumerate().map(|(index, text)| parse(text, index)).try_collect()?;
    let all = || targets.iter().map(|(target, ())| target);
    let (mut turn, view) = call.turn().await?;
    let now = now_ms();
    for (source, list) in view
        .lists
        .iter()
        .filter(|(source, _)| kind.includes(source) && !matches!(source, Source::Set(_)))
    {
        let removals = List::of(
            all().filter(|&target| list.live(target, now).is_some()),
            Record::removal(turn.stamp),
        );
        if !removals.entries.is_empty() {
            turn.change.lists.insert(source.clone(), removals);
        }
    }
    let (found, not_found): (Vec<_>, Vec<_>) = all().partition(|&target| {
        turn.change.lists.values().any(|list| list.entries.get(target).is_some())
    });
    // Written even where nothing is found, in case a ban that Redis lost is brought back later.
    let own = if kind == Kind::Allow { Source::Allow } else { Source::Manual };
    turn.change.lists.insert(own, List::of(all(), Record::removal(turn.stamp)));
    if !found.is_empty() {
        turn.audit(
            &call.author,
            &kind.action("remove"),
            summary(found.iter().copied(), found.len()),
            &request.reason,
        );
    }
    let version = call.commit(turn).await?;
    Ok(pb::RemoveResponse {
        removed: found.len() as u64,
        not_found: not_found.iter().map(Target::to_string).collect(),
        remaining: listing::overlapping(&call.plane, kind, all()),
        enforcement: Some(call.enforcement(version, patience, &[]).await),
    })
}

fn require_targets(targets: &[String]) -> Result<(), Status> {
    if targets.is_empty() {
        Err(Status::invalid_argument("give at least one target"))
    } else {
        Ok(())
    }
}

fn parse(text: &str, index: usize) -> Result<Target, Status> {
    text.parse().map_err(|error| {
        Status::invalid_argument(format!("target {}: {error}; nothing was changed", index + 1))
    })
}

fn summary(targets: impl Iterator<Item = Target>, count: usize) -> String {
    const SHOWN: usize = 5;
    let shown = targets.take(SHOWN).join(", ");
    match count {
        0 => "nothing".to_owned(),
        1..=SHOWN => shown,
        _ => format!("{shown} and {} more", count - SHOWN),
    }
}
