//! An operator's decisions about the fleet: drains, holds and stores.

use std::time::Duration;

use itertools::Itertools;
use sidegate_proto as pb;
use sidegate_shared::policy::Address;
use tokio::sync::oneshot;
use tonic::Status;

use super::change::{Call, Patience};
use crate::{
    engine::{departures, view::View},
    ledger::Topic,
    sets::Release,
};

/// Enough to scan the largest set twice.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn release(
    call: Call,
    request: pb::ReleaseRequest,
) -> Result<pb::ReleaseResponse, Status> {
    let patience = Patience::of(request.wait.as_ref(), &request.reason)?;
    let (mut turn, view) = call.turn().await?;
    let names = [request.key.clone(), format!("set:{}", request.key)];
    let departed = view.departed().find(|(source, _)| names.contains(&source.to_string()));
    let lifted = if let (Some((source, _)), None) = (departed, view.config.set(&request.key)) {
        departures::drop_copy(&mut turn, source);
        turn.audit(&call.author, "ban release", source.to_string(), &request.reason);
        call.commit(turn).await?;
        view.lists
            .get(source)
            .map_or(0, |list| list.live_count(0) - view.held_back(source, list).len())
    } else {
        drop(turn);
        end_hold(&call, &view, request).await?
    };
    let (_, version) = call.plane.engine.active()?;
    Ok(pb::ReleaseResponse {
        lifted: lifted as u64,
        enforcement: Some(call.enforcement(version, patience, &[]).await),
    })
}

async fn end_hold(call: &Call, view: &View, request: pb::ReleaseRequest) -> Result<usize, Status> {
    let releases = call
        .plane
        .watchers
        .load()
        .as_ref()
        .and_then(|watchers| Some(watchers.by_key.get(&request.key)?.releases.clone()));
    let releases = releases.ok_or_else(|| {
        let watched = view.config.blacklist.redis_sets.iter().map(|set| &set.key).collect_vec();
        Status::not_found(format!(
            "the set {:?} is not watched; the config has {watched:?}",
            request.key
        ))
    })?;
    let (done, lifted) = oneshot::channel();
    let _ =
        releases.try_send(Release { author: call.author.clone(), reason: request.reason, done });
    let Ok(Ok(lifted)) = tokio::time::timeout(RELEASE_TIMEOUT, lifted).await else {
        return Err(Status::unavailable(
            "the set cannot be read now, so nothing was lifted; `sidegate status` says why",
        ));
    };
    lifted.map_err(super::not_stored)
}

pub async fn set_drained(
    call: Call,
    request: pb::UpstreamRequest,
    drain: bool,
) -> Result<pb::Enforcement, Status> {
    let patience = Patience::of(request.wait.as_ref(), &request.reason)?;
    let name = Address::try_from(request.upstream).map_err(Status::invalid_argument)?.to_string();
    let members = call.plane.roster.members();
    let (mut turn, view) = call.turn().await?;
    let (mut services, mut known) = (Vec::new(), Vec::new());
    for (service, policy) in view
        .config
        .services
        .iter()
        .filter(|(service, _)| request.service.is_empty() || **service == request.service)
    {
        let reported = members
            .iter()
            .filter(|(_, member)| member.service == *service)
            .flat_map(|(_, member)| &member.ack.upstreams)
            .collect_vec();
        let drained = view.drained(service).collect_vec();
        let mut has_it = drained.contains(&name.as_str());
        for pool in policy.pools() {
            // Each server of the pool goes by its configured name and by the address that this resolved to.
            let mut servers = Vec::new();
            for upstream in pool.upstreams.iter().map(|upstream| upstream.address.to_string()) {
                let resolved = reported
                    .iter()
                    .filter(|state| state.upstream == upstream)
                    .map(|state| state.address.clone())
                    .collect_vec();
                let addresses = if resolved.is_empty() { vec![upstream.clone()] } else { resolved };
                servers.extend(addresses.into_iter().map(|address| [upstream.clone(), address]));
            }
            let in_pool = servers.iter().flatten().contains(&name);
            let none_left = servers.iter().all(|names| {
                names.iter().any(|other| *other == name || drained.contains(&other.as_str()))
            });
            if drain && in_pool && none_left && !request.force {
                return Err(Status::failed_precondition(format!(
                    "{name} is the last upstream of its pool in service {service}, which would answer 503; use --force if you mean it"
                )));
            }
            has_it |= in_pool;
            known.extend(servers.into_iter().flatten());
        }
        if has_it {
            turn.change.notes.set(
                Topic::Drained,
                &format!("{service} {name}"),
                turn.stamp,
                drain.then(String::new),
            );
            services.push(service.clone());
        }
    }
    if services.is_empty() {
        let hint = if known.is_empty() {
            format!("there is no service {:?}", request.service)
        } else {
            format!("there are {}", known.iter().unique().join(", "))
        };
        return Err(Status::not_found(format!("no upstream is called {name}; {hint}")));
    }
    let action = if drain { "upstream drain" } else { "upstream resume" };
    turn.audit(&call.author, action, format!("{name} in {}", services.join(", ")), &request.reason);
    let version = call.commit(turn).await?;
    Ok(call.enforcement(version, patience, &services).await)
}

pub async fn accept_store(
    call: Call,
    request: pb::AcceptRequest,
) -> Result<pb::Enforcement, Status> {
    let patience = Patience::of(request.wait.as_ref(), &request.reason)?;
    if request.store.len() != 16 || !request.store.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(Status::invalid_argument(
            "a store's identity is 16 hexadecimal digits, as `sidegate status` shows it",
        ));
    }
    let (mut turn, _) = call.turn().await?;
    turn.change.notes.set(Topic::Accepted, &request.store, turn.stamp, Some(String::new()));
    turn.audit(&call.author, "accept-store", request.store, &request.reason);
    let version = call.commit(turn).await?;
    Ok(call.enforcement(version, patience, &[]).await)
}

pub async fn await_version(
    call: Call,
    request: pb::AwaitRequest,
) -> Result<pb::Enforcement, Status> {
    let patience = Patience::of(Some(&pb::Wait { skip: false, timeout: request.timeout }), "")?;
    let (_, current) = call.plane.engine.active()?;
    Ok(call.enforcement(request.version.unwrap_or(current), patience, &[]).await)
}
