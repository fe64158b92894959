//! What a client is told when no upstream answers it.

use std::{borrow::Cow, fmt::NumBuffer, task::Context, time::Duration};

use http::{HeaderValue, Method};

use crate::{
    decide::refusal::Refusal,
    transport::Downstream,
    wire::{Framing, Head, Name},
};

/// Queues the whole answer, and returns the length of its body. `None` if the refusal is to go unanswered.
pub fn put_refusal(
    cx: &mut Context<'_>,
    client: &mut dyn Downstream,
    refusal: Refusal<'_>,
    request: Option<&Head>,
    is_last: bool,
) -> Option<u64> {
    let mut head = Head::answer(refusal.status()?);
    let (content_type, body) = match refusal {
        Refusal::Banned(page) | Refusal::Limited { page, .. } => {
            (page.content_type.as_ref(), Cow::Borrowed(&page.body))
        }
        _ => (None, Cow::Owned([refusal.reason(), "\n"].concat().into())),
    };
    head.add(
        Name::ContentType,
        content_type.map_or(b"text/plain; charset=utf-8", HeaderValue::as_bytes),
    );
    // A cache in front must not show one client's refusal to the next.
    head.add_spelled(b"Cache-Control", b"no-store");
    match refusal {
        Refusal::Limited { retry_after, .. } => add_retry_after(&mut head, retry_after),
        Refusal::TooManyInFlight | Refusal::NoUpstreamConnection => {
            add_retry_after(&mut head, Duration::from_secs(1))
        }
        Refusal::NoSession(Some(location)) | Refusal::Denied(Some(location)) => {
            head.add_spelled(b"Location", location.as_bytes())
        }
        Refusal::NoSession(None) => head.add_spelled(b"WWW-Authenticate", b"Cookie"),
        _ => {}
    }
    if let Some(id) = request.and_then(|request| request.get(Name::XRequestId)) {
        head.add(Name::XRequestId, id);
    }
    head.ensure_date();
    if !head.never_has_body() {
        head.set_length(body.len() as u64);
        head.body = Framing::Length(body.len() as u64);
    }
    let is_sent =
        head.body != Framing::Empty && request.is_none_or(|request| request.method != Method::HEAD);
    client.put_whole_answer(cx, &mut head, &body, is_last);
    Some(if is_sent { body.len() as u64 } else { 0 })
}

fn add_retry_after(head: &mut Head, wait: Duration) {
    let seconds = wait.as_secs() + u64::from(wait.subsec_nanos() > 0);
    head.add_spelled(b"Retry-After", seconds.format_into(&mut NumBuffer::new()).as_bytes());
}
