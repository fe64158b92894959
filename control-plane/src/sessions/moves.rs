//! Moves and kills sessions.
//!
//! Old and new keys are in different slots, so a move is a series of single-key steps:
//! set the pointer if there is none, copy the entry, mark the old id as moved, delete its
//! entry. Whoever finds a pointer first finishes these, so a crash at any step loses nothing.

use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sidegate_proto::{self as pb, Occasion};
use sidegate_shared::sessions::{IdHash, Session};

use super::{SessionWatcher, entry, tombstones::Tombstone};

/// How long an old id leads to the new one: at most, and once the client has used the new one.
pub(super) const POINTER_MS: u64 = 10 * 60 * 1000;
const POINTER_GRACE_MS: u64 = 10_000;
const MAX_CHAIN: usize = 32;
const POINTER_FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct StoredPointer {
    format: u32,
    id: String,
    set_cookie: String,
    upstream: u64,
    /// The hash of the id that the old one had itself taken over from.
    before: Option<String>,
}

/// Where an id leads.
pub struct Resolved {
    pub id: String,
    pub session: Option<Session>,
    /// The last pointer on the way.
    pub pointer: Option<pb::Pointer>,
}

impl SessionWatcher {
    fn pointer_key(&self, hash: IdHash) -> String {
        self.link.own_key(&format!("moved:{}:{hash}", self.service))
    }

    async fn pointer(&self, hash: IdHash) -> Result<Option<StoredPointer>> {
        let text: Option<String> = self.link.get_from_primary(&self.pointer_key(hash)).await?;
        Ok(text
            .and_then(|text| serde_json::from_str::<StoredPointer>(&text).ok())
            .filter(|pointer| pointer.format == POINTER_FORMAT))
    }

    /// The id that this one leads to, after finishing its move. The caller holds the id's `changing` lock.
    async fn follow(&self, id: &str) -> Result<Option<StoredPointer>> {
        let hash = IdHash::of(id);
        let pointer = if self.table.get(hash) == Some(Session::Dead) {
            None
        } else {
            self.pointer(hash).await?
        };
        match (&pointer, self.table.get(hash)) {
            (None, Some(Session::Moved)) => {
                self.table.bury(Tombstone { hash, moved: false, until_ms: 0 })
            }
            (None, _) => {}
            (Some(_), Some(Session::Moved)) => self.delete(id).await?,
            (Some(pointer), _) => {
                entry::copy(&self.link, &self.key(id), &self.key(&pointer.id)).await?;
                self.bury(id, Session::Moved).await?;
                // A tombstone on the new id, set while the copy was made, outranks the copy.
                if !matches!(self.read(&pointer.id, false).await?, Some(Session::Live(_))) {
                    self.delete(&pointer.id).await?;
                }
                self.table.set_moved_from(IdHash::of(&pointer.id), hash);
            }
        }
        Ok(pointer)
    }

    /// Follows pointers to the id that holds the session now. With `kill`, every id on the way dies.
    async fn walk(&self, id: &str, kill: bool, was_live: bool) -> Result<Resolved> {
        let mut resolved =
            Resolved { id: id.to_owned(), session: Some(Session::Dead), pointer: None };
        for _ in 0..MAX_CHAIN {
            let hash = IdHash::of(&resolved.id);
            let _changing = self.changing.lock(hash).await;
            let Some(next) = self.follow(&resolved.id).await? else {
                let was_live = was_live || self.table.tracked(hash).is_some();
                resolved.session = self.read(&resolved.id, !kill).await?;
                // An id that never was a login gets no tombstone, or made-up ids could fill the table.
                if kill && (was_live || resolved.session.is_some() || resolved.pointer.is_some()) {
                    self.bury(&resolved.id, Session::Dead).await?;
                }
                break;
            };
            resolved.id.clone_from(&next.id);
            resolved.pointer = Some(pb::Pointer {
                id: next.id,
                set_cookie: next.set_cookie,
                upstream: next.upstream,
            });
        }
        Ok(resolved)
    }

    pub async fn resolve(&self, id: &str) -> Result<Resolved> {
        self.walk(id, false, false).await
    }

    /// Returns whether the id led to a live session. The ids that point to this one die with it.
    pub async fn kill(&self, id: &str, was_live: bool) -> Result<bool> {
        Ok(matches!(self.walk(id, true, was_live).await?.session, Some(Session::Live(_))))
    }

    pub async fn move_to(&self, id: &str, to: pb::Pointer) -> Result<Resolved> {
        let hash = IdHash::of(id);
        let changing = self.changing.lock(hash).await;
        let free =
            !matches!(self.table.get(IdHash::of(&to.id)), Some(Session::Moved | Session::Dead));
        if free && to.id != id && matches!(self.read(id, true).await?, Some(Session::Live(_))) {
            let before = self.table.moved_from(hash).map(|before| before.to_string());
            let pointer = StoredPointer {
                format: POINTER_FORMAT,
                id: to.id.clone(),
                set_cookie: to.set_cookie,
                upstream: to.upstream,
                before,
            };
            let mut claim = redis::cmd("SET");
            claim
                .arg(self.pointer_key(hash))
                .arg(serde_json::to_string(&pointer)?)
                .arg("NX")
                .arg("PX")
                .arg(POINTER_MS);
            self.link.query::<()>(&claim).await?;
        }
        drop(changing);
        let resolved = self.resolve(id).await?;
        // A loser's fresh session may have left an entry that nobody will ever present.
        if resolved.id != to.id && self.read(&to.id, false).await?.is_none() {
            self.delete(&to.id).await?;
        }
        Ok(resolved)
    }

    /// If this fails, the pointers last until their upper bound.
    pub(super) async fn shorten_pointers(self: Arc<Self>, newest: IdHash) {
        let mut next = Some(newest);
        for _ in 0..MAX_CHAIN {
            let Some(hash) = next else { return };
            let Ok(Some(pointer)) = self.pointer(hash).await else { return };
            let _ = self
                .link
                .query::<()>(
                    redis::cmd("PEXPIRE").arg(self.pointer_key(hash)).arg(POINTER_GRACE_MS),
                )
                .await;
            next = pointer.before.as_deref().and_then(IdHash::from_hex);
        }
    }

    /// Takes what an answer did to a session's id. It never writes an entry: only the app knows whose the new id is.
    ///
    /// Returns whether the new id came too late, because the old one had been ended or replaced and the new one is no login.
    pub async fn settle(
        &self,
        occasion: Occasion,
        old: Option<&str>,
        new: Option<&str>,
        was_live: bool,
    ) -> Result<bool> {
        let current = match new.or(old) {
            Some(current) if occasion != Occasion::Logout => self.read(current, false).await?,
            _ => None,
        };
        let Some(old) = old.filter(|&old| new != Some(old)) else { return Ok(false) };
        let hash = IdHash::of(old);
        match (occasion, new) {
            (Occasion::Logout, _) => {
                self.kill(old, was_live).await?;
                let successor = if was_live { self.successors.lock().pop(&hash) } else { None };
                if let Some(successor) = successor {
                    self.kill(&successor, true).await?;
                }
            }
            (Occasion::Login, Some(_)) => drop(self.kill(old, was_live).await?),
            (Occasion::Other, Some(new)) => match self.table.get(hash) {
                Some(Session::Dead) if was_live => {
                    self.kill(new, true).await?;
                    return Ok(true);
                }
                Some(Session::Moved | Session::Dead) => return Ok(current.is_none()),
                _ if was_live => drop(self.successors.lock().put(hash, new.to_owned())),
                _ => {}
            },
            (_, None) => {}
        }
        Ok(false)
    }
}
