//! What an answer does to a session: a login, a logout, or a new id.

use http::{HeaderMap, HeaderValue, header};
use sidegate_proto::{Occasion, SessionState, SettleRequest};
use sidegate_shared::sessions::Session;

use super::{
    Guest, Page,
    cookies::{Issued, Ticket, attributes},
    handover::Holding,
};
use crate::{
    metrics::Bound,
    upstream::server::{Server, clock_ms},
};

const EXPIRED: &str = "; Max-Age=0";

fn set_cookie(headers: &mut HeaderMap, line: String) {
    HeaderValue::try_from(line)
        .into_iter()
        .for_each(|line| _ = headers.append(header::SET_COOKIE, line));
}

impl Guest<'_> {
    /// Call it when the request is about to be forwarded.
    pub fn departs(&mut self) {
        self.owes_logout =
            self.page == Page::Logout && self.ticket.is_some() && self.settings.key.is_some();
    }

    /// Whether `conclude` has anything to do.
    pub fn needs_concluding(&self, answer: &HeaderMap) -> bool {
        self.new_cookie.is_some()
            || matches!(self.page, Page::Login | Page::Logout)
            || answer.contains_key(header::SET_COOKIE)
    }

    /// Runs before the client is answered. `server` is the one that answered, if it is one that holds sessions.
    pub async fn conclude(&mut self, answer: &mut HeaderMap, server: Option<&Server>) {
        let (issued, sidecar) = (Issued::find(answer, self.settings), &self.worker.sidecar);
        let (occasion, new) = match (&issued, self.page) {
            (Some(Issued::Expiry(_)), _) | (_, Page::Logout) => (Occasion::Logout, None),
            (Some(Issued::Id(ticket, _)), Page::Login) => (Occasion::Login, Some(ticket)),
            (Some(Issued::Id(ticket, _)), _) => (Occasion::Other, Some(ticket)),
            (None, Page::Login) => (Occasion::Login, None),
            (None, _) => (Occasion::Other, None),
        };
        let replaces_old = self.ticket.as_ref().is_some_and(|old| {
            occasion == Occasion::Logout || new.is_some_and(|new| new.hash != old.hash)
        });
        let worth_telling = self.settings.key.is_some()
            && (replaces_old
                || (occasion == Occasion::Login && new.or(self.ticket.as_ref()).is_some()));
        // An app on another route knows nothing of this login, and its fresh session must not displace it.
        if let Some(new) = new.filter(|_| {
            replaces_old && occasion == Occasion::Other && server.is_none() && self.login.is_some()
        }) && self
            .ask(new.id(), false)
            .await
            .is_none_or(|standing| standing.state() != SessionState::Live)
        {
            return self.withhold_cookie(answer);
        }
        let mut told = true;
        if worth_telling {
            let request = self.settlement(occasion, new);
            // Calls about ids that are not known to be logins count as look-ups, since anyone can cause them.
            let affordable = self.login.is_some() || sidecar.limiter.take_look_up(self.client);
            let settled =
                if affordable { sidecar.sessions.settle(&request).await.ok() } else { None };
            if settled.is_some_and(|settled| settled.superseded) && self.login.is_some() {
                return self.withhold_cookie(answer);
            }
            told = settled.is_some();
            if !told && replaces_old && occasion != Occasion::Other {
                self.owe(request);
            }
        }
        // A slow answer must not put back an id that has been replaced meanwhile.
        let is_retired = |ticket: &Ticket| {
            matches!(self.worker.session(ticket.hash), Some(Session::Moved | Session::Dead))
        };
        self.new_cookie.take_if(|_| self.ticket.as_ref().is_some_and(is_retired));
        self.owes_logout = false;

        match (issued, self.new_cookie.take()) {
            (Some(Issued::Id(ticket, line)), _) => {
                if let Some(server) = server {
                    self.policy.holdings.iter().for_each(|holdings| {
                        holdings.add(Holding::new(ticket.hash, server, clock_ms()))
                    });
                    self.pin(answer, server.token, &line);
                }
            }
            (Some(Issued::Expiry(line)), _) => set_cookie(
                answer,
                format!("{}={}{EXPIRED}", self.policy.affinity_cookie, attributes(&line)),
            ),
            (None, _) if occasion == Occasion::Logout && !told => {
                let attributes =
                    sidecar.cookie_attributes.lock().clone().unwrap_or("; Path=/".to_owned());
                set_cookie(answer, format!("{}={attributes}{EXPIRED}", self.settings.cookie));
            }
            (None, Some(line)) if occasion != Occasion::Logout => {
                self.affinity.into_iter().for_each(|token| self.pin(answer, token, &line));
                set_cookie(answer, line);
            }
            (None, _) => {}
        }
    }

    /// The affinity cookie has the session cookie's attributes, so the two always travel together.
    fn pin(&self, answer: &mut HeaderMap, token: u64, session_cookie: &str) {
        set_cookie(
            answer,
            format!("{}={token:x}{}", self.policy.affinity_cookie, attributes(session_cookie)),
        );
        *self.worker.sidecar.cookie_attributes.lock() = Some(attributes(session_cookie).to_owned());
    }

    fn withhold_cookie(&self, answer: &mut HeaderMap) {
        let is_other = |line: &HeaderValue| {
            line.to_str().ok().and_then(|line| Issued::parse(line, self.settings)).is_none()
        };
        let others: Vec<_> = answer
            .get_all(header::SET_COOKIE)
            .iter()
            .filter(|line| is_other(line))
            .cloned()
            .collect();
        answer.remove(header::SET_COOKIE);
        others.into_iter().for_each(|line| _ = answer.append(header::SET_COOKIE, line));
    }

    fn settlement(&self, occasion: Occasion, new: Option<&Ticket>) -> SettleRequest {
        let [old_id, new_id] =
            [self.ticket.as_ref(), new].map(|ticket| ticket.map(Ticket::id).unwrap_or_default());
        SettleRequest {
            service: self.policy.name.clone(),
            occasion: occasion.into(),
            old_id,
            new_id,
            was_live: self.login.is_some(),
        }
    }

    fn owe(&self, request: SettleRequest) {
        if !self.worker.sidecar.sessions.owe(request) {
            self.worker.sidecar.metrics.bound_reached(Bound::OwedLogouts);
        }
    }
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        if self.owes_logout && self.login.is_some() {
            self.owe(self.settlement(Occasion::Logout, None));
        }
    }
}
