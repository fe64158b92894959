//! An operator's decisions about the fleet: drains, holds and stores.

use std::{sync::Arc, time::Duration};

use itertools::Itertools;
use sidegate_proto as pb;
use sidegate_shared::policy::Address;
use tokio::sync::{Mutex, oneshot};
use tonic::Status;

use super::call::{Call, Waiting, not_stored};
use crate::{
    engine::{Scope, departures},
    ledger::Topic,
    sources::sets::Release,
};

/// Enough to scan the largest set twice.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn release(
    call: Call,
    request: pb::ReleaseRequest,
) -> Result<pb::ReleaseResponse, Status> {
    let waiting = Waiting::of(request.wait.as_ref(), &request.reason)?;
    let is_watched = call.engine.view().config.set(&request.key).is_some();
    let dropped = if is_watched { None } else { drop_departed(&call, &request).await? };
    let lifted = match dropped {
        Some(lifted) => lifted,
        None => end_hold(&call, request).await?,
    };
    let (_, version) = call.roles.active()?;
    Ok(pb::ReleaseResponse {
        lifted: lifted as u64,
        enforcement: Some(call.enforcement(version, waiting, &[]).await?),
    })
}

/// Lifts the bans of a source that has left the config, if the request names one, and returns their number.
async fn drop_departed(call: &Call, request: &pb::ReleaseRequest) -> Result<Option<usize>, Status> {
    let mut turn = call.turn(Scope::Anything).await?;
    let view = turn.view.clone();
    let names = [request.key.clone(), format!("set:{}", request.key)];
    let departed = view.departed().find(|(source, _)| names.contains(&source.to_string()));
    let Some((source, _)) = departed else { return Ok(None) };
    departures::drop_copy(&mut turn.change, source, turn.stamp);
    turn.audit(&call.author, "ban release", source.to_string(), &request.reason);
    call.commit(turn).await?;
    let list = view.list(source);
    Ok(Some(list.live_count(0) - view.held_back(source, &list).len()))
}

async fn end_hold(call: &Call, request: pb::ReleaseRequest) -> Result<usize, Status> {
    let sets = call.roles.active()?.0.sets.load_full();
    let releases = sets.and_then(|sets| Some(sets.by_key.get(&request.key)?.releases.clone()));
    let releases = releases.ok_or_else(|| {
        let view = call.engine.view();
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
    lifted.map_err(not_stored)
}

pub async fn set_drained(
    call: Call,
    draining: Arc<Mutex<()>>,
    request: pb::UpstreamRequest,
    drain: bool,
) -> Result<pb::Enforcement, Status> {
    let waiting = Waiting::of(request.wait.as_ref(), &request.reason)?;
    let name = Address::try_from(request.upstream).map_err(Status::invalid_argument)?.to_string();
    let members = call.roles.active()?.0.fleet.roster.members();
    let alone = draining.lock().await;
    let mut turn = call.turn(Scope::Targets(Vec::new())).await?;
    let view = turn.view.clone();
    let mut services = Vec::new();
    let mut known = Vec::new();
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
    let (_, version) = call.commit(turn).await?;
    drop((alone, view));
    call.enforcement(version, waiting, &services).await
}

pub async fn accept_store(
    call: Call,
    request: pb::AcceptRequest,
) -> Result<pb::Enforcement, Status> {
    let waiting = Waiting::of(request.wait.as_ref(), &request.reason)?;
    if request.store.len() != 16 || !request.store.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(Status::invalid_argument(
            "a store's identity is 16 hexadecimal digits, as `sidegate status` shows it",
        ));
    }
    let mut turn = call.turn(Scope::Targets(Vec::new())).await?;
    turn.change.notes.set(Topic::Accepted, &request.store, turn.stamp, Some(String::new()));
    turn.audit(&call.author, "accept-store", request.store, &request.reason);
    let (_, version) = call.commit(turn).await?;
    call.enforcement(version, waiting, &[]).await
}

pub async fn await_version(
    call: Call,
    request: pb::AwaitRequest,
) -> Result<pb::Enforcement, Status> {
    let waiting = Waiting::of(Some(&pb::Wait { skip: false, timeout: request.timeout }), "")?;
    let (_, current) = call.roles.active()?;
    call.enforcement(request.version.unwrap_or(current), waiting, &[]).await
}
