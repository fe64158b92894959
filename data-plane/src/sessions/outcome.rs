//! What an answer does to a session: a login, a logout, or a new id.

use sidegate_proto::{Occasion, SessionState, SettleRequest};
use sidegate_shared::sessions::Session;

use super::{
    Page, RequestSession,
    cookies::{Issued, SessionCookie, attributes},
    handover::Holding,
};
use crate::{
    report::metrics::Bound,
    upstream::server::{Server, clock_ms},
    wire::{Head, Name},
};

const EXPIRED: &str = "; Max-Age=0";

fn set_cookie(answer: &mut Head, line: String) {
    answer.add(Name::SetCookie, line.as_bytes());
}

impl RequestSession<'_> {
    /// Call it when the request is about to be forwarded.
    pub fn departs(&mut self) {
        self.owes_logout =
            self.page == Page::Logout && self.cookie.is_some() && self.gate.settings.key.is_some();
    }

    /// Runs before the client is answered. `server` is the one that answered, if it is one that holds sessions.
    /// With no answer, the request may still have reached the app.
    pub async fn observe(&mut self, answer: Option<&mut Head>, server: Option<&Server>) {
        let may_change =
            self.new_cookie.is_some() || matches!(self.page, Page::Login | Page::Logout);
        match answer {
            Some(answer) if may_change || answer.has(Name::SetCookie) => {
                Box::pin(self.conclude(answer, server)).await
            }
            None if may_change => Box::pin(self.conclude(&mut Head::default(), None)).await,
            _ => {}
        }
    }

    async fn conclude(&mut self, answer: &mut Head, server: Option<&Server>) {
        let issued = Issued::find(answer, &self.gate.settings);
        let (occasion, new) = match (&issued, self.page) {
            (Some(Issued::Expiry(_)), _) | (_, Page::Logout) => (Occasion::Logout, None),
            (Some(Issued::Id(cookie, _)), Page::Login) => (Occasion::Login, Some(cookie)),
            (Some(Issued::Id(cookie, _)), _) => (Occasion::Other, Some(cookie)),
            (None, Page::Login) => (Occasion::Login, None),
            (None, _) => (Occasion::Other, None),
        };
        let replaces_old = self.cookie.as_ref().is_some_and(|old| {
            occasion == Occasion::Logout || new.is_some_and(|new| new.hash != old.hash)
        });
        let worth_telling = self.gate.settings.key.is_some()
            && (replaces_old
                || (occasion == Occasion::Login && new.or(self.cookie.as_ref()).is_some()));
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
            let affordable = self.login.is_some() || self.local.limiter.take_look_up(self.client);
            let settled =
                if affordable { self.local.client.settle(&request).await.ok() } else { None };
            if settled.is_some_and(|settled| settled.superseded) && self.login.is_some() {
                return self.withhold_cookie(answer);
            }
            told = settled.is_some();
            if !told && replaces_old && occasion != Occasion::Other {
                self.owe(request);
            }
        }
        // A slow answer must not put back an id that has been replaced meanwhile.
        let is_retired = |cookie: &SessionCookie| {
            matches!(self.local.get(cookie.hash), Some(Session::Moved | Session::Dead))
        };
        self.new_cookie.take_if(|_| self.cookie.as_ref().is_some_and(is_retired));
        self.owes_logout = false;

        match (issued, self.new_cookie.take()) {
            (Some(Issued::Id(cookie, line)), _) => {
                if let Some(server) = server {
                    if let Some(holdings) = &self.gate.holdings {
                        holdings.add(Holding::new(cookie.hash, server, clock_ms()));
                    }
                    self.pin(answer, server.token, &line);
                }
            }
            (Some(Issued::Expiry(line)), _) => set_cookie(
                answer,
                format!("{}={}{EXPIRED}", self.gate.affinity_cookie, attributes(&line)),
            ),
            (None, _) if occasion == Occasion::Logout && !told => {
                let attributes = self
                    .local
                    .client
                    .cookie_attributes
                    .lock()
                    .clone()
                    .unwrap_or("; Path=/".to_owned());
                set_cookie(answer, format!("{}={attributes}{EXPIRED}", self.gate.settings.cookie));
            }
            (None, Some(line)) if occasion != Occasion::Logout => {
                if let Some(token) = self.affinity {
                    self.pin(answer, token, &line);
                }
                set_cookie(answer, line);
            }
            (None, _) => {}
        }
    }

    /// The affinity cookie has the session cookie's attributes, so the two always travel together.
    fn pin(&self, answer: &mut Head, token: u64, session_cookie: &str) {
        set_cookie(
            answer,
            format!("{}={token:x}{}", self.gate.affinity_cookie, attributes(session_cookie)),
        );
        *self.local.client.cookie_attributes.lock() = Some(attributes(session_cookie).to_owned());
    }

    fn withhold_cookie(&self, answer: &mut Head) {
        let is_issue = |line: &[u8]| {
            str::from_utf8(line)
                .is_ok_and(|line| Issued::parse(line, &self.gate.settings).is_some())
        };
        answer.retain(|field| field.name != Name::SetCookie || !is_issue(field.value));
    }

    fn settlement(&self, occasion: Occasion, new: Option<&SessionCookie>) -> SettleRequest {
        let [old_id, new_id] = [self.cookie.as_ref(), new]
            .map(|cookie| cookie.map(SessionCookie::id).unwrap_or_default());
        SettleRequest {
            service: self.gate.service.clone(),
            occasion: occasion.into(),
            old_id,
            new_id,
            was_live: self.login.is_some(),
        }
    }

    fn owe(&self, request: SettleRequest) {
        if !self.local.client.owe(request) {
            self.local.metrics.bound_reached(Bound::OwedLogouts);
        }
    }
}

impl Drop for RequestSession<'_> {
    fn drop(&mut self) {
        if self.owes_logout && self.login.is_some() {
            self.owe(self.settlement(Occasion::Logout, None));
        }
    }
}
