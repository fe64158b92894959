//! The life of a request.

pub mod client_address;
pub mod download;
mod draft;
mod failure;
mod forward;
pub mod headers;
mod provenance;
pub mod refusal;
pub mod upload;
mod validation;

use std::{rc::Rc, sync::Arc, time::Instant};

use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header, request::Parts};
use hyper::body::{Body, Incoming};
use sidegate_shared::{blacklist::Verdict, path::CanonicalPath, target::is_internal};

use self::{
    client_address::{Origin, X_FORWARDED_FOR},
    download::{Content, ResponseBody},
    forward::Forward,
    provenance::{Provenance, X_REQUEST_ID},
    refusal::Refusal,
};
use crate::{
    access_log::Line,
    connection::{Busy, Client},
    limits::{Outcome, Rule, Visit},
    metrics::{Bound, Decision},
    sessions::Guest,
    snapshot::Snapshot,
    worker::Routing,
};

/// Makes hyper close the connection, or reset the stream, with no answer.
#[derive(Debug, thiserror::Error)]
#[error("refused without an answer")]
pub struct Unanswered;

struct Admitted {
    routing: Rc<Routing>,
    pool: usize,
    /// The client is allowed, so no limit applies.
    exempt: bool,
    /// The limit, or the blacklist, that would have refused it but for a dry run.
    would_refuse: Option<Arc<str>>,
}

/// A request, once it is known who sent it.
struct Arrival<'a> {
    client: &'a Rc<Client>,
    origin: Origin,
    head: Parts,
    body: Incoming,
    time: Instant,
}

pub async fn serve(
    client: Busy,
    request: Request<Incoming>,
) -> Result<Response<ResponseBody>, Unanswered> {
    let (worker, (head, body)) = (&client.worker, request.into_parts());
    let (version, is_head) = (head.version, head.method == Method::HEAD);
    client.activity.body_unread.set(!body.is_end_stream());
    client.spoke_http10.set(version == Version::HTTP_10);

    let mut arrival = Arrival {
        client: &client,
        origin: Origin::of_peer(client.peer),
        head,
        body,
        time: Instant::now(),
    };
    let mut admitted =
        worker.with_snapshot(|snapshot| arrival.admit(snapshot.ok_or(Refusal::NotReady)?));
    let refused = admitted.as_ref().is_err_and(|refusal| refusal.decision().is_refusal());
    worker.traffic.borrow_mut().count(
        arrival.origin.client,
        arrival.head.uri.path(),
        true,
        refused,
    );
    let id = provenance::request_id(&client, &arrival.head.headers);
    let mut line = worker
        .sidecar
        .access_log
        .as_ref()
        .map(|log| log.begin(&arrival.head, arrival.origin.client, &id, arrival.time));
    let outcome = match admitted {
        Ok(ref mut admitted) => arrival
            .pass(admitted, id.clone(), line.as_deref_mut())
            .await
            .map(|response| (response, admitted.would_refuse.take())),
        Err(refusal) => Err(refusal),
    };

    let (decision, reason) = match &outcome {
        Ok((_, None)) => (Decision::Forwarded, ""),
        Ok((_, Some(reason))) => (Decision::WouldRefuse, &**reason),
        Err(refusal) => (refusal.decision(), refusal.reason()),
    };
    worker.counts.decided(decision);
    line.iter_mut().for_each(|line| line.decided(decision, reason));
    let mut response = match outcome {
        Ok((response, _)) => response,
        Err(refusal) => {
            let mut response = refusal.into_response().ok_or(Unanswered)?;
            response.headers_mut().insert(&X_REQUEST_ID, id);
            response.map(|text| Content::Own(if is_head { bytes::Bytes::new() } else { text }))
        }
    };
    line.iter_mut().for_each(|line| line.entry.status = response.status().as_u16());

    // Saying so keeps the client from sending its next request into a connection that is about to close.
    let last = client.activity.body_unread.get() || worker.sidecar.stages.is_leaving();
    if last && version != Version::HTTP_2 && response.status() != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    let mut response = response.map(|content| ResponseBody { content, line, _busy: client });
    // hyper promises keep-alive to an HTTP/1.0 client unless the answer is of that version too.
    if version == Version::HTTP_10 && (last || response.body().size_hint().exact().is_none()) {
        *response.version_mut() = version;
    }
    Ok(response)
}

