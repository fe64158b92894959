//! Watched Redis sets. They belong to their owners, and are only ever read.

mod removals;
mod scan;
mod watch;

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sidegate_shared::{problems::Problems, table::Table, target::Target, time::now_ms};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
};

use self::{
    removals::Absence,
    scan::{Budget, Oddities},
    watch::Watcher,
};
use crate::{
    Plane,
    config::SetConfig,
    ledger::{Notes, Topic},
    redis::{
        link::Link,
        pushes::{Bell, Interest, Pushes},
    },
};

/// What is stored about a set, beside its members.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SetNote {
    /// The value last written to the marker key; 0 if none could be.
    marker: u64,
    /// A hash of the tag when no removal was waiting.
    tag: Option<u64>,
    /// Set while only additions apply, to the number of members that Redis lost.
    pub hold: Option<usize>,
}

impl SetNote {
    /// The stored form of the note of a set whose members Redis has lost.
    pub fn on_hold(lost: usize) -> Option<String> {
        serde_json::to_string(&Self { hold: Some(lost), ..Self::default() }).ok()
    }

    /// `None` for a set that was never read.
    pub fn stored(notes: &Notes, key: &str) -> Option<Self> {
        serde_json::from_str(notes.get(Topic::Set, key)?).ok()
    }
}

/// What a watcher has found, for `status` and `why`.
#[derive(Clone, Default)]
pub struct Findings {
    pub missing: Arc<Table<Absence>>,
    pub oddities: Arc<Oddities>,
    tag_is_text: bool,
}

impl Findings {
    /// What the set's owner would run to lift a ban.
    pub fn removal_commands(&self, set: &SetConfig, target: Target) -> Vec<String> {
        let members: Vec<_> =
            self.oddities.spellings(target).iter().map(|member| quoted(member)).collect();
        let remove = format!("SREM {} {}", quoted(&set.key), members.join(" "));
        let announce = set.tag_key.as_ref().map(|tag| match self.tag_is_text {
            true => format!("SET {} {}", quoted(tag), now_ms()),
            false => format!("INCR {}", quoted(tag)),
        });
        [remove].into_iter().chain(announce).collect()
    }
}

/// Quoted so that it pastes into redis-cli's prompt, or after `redis-cli` in a shell.
fn quoted(text: &str) -> String {
    if text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b":./-_".contains(&byte)) {
        text.to_owned()
    } else if text.contains(|c: char| c == '\'' || c.is_control()) {
        format!("{text:?}")
    } else {
        format!("'{text}'")
    }
}

/// An operator's order to apply a set's waiting removals. The answer is their number.
pub struct Release {
    pub author: String,
    pub reason: String,
    pub done: oneshot::Sender<anyhow::Result<usize>>,
}

pub struct Handle {
    pub findings: Arc<Mutex<Findings>>,
    pub releases: mpsc::Sender<Release>,
}

/// The watchers of the active control plane. They stop when this is dropped.
pub struct Watchers {
    pub configs: Vec<SetConfig>,
    pub pushes: Arc<Pushes>,
    pub by_key: HashMap<String, Handle>,
    problems: Arc<Problems>,
    _tasks: JoinSet<()>,
}

impl Watchers {
    pub fn start(plane: &Arc<Plane>, link: &Arc<Link>, configs: Vec<SetConfig>) -> Self {
        let bells: Vec<Arc<Bell>> = configs.iter().map(|_| Arc::default()).collect();
        let keys = configs.iter().zip(&bells).flat_map(|(set, bell)| {
            set.tag_key.iter().chain([&set.key]).map(|key| Interest {
                name: key.clone(),
                is_prefix: false,
                bell: bell.clone(),
            })
        });
        let pushes = Arc::new(Pushes::new(keys.collect()));
        let (mut tasks, mut by_key) = (JoinSet::new(), HashMap::new());
        tasks.spawn(pushes.clone().listen(link.clone()));
        for ((set, bell), budget) in configs.iter().zip(bells).zip(Budget::split(configs.len())) {
            let (releases, orders) = mpsc::channel(4);
            let watcher = Watcher::new(
                plane.clone(),
                link.clone(),
                set.clone(),
                pushes.clone(),
                bell,
                budget,
            );
            by_key.insert(set.key.clone(), Handle { findings: watcher.findings.clone(), releases });
            tasks.spawn(watcher.run(orders));
        }
        Self { configs, pushes, by_key, problems: plane.problems.clone(), _tasks: tasks }
    }
}

/// A watcher that stops takes its problems with it.
impl Drop for Watchers {
    fn drop(&mut self) {
        self.problems.forget(&problem_topic(""));
    }
}

pub fn problem_topic(key: &str) -> String {
    format!("watched set {key}")
}

impl Plane {
    /// Empty unless the set is being watched here.
    pub fn findings(&self, key: &str) -> Findings {
        let watchers = self.watchers.load();
        let handle = watchers.as_ref().and_then(|watchers| watchers.by_key.get(key));
        handle.map(|handle| handle.findings.lock().clone()).unwrap_or_default()
    }
}
