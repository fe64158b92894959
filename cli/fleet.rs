//! `status`, `audit`, `upstream` and `accept-store`.

use anyhow::Result;
use sidegate_proto as pb;
use sidegate_shared::plural::count;

use crate::{
    client::{call, pages},
    flags::{Change, Common, Upstream},
    output::{Text, require_enforced},
};

pub async fn status(common: &Common) -> Result<()> {
    let status =
        call(common, async |mut admin| admin.get_status(pb::StatusRequest {}).await).await?;
    let mut text = Text::default();
    let version = status.version.as_ref().map_or("none".to_owned(), ToString::to_string);
    text.line(format!(
        "Version: {version}, with {} and {}",
        count(status.bans, "ban", "bans"),
        count(status.allows, "allow entry", "allow entries")
    ));
    text.line(format!("Store:   {}", status.store));
    if !status.watch_mode.is_empty() {
        text.line(format!("Watch:   {}", status.watch_mode));
    }
    if status.sessions > 0 {
        text.line(format!("Logins:  {}", status.sessions));
    }
    let when =
        |condition: bool, words: &str| if condition { words.to_owned() } else { String::new() };
    let nonzero = |number: u64| when(number > 0, &number.to_string());
    text.table(
        ["CONTROL PLANE", "ROLE", "CONFIG"],
        status.control_planes.iter().map(|plane| {
            [plane.url.clone(), plane.role.clone(), when(plane.config_differs, "differs")]
        }),
    );
    text.table(
        ["SOURCE", "BANS", "MODE", "STATE", "REMOVALS WAITING", "HELD BACK", "UNREADABLE"],
        status.sources.iter().map(|source| {
            let state = if source.error.is_empty() {
                when(source.on_hold, "on hold")
            } else {
                "failing".to_owned()
            };
            let [waiting, held_back, unreadable] =
                [source.removals_waiting, source.held_back, source.unreadable].map(nonzero);
            [
                source.name.clone(),
                source.entries.to_string(),
                when(source.dry_run, "dry run"),
                state,
                waiting,
                held_back,
                unreadable,
            ]
        }),
    );
    text.table(
        ["SIDECAR", "SERVICE", "STATE", "LAST SEEN"],
        status.sidecars.iter().map(|sidecar| {
            let state = match (sidecar.connected, sidecar.current) {
                (true, true) => "current",
                (true, false) => "behind",
                (false, _) => "not connected",
            };
            [
                sidecar.name.clone(),
                sidecar.service.clone(),
                state.to_owned(),
                when(!sidecar.connected, &sidecar.last_seen),
            ]
        }),
    );
    text.table(
        ["UPSTREAM", "ADDRESS", "SERVICE", "HEALTHY ON", "IN FLIGHT", "STATE"],
        status.upstreams.iter().map(|upstream| {
            let (address, healthy) = (
                when(upstream.address != upstream.upstream, &upstream.address),
                format!("{} of {}", upstream.sidecars_healthy, upstream.sidecars),
            );
            [
                upstream.upstream.clone(),
                address,
                upstream.service.clone(),
                healthy,
                upstream.requests_in_flight.to_string(),
                if upstream.drained { "drained".to_owned() } else { upstream.failure.clone() },
            ]
        }),
    );
    let of_sidecars = status.sidecars.iter().flat_map(|sidecar| {
        sidecar.problems.iter().map(|problem| format!("sidecar {}: {problem}", sidecar.name))
    });
    let mut problems: Vec<_> = status.problems.iter().cloned().chain(of_sidecars).collect();
    if status.sidecars.is_empty() {
        problems
            .push("there is no sidecar on the roster: start one with `sidegate proxy`".to_owned());
    }
    text.table(["PROBLEMS"], problems.into_iter().map(|problem| [problem]));
    text.print(common, &status)
}

pub async fn audit(common: &Common, limit: usize) -> Result<()> {
    let (entries, more) = pages(limit, async |page_size, page_token| {
        let request = pb::AuditRequest { page_size, page_token };
        call(common, async |mut admin| admin.list_audit(request.clone()).await)
            .await
            .map(|page| (page.entries, page.next_page_token))
    })
    .await?;
    let mut text = Text::default();
    let rows = entries
        .iter()
        .cloned()
        .map(|entry| [entry.time, entry.author, entry.action, entry.subject, entry.reason]);
    text.table(["TIME", "BY", "ACTION", "SUBJECT", "REASON"], rows);
    if more {
        text.line("There are older entries: raise --limit.");
    } else if entries.is_empty() {
        text.line("Nothing has been changed yet.");
    }
    text.print(common, &serde_json::json!({ "entries": entries, "more": more }))
}

pub async fn upstream(common: &Common, command: Upstream) -> Result<()> {
    let drain = matches!(command, Upstream::Drain(_));
    let (Upstream::Drain(flags) | Upstream::Resume(flags)) = command;
    let summary = format!("{} {}", if drain { "Drained" } else { "Resumed" }, flags.upstream);
    let (reason, wait) = (flags.change.reason(), flags.change.wait());
    let request = pb::UpstreamRequest {
        upstream: flags.upstream,
        service: flags.service.unwrap_or_default(),
        force: flags.force,
        reason,
        wait,
    };
    let done = call(common, async |mut admin| match drain {
        true => admin.drain_upstream(request.clone()).await,
        false => admin.resume_upstream(request.clone()).await,
    });
    report(common, &summary, &done.await?)
}

pub async fn accept_store(common: &Common, store: String, change: Change) -> Result<()> {
    let request = pb::AcceptRequest { store, reason: change.reason(), wait: change.wait() };
    let done = call(common, async |mut admin| admin.accept_store(request.clone()).await).await?;
    report(common, &format!("The sidecars of store {} may follow this one", request.store), &done)
}

fn report(common: &Common, summary: &str, enforcement: &pb::Enforcement) -> Result<()> {
    Text::done(summary, Some(enforcement)).print(common, enforcement)?;
    require_enforced(Some(enforcement))
}
