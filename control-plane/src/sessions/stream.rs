//! The sessions' part of a sidecar's stream.

use std::sync::Arc;

use itertools::Either;
use sidegate_proto::{SessionSeal, SessionUpdate, SessionUse, notice};
use sidegate_shared::sessions::chunks;
use tonic::Status;

use super::{Keeper, table::Catchup};
use crate::{
    Plane,
    fleet::{
        roster::Seat,
        stream::{Outbox, send_all},
    },
};

pub async fn send(
    plane: &Plane,
    service: &str,
    seat: &Seat<'_>,
    outbox: &Outbox,
) -> Result<(), Status> {
    let mut keepers = plane.keepers.subscribe();
    loop {
        let keeper = keepers
            .borrow_and_update()
            .as_ref()
            .and_then(|keepers| keepers.by_service.get(service).cloned());
        match keeper {
            // Sequences start again with each keeper, so the sidecar has to start again too.
            Some(keeper) => tokio::select! {
                ended = follow(plane, &keeper, outbox) => return ended,
                _ = keepers.changed() => return Err(Status::unavailable("the settings of sessions changed")),
            },
            None => {
                seat.update(|member| member.sessions = None);
                let _ = keepers.changed().await;
            }
        }
    }
}

async fn follow(plane: &Plane, keeper: &Keeper, outbox: &Outbox) -> Result<(), Status> {
    let (mut changes, mut sent, mut replaced) = (keeper.table.sequence.subscribe(), None, false);
    loop {
        let wants_whole = sent.is_none() || (keeper.table.is_complete() && !replaced);
        let _turn = if wants_whole { plane.snapshot_turns.acquire().await.ok() } else { None };
        changes.mark_unchanged();
        let doubtful = !keeper.table.is_trusted();
        let (catchup, sequence, digest) = keeper.table.since(sent.filter(|_| !wants_whole));
        let replace = digest.is_some() && matches!(catchup, Catchup::Everything(_));
        replaced |= replace;
        let updates = match catchup {
            Catchup::Changes(changes) => Either::Left(chunks(changes.into_iter())),
            Catchup::Everything(map) => Either::Right(map.into_chunks()),
        };
        let seal = SessionUpdate {
            records: Vec::new(),
            seal: Some(SessionSeal {
                sequence,
                replace,
                digest: digest.filter(|_| replaced),
                doubtful,
            }),
        };
        send_all(outbox, updates.chain([seal]).map(notice::Kind::Sessions)).await?;
        drop(_turn);
        sent = Some(sequence);
        if digest.is_none() || replaced {
            let _ = changes.changed().await;
        }
    }
}

pub fn take_use(plane: &Arc<Plane>, service: &str, report: &SessionUse) {
    if let Ok(keeper) = plane.keeper(service) {
        keeper.used(plane, &report.hashes);
        let _ = plane.scenes.count(plane, service, report.hits, report.misses);
    }
}
