//! Adds and removes bans and allow entries.

use std::sync::Arc;

use itertools::Itertools;
use sidegate_proto as pb;
use sidegate_shared::{table::Table, target::Target, time::now_ms};
use tonic::Status;

use super::{
    addition::Addition,
    call::{Call, Waiting},
    listing,
};
use crate::{
    engine::{FEW, Reservation, Scope},
    ledger::{Ledger, List, Record, Source},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Ban,
    Allow,
}

impl Kind {
    pub fn includes(self, source: &Source) -> bool {
        (*source == Source::Allow) == (self == Self::Allow)
    }

    pub fn action(self, verb: &str) -> String {
        format!("{} {verb}", if self == Self::Allow { "allow" } else { "ban" })
    }
}

pub async fn add(
    call: Call,
    kind: Kind,
    request: pb::AddRequest,
) -> Result<pb::AddResponse, Status> {
    let pb::AddRequest { targets, duration, reason, force, wait } = request;
    require_targets(&targets)?;
    let source = if kind == Kind::Allow { Source::Allow } else { Source::Manual(None) };
    let request = pb::ImportRequest {
        targets,
        duration,
        reason,
        force,
        wait,
        include_private: true,
        ..Default::default()
    };
    let mut addition = Addition::new(&call, source, &request)?;
    addition.extend(request, &call.engine.view().config)?;
    addition.store(call).await
}

pub async fn remove(
    call: Call,
    kind: Kind,
    request: pb::RemoveRequest,
) -> Result<pb::RemoveResponse, Status> {
    require_targets(&request.targets)?;
    let waiting = Waiting::of(request.wait.as_ref(), &request.reason)?;
    let targets: Table<()> =
        request.targets.iter().enumerate().map(|(index, text)| parse(text, index)).try_collect()?;
    let targets = Arc::new(targets);
    let all = || targets.iter().map(|(target, ())| target);
    let scope = if targets.len() > FEW {
        Scope::Many(Reservation { targets: targets.clone(), against_all: call.is_admin })
    } else if call.is_admin {
        Scope::TargetsOfAll(all().collect())
    } else {
        Scope::Targets(all().collect())
    };
    let mut turn = call.turn(scope).await?;
    let now = now_ms();
    // An admin lifts any ban, and another token only its own.
    let writer = (!call.is_admin).then_some(call.author.as_str());
    let may_lift = |source: &Source| {
        kind.includes(source) && !source.is_copy() && (call.is_admin || source.writer() == writer)
    };
    turn.change = turn.compute(|| {
        let mut change = Ledger::default();
        for (source, list) in turn.view.lists.iter().filter(|(source, _)| may_lift(source)) {
            let banned = all().filter(|&target| list.live(target, now).is_some());
            let removals = List::of(banned, Record::removal(turn.stamp));
            if !removals.entries.is_empty() {
                change.lists.insert(source.clone(), removals);
            }
        }
        change
    });
    let (found, not_found): (Vec<_>, Vec<_>) = all().partition(|&target| {
        turn.change.lists.values().any(|list| list.entries.get(target).is_some())
    });
    // Written even where nothing is found, in case a ban that Redis lost is brought back later.
    let own = if kind == Kind::Allow { Source::Allow } else { Source::Manual(None).by(writer) };
    turn.change.lists.insert(own, List::of(all(), Record::removal(turn.stamp)));
    if !found.is_empty() {
        turn.audit(
            &call.author,
            &kind.action("remove"),
            summary(found.iter().copied(), found.len()),
            &request.reason,
        );
    }
    let (_, version) = call.commit(turn).await?;
    Ok(pb::RemoveResponse {
        removed: found.len() as u64,
        not_found: not_found.iter().map(Target::to_string).collect(),
        remaining: listing::overlapping(&call.roles, kind, all()),
        enforcement: Some(call.enforcement(version, waiting, &[]).await?),
    })
}

fn require_targets(targets: &[String]) -> Result<(), Status> {
    if targets.is_empty() {
        Err(Status::invalid_argument("give at least one target"))
    } else {
        Ok(())
    }
}

pub fn parse(text: &str, index: usize) -> Result<Target, Status> {
    text.parse().map_err(|error| {
        Status::invalid_argument(format!("target {}: {error}; nothing was changed", index + 1))
    })
}

pub fn summary(targets: impl Iterator<Item = Target>, count: usize) -> String {
    const SHOWN: usize = 5;
    let shown = targets.take(SHOWN).join(", ");
    match count {
        0 => "nothing".to_owned(),
        1..=SHOWN => shown,
        _ => format!("{shown} and {} more", count - SHOWN),
    }
}
