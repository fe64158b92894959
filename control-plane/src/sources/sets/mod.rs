//! Watched Redis sets. They belong to their owners, and are only ever read.

mod budget;
mod removals;
mod scan;
mod spellings;
mod watch;

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use sidegate_shared::{problems::Problems, table::Table, target::Target, time::now_ms};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
};

use self::{budget::Budget, removals::MissingSince, spellings::Spellings, watch::Watcher};
use crate::{
    config::SetConfig,
    engine::Engine,
    redis::{
        link::Link,
        pushes::{Interest, Pushes, Subscription},
    },
    stats::Stats,
};

/// What a watcher has found, for `status` and `why`.
#[derive(Clone, Default)]
pub struct Findings {
    pub missing: Arc<Table<MissingSince>>,
    pub spellings: Arc<Spellings>,
    tag_is_text: bool,
}

impl Findings {
    /// What the set's owner would run to lift a ban.
    pub fn removal_commands(&self, set: &SetConfig, target: Target) -> Vec<String> {
        let members: Vec<_> =
            self.spellings.of(target).iter().map(|member| quoted(member)).collect();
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

/// How the APIs reach the watchers that run.
pub struct SetWatchers {
    pub pushes: Arc<Pushes>,
    pub by_key: HashMap<String, Handle>,
}

/// What the watchers of all sets use.
#[derive(Clone)]
pub struct Context {
    pub engine: Arc<Engine>,
    pub link: Arc<Link>,
    pub stats: Arc<Stats>,
    pub problems: Arc<Problems>,
}

impl SetWatchers {
    /// They run until the tasks are dropped.
    pub fn start(context: &Context, sets: &[SetConfig]) -> (Self, JoinSet<()>) {
        let subscriptions: Vec<Arc<Subscription>> = sets.iter().map(|_| Arc::default()).collect();
        let keys = sets.iter().zip(&subscriptions).flat_map(|(set, subscription)| {
            set.tag_key.iter().chain([&set.key]).map(|key| Interest {
                name: key.clone(),
                is_prefix: false,
                subscription: subscription.clone(),
            })
        });
        let pushes = Arc::new(Pushes::new(keys.collect()));
        let mut tasks = JoinSet::new();
        let mut by_key = HashMap::new();
        tasks.spawn(pushes.clone().listen(context.link.clone()));
        for ((set, subscription), budget) in
            sets.iter().zip(subscriptions).zip(Budget::split(sets.len()))
        {
            let (releases, orders) = mpsc::channel(4);
            let watcher = Watcher::new(context, set.clone(), pushes.clone(), subscription, budget);
            by_key.insert(set.key.clone(), Handle { findings: watcher.findings.clone(), releases });
            tasks.spawn(watcher.run(orders));
        }
        (Self { pushes, by_key }, tasks)
    }
}

pub fn problem_topic(key: &str) -> String {
    format!("watched set {key}")
}