impl Arrival<'_> {
    /// Decides from one snapshot, without waiting for anything.
    fn admit(&mut self, snapshot: &Snapshot) -> Result<Admitted, Refusal> {
        let (policy, worker) = (&snapshot.policy, &self.client.worker);
        self.origin = Origin::find(self.client.peer, &self.head.headers, &policy.service);
        let verdict =
            snapshot.bans.blacklist.verdict(self.origin.client, || worker.sidecar.clock.now_ms());
        if verdict == Verdict::Banned {
            return Err(Refusal::Banned(policy.ban_answer.clone()));
        }
        if !self.origin.peer_is_trusted
            && self.is_probably_a_proxy()
            && self.head.headers.contains_key(&X_FORWARDED_FOR)
        {
            policy.suspected_proxy.get_or_init(|| self.client.peer);
        }

        validation::normalise(&mut self.head)?;
        if policy
            .service
            .bounds
            .body_size
            .is_some_and(|limit| self.body.size_hint().lower() > limit.0)
        {
            worker.sidecar.metrics.bound_reached(Bound::BodySize);
            return Err(Refusal::BodyTooLarge);
        }
        let path = CanonicalPath::parse(self.head.uri.path());
        let mut admitted = Admitted {
            routing: worker.routing(policy),
            pool: policy.route(&self.head.headers, &path)?,
            exempt: verdict == Verdict::Allowed,
            would_refuse: (verdict == Verdict::WouldBan).then(|| "blacklist".into()),
        };
        self.limit(&policy.limits, &path, None, &mut admitted)?;
        Ok(admitted)
    }

    /// The session gate, the limits that are keyed on the user, and the upstream.
    async fn pass(
        mut self,
        admitted: &mut Admitted,
        id: HeaderValue,
        line: Option<&mut Line>,
    ) -> Result<Response<Content>, Refusal> {
        let (routing, mut guest) = (admitted.routing.clone(), None);
        let policy = &*routing.policy;
        if let Some(settings) = &policy.service.sessions {
            let gated = Guest::admit(
                &self.client.worker,
                policy,
                settings,
                &self.head,
                self.origin.client,
                self.time,
            )
            .await
            .and_then(|guest| {
                if !policy.user_limits.is_empty() {
                    self.limit(
                        &policy.user_limits,
                        &CanonicalPath::parse(self.head.uri.path()),
                        guest.user(),
                        admitted,
                    )?;
                }
                Ok(guest)
            });
            if gated.as_ref().is_err_and(|refusal| refusal.decision().is_refusal()) {
                self.client.worker.traffic.borrow_mut().count(
                    self.origin.client,
                    self.head.uri.path(),
                    false,
                    true,
                );
            }
            guest.insert(gated?).departs();
        }
        let provenance = Provenance::find(&self.head.headers, self.client, self.origin, id);
        let offered =
            headers::for_upstream(&mut self.head, provenance, self.origin.peer_is_trusted);
        let mut forward = Forward::new(self, &routing, admitted.pool, offered);
        let mut sent = forward.send(guest.as_mut(), line).await;
        match (&mut guest, &mut sent) {
            (Some(guest), Ok((response, server))) if guest.needs_concluding(response.headers()) => {
                Box::pin(guest.conclude(response.headers_mut(), *server)).await;
            }
            (Some(guest), Err(_)) => {
                Box::pin(guest.conclude(&mut http::HeaderMap::new(), None)).await
            }
            _ => {}
        }
        sent.map(|(response, _)| response)
    }

    fn limit(
        &self,
        rules: &[Rule],
        path: &CanonicalPath<'_>,
        user: Option<&str>,
        admitted: &mut Admitted,
    ) -> Result<(), Refusal> {
        if admitted.exempt || rules.is_empty() {
            return Ok(());
        }
        let visit = Visit {
            client: self.origin.client,
            bannable: !self.is_probably_a_proxy(),
            user,
            path,
            headers: &self.head.headers,
            time: self.time,
        };
        let sidecar = &self.client.worker.sidecar;
        match sidecar.limiter.admit(rules, &visit, &sidecar.metrics)? {
            Outcome::Within => {}
            Outcome::WouldExceed(rule) => admitted.would_refuse = Some(rule.name.clone()),
            Outcome::Exceeded(rule, retry_after) => {
                return Err(Refusal::Limited {
                    answer: rule.answer.clone(),
                    limit: rule.name.clone(),
                    retry_after,
                });
            }
        }
        Ok(())
    }

    /// The client is the socket's own peer, and on an internal network.
    fn is_probably_a_proxy(&self) -> bool {
        self.client.direct && self.origin.vouched == 0 && is_internal(self.client.peer)
    }
}
