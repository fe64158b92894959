//! One service's sessions, and what its reads, scans and moves share.

use std::{
    collections::HashMap,
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64},
    },
};

use lru::LruCache;
use sidegate_shared::{policy::Sessions, sessions::IdHash};
use tokio::sync::{Mutex, MutexGuard, Notify};

use super::{signing::Signer, table::Table};
use crate::{
    metrics::Metrics,
    redis::{
        link::Link,
        pushes::{Interest, Mode, Pushes, Subscription},
    },
};

pub struct SessionWatcher {
    pub service: String,
    pub(super) settings: Sessions,
    pub signer: Signer,
    pub link: Arc<Link>,
    pub table: Table,
    pub(super) metrics: Arc<Metrics>,
    pub(super) pushes: Arc<Pushes>,
    pub(super) subscription: Arc<Subscription>,
    /// Ids to read again, and whether their use extends their life.
    pub(super) queue: parking_lot::Mutex<HashMap<String, bool>>,
    pub(super) queued: Notify,
    pub(super) catching_up: Mutex<()>,
    /// When the last whole scan began.
    pub(super) scanned_ms: AtomicU64,
    /// Redis lacks some of the tombstones in the table.
    pub(super) owes_tombstones: AtomicBool,
    /// The ids that apps lately issued in place of others, so that a logout which was under way still reaches them.
    pub(super) successors: parking_lot::Mutex<LruCache<IdHash, String>>,
    /// Held while an id is moved or killed.
    pub(super) changing: Stripes,
    /// Held while an id is read and its result published, so an older read never lands last.
    pub(super) reading: Stripes,
}

pub(super) struct Stripes(Vec<Mutex<()>>);

impl Stripes {
    fn new() -> Self {
        Self((0..1024).map(|_| Mutex::new(())).collect())
    }

    pub async fn lock(&self, hash: IdHash) -> MutexGuard<'_, ()> {
        self.0[hash.1 as usize % self.0.len()].lock().await
    }
}

impl SessionWatcher {
    pub(super) fn new(
        service: &str,
        settings: &Sessions,
        secrets: Vec<String>,
        link: Arc<Link>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let subscription = Arc::<Subscription>::default();
        let name = settings.key_parts().unwrap_or_default().0.to_owned();
        let interest = Interest { name, is_prefix: true, subscription: subscription.clone() };
        Self {
            service: service.to_owned(),
            settings: settings.clone(),
            signer: Signer::new(secrets),
            link,
            table: Table::default(),
            metrics,
            pushes: Arc::new(Pushes::new(vec![interest])),
            subscription,
            queue: Default::default(),
            queued: Notify::new(),
            catching_up: Mutex::default(),
            scanned_ms: AtomicU64::new(0),
            owes_tombstones: AtomicBool::new(false),
            successors: LruCache::sparse(NonZeroUsize::MIN.saturating_add(10_000)).into(),
            changing: Stripes::new(),
            reading: Stripes::new(),
        }
    }

    pub fn watch_mode(&self) -> Mode {
        self.pushes.mode()
    }

    pub fn live_count(&self) -> usize {
        self.table.live_count()
    }

    /// A slip in `key` or `user_field` looks like visitors who have not logged in, and shows nowhere else.
    pub fn suspicion(&self) -> Option<String> {
        let service = &self.service;
        let key = self.key("ID");
        let field = self.settings.user_field.iter().map(|field| format!(" with a field {field:?}"));
        self.table.has_only_missed().then(|| format!(
            "no session id of service {service} has been a login yet: if users cannot log in, check that the app writes {key}{}",
            field.collect::<String>()
        ))
    }

    pub(super) fn key(&self, id: &str) -> String {
        let (before, after) = self.settings.key_parts().unwrap_or_default();
        format!("{before}{id}{after}")
    }

    pub(super) fn id_in<'a>(&self, key: &'a [u8]) -> Option<&'a str> {
        let (before, after) = self.settings.key_parts()?;
        str::from_utf8(key)
            .ok()?
            .strip_prefix(before)?
            .strip_suffix(after)
            .filter(|id| sidegate_shared::sessions::is_id(id))
    }
}
