//! Targets for one list, checked as they arrive and stored all together or not at all.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use itertools::Itertools;
use sidegate_lists::{Label, MAX_ENTRIES};
use sidegate_proto as pb;
use sidegate_shared::{
    blacklist::Layer,
    policy::{NAME_RULE, is_name},
    table::{Table, TargetSet},
    target_map::join,
    time::{Expiry, now_ms},
};

use tokio::task::block_in_place;
use tonic::{Status, Streaming};

use super::{
    bans::{Kind, parse, summary},
    call::{Call, Waiting, optional_duration},
    listing, renewal,
};
use crate::{
    config::Config,
    engine::{FEW, Reservation, Scope, View},
    fleet::roster::Member,
    ledger::{List, Record, Source, Stamp, longest_of_each},
    metrics::Bound,
};

const MAX_NAMED_LISTS: usize = 100;
const HELD_BACK_SHOWN: usize = 20;

pub struct Addition {
    source: Source,
    /// The first message, without its targets.
    settings: pb::ImportRequest,
    duration: Option<Duration>,
    waiting: Waiting,
    groups: BTreeMap<Label, TargetSet>,
    received: usize,
    response: pb::AddResponse,
}

pub async fn gather(
    call: &Call,
    mut requests: Streaming<pb::ImportRequest>,
) -> Result<Addition, Status> {
    call.roles.active()?;
    let config = call.engine.view().config.clone();
    let first =
        requests.message().await?.ok_or_else(|| Status::invalid_argument("the stream is empty"))?;
    let source = match first.list.as_str() {
        "" if first.replace => {
            return Err(Status::invalid_argument("replace needs the name of a list"));
        }
        "" => Source::Manual(None),
        name if is_name(name) => Source::List(name.to_owned(), None),
        name => return Err(Status::invalid_argument(format!("list {name:?}: {NAME_RULE}"))),
    };
    let mut addition = Addition::new(call, source, &first)?;
    addition.extend(first, &config)?;
    while let Some(request) = requests.message().await? {
        addition.extend(request, &config)?;
    }
    // tonic shows a cancelled stream as one that ended. hyper drops this call at its next pause if it was cancelled.
    tokio::task::yield_now().await;
    Ok(addition)
}

impl Addition {
    pub fn new(call: &Call, source: Source, request: &pb::ImportRequest) -> Result<Self, Status> {
        if request.force && !call.is_admin {
            return Err(Status::permission_denied("force takes a token with the role admin"));
        }
        Ok(Self {
            source: source.by(Some(&call.author)),
            duration: optional_duration(&request.duration)?,
            waiting: Waiting::of(request.wait.as_ref(), &request.reason)?,
            settings: pb::ImportRequest {
                targets: Vec::new(),
                groups: Vec::new(),
                ..request.clone()
            },
            groups: BTreeMap::new(),
            received: 0,
            response: pb::AddResponse::default(),
        })
    }

    pub fn extend(&mut self, request: pb::ImportRequest, config: &Config) -> Result<(), Status> {
        for group in [pb::ImportGroup { targets: request.targets, ..Default::default() }]
            .into_iter()
            .chain(request.groups)
        {
            if self.received + group.targets.len() > MAX_ENTRIES {
                return Err(Status::resource_exhausted(format!(
                    "one call takes at most {MAX_ENTRIES} targets; nothing was changed"
                )));
            }
            let label =
                Label::new(&group.reason, &group.expires_at).map_err(Status::invalid_argument)?;
            let ended = label.expires.is_some_and(|expiry| !expiry.is_after(now_ms()));
            let targets = self.groups.entry(label).or_default();
            for text in &group.targets {
                let target = parse(text, self.received)?;
                self.received += 1;
                // Allowing a trusted proxy is harmless, but allowing half the world is not.
                let hazard = config.hazard(target).filter(|_| {
                    !self.settings.force && (self.source != Source::Allow || target.is_very_wide())
                });
                if ended {
                    self.response.ended += 1;
                } else if !self.settings.include_private && config.privacy(target).is_some() {
                    self.response.held_back += 1;
                    self.response.held_back_targets.extend(
                        (self.response.held_back_targets.len() < HELD_BACK_SHOWN)
                            .then(|| target.to_string()),
                    );
                } else if let Some(hazard) = hazard {
                    return Err(Status::failed_precondition(format!(
                        "{target}: {hazard}; if you mean it, give --force, or force in the API; nothing was changed"
                    )));
                } else {
                    targets.insert(target);
                }
            }
        }
        Ok(())
    }

    fn records(&mut self, stamp: Stamp, author: &str) -> Table<Arc<Record>> {
        let usual = self.duration.map_or(Expiry::NEVER, Expiry::after);
        longest_of_each(std::mem::take(&mut self.groups), |Label { reason, expires }| Record {
            expires: expires.unwrap_or(usual),
            reason: if reason.is_empty() { self.settings.reason.clone() } else { reason },
            author: author.to_owned(),
            ..Record::plain(stamp)
        })
    }

