//! The life of a request, in any version of HTTP: `exchange` reads top to bottom, and ends in one `finish`.

mod failure;
mod finish;
mod forward;
mod headers;
mod in_flight;
mod own_answer;
mod provenance;
mod pump;
mod transfer;
mod upload;

use std::{
    cell::{Cell, OnceCell},
    rc::Rc,
    time::Instant,
};

use compact_str::{CompactString, ToCompactString};

pub use self::{finish::finish_unread, in_flight::InFlight, own_answer::put_refusal};
use self::{
    finish::{begin_line, finish},
    forward::{Answer, forward},
    transfer::Transfer,
};
use crate::{
    decide::{
        Facts, Moment, Permit,
        client_address::{Origin, Peer},
        decide, limit_user,
        refusal::Refusal,
    },
    report::access_log::Line,
    transport::{Downstream, Timer},
    upstream::private::Private,
    wire::{Head, Name},
    worker::{
        Routing, Worker,
        tasks::{Doing, Task},
    },
};

/// What requests know of their connection.
pub struct Client {
    pub worker: Rc<Worker>,
    pub peer: Peer,
    peer_text: CompactString,
    is_tls: bool,
    /// It has a place in its peer's share of the connections, until it is dropped.
    pub is_counted: bool,
    /// Made when the client first logs in a connection.
    private: OnceCell<Box<Private<Option<InFlight>>>>,
    /// How much its uploads have copied for a second attempt.
    replay_bytes: Cell<u32>,
}

impl Client {
    pub fn new(worker: Rc<Worker>, peer: Peer, is_tls: bool, is_counted: bool) -> Self {
        let peer_text = peer.address.to_compact_string();
        Self {
            worker,
            peer,
            peer_text,
            is_tls,
            is_counted,
            private: OnceCell::new(),
            replay_bytes: Cell::new(0),
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if self.is_counted {
            self.worker.sidecar.census.connection_closed(self.peer.address);
        }
    }
}

struct Request<'a> {
    client: &'a Client,
    head: Head,
    origin: Origin,
    arrived: Instant,
    line: Option<Box<Line<'a>>>,
    transfer: Transfer<'a>,
    in_flight: Option<InFlight>,
}

type Outcome<'a> = Result<(Permit<'a>, Answer), Refusal<'a>>;

/// A request that an upstream has answered. It counts against its client for as long as this is kept.
pub struct Forwarded {
    _in_flight: Option<InFlight>,
}

/// Answers one request. `None` if the sidecar did so itself.
pub async fn serve(
    client: &Client,
    channel: &mut dyn Downstream,
    mut head: Head,
    task: &Task,
    timer: &mut Timer,
) -> Option<Forwarded> {
    let worker = &*client.worker;
    let arrived = Instant::now();
    let routing = worker.routing();
    let origin = match &routing {
        Some(routing) => Origin::find(client.peer, &head, &routing.policy.service),
        None => Origin::of_peer(client.peer),
    };
    provenance::ensure_request_id(&mut head, worker);
    let line = begin_line(worker, &head, origin.client, arrived);
    let transfer = Transfer::new(client, channel, task, timer, arrived);
    let mut request = Request { client, head, origin, arrived, line, transfer, in_flight: None };

    let mut outcome = exchange(routing.as_deref(), &mut request).await;
    finish(&mut request, &outcome);

    let is_last = worker.sidecar.stages.is_leaving();
    let bytes = match &mut outcome {
        Ok((_, answer)) => request.transfer.relay(answer, is_last).await,
        Err(refusal) => request.transfer.refuse(*refusal, &request.head, is_last).await,
    };
    if let Some(line) = &mut request.line {
        line.entry.bytes = bytes;
    }
    outcome.ok()?.1.free();
    Some(Forwarded { _in_flight: request.in_flight.take() })
}

async fn exchange<'a>(routing: Option<&'a Routing>, request: &mut Request<'a>) -> Outcome<'a> {
    let routing = routing.ok_or(Refusal::NotReady)?;
    let policy = &*routing.policy;
    let worker = &*request.client.worker;
    let sidecar = &*worker.sidecar;
    let origin = request.origin;
    if origin.is_probably_a_proxy
        && !origin.peer_is_trusted
        && request.head.has(Name::XForwardedFor)
    {
        policy.suspected_proxy.get_or_init(|| origin.client);
    }

    let time = Moment { instant: request.arrived, unix_ms: &|| sidecar.clock.now_ms() };
    let facts = Facts::gather(&request.head, origin, time);
    let decided = worker.with_snapshot(|snapshot| {
        decide(&snapshot.bans.blacklist, &policy.rules, &sidecar.limiter, &facts)
    });
    let permit = decided.ok_or(Refusal::NotReady)??;
    if request.transfer.is_cancelled() {
        return Err(Refusal::Abandoned);
    }
    if !permit.is_exempt && !policy.service.trusts(origin.client) {
        request.in_flight = Some(InFlight::begin(&request.client.worker, origin.client)?);
    }
    request.transfer.task.begin(Doing::Forwarding(origin.client));

    let mut session = match &policy.gate {
        Some(gate) => Some(worker.sessions.admit(gate, &facts).await?),
        None => None,
    };
    let user = session.as_ref().and_then(|session| session.user());
    let permit = limit_user(permit, &policy.rules, &sidecar.limiter, &facts, user)?;

    let pool = &policy.pools[permit.pool];
    let mut answer = forward(routing, pool, request, session.as_mut()).await;
    if let Some(session) = &mut session {
        match &mut answer {
            Ok(Answer { head, lease, .. }) => {
                session.observe(Some(head), pool.holds_sessions.then_some(&lease.server)).await
            }
            Err(_) => session.observe(None, None).await,
        }
    }
    Ok((permit, answer?))
}
