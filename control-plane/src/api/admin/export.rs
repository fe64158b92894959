//! Streams every ban that is in force. A page is made only when there is room to send it, so a reader that stalls holds no thread.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use itertools::Itertools;
use sidegate_proto as pb;
use sidegate_shared::{blacklist::Layer, target::Target};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::listing::{expires_at, search};
use crate::{
    engine::View,
    metrics::{Bound, Metrics},
};

const PAGE: usize = 2000;
/// A reader that takes nothing for this long is cut off, since it keeps an old copy of the bans in memory.
const STALL: Duration = Duration::from_secs(30);

pub fn start(
    view: Arc<View>,
    metrics: Arc<Metrics>,
) -> ReceiverStream<Result<pb::ExportResponse, Status>> {
    let (pages, stream) = mpsc::channel(3);
    tokio::spawn(async move {
        // An export that is cut off must not look complete, so the error always has room.
        let Ok(last_word) = pages.reserve().await else { return };
        let mut next = Some(Target::MIN);
        while let Some(from) = next {
            let Ok(room) = timeout(STALL, pages.reserve()).await else {
                metrics.bound_reached(Bound::ExportTimeout);
                let cause = format!(
                    "nothing of the export was read for {STALL:?}: save it to a file first"
                );
                return last_word.send(Err(Status::deadline_exceeded(cause)));
            };
            let Ok(room) = room else { return };
            let bans;
            (bans, next) = page(&view, from);
            room.send(Ok(pb::ExportResponse { bans }));
        }
    });
    ReceiverStream::new(stream)
}

/// Each target's longest ban, and where the next page starts.
fn page(view: &View, from: Target) -> (Vec<pb::ExportedBan>, Option<Target>) {
    let found = search(view, |source| view.layer_of(source) == Some(Layer::Ban), None, from);
    let in_force = found.filter(|&(target, source, _)| view.holds_back(source, target).is_none());
    let by_target = in_force.chunk_by(|&(target, ..)| target);
    let mut longest = by_target
        .into_iter()
        .filter_map(|(_, bans)| bans.min_by_key(|(.., record)| Reverse(record.expires)));
    let bans = longest.by_ref().take(PAGE).map(|(target, _, record)| pb::ExportedBan {
        target: target.to_string(),
        reason: record.reason.clone(),
        expires_at: expires_at(record),
    });
    (bans.collect(), longest.next().map(|(target, ..)| target))
}
