//! Calls the gRPC API as a business system would.

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use sidegate_proto::{
    self as pb,
    admin_client::AdminClient,
    cache_client::CacheClient,
    connect::{Bearer, ClientTls, Secret},
    notice, report,
    stream_client::StreamClient,
};
use tokio::{runtime::Runtime, sync::mpsc, task::JoinSet};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Streaming, service::interceptor::InterceptedService, transport::Channel};

use crate::fleet::PROXY_TOKEN;

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

pub type Admin = AdminClient<InterceptedService<Channel, Bearer>>;

fn open(url: &str, token: &str) -> (Channel, Bearer) {
    let _inside = RUNTIME.enter();
    (
        ClientTls::default().endpoint(url).unwrap().connect_lazy(),
        Secret::Given(token.to_owned()).bearer().unwrap(),
    )
}

pub fn admin(url: &str, token: &str) -> Admin {
    let (channel, bearer) = open(url, token);
    AdminClient::with_interceptor(channel, bearer)
}

pub fn cache(url: &str, token: &str) -> CacheClient<InterceptedService<Channel, Bearer>> {
    let (channel, bearer) = open(url, token);
    CacheClient::with_interceptor(channel, bearer)
}

pub fn ban_request(target: &str) -> pb::AddRequest {
    pb::AddRequest { targets: vec![target.to_owned()], ..Default::default() }
}

/// Replaces a named list, and waits for the sidecars.
pub fn replace_list(
    admin: &mut Admin,
    list: &str,
    targets: &[String],
) -> Result<pb::AddResponse, tonic::Status> {
    let wait = Some(pb::Wait { skip: false, timeout: "60s".to_owned() });
    let first =
        pb::ImportRequest { list: list.to_owned(), replace: true, wait, ..Default::default() };
    let rest = targets
        .chunks(20_000)
        .map(|chunk| pb::ImportRequest { targets: chunk.to_vec(), ..Default::default() });
    let requests: Vec<_> = [first].into_iter().chain(rest).collect();
    RUNTIME
        .block_on(admin.import_bans(tokio_stream::iter(requests)))
        .map(tonic::Response::into_inner)
}

/// Distinct IPv4 addresses, spread over 11.0.0.0 to 74.255.255.255. They are only ever data.
pub fn addresses(numbers: std::ops::Range<u32>) -> Vec<String> {
    numbers
        .map(|number| {
            std::net::Ipv4Addr::from((11 << 24) + number.wrapping_mul(2_654_435_761) % (1 << 30))
                .to_string()
        })
        .collect()
}

/// 17 bytes each on the wire.
pub fn ipv6_addresses(count: u32) -> Vec<String> {
    (0..count).map(|number| format!("2001:db8::{:x}:{:x}", number >> 16, number & 0xffff)).collect()
}

/// Clients of the sidecars' stream that download and acknowledge every update, but enforce nothing.
pub struct StreamClients {
    /// How many have received a whole snapshot.
    pub synced: Arc<AtomicUsize>,
    _tasks: JoinSet<()>,
}

impl StreamClients {
    pub fn start(url: &str, count: usize) -> Self {
        let (synced, mut tasks) = (Arc::new(AtomicUsize::new(0)), JoinSet::new());
        for number in 0..count {
            let (url, synced) = (url.to_owned(), synced.clone());
            let run = async move {
                loop {
                    let mut counted = false;
                    let _ = follow(&url, number, || {
                        counted = counted || synced.fetch_add(1, SeqCst) < usize::MAX
                    })
                    .await;
                    synced.fetch_sub(counted.into(), SeqCst);
                    tokio::time::sleep(std::time::Duration::from_millis(fastrand::u64(200..500)))
                        .await;
                }
            };
            tasks.spawn_on(run, RUNTIME.handle());
        }
        Self { synced, _tasks: tasks }
    }
}

/// Opens a sidecar's stream.
pub async fn greet(
    url: &str,
    hello: pb::Hello,
) -> Option<(mpsc::Sender<pb::Report>, Streaming<pb::Notice>)> {
    let ((channel, bearer), (reports, outbox)) = (open(url, PROXY_TOKEN), mpsc::channel(8));
    reports.send(pb::Report { kind: Some(report::Kind::Hello(hello)) }).await.ok()?;
    let mut client = StreamClient::with_interceptor(channel, bearer);
    Some((reports, client.follow(ReceiverStream::new(outbox)).await.ok()?.into_inner()))
}

async fn follow(url: &str, number: usize, mut on_update: impl FnMut()) -> Option<()> {
    let hello = pb::Hello { name: format!("client-{number}"), instance: 1, ..Default::default() };
    let (reports, mut notices) = greet(url, hello).await?;
    let (mut ack, mut heartbeat) = (pb::Ack::default(), tokio::time::interval(pb::HEARTBEAT));
    loop {
        tokio::select! {
            notice = notices.message() => {
                let Some(notice::Kind::Update(pb::Update { seal: Some(seal), .. })) = notice.ok()??.kind else { continue };
                ack.version = seal.version;
                on_update();
            }
            _ = heartbeat.tick() => {}
        }
        reports.send(pb::Report { kind: Some(report::Kind::Ack(ack.clone())) }).await.ok()?;
    }
}
