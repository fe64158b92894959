//! `ban`, `allow` and `why`.

use anyhow::Result;
use sidegate_proto as pb;
use sidegate_shared::{plural::count, target::Target};

use crate::{
    client::{call, pages},
    export,
    flags::{Ban, Common, Entries},
    import,
    output::{Text, require_enforced},
    stats,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Ban,
    Allow,
}

impl Kind {
    fn count(self, number: u64) -> String {
        if self == Self::Ban {
            count(number, "ban", "bans")
        } else {
            count(number, "allow entry", "allow entries")
        }
    }
}

pub async fn ban(common: &Common, command: Ban) -> Result<()> {
    match command {
        Ban::Entries(command) => entries(common, Kind::Ban, command).await,
        Ban::Import(flags) => import::run(common, flags).await,
        Ban::Export { format } => export::run(common, format).await,
        Ban::Release { redis_key, change } => {
            let request =
                pb::ReleaseRequest { key: redis_key, reason: change.reason(), wait: change.wait() };
            let done =
                call(common, async |mut admin| admin.release_set(request.clone()).await).await?;
            Text::done(
                &format!("Lifted {}", Kind::Ban.count(done.lifted)),
                done.enforcement.as_ref(),
            )
            .print(common, &done)?;
            require_enforced(done.enforcement.as_ref())
        }
    }
}

pub async fn entries(common: &Common, kind: Kind, command: Entries) -> Result<()> {
    match command {
        Entries::Add { targets, duration, force, change } => {
            add(
                common,
                kind,
                pb::AddRequest {
                    targets,
                    duration: duration.unwrap_or_default(),
                    force,
                    reason: change.reason(),
                    wait: change.wait(),
                },
            )
            .await
        }
        Entries::Remove { targets, change } => {
            remove(
                common,
                kind,
                pb::RemoveRequest { targets, reason: change.reason(), wait: change.wait() },
            )
            .await
        }
        Entries::List { target, source, search, limit } => {
            let [target, source, reason] = [target, source, search].map(Option::unwrap_or_default);
            list(
                common,
                kind,
                pb::ListRequest { target, source, reason, ..Default::default() },
                limit,
            )
            .await
        }
    }
}

async fn add(common: &Common, kind: Kind, request: pb::AddRequest) -> Result<()> {
    let done = call(common, async |mut admin| match kind {
        Kind::Ban => admin.add_bans(request.clone()).await,
        Kind::Allow => admin.add_allows(request.clone()).await,
    });
    let done = done.await?;
    let mut summary = format!("Added {}", kind.count(done.added));
    if done.unchanged > 0 {
        summary += &format!("; {} already there for at least as long", done.unchanged);
    }
    let mut text = Text::done(&summary, done.enforcement.as_ref());
    for written in &request.targets {
        if let Some((address, _)) = written.split_once('/')
            && let [Ok(address), Ok(network)] = [address, written].map(str::parse::<Target>)
            && address.first() != network.first()
        {
            text.line(format!("{written} is the whole network {network}."));
        }
    }
    if !done.allowed.is_empty() {
        text.line("These allow entries outrank it, so their addresses are still served:");
        table(&mut text, &done.allowed);
    }
    text.print(common, &done)?;
    require_enforced(done.enforcement.as_ref())
}

async fn remove(common: &Common, kind: Kind, request: pb::RemoveRequest) -> Result<()> {
    let done = call(common, async |mut admin| match kind {
        Kind::Ban => admin.remove_bans(request.clone()).await,
        Kind::Allow => admin.remove_allows(request.clone()).await,
    });
    let done = done.await?;
    let mut text =
        Text::done(&format!("Removed {}", kind.count(done.removed)), done.enforcement.as_ref());
    if !done.not_found.is_empty() {
        text.line(format!(
            "There was no entry for exactly {} that this token can remove.",
            done.not_found.join(", ")
        ));
    }
    if !done.remaining.is_empty() {
        text.line("Still covered by:");
        table(&mut text, &done.remaining);
        removal_commands(&mut text, &done.remaining);
    }
    text.print(common, &done)?;
    require_enforced(done.enforcement.as_ref())
}

async fn list(common: &Common, kind: Kind, filter: pb::ListRequest, limit: usize) -> Result<()> {
    let (entries, more) = pages(limit, async |page_size, page_token| {
        let request = pb::ListRequest { page_size, page_token, ..filter.clone() };
        let page = call(common, async |mut admin| match kind {
            Kind::Ban => admin.list_bans(request.clone()).await,
            Kind::Allow => admin.list_allows(request.clone()).await,
        });
        page.await.map(|page| (page.entries, page.next_page_token))
    })
    .await?;
    let mut text = Text::default();
    table(&mut text, &entries);
    if more {
        text.line(format!(
            "There are more than these {}: raise --limit, or name a network.",
            entries.len()
        ));
    } else if entries.is_empty() {
        text.line(format!("{}.", kind.count(0)));
    }
    text.print(common, &serde_json::json!({ "entries": entries, "more": more }))
}

pub async fn why(common: &Common, address: String) -> Result<()> {
    let request = pb::ExplainRequest { address };
    let answer = call(common, async |mut admin| admin.explain(request.clone()).await).await?;
    let verdict = match answer.verdict.as_str() {
        "refused" => "is refused",
        "allowed" => "is allowed: it is served, and no ban or limit applies",
        "would refuse" => "is served, but would be refused if not for a dry run",
        _ => "is served: no ban in force covers it",
    };
    let mut text = Text::default();
    text.line(format!("{} {verdict}.", answer.address));
    table(&mut text, &[answer.allows.as_slice(), &answer.bans].concat());
    removal_commands(&mut text, &answer.bans);
    stats::visits(&mut text, "IN THE LAST", &answer.traffic);
    text.print(common, &answer)
}

fn table(text: &mut Text, entries: &[pb::Entry]) {
    let rows = entries.iter().cloned().map(|entry| {
        let ends = if entry.expires_at.is_empty() { "never".to_owned() } else { entry.expires_at };
        [entry.target, entry.source, ends, entry.author, entry.created_at, entry.reason, entry.note]
    });
    text.table(["TARGET", "SOURCE", "ENDS", "BY", "SINCE", "REASON", "NOTE"], rows);
}

fn removal_commands(text: &mut Text, entries: &[pb::Entry]) {
    let mut commands = entries.iter().flat_map(|entry| &entry.removal_commands).peekable();
    if commands.peek().is_some() {
        text.line("");
        text.line("Sidegate never writes to a watched set. To lift those bans, run in Redis:");
        commands.for_each(|command| text.line(format!("  {command}")));
    }
}
