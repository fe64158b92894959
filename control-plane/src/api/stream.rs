//! Opens a sidecar's stream, and ends it when the lease or the token has lapsed.

use std::sync::Arc;

use sidegate_proto::{HEARTBEAT, Hello, Notice, Report, SILENCE, report, stream_server::Stream};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming, metadata::MetadataMap};

use super::Answer;
use crate::{
    auth::{Need, Tokens},
    fleet::{Outbox, stream::Streams},
    role::{Role, Roles},
};

#[derive(Clone)]
pub struct StreamService {
    pub tokens: Arc<Tokens>,
    pub roles: Roles,
    pub streams: Arc<Streams>,
}

#[tonic::async_trait]
impl Stream for StreamService {
    type FollowStream = ReceiverStream<Result<Notice, Status>>;

    async fn follow(&self, request: Request<Streaming<Report>>) -> Answer<Self::FollowStream> {
        let (metadata, _, mut reports) = request.into_parts();
        self.tokens.check(&metadata, Need::Follow)?;
        let hello = match tokio::time::timeout(SILENCE, reports.message()).await {
            Ok(Ok(Some(Report { kind: Some(report::Kind::Hello(hello)) })))
                if (1..=255).contains(&hello.name.len()) =>
            {
                hello
            }
            _ => {
                return Err(Status::invalid_argument(
                    "the stream must open with a hello and a name of 1 to 255 bytes",
                ));
            }
        };
        let (outbox, notices) = self.streams.outbox();
        let service = self.clone();
        tokio::spawn(async move {
            if let Err(status) = service.serve(&hello, &metadata, reports, &outbox).await {
                tracing::debug!("the stream of {:?} ended: {}", hello.name, status.message());
                outbox.end(status).await;
            }
        });
        Ok(Response::new(ReceiverStream::new(notices)))
    }
}

impl StreamService {
    async fn serve(
        &self,
        hello: &Hello,
        metadata: &MetadataMap,
        reports: Streaming<Report>,
        outbox: &Outbox,
    ) -> Result<(), Status> {
        let active = match self.roles.active() {
            Ok((active, _)) => active,
            Err(status) => {
                if let Role::CutOff(_) = self.roles.now() {
                    self.streams.offer_last_state(hello, outbox).await?;
                }
                return Err(status);
            }
        };
        let lapse = async {
            while active.ended.run_until_cancelled(tokio::time::sleep(HEARTBEAT)).await.is_some() {
                self.tokens.check(metadata, Need::Follow)?;
            }
            Err(Status::unavailable("this control plane is no longer active"))
        };
        tokio::select! {
            biased;
            lapsed = lapse => lapsed,
            ended = self.streams.serve(&active.fleet, &active.sessions, hello, reports, outbox) => ended,
        }
    }
}
