//! The life of a request.

pub mod client_address;
pub mod download;
mod forward;
mod headers;
pub mod refusal;
pub mod upload;

use std::{rc::Rc, sync::Arc, time::Instant};

use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header, request::Parts};
use hyper::body::{Body, Incoming};
use sidegate_shared::{blacklist::Verdict, path::CanonicalPath, target::is_internal, time::now_ms};

use self::{
    client_address::{Origin, X_FORWARDED_FOR},
    download::{Content, ResponseBody},
    forward::Forward,
    refusal::Refusal,
};
use crate::{
    connection::{Busy, Client},
    limits::{Outcome, Visit},
    metrics::{Bound, Decision},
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
    /// The limit, or the blacklist, that would have refused it but for a dry run.
    would_refuse: Option<Arc<str>>,
}

pub async fn serve(
    client: Busy,
    request: Request<Incoming>,
) -> Result<Response<ResponseBody>, Unanswered> {
    let (worker, started) = (&client.worker, Instant::now());
    let (mut head, body) = request.into_parts();
    let (version, is_head) = (head.version, head.method == Method::HEAD);
    client.activity.body_unread.set(!body.is_end_stream());
    client.spoke_http10.set(version == Version::HTTP_10);

    let mut origin = Origin::of_peer(client.peer);
    let admitted = worker.with_snapshot(|snapshot| {
        let snapshot = snapshot.ok_or(Refusal::NotReady)?;
        origin = Origin::find(client.peer, &head.headers, &snapshot.policy.service);
        admit(&client, snapshot, origin, &mut head, &body, started)
    });
    let id = headers::request_id(&client, &head.headers);
    let mut line =
        worker.sidecar.access_log.as_ref().map(|log| log.begin(&head, origin.client, &id, started));

    let outcome = match admitted {
        Ok(Admitted { routing, pool, would_refuse }) => {
            let upgrade = headers::upgrade(&head);
            headers::for_upstream(&mut head, &client, origin, id.clone(), upgrade);
            let forward = Forward::new(&client, origin.client, &routing, pool, head, body);
            forward
                .send(started, line.as_deref_mut())
                .await
                .map(|response| (response, would_refuse))
        }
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
            response.headers_mut().insert(&headers::X_REQUEST_ID, id);
            response.map(|text| Content::Own(if is_head { bytes::Bytes::new() } else { text }))
        }
    };
    line.iter_mut().for_each(|line| line.entry.status = response.status().as_u16());

    // Saying so keeps the client from sending its next request into a connection that is about to close.
    let last = client.activity.body_unread.get() || worker.sidecar.stages.is_leaving();
    if last && version != Version::HTTP_2 && response.status() != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response.map(|content| ResponseBody { content, line, _busy: client }))
}

/// Decides from one snapshot, without waiting for anything.
fn admit(
    client: &Client,
    snapshot: &Snapshot,
    origin: Origin,
    head: &mut Parts,
    body: &Incoming,
    time: Instant,
) -> Result<Admitted, Refusal> {
    let (policy, sidecar) = (&snapshot.policy, &client.worker.sidecar);
    let verdict = snapshot.bans.blacklist.verdict(origin.client, now_ms);
    if verdict == Verdict::Banned {
        return Err(Refusal::Banned(policy.ban_answer.clone()));
    }
    let mut would_refuse = (verdict == Verdict::WouldBan).then(|| "blacklist".into());

    let probably_proxy = client.direct && origin.vouched == 0 && is_internal(client.peer);
    if probably_proxy && !origin.peer_is_trusted && head.headers.contains_key(&X_FORWARDED_FOR) {
        policy.suspected_proxy.get_or_init(|| client.peer);
    }

    headers::normalise(head)?;
    if policy.service.bounds.body_size.is_some_and(|limit| body.size_hint().lower() > limit.0) {
        sidecar.metrics.bound_reached(Bound::BodySize);
        return Err(Refusal::BodyTooLarge);
    }
    let path = CanonicalPath::parse(head.uri.path());
    let pool =
        policy.route(head.headers.get(header::HOST).map_or(b"", HeaderValue::as_bytes), &path)?;

    if verdict != Verdict::Allowed {
        let visit = Visit {
            client: origin.client,
            bannable: !probably_proxy,
            path: &path,
            headers: &head.headers,
            time,
        };
        match sidecar.limiter.admit(&policy.limits, &visit, &sidecar.metrics)? {
            Outcome::Within => {}
            Outcome::WouldExceed(rule) => would_refuse = Some(rule.name.clone()),
            Outcome::Exceeded(rule, retry_after) => {
                return Err(Refusal::Limited {
                    answer: rule.answer.clone(),
                    limit: rule.name.clone(),
                    retry_after,
                });
            }
        }
    }
    Ok(Admitted { routing: client.worker.routing(policy), pool, would_refuse })
}
