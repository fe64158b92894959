//! Wakes the readers of keys when Redis says that they changed. Reads decide; without pushes, polling does the same job later.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use redis::{
    ConnectionInfo, ProtocolVersion, PushInfo, PushKind, Value, aio::MultiplexedConnection,
};
use sidegate_shared::time::now_ms;
use tokio::sync::Notify;

use super::link::{Link, glob_escaped, timeouts};

#[derive(Clone, Copy, Default, PartialEq, PartialOrd, Eq, Ord)]
pub enum Mode {
    #[default]
    Polling,
    Keyspace,
    Tracking,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Polling => "polling",
            Self::Keyspace => "keyspace notifications",
            Self::Tracking => "tracking",
        }
    }
}

/// What a reader waits on.
#[derive(Default)]
pub struct Subscription {
    pub wake: Notify,
    /// For a single key, when a write was last pushed.
    pub written: Mutex<Option<Instant>>,
    /// Pushes may have been missed.
    pub doubtful: AtomicBool,
    reliable_since_ms: AtomicU64,
    /// Under a prefix, the keys that were written.
    keys: Mutex<HashSet<Vec<u8>>>,
}

impl Subscription {
    const MAX_KEYS: usize = 200_000;

    pub fn doubt(&self) {
        self.doubtful.store(true, Relaxed);
        self.reliable_since_ms.store(now_ms(), Relaxed);
        self.wake.notify_one();
    }

    pub fn was_written(&self) -> bool {
        self.written.lock().is_some()
    }

    /// What was read before this time may have changed without a push.
    pub fn reliable_since_ms(&self) -> u64 {
        self.reliable_since_ms.load(Relaxed)
    }

    /// Also says whether some were left out.
    pub fn take_keys(&self) -> (HashSet<Vec<u8>>, bool) {
        let keys = std::mem::take(&mut *self.keys.lock());
        let full = keys.len() >= Self::MAX_KEYS;
        (keys, full)
    }
}

/// A key, or all keys with a prefix.
pub struct Interest {
    pub name: String,
    pub is_prefix: bool,
    pub subscription: Arc<Subscription>,
}

pub struct Pushes {
    interests: Vec<Interest>,
    mode: Mutex<Mode>,
    is_cut: AtomicBool,
    connections: Mutex<Vec<MultiplexedConnection>>,
}

impl Pushes {
    pub fn new(interests: Vec<Interest>) -> Self {
        Self {
            interests,
            mode: Mutex::default(),
            is_cut: AtomicBool::new(false),
            connections: Mutex::default(),
        }
    }

    pub fn mode(&self) -> Mode {
        if self.is_cut.load(Relaxed) { Mode::Polling } else { *self.mode.lock() }
    }

    /// Returns once every push that Redis had sent before the call is delivered.
    pub async fn flush(&self) -> Result<()> {
        let connections = self.connections.lock().clone();
        ensure!(!connections.is_empty(), "there is no connection for pushes");
        for mut connection in connections {
            redis::cmd("PING").exec_async(&mut connection).await?;
        }
        Ok(())
    }

    pub async fn listen(self: Arc<Self>, link: Arc<Link>) {
        let mut pause = Duration::ZERO;
        while !self.interests.is_empty() {
            tokio::time::sleep(pause).await;
            let Err(error) = self.listen_until_broken(&link).await;
            tracing::debug!("no pushes from Redis: {error:#}");
            self.connections.lock().clear();
            let worked = std::mem::take(&mut *self.mode.lock()) != Mode::Polling;
            pause = (if worked { Duration::ZERO } else { pause * 2 })
                .clamp(Duration::from_millis(250), Duration::from_secs(30));
        }
    }

