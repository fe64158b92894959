//! Decides whether a request's session lets it in.

use std::{net::IpAddr, rc::Rc, time::Instant};

use http::{HeaderName, HeaderValue, Uri, request::Parts};
use sidegate_proto::{LookUpRequest, SessionState, Standing};
use sidegate_shared::{
    path::CanonicalPath,
    policy::{Access, Sessions},
    sessions::{Grants, Login, Session},
};

use super::{
    Guest, Page,
    cookies::{self, Issued, Ticket},
    desk::BRIEF,
};
use crate::{metrics::Bound, request::refusal::Refusal, snapshot::Policy, worker::Worker};

static X_SIDEGATE_USER: HeaderName = HeaderName::from_static("x-sidegate-user");

impl<'a> Guest<'a> {
    pub async fn admit(
        worker: &'a Rc<Worker>,
        policy: &'a Policy,
        settings: &'a Sessions,
        head: &Parts,
        client: IpAddr,
        now: Instant,
    ) -> Result<Self, Refusal> {
        let path = CanonicalPath::parse(head.uri.path());
        let access = path.select(|path| settings.access(&head.method, path))?;
        let presented =
            cookies::presented(&head.headers, &head.uri, settings, &policy.affinity_cookie);
        let desk = &worker.sidecar.sessions;
        let fresh = desk.is_fresh(now, settings.stale_for.0);
        // Of several ids a live one is taken, or else the first that is not dead.
        let known = presented.tickets.into_iter().map(|ticket| {
            let session = if desk.has_ended(ticket.hash) {
                Some(Session::Dead)
            } else {
                worker.session(ticket.hash)
            };
            (ticket, session.filter(|session| fresh || *session == Session::Dead))
        });
        let known = known.map(|(ticket, session)| {
            let is_login = matches!(&session, Some(Session::Live(login)) if ticket.is_signed(&login.grants.signatures));
            (ticket, session, is_login)
        });
        let chosen =
            known.min_by_key(|(_, session, is_login)| (!is_login, *session == Some(Session::Dead)));
        let page = match access {
            Access::LoginPage => Page::Login,
            Access::LogoutPage => Page::Logout,
            Access::Public => Page::Public,
            _ => Page::Gated,
        };
        let mut guest = Self {
            worker,
            policy,
            settings,
            client,
            page,
            ticket: None,
            login: None,
            in_url: presented.in_url,
            is_plain: presented.is_plain,
            affinity: presented.affinity,
            new_cookie: None,
            needs_reload: false,
            owes_logout: false,
        };
        if let Some((ticket, session, is_login)) = chosen {
            let hash = ticket.hash;
            guest.ticket = Some(ticket);
            match session {
                _ if settings.key.is_none() => return Ok(guest),
                // The secret may have changed just now, and the control plane knows.
                Some(Session::Live(_)) if !is_login => Box::pin(guest.confirm(None)).await,
                Some(Session::Live(login)) if desk.has_been_idle(hash, now) => {
                    Box::pin(guest.confirm(Some(login))).await;
                    if guest.login.is_some() {
                        desk.note_use(hash);
                    }
                }
                Some(Session::Live(login)) => guest.login = Some(login),
                Some(Session::Dead) => guest.strip(),
                // Anonymous sessions hold carts and CSRF tokens, and pass without a look-up.
                None if page == Page::Public => return Ok(guest),
                unsure => Box::pin(guest.look_up(unsure.is_some())).await?,
            }
            worker.count_session(
                guest.login.is_some(),
                (guest.login.is_some() && guest.new_cookie.is_none()).then_some(hash),
            );
        }

        match &guest.login {
            None if access.needs_login() => Err(Refusal::NoSession(
                settings.login_redirect.as_ref().map(|to| to.location.clone()),
            )),
            Some(login)
                if !path.select(|path| access.admits(&login.grants.permissions, path))? =>
            {
                Err(Refusal::Denied(
                    settings.denied_redirect.as_ref().map(|to| to.location.clone()),
                ))
            }
            _ => Ok(guest),
        }
    }

    /// Misses are not cached, because the request after a login outruns any push. Only ids that were really issued ask for free.
    pub(super) async fn ask(&self, id: String, free: bool) -> Option<Standing> {
        let (sidecar, request) =
            (&self.worker.sidecar, &LookUpRequest { service: self.policy.name.clone(), id });
        if !free && !sidecar.limiter.take_look_up(self.client) {
            sidecar.metrics.bound_reached(Bound::SessionLookUps);
            return None;
        }
        let standing = sidecar
            .sessions
            .call(BRIEF, |mut line| async move { line.look_up(request.clone()).await })
            .await
            .ok()?;
        if !free && standing.state() == SessionState::Live {
            sidecar.limiter.return_look_up(self.client);
        }
        Some(standing)
    }

    /// Asks about an id that the snapshot has. With no answer, what the snapshot says stands.
    async fn confirm(&mut self, known: Option<Login>) {
        let id = self.ticket.as_ref().map_or_default(Ticket::id);
        match (self.ask(id, known.is_some()).await, known) {
            (Some(standing), _) => self.take_if_signed(standing),
            (None, Some(login)) => self.login = Some(login),
            (None, None) => self.strip(),
        }
    }

    fn take_if_signed(&mut self, standing: Standing) {
        if self.ticket.as_ref().is_some_and(|ticket| ticket.is_signed(&standing.signatures)) {
            self.take_standing(standing);
        } else {
            self.strip();
        }
    }

    async fn look_up(&mut self, has_moved: bool) -> Result<(), Refusal> {
        match self.ask(self.ticket.as_ref().map(Ticket::id).unwrap_or_default(), has_moved).await {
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
            let Some(Issued::Id(ticket, line)) = Issued::parse(&pointer.set_cookie, self.settings)
            else {
                return self.strip();
            };
            (self.ticket, self.new_cookie, self.affinity) =
                (Some(ticket), Some(line), Some(pointer.upstream));
            (self.is_plain, self.needs_reload) = (false, true);
        }
    }

    /// With no id, the app issues a new one.
    fn strip(&mut self) {
        (self.ticket, self.login, self.is_plain) = (None, None, false);
    }

    /// Gives a request for the upstream exactly the id that was checked, and its user.
    pub fn present(&self, headers: &mut http::HeaderMap, uri: &mut Uri) {
        if !self.is_plain && self.settings.key.is_some() {
            cookies::present(headers, uri, self.settings, self.ticket.as_ref(), self.in_url);
        }
        if let Some(user) =
            self.user().and_then(|user| HeaderValue::from_bytes(user.as_bytes()).ok())
        {
            headers.insert(&X_SIDEGATE_USER, user);
        }
    }

    pub fn user(&self) -> Option<&str> {
        self.login.as_ref().map(|login| login.user.as_str()).filter(|user| !user.is_empty())
    }
}