    /// A named list takes a place among the hundred, and only an admin may join one that is another token's.
    fn check_name(&self, call: &Call, view: &View, now: u64) -> Result<(), Status> {
        let Source::List(name, _) = &self.source else { return Ok(()) };
        let whole = self.source.by(None);
        let owner = view.parts_of(&whole).find(|(_, list)| list.live_count(now) > 0);
        if let Some((owner, _)) = owner
            && !call.is_admin
            && !view.lists.contains_key(&self.source)
        {
            return Err(Status::permission_denied(format!(
                "the list {name} belongs to token {:?}: choose another name",
                owner.writer().unwrap_or_default()
            )));
        }
        let names = view.sources().filter_map(|(source, list, _)| match source {
            Source::List(name, _) if !list.entries.is_empty() => Some(name),
            _ => None,
        });
        if names.chain([name]).unique().count() > MAX_NAMED_LISTS {
            call.metrics.bound_reached(Bound::NamedLists);
            return Err(Status::resource_exhausted(format!(
                "there can be at most {MAX_NAMED_LISTS} named lists"
            )));
        }
        Ok(())
    }

    /// Named lists are counted and replaced, so changes to them are made one at a time.
    fn scope(&mut self) -> Scope {
        if let Source::List(..) = self.source {
            return Scope::Anything;
        }
        let targets = self.groups.values_mut().map(TargetSet::sorted);
        if self.received <= FEW {
            return Scope::Targets(targets.flatten().collect());
        }
        let targets =
            block_in_place(|| Table::from_sorted(targets.kmerge().map(|target| (target, ()))));
        Scope::Many(Reservation {
            targets: Arc::new(targets),
            against_all: self.source == Source::Allow,
        })
    }

    fn check_room(&self, call: &Call, old: &List, now: u64) -> Result<(), Status> {
        let has_room = |entries| entries + self.received <= MAX_ENTRIES;
        if self.settings.replace || has_room(old.entries.len()) || has_room(old.live_count(now)) {
            return Ok(());
        }
        call.metrics.bound_reached(Bound::ListEntries);
        Err(Status::resource_exhausted(format!("a list holds at most {MAX_ENTRIES} entries")))
    }

    pub async fn store(mut self, call: Call) -> Result<pb::AddResponse, Status> {
        let mut turn = call.turn(self.scope()).await?;
        let now = now_ms();
        let replace = self.settings.replace;
        // An admin replaces what any token has in the list, and another token only its own part.
        let replaced = if call.is_admin { self.source.by(None) } else { self.source.clone() };
        let (entries, unchanged) = turn.compute(|| {
            let old = turn.view.list(&self.source);
            self.check_name(&call, &turn.view, now)?;
            self.check_room(&call, &old, now)?;
            let records = self.records(turn.stamp, &call.author);
            if !replace {
                return Ok(renewal::added(records, &old, now));
            }
            let before = turn.view.parts_of(&replaced).map(|(_, list)| list.live_targets(now));
            let before = before.kmerge().dedup().map(|target| (target, ()));
            let mut unchanged = 0;
            for (_, new, old) in join(records.iter(), before) {
                unchanged += usize::from(new.is_some() && old.is_some());
                self.response.removed += u64::from(new.is_none());
            }
            Ok::<_, Status>((renewal::replacing(records, &old, now), unchanged))
        })?;
        self.response.added = (entries.len() - unchanged) as u64;
        self.response.unchanged = unchanged as u64;
        if self.settings.dry_run {
            return Ok(self.response);
        }

        let list = List { cleared: if replace { turn.stamp } else { 0 }, entries: entries.into() };
        let kind = if self.source == Source::Allow { Kind::Allow } else { Kind::Ban };
        if kind == Kind::Ban && !turn.view.blacklist.layer(Layer::Allow).is_empty() {
            let targets = list.entries.targets().take(1000);
            self.response.allowed = listing::overlapping(&call.roles, Kind::Allow, targets);
        }
        if replace || !list.entries.is_empty() {
            let mut subject = summary(list.entries.targets(), list.entries.len());
            if let Source::List(name, _) = &self.source {
                subject += &format!(" in list {name}");
            }
            if let Some(duration) = self.duration {
                subject += &format!(" for {}", humantime::format_duration(duration));
            }
            turn.audit(
                &call.author,
                &kind.action(if replace { "replace" } else { "add" }),
                subject,
                &self.settings.reason,
            );
            if replace {
                turn.change.lists.insert(replaced, List { cleared: turn.stamp, ..List::default() });
            }
            turn.change.lists.insert(self.source.clone(), list.clone());
        }
        let (view, version) = call.commit(turn).await?;
        let can_overtake = view.sends_ahead(list.entries.targets()) && !replace;
        drop((view, list));
        let enforces = |member: &Member| {
            member.enforces(&version, false) || (can_overtake && member.has_step_ahead(&version))
        };
        let enforcement = call.wait_for(version.clone(), self.waiting, enforces).await?;
        Ok(pb::AddResponse { enforcement: Some(enforcement), ..self.response })
    }
}
