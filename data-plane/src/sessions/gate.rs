//! Decides whether a request's session lets it in.

use sidegate_proto::{LookUpRequest, SessionState, Standing};
use sidegate_shared::{
    policy::Access,
    sessions::{Grants, Login, Session},
};

use super::{
    Gate, LocalSessions, Page, RequestSession,
    client::BRIEF,
    cookies::{self, Issued, SessionCookie},
};
use crate::{
    decide::{Facts, refusal::Refusal},
    report::metrics::Bound,
    wire::{Head, Name},
};

impl Gate {
    pub(super) fn no_session(&self) -> Refusal<'_> {
        Refusal::NoSession(self.settings.login_redirect.as_ref().map(|to| &to.location))
    }
}

impl LocalSessions {
    /// It waits only for a session that is not in the snapshot.
    pub async fn admit<'a>(
        &'a self,
        gate: &'a Gate,
        facts: &Facts<'_>,
    ) -> Result<RequestSession<'a>, Refusal<'a>> {
        let settings = &gate.settings;
        let now = facts.time.instant;
        let access = facts.select(|request| settings.access(request))?;
        let presented = cookies::presented(facts.head, settings, &gate.affinity_cookie);
        let fresh = self.client.is_fresh(now, settings.stale_for.0);
        // Of several ids a live one is taken, or else the first that is not dead.
        let known = presented.cookies.into_iter().map(|cookie| {
            let session = if self.client.has_ended(cookie.hash) {
                Some(Session::Dead)
            } else {
                self.get(cookie.hash)
            };
            (cookie, session.filter(|session| fresh || *session == Session::Dead))
        });
        let known = known.map(|(cookie, session)| {
            let is_login = matches!(&session, Some(Session::Live(login)) if cookie.is_signed(&login.grants.signatures));
            (cookie, session, is_login)
        });
        let chosen =
            known.min_by_key(|(_, session, is_login)| (!is_login, *session == Some(Session::Dead)));
        let page = match access {
            Access::LoginPage => Page::Login,
            Access::LogoutPage => Page::Logout,
            Access::Public => Page::Public,
            _ => Page::Gated,
        };
        let mut session = RequestSession {
            local: self,
            gate,
            client: facts.origin.client,
            page,
            cookie: None,
            login: None,
            in_url: presented.in_url,
            is_plain: presented.is_plain,
            affinity: presented.affinity,
            new_cookie: None,
            needs_reload: false,
            owes_logout: false,
        };
        if let Some((cookie, known, is_login)) = chosen {
            let hash = cookie.hash;
            session.cookie = Some(cookie);
            match known {
                _ if settings.key.is_none() => return Ok(session),
                // The secret may have changed just now, and the control plane knows.
                Some(Session::Live(_)) if !is_login => Box::pin(session.confirm(None)).await,
                Some(Session::Live(login)) if self.client.has_been_idle(hash, now) => {
                    Box::pin(session.confirm(Some(login))).await;
                    if session.login.is_some() {
                        self.client.note_use(hash);
                    }
                }
                Some(Session::Live(login)) => session.login = Some(login),
                Some(Session::Dead) => session.strip(),
                // Anonymous sessions hold carts and CSRF tokens, and pass without a look-up.
                None if page == Page::Public => return Ok(session),
                unsure => Box::pin(session.look_up(unsure.is_some())).await?,
            }
            self.count(
                session.login.is_some(),
                (session.login.is_some() && session.new_cookie.is_none()).then_some(hash),
            );
        }

        match &session.login {
            None if access.needs_login() => Err(gate.no_session()),
            Some(login)
                if !facts.path.select(|path| access.admits(&login.grants.permissions, path))? =>
            {
                Err(Refusal::Denied(settings.denied_redirect.as_ref().map(|to| &to.location)))
            }
            _ => Ok(session),
        }
    }
}

impl RequestSession<'_> {
    /// Misses are not cached, because the request after a login outruns any push. Only ids that were really issued ask for free.
    pub(super) async fn ask(&self, id: String, free: bool) -> Option<Standing> {
        let request = &LookUpRequest { service: self.gate.service.clone(), id };
        if !free && !self.local.limiter.take_look_up(self.client) {
            self.local.metrics.bound_reached(Bound::SessionLookUps);
            return None;
        }
        let standing = self
            .local
            .client
            .call(BRIEF, |mut line| async move { line.look_up(request.clone()).await })
            .await
            .ok()?;
        if !free && standing.state() == SessionState::Live {
            self.local.limiter.return_look_up(self.client);
        }
        Some(standing)
    }

    /// Asks about an id that the snapshot has. With no answer, what the snapshot says stands.
    async fn confirm(&mut self, known: Option<Login>) {
        let id = self.cookie.as_ref().map_or_default(SessionCookie::id);
        match (self.ask(id, known.is_some()).await, known) {
            (Some(standing), _) => self.take_if_signed(standing),
            (None, Some(login)) => self.login = Some(login),
            (None, None) => self.strip(),
        }
    }

    fn take_if_signed(&mut self, standing: Standing) {
        if self.cookie.as_ref().is_some_and(|cookie| cookie.is_signed(&standing.signatures)) {
            self.take_standing(standing);
        } else {
            self.strip();
        }
    }

    async fn look_up(&mut self, has_moved: bool) -> Result<(), Refusal<'static>> {
        match self
            .ask(self.cookie.as_ref().map(SessionCookie::id).unwrap_or_default(), has_moved)
            .await
        {
            Some(standing) => self.take_if_signed(standing),
            // Without its successor, the app would answer a moved id with a new session, and so log the user out.
            None if self.page == Page::Gated || (has_moved && self.page != Page::Logout) => {
                return Err(Refusal::SessionUnknowable);
            }
            None => {}
        }
        Ok(())
    }

    /// Goes by the control plane's word from here on.
    pub(super) fn take_standing(&mut self, standing: Standing) {
        match standing.state() {
            SessionState::Live => {
                self.login = Some(Login {
                    user: standing.user.into(),
                    grants: Grants::new(standing.permissions, Vec::new()).into(),
                })
            }
            SessionState::Unknown => self.login = None,
            SessionState::Moved | SessionState::Dead => self.strip(),
        }
        if let Some(pointer) = standing.moved {
            let Some(Issued::Id(cookie, line)) =
                Issued::parse(&pointer.set_cookie, &self.gate.settings)
            else {
                return self.strip();
            };
            self.cookie = Some(cookie);
            self.new_cookie = Some(line);
            self.affinity = Some(pointer.upstream);
            self.is_plain = false;
            self.needs_reload = true;
        }
    }

    /// With no id, the app issues a new one.
    fn strip(&mut self) {
        self.cookie = None;
        self.login = None;
        self.is_plain = false;
    }

    /// Gives a request for the upstream exactly the id that was checked, and its user.
    pub fn present(&self, request: &mut Head) {
        if !self.is_plain && self.gate.settings.key.is_some() {
            cookies::present(request, &self.gate.settings, self.cookie.as_ref(), self.in_url);
        }
        request.remove(Name::XSidegateUser);
        if let Some(user) = self.user() {
            request.add(Name::XSidegateUser, user.as_bytes());
        }
    }

    pub fn user(&self) -> Option<&str> {
        self.login.as_ref().map(|login| login.user.as_str()).filter(|user| !user.is_empty())
    }
}