    async fn listen_until_broken(self: &Arc<Self>, link: &Link) -> Result<Infallible> {
        let addresses = |nodes: &[ConnectionInfo]| {
            nodes.iter().map(|node| node.addr().clone()).collect::<Vec<_>>()
        };
        let primaries = link.primaries().await?;
        let mut connections = Vec::new();
        let mut weakest = Mode::Tracking;
        for primary in &primaries {
            let (connection, mode) = self.subscribe(link, primary).await?;
            connections.push(connection);
            weakest = weakest.min(mode);
        }
        self.interests.iter().for_each(|interest| interest.subscription.doubt());
        self.is_cut.store(false, Relaxed);
        *self.connections.lock() = connections;
        *self.mode.lock() = weakest;
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            self.flush().await?;
            // One that was closed earlier may have said so only now.
            self.is_cut.store(false, Relaxed);
            ensure!(
                addresses(&link.primaries().await?) == addresses(&primaries),
                "the primaries changed"
            );
        }
    }

    async fn subscribe(
        self: &Arc<Self>,
        link: &Link,
        node: &ConnectionInfo,
    ) -> Result<(MultiplexedConnection, Mode)> {
        let settings = node.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
        let db = settings.db();
        let pushes = self.clone();
        let config = timeouts().set_push_sender(move |push| {
            pushes.deliver(push);
            Ok::<_, ()>(())
        });
        let mut connection =
            link.connect_to(node.clone().set_redis_settings(settings), config).await?;

        let keys = || self.interests.iter().map(|interest| interest.name.as_str());
        let mut tracking = redis::cmd("CLIENT");
        tracking.arg("TRACKING").arg("ON").arg("BCAST");
        // Redis refuses prefixes that overlap.
        let prefixes =
            keys().filter(|key| !keys().any(|other| other != *key && key.starts_with(other)));
        for prefix in prefixes.collect::<std::collections::BTreeSet<_>>() {
            tracking.arg("PREFIX").arg(prefix);
        }
        if tracking.exec_async(&mut connection).await.is_ok() {
            return Ok((connection, Mode::Tracking));
        }

        let setting: HashMap<String, String> = redis::cmd("CONFIG")
            .arg("GET")
            .arg("notify-keyspace-events")
            .query_async(&mut connection)
            .await?;
        let usable = |flags: &String| {
            flags.contains('K')
                && (flags.contains('A') || "g$sh".chars().all(|class| flags.contains(class)))
        };
        ensure!(setting.values().any(usable), "keyspace notifications are off");
        for Interest { name, is_prefix, .. } in &self.interests {
            connection
                .psubscribe(format!(
                    "__keyspace@{db}__:{}{}",
                    glob_escaped(name),
                    if *is_prefix { "*" } else { "" }
                ))
                .await?;
        }
        Ok((connection, Mode::Keyspace))
    }

    fn deliver(&self, push: PushInfo) {
        match (push.kind, push.data.as_slice()) {
            (PushKind::Invalidate, [Value::Array(keys)]) => keys.iter().for_each(|key| {
                if let Value::BulkString(key) = key {
                    self.key_written(key);
                }
            }),
            // A flush names no keys.
            (PushKind::Invalidate, _) => {
                self.interests.iter().for_each(|interest| interest.subscription.doubt())
            }
            (PushKind::PMessage, [_, Value::BulkString(channel), ..]) => channel
                .splitn(2, |&byte| byte == b':')
                .skip(1)
                .for_each(|key| self.key_written(key)),
            // Polling takes over at once, though the listener finds out only at its next round.
            (PushKind::Disconnection, _) => self.is_cut.store(true, Relaxed),
            _ => {}
        }
    }

    fn key_written(&self, key: &[u8]) {
        for Interest { name, is_prefix, subscription } in &self.interests {
            if *is_prefix && key.starts_with(name.as_bytes()) {
                let mut keys = subscription.keys.lock();
                if keys.len() < Subscription::MAX_KEYS {
                    keys.extend([key.to_vec()])
                } else {
                    subscription.doubt()
                }
            } else if key == name.as_bytes() {
                *subscription.written.lock() = Some(Instant::now());
            } else {
                continue;
            }
            subscription.wake.notify_one();
        }
    }
}
