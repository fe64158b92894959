//! The state of the whole fleet, and what is wrong with it.

use std::collections::BTreeMap;

use itertools::Itertools;
use sidegate_proto as pb;
use sidegate_shared::{
    blacklist::Layer,
    plural::count,
    time::{now_ms, rfc3339},
};

use crate::{
    Plane,
    config::SetConfig,
    engine::{Role, view::View},
    feeds::FeedNote,
    fleet::roster::Member,
    ledger::Source,
    sets::{SetNote, problem_topic},
};

/// Those that an operator should be alerted to. The report adds remarks on what lists hold.
pub fn problems(plane: &Plane, view: &View, members: &[(String, Member)]) -> Vec<String> {
    let mut problems = plane.problems.list();
    for other in plane.standbys.lock().iter().filter(|other| other.config_differs) {
        problems.push(format!(
            "the control plane at {} has a different config, which applies if it takes over",
            other.url
        ));
    }
    for (source, terms) in view.departed() {
        if !terms.awaited.is_empty() {
            problems.push(format!(
                "{source} has left the config, but its bans stay while {} has none: \
                 check that for a mistake, or run `sidegate ban release {source}`",
                terms.awaited.iter().join(" or ")
            ));
        }
    }
    for name in members.iter().map(|(name, _)| name).duplicates() {
        problems.push(format!("several sidecars are called {name:?}: give each its own --name"));
    }
    problems
}

pub fn report(plane: &Plane) -> pb::StatusResponse {
    let (view, now, members) = (plane.engine.view(), now_ms(), plane.roster.members());
    let mut problems = problems(plane, &view, &members);
    let role = match (plane.engine.active(), plane.engine.role()) {
        (Ok(_), _) => "active",
        (_, Role::Standby(_)) => "standby",
        (Err(status), role) => {
            problems.insert(0, status.message().to_owned());
            if role.leads() { "starting" } else { "cut off" }
        }
    };
    let mut control_planes = vec![pb::ControlPlane {
        url: plane.url.clone(),
        role: role.to_owned(),
        config_differs: false,
    }];
    control_planes.extend(plane.standbys.lock().clone());

    let own = view.sources().filter(|(source, ..)| !source.is_copy() && **source != Source::Allow);
    // Each writer has its own part of a source.
    let own = own.chunk_by(|&(source, _, layer)| (source.to_string(), layer));
    let own = own.into_iter().map(|((name, layer), parts)| pb::Source {
        name,
        entries: parts.map(|(_, list, _)| list.live_count(now) as u64).sum(),
        dry_run: layer == Layer::DryRun,
        ..pb::Source::default()
    });
    let mut sources = own.filter(|source| source.entries > 0).collect_vec();
    sources.extend(
        view.config
            .blacklist
            .redis_sets
            .iter()
            .map(|set| set_status(plane, &view, set, &mut problems)),
    );

    sources.extend(
        view.config
            .blacklist
            .feeds
            .iter()
            .map(|feed| feed_status(plane, &view, &feed.name, &mut problems)),
    );
    sources.extend(view.departed().map(|(source, _)| copy_status(&view, source, &mut problems)));

    let in_force = |layer| view.blacklist.layer(layer).count(|expiry| expiry.is_after(now)) as u64;
    let (watchers, keepers) = (
        plane.watchers.load_full().filter(|watchers| !watchers.configs.is_empty()),
        plane.keepers.borrow().clone(),
    );
    let keepers = || keepers.iter().flat_map(|keepers| keepers.all());
    problems.extend(keepers().filter_map(|keeper| keeper.suspicion()));
    let watch_mode = keepers()
        .map(|keeper| keeper.watch_mode())
        .chain(watchers.map(|watchers| watchers.pushes.mode()))
        .min();
    pb::StatusResponse {
        version: view.version.clone(),
        store: plane.link.load().as_ref().map_or("embedded".to_owned(), |link| link.describe()),
        bans: in_force(Layer::Ban),
        allows: in_force(Layer::Allow),
        control_planes,
        sources,
        upstreams: upstreams(&members),
        sidecars: members
            .into_iter()
            .map(|(name, member)| sidecar_status(&view, name, member))
            .collect(),
        problems,
        watch_mode: watch_mode.map(|mode| mode.name().to_owned()).unwrap_or_default(),
        sessions: keepers().map(|keeper| keeper.live_count() as u64).sum(),
    }
}

