//! The sessions' part of a sidecar's stream.

use itertools::Either;
use sidegate_proto::{SessionSeal, SessionUpdate, notice};
use sidegate_shared::sessions::chunks;
use tonic::Status;

use super::{outbox::Outbox, roster::Registration};
use crate::sessions::{
    SessionWatchers,
    table::{Catchup, Table},
};

pub async fn send(
    sessions: &SessionWatchers,
    service: &str,
    registration: &Registration<'_>,
    outbox: &Outbox,
) -> Result<(), Status> {
    let mut watchers = sessions.subscribe();
    loop {
        let watcher = watchers.borrow_and_update().get(service).cloned();
        match watcher {
            // Sequences start again with each watcher, so the sidecar has to start again too.
            Some(watcher) => tokio::select! {
                ended = follow(&watcher.table, outbox) => return ended,
                _ = watchers.changed() => return Err(Status::unavailable("the settings of sessions changed")),
            },
            None => {
                registration.update(|member| member.sessions = None);
                let _ = watchers.changed().await;
            }
        }
    }
}

async fn follow(table: &Table, outbox: &Outbox) -> Result<(), Status> {
    let mut changes = table.sequence.subscribe();
    let mut sent = None;
    let mut replaced = false;
    loop {
        let wants_whole = sent.is_none() || (table.is_complete() && !replaced);
        let turn = if wants_whole { outbox.snapshot_turn().await } else { None };
        changes.mark_unchanged();
        let doubtful = !table.is_trusted();
        let (catchup, sequence, digest) = table.since(sent.filter(|_| !wants_whole));
        let replace = digest.is_some() && matches!(catchup, Catchup::Everything(_));
        replaced |= replace;
        let updates = match catchup {
            Catchup::Changes(changes) => Either::Left(chunks(changes.into_iter())),
            Catchup::Everything(map) => Either::Right(map.into_chunks()),
        };
        let seal = SessionSeal { sequence, replace, digest: digest.filter(|_| replaced), doubtful };
        for update in updates.chain([SessionUpdate { records: Vec::new(), seal: Some(seal) }]) {
            outbox.send(notice::Kind::Sessions(update)).await?;
        }
        drop(turn);
        sent = Some(sequence);
        if digest.is_none() || replaced {
            let _ = changes.changed().await;
        }
    }
}
