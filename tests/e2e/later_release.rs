//! A sidecar whose control plane is of a later release, played by a server that sends what such a one might.

use sidegate_harness::{
    fleet::Node,
    grpc::RUNTIME,
    process::free_address,
    upstream::Upstream,
    wait::{PATIENCE, eventually},
};
use sidegate_proto::{
    self as pb, notice, report,
    stream_server::{Stream, StreamServer},
};
use sidegate_shared::{blacklist::Blacklist, table::Table, time::Expiry, update::snapshot_chunks};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming, transport::Server};

type Ends = (Streaming<pb::Report>, mpsc::Sender<Result<pb::Notice, Status>>);

/// Hands each stream over to the test.
struct LaterControlPlane(mpsc::Sender<Ends>);

#[tonic::async_trait]
impl Stream for LaterControlPlane {
    type FollowStream = ReceiverStream<Result<pb::Notice, Status>>;

    async fn follow(
        &self,
        request: Request<Streaming<pb::Report>>,
    ) -> Result<Response<Self::FollowStream>, Status> {
        let (notices, stream) = mpsc::channel(16);
        let heartbeats = notices.clone();
        tokio::spawn(async move {
            let heartbeat = pb::Notice { kind: Some(notice::Kind::Heartbeat(Default::default())) };
            while heartbeats.send(Ok(heartbeat.clone())).await.is_ok() {
                tokio::time::sleep(pb::HEARTBEAT).await;
            }
        });
        self.0.send((request.into_inner(), notices)).await.map_err(|_| Status::unavailable(""))?;
        Ok(Response::new(ReceiverStream::new(stream)))
    }
}

/// A snapshot with one ban, and with entries in a layer that this release does not have.
fn snapshot(sequence: u64, ban: &str, policy: String) -> notice::Kind {
    let bans = Table::from_sorted([(ban.parse().unwrap(), Some(Expiry::NEVER))]);
    let blacklist = Blacklist::default().apply(&[bans, Table::default(), Table::default()]);
    let mut update = snapshot_chunks(&blacklist)[0].clone();
    update.entries.push(pb::Entries {
        layer: 9,
        targets: "a later form".into(),
        ..Default::default()
    });
    update.seal = Some(pb::Seal {
        version: Some(pb::Version { store: "later".to_owned(), epoch: 1, sequence }),
        digest: blacklist.digest(),
        policy: Some(pb::Policy { service: "shop".to_owned(), toml: policy, drained: Vec::new() }),
        ..Default::default()
    });
    notice::Kind::Update(update)
}

#[test]
fn a_sidecar_names_the_parts_of_an_update_that_it_cannot_use_and_takes_the_bans() {
    let address = free_address();
    let (streams, mut opened) = mpsc::channel(1);
    RUNTIME.spawn(Server::builder().serve(address, StreamServer::new(LaterControlPlane(streams))));
    let app = Upstream::named("app");
    let mut sidecar = Node::sidecar_with(&format!("http://{address}"), &[]);
    let (mut reports, notices) = opened.blocking_recv().unwrap();

    let policy = format!("upstreams = ['{}']\ntrusted_proxies = ['127.0.0.1']\n", app.address);
    let sessions = pb::SessionUpdate {
        records: vec![pb::SessionRecord { state: 9, ..Default::default() }],
        seal: Some(pb::SessionSeal { replace: true, digest: Some(7), ..Default::default() }),
    };
    for kind in [
        Some(snapshot(1, "192.0.2.1", policy.clone())),
        // This is how a kind that it does not know is decoded.
        None,
        Some(notice::Kind::Sessions(sessions)),
        Some(snapshot(2, "192.0.2.2", policy + "later_key = true")),
    ] {
        notices.blocking_send(Ok(pb::Notice { kind })).unwrap();
    }
    let last_ack = async {
        loop {
            if let Some(report::Kind::Ack(ack)) = reports.message().await.unwrap().unwrap().kind
                && ack.version.as_ref().is_some_and(|version| version.sequence == 2)
            {
                return ack;
            }
        }
    };
    let ack = RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, last_ack).await }).unwrap();
    let said = ack.problems.concat() + &ack.policy_error;
    for part in ["the layers {9}", "a kind of notice", "the sessions", "later_key"] {
        assert!(said.contains(part), "{said}");
    }
    let is_enforced = |sidecar: &Node| {
        ["192.0.2.1", "192.0.2.2"].map(|client| sidecar.status_for(client)) == [200, 403]
    };
    assert!(is_enforced(&sidecar));
    sidecar.process.kill();
    drop(opened);
    sidecar.restart();
    eventually("it has them from its disk", || is_enforced(&sidecar));
}
