//! The sending side of one sidecar's stream.

use std::{sync::Arc, time::Duration};

use prost::Message;
use sidegate_proto::{Notice, SILENCE, Seal, notice};
use sidegate_shared::update::sealed;
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tonic::Status;

use crate::{engine::Transfer, metrics::Metrics};

/// A sidecar that takes nothing for this long gives up its turn at a snapshot.
const STALL: Duration = Duration::from_secs(20);

pub struct Outbox {
    pub(super) notices: mpsc::Sender<Result<Notice, Status>>,
    /// Shared by all streams, so that only a few snapshots are under way at once.
    pub(super) snapshot_turns: Arc<Semaphore>,
    pub(super) metrics: Arc<Metrics>,
}

impl Outbox {
    pub(super) async fn send(&self, kind: notice::Kind) -> Result<(), Status> {
        let sending = self.notices.send_timeout(Ok(Notice { kind: Some(kind) }), STALL);
        sending.await.map_err(|_| Status::deadline_exceeded("the sidecar takes no updates"))
    }

    /// Dropped if the sidecar is busy taking an update.
    pub(super) fn offer(&self, kind: notice::Kind) {
        let _ = self.notices.try_send(Ok(Notice { kind: Some(kind) }));
    }

    pub async fn end(self, status: Status) {
        let _ = self.notices.send_timeout(Err(status), SILENCE).await;
    }

    pub(super) async fn snapshot_turn(&self) -> Option<SemaphorePermit<'_>> {
        self.snapshot_turns.acquire().await.ok()
    }

    /// Without a transfer, the update has only its seal.
    pub(super) async fn send_update(
        &self,
        transfer: Option<Transfer>,
        seal: Seal,
    ) -> Result<(), Status> {
        let mut _turn = None;
        if transfer.as_ref().is_some_and(Transfer::is_snapshot) {
            _turn = self.snapshot_turn().await;
            self.metrics.snapshots_sent.inc();
        }
        let chunks = match transfer {
            Some(transfer) if transfer.is_large => {
                tokio::task::spawn_blocking(move || transfer.chunks())
                    .await
                    .map_err(|error| Status::internal(error.to_string()))?
            }
            transfer => transfer.map_or_default(|transfer| transfer.chunks()),
        };
        for update in sealed(chunks, seal) {
            self.metrics.update_bytes_sent.inc_by(update.encoded_len() as u64);
            self.send(notice::Kind::Update(update)).await?;
        }
        Ok(())
    }
}
