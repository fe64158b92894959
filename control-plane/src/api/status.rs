//! The state of the whole fleet, and what is wrong with it.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;
use sidegate_proto as pb;
use sidegate_shared::{
    blacklist::Layer,
    plural::count,
    problems::Problems,
    time::{now_ms, rfc3339},
};

use crate::{
    config::SetConfig,
    engine::View,
    fleet::roster::Member,
    ledger::{SetNote, Source},
    role::{Role, Roles},
    sources::{
        feeds::{self, FeedNote},
        sets,
    },
};

pub struct StatusReporter {
    pub roles: Roles,
    pub problems: Arc<Problems>,
    /// How the other control planes reach this one.
    pub url: String,
}

impl StatusReporter {
    pub fn members(&self) -> Vec<(String, Member)> {
        self.roles.parts().map_or_default(|active| active.fleet.roster.members())
    }

    fn other_control_planes(&self) -> Vec<pb::ControlPlane> {
        self.roles.group().map_or_default(|group| group.others())
    }

    /// Those that an operator should be alerted to. The report adds remarks on what lists hold.
    pub fn problems(&self, view: &View, members: &[(String, Member)]) -> Vec<String> {
        let mut problems = self.problems.list();
        for other in self.other_control_planes().iter().filter(|other| other.config_differs) {
            problems.push(format!(
                "the control plane at {} has a different config, which applies if it takes over",
                other.url
            ));
        }
        let most = view.config.blacklist.max_auto_bans;
        let mut limits = view.config.services.values().flat_map(|service| &service.limits);
        if limits.any(|limit| limit.ban.is_some())
            && view.list(&Source::Auto).live_count(now_ms()) >= most
        {
            problems.push(format!(
            "there are {most} automatic bans, and no room for more: raise blacklist.max_auto_bans"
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
            problems
                .push(format!("several sidecars are called {name:?}: give each its own --name"));
        }
        problems
    }

    pub fn report(&self) -> pb::StatusResponse {
        let view = self.roles.view();
        let now = now_ms();
        let members = self.members();
        let mut problems = self.problems(&view, &members);
        let role = match (self.roles.active(), self.roles.now()) {
            (Ok(_), _) => "active",
            (_, Role::Standby(_)) => "standby",
            (Err(status), role) => {
                problems.insert(0, status.message().to_owned());
                if let Role::Active(_) = role { "starting" } else { "cut off" }
            }
        };
        let own = pb::ControlPlane {
            url: self.url.clone(),
            role: role.to_owned(),
            config_differs: false,
        };
        let control_planes = [own].into_iter().chain(self.other_control_planes()).collect();

        let own =
            view.sources().filter(|(source, ..)| !source.is_copy() && **source != Source::Allow);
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
                .map(|set| self.set_status(&view, set, &mut problems)),
        );

        sources.extend(
            view.config
                .blacklist
                .feeds
                .iter()
                .map(|feed| self.feed_status(&view, &feed.name, &mut problems)),
        );
        sources
            .extend(view.departed().map(|(source, _)| copy_status(&view, source, &mut problems)));

        let in_force =
            |layer| view.blacklist.layer(layer).count(|expiry| expiry.is_after(now)) as u64;
        let active = self.roles.parts();
        let sets = active.as_ref().and_then(|active| active.sets.load_full());
        let sessions = active.map_or_default(|active| active.sessions.all());
        problems.extend(sessions.iter().filter_map(|watcher| watcher.suspicion()));
        let modes = sessions.iter().map(|watcher| watcher.watch_mode());
        let watch_mode = modes.chain(sets.map(|sets| sets.pushes.mode())).min();
        pb::StatusResponse {
            version: view.version.clone(),
            store: self.roles.group().map_or("embedded".to_owned(), |group| group.link.describe()),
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
            sessions: sessions.iter().map(|watcher| watcher.live_count() as u64).sum(),
        }
    }

    fn set_status(&self, view: &View, set: &SetConfig, problems: &mut Vec<String>) -> pb::Source {
        let key = &set.key;
        let source = Source::Set(key.clone());
        let findings = self.roles.findings(key);
        let note = SetNote::stored(&view.notes, key);
        let on_hold = note.as_ref().is_some_and(|note| note.hold.is_some());

        let error = self.problems.get(&sets::problem_topic(key));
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
        if findings.spellings.unreadable > 0 {
            problems.push(format!(
                "the set {key:?} has {}, such as {:?}",
                count(
                    findings.spellings.unreadable,
                    "member that is not an address",
                    "members that are not addresses"
                ),
                findings.spellings.samples
            ));
        }
        pb::Source {
            on_hold,
            removals_waiting: findings.missing.len() as u64,
            unreadable: findings.spellings.unreadable as u64,
            error: error.unwrap_or_default(),
            ..copy_status(view, &source, problems)
        }
    }

    fn feed_status(&self, view: &View, name: &str, problems: &mut Vec<String>) -> pb::Source {
        let note = FeedNote::stored(&view.notes, name).unwrap_or_default();
        if note.unreadable > 0 {
            problems.push(format!(
                "the feed {name} has {} that cannot be read ({})",
                count(note.unreadable, "line", "lines"),
                note.samples.join("; ")
            ));
        }
        let error = self.problems.get(&feeds::problem_topic(name)).unwrap_or_default();
        pb::Source {
            unreadable: note.unreadable as u64,
            error,
            ..copy_status(view, &Source::Feed(name.to_owned()), problems)
        }
    }
}

fn copy_status(view: &View, source: &Source, problems: &mut Vec<String>) -> pb::Source {
    let list = view.list(source);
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
    let connected = member.is_connected();
    let current = view.version.as_ref().is_some_and(|version| member.enforces(version, true));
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
