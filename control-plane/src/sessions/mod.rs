//! Sessions: what apps write to Redis, kept in memory for the sidecars, and moved or killed at their word.

pub mod api;
pub mod entry;
mod lifetime;
mod moves;
pub mod operator;
mod scan;
mod signing;
pub mod stream;
mod table;
pub mod tombstones;
mod watch;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64},
    },
};

use anyhow::Result;
use sidegate_proto::connect::Secret;
use sidegate_shared::{policy::Sessions, sessions::IdHash};
use tokio::{
    sync::{Mutex, MutexGuard, Notify},
    task::JoinSet,
};
use tonic::Status;

use self::{signing::Signer, table::Table};
use crate::{
    Plane,
    config::Config,
    redis::{
        link::Link,
        pushes::{Bell, Interest, Pushes},
    },
};

/// One service's sessions.
pub struct Keeper {
    service: String,
    settings: Sessions,
    signer: Signer,
    link: Arc<Link>,
    table: Table,
    pushes: Arc<Pushes>,
    bell: Arc<Bell>,
    /// Ids to read again, and whether their use extends their life.
    queue: parking_lot::Mutex<std::collections::HashMap<String, bool>>,
    queued: Notify,
    catching_up: Mutex<()>,
    /// When the last whole scan began.
    scanned_ms: AtomicU64,
    /// Redis lacks some of the tombstones in the table.
    owes_tombstones: AtomicBool,
    /// The ids that apps lately issued in place of others, so that a logout which was under way still reaches them.
    successors: parking_lot::Mutex<lru::LruCache<IdHash, String>>,
    /// Held while an id is moved or killed.
    changing: Stripes,
    /// Held while an id is read and its result published, so an older read never lands last.
    reading: Stripes,
}

struct Stripes(Vec<Mutex<()>>);

impl Stripes {
    fn new() -> Self {
        Self((0..1024).map(|_| Mutex::new(())).collect())
    }

    async fn lock(&self, hash: IdHash) -> MutexGuard<'_, ()> {
        self.0[hash.1 as usize % self.0.len()].lock().await
    }
}

/// The keepers of the active control plane. Their work stops when this is dropped.
pub struct Keepers {
    by_service: BTreeMap<String, Arc<Keeper>>,
    _tasks: JoinSet<()>,
}

fn gated(config: &Config) -> impl Iterator<Item = (&String, &Sessions)> {
    config.services.iter().filter_map(|(name, service)| {
        Some((name, service.sessions.as_ref().filter(|sessions| sessions.key.is_some())?))
    })
}

/// The settings that a keeper depends on. A change of paths or rules leaves it running.
fn storage(settings: &Sessions) -> impl PartialEq + '_ {
    (
        &settings.key,
        &settings.user_field,
        &settings.permissions_field,
        settings.idle_timeout,
        settings.dead_for,
    )
}

/// By service.
pub type Secrets = BTreeMap<String, Vec<String>>;

/// Reads each `secret_file`. One that cannot be read keeps the secrets that it had.
pub fn secrets(plane: &Plane, config: &Config) -> Secrets {
    let mut secrets = Secrets::new();
    let mut outcome = Ok(());
    for (service, settings) in gated(config) {
        let read = settings.secret_file.clone().map(|file| Secret::File(file).values());
        let values = read.transpose().unwrap_or_else(|error| {
            outcome = Err(error);
            let keepers = plane.keepers.borrow();
            Some(keepers.as_ref()?.by_service.get(service)?.signer.secrets.clone())
        });
        secrets.insert(service.clone(), values.unwrap_or_default());
    }
    let summary = "only cookies signed with the last good secrets, if any, are logins";
    plane.problems.track("session secrets", summary, outcome);
    secrets
}

impl Keepers {
    pub fn fit(&self, config: &Config, secrets: &Secrets) -> bool {
        let running = self
            .by_service
            .iter()
            .map(|(name, keeper)| (name, storage(&keeper.settings), Some(&keeper.signer.secrets)));
        running
            .eq(gated(config).map(|(name, settings)| (name, storage(settings), secrets.get(name))))
    }