fn set_status(
    plane: &Plane,
    view: &View,
    set: &SetConfig,
    problems: &mut Vec<String>,
) -> pb::Source {
    let (key, source) = (&set.key, Source::Set(set.key.clone()));
    let findings = plane.findings(key);
    let note = SetNote::stored(&view.notes, key);
    let on_hold = note.as_ref().is_some_and(|note| note.hold.is_some());

    let error = plane.problems.get(&problem_topic(key));
    if error.is_none() && note.is_none() {
        problems.push(format!("the set {key:?} has not been read yet"));
    }
    if on_hold {
        problems.push(format!(
            "the set {key:?} is on hold because Redis lost data, so the ban stays on {} that it no longer has: \
             write the set again, or run `sidegate ban release {key}`",
            count(findings.missing.len(), "member", "members")
        ));
    }
    if findings.oddities.unreadable > 0 {
        problems.push(format!(
            "the set {key:?} has {}, such as {:?}",
            count(
                findings.oddities.unreadable,
                "member that is not an address",
                "members that are not addresses"
            ),
            findings.oddities.samples
        ));
    }
    pb::Source {
        on_hold,
        removals_waiting: findings.missing.len() as u64,
        unreadable: findings.oddities.unreadable as u64,
        error: error.unwrap_or_default(),
        ..copy_status(view, &source, problems)
    }
}

fn feed_status(plane: &Plane, view: &View, name: &str, problems: &mut Vec<String>) -> pb::Source {
    let note = FeedNote::stored(&view.notes, name).unwrap_or_default();
    if note.unreadable > 0 {
        problems.push(format!(
            "the feed {name} has {} that cannot be read ({})",
            count(note.unreadable, "line", "lines"),
            note.samples.join("; ")
        ));
    }
    let error = plane.problems.get(&format!("feed {name}")).unwrap_or_default();
    pb::Source {
        unreadable: note.unreadable as u64,
        error,
        ..copy_status(view, &Source::Feed(name.to_owned()), problems)
    }
}

fn copy_status(view: &View, source: &Source, problems: &mut Vec<String>) -> pb::Source {
    let list = view.lists.get(source).cloned().unwrap_or_default();
    let held_back = view.held_back(source, &list);
    if !held_back.is_empty() {
        let mut shown = held_back.iter().take(5).map(|&target| {
            format!("{target} ({})", view.holds_back(source, target).unwrap_or_default())
        });
        problems.push(format!(
            "{source} has {} held back: {}",
            count(held_back.len(), "entry", "entries"),
            shown.join(", ")
        ));
    }
    pb::Source {
        name: source.to_string(),
        entries: list.live_count(now_ms()).saturating_sub(held_back.len()) as u64,
        dry_run: view.layer_of(source) == Some(Layer::DryRun),
        held_back: held_back.len() as u64,
        ..pb::Source::default()
    }
}

fn sidecar_status(view: &View, name: String, member: Member) -> pb::Sidecar {
    let (connected, current) = (
        member.is_connected(),
        view.version.as_ref().is_some_and(|version| member.enforces(version, true)),
    );
    let policy_error = Some(member.ack.policy_error).filter(|error| !error.is_empty());
    pb::Sidecar {
        name,
        service: member.service,
        connected,
        current,
        version: member.ack.version,
        last_seen: rfc3339(member.last_seen_ms),
        problems: member
            .trouble
            .into_iter()
            .chain(policy_error)
            .chain(member.ack.problems)
            .collect(),
    }
}

fn upstreams(members: &[(String, Member)]) -> Vec<pb::Upstream> {
    let mut all = BTreeMap::new();
    for (_, member) in members.iter().filter(|(_, member)| member.is_connected()) {
        for state in &member.ack.upstreams {
            let upstream = all
                .entry((&member.service, &state.upstream, &state.address))
                .or_insert_with(|| pb::Upstream {
                    service: member.service.clone(),
                    upstream: state.upstream.clone(),
                    address: state.address.clone(),
                    ..pb::Upstream::default()
                });
            upstream.drained |= state.drained;
            upstream.sidecars += 1;
            upstream.sidecars_healthy += u32::from(state.healthy);
            if upstream.failure.is_empty() {
                upstream.failure.clone_from(&state.failure);
            }
            upstream.requests_in_flight =
                upstream.requests_in_flight.saturating_add(state.requests_in_flight);
        }
    }
    all.into_values().collect()
}