    /// Returns once the dead ids are read, since nobody may be let in without them.
    pub async fn start(
        plane: &Arc<Plane>,
        link: &Arc<Link>,
        config: &Config,
        mut secrets: Secrets,
    ) -> Result<Self> {
        let (mut by_service, mut tasks) = (BTreeMap::new(), JoinSet::new());
        for (service, settings) in gated(config) {
            let (bell, prefix) =
                (Arc::<Bell>::default(), settings.key_parts().unwrap_or_default().0.to_owned());
            let keeper = Arc::new(Keeper {
                service: service.clone(),
                settings: settings.clone(),
                signer: Signer::new(secrets.remove(service).unwrap_or_default()),
                link: link.clone(),
                table: Table::default(),
                pushes: Arc::new(Pushes::new(vec![Interest {
                    name: prefix,
                    is_prefix: true,
                    bell: bell.clone(),
                }])),
                bell,
                queue: Default::default(),
                queued: Notify::new(),
                catching_up: Mutex::default(),
                scanned_ms: AtomicU64::new(0),
                owes_tombstones: AtomicBool::new(false),
                successors: parking_lot::Mutex::new(lru::LruCache::sparse(
                    std::num::NonZeroUsize::MIN.saturating_add(10_000),
                )),
                changing: Stripes::new(),
                reading: Stripes::new(),
            });
            link.discover_cluster().await;
            let remembered = plane.tombstones.lock().get(service).cloned().unwrap_or_default();
            keeper.load_tombstones(&remembered).await?;
            tasks.spawn(keeper.pushes.clone().listen(link.clone()));
            tasks.spawn(keeper.clone().keep_current(plane.clone()));
            tasks.spawn(keeper.clone().keep_whole(plane.clone()));
            by_service.insert(service.clone(), keeper);
        }
        plane.tombstones.lock().clear();
        Ok(Self { by_service, _tasks: tasks })
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Keeper>> {
        self.by_service.values()
    }
}

impl Plane {
    /// Stops the keepers, and remembers their tombstones for the next ones.
    pub fn stop_keepers(&self) {
        let mut stopped = None;
        self.keepers.send_if_modified(|keepers| {
            stopped = keepers.take();
            stopped.is_some()
        });
        for keeper in stopped.iter().flat_map(|keepers| keepers.all()) {
            self.tombstones.lock().insert(keeper.service.clone(), keeper.table.tombstones());
        }
    }

    fn keeper(&self, service: &str) -> Result<Arc<Keeper>, Status> {
        self.engine.active()?;
        let keepers = self.keepers.borrow().clone();
        keepers.and_then(|keepers| keepers.by_service.get(service).cloned()).ok_or_else(|| {
            Status::unavailable(format!(
                "the sessions of service {service:?} are not being watched"
            ))
        })
    }
}

impl Keeper {
    pub fn watch_mode(&self) -> crate::redis::pushes::Mode {
        self.pushes.mode()
    }

    pub fn live_count(&self) -> usize {
        self.table.live_count()
    }

    /// A slip in `key` or `user_field` looks like visitors who have not logged in, and shows nowhere else.
    pub fn suspicion(&self) -> Option<String> {
        let (service, key) = (&self.service, self.key("ID"));
        let field = self.settings.user_field.iter().map(|field| format!(" with a field {field:?}"));
        self.table.has_only_missed().then(|| format!(
            "no session id of service {service} has been a login yet: if users cannot log in, check that the app writes {key}{}",
            field.collect::<String>()
        ))
    }

    fn key(&self, id: &str) -> String {
        let (before, after) = self.settings.key_parts().unwrap_or_default();
        format!("{before}{id}{after}")
    }

    fn id_in<'a>(&self, key: &'a [u8]) -> Option<&'a str> {
        let (before, after) = self.settings.key_parts()?;
        str::from_utf8(key)
            .ok()?
            .strip_prefix(before)?
            .strip_suffix(after)
            .filter(|id| sidegate_shared::sessions::is_id(id))
    }
}
