//! The entries of one source, with their reasons, authors and times.

use std::{fmt, str::FromStr, sync::Arc};

use sidegate_shared::{table::Table, target::Target, target_map::TargetMap, time::Expiry};

use super::{RETENTION_MS, Stamp};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Allow,
    Manual,
    Auto,
    List(String),
    /// The last known members of a watched set.
    Set(String),
    /// A feed's last good list.
    Feed(String),
}

impl Source {
    /// Whether the list only mirrors one that somebody else keeps.
    pub fn is_copy(&self) -> bool {
        matches!(self, Self::Set(_) | Self::Feed(_))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Allow => f.write_str("allow"),
            Self::Manual => f.write_str("manual"),
            Self::Auto => f.write_str("auto"),
            Self::List(name) => write!(f, "list:{name}"),
            Self::Set(key) => write!(f, "set:{key}"),
            Self::Feed(name) => write!(f, "feed:{name}"),
        }
    }
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.split_once(':')) {
            ("allow", _) => Ok(Self::Allow),
            ("manual", _) => Ok(Self::Manual),
            ("auto", _) => Ok(Self::Auto),
            (_, Some(("list", name))) => Ok(Self::List(name.to_owned())),
            (_, Some(("feed", name))) => Ok(Self::Feed(name.to_owned())),
            (_, Some(("set", key))) => Ok(Self::Set(key.to_owned())),
            _ => Err(format!(
                "source {text:?}: it must be manual, auto, list:NAME, set:KEY or feed:NAME"
            )),
        }
    }
}

/// Of two records for one target, the greater wins. Targets changed together share one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    pub stamp: Stamp,
    pub removed: bool,
    pub expires: Expiry,
    pub reason: String,
    pub author: String,
}

impl Record {
    /// For ever, from nobody in particular.
    pub fn plain(stamp: Stamp) -> Self {
        Self {
            stamp,
            removed: false,
            expires: Expiry::NEVER,
            reason: String::new(),
            author: String::new(),
        }
    }

    pub fn removal(stamp: Stamp) -> Self {
        Self { removed: true, ..Self::plain(stamp) }
    }

    pub fn is_live(&self, now_ms: u64) -> bool {
        !self.removed && self.expires.is_after(now_ms)
    }
}

#[derive(Clone, Debug, Default)]
pub struct List {
    /// When the list was last replaced. Older records are void.
    pub cleared: Stamp,
    pub entries: TargetMap<Arc<Record>>,
}

impl List {
    /// A change that gives one record to ascending targets.
    pub fn of(targets: impl Iterator<Item = Target>, record: Record) -> Self {
        let record = Arc::new(record);
        Self {
            cleared: 0,
            entries: Table::from_sorted(targets.map(|target| (target, &record))).into(),
        }
    }

    pub fn live(&self, target: Target, now_ms: u64) -> Option<&Record> {
        self.entries.get(target).map(Arc::as_ref).filter(|record| record.is_live(now_ms))
    }

    pub fn live_targets(&self, now_ms: u64) -> impl Iterator<Item = Target> {
        self.entries
            .iter()
            .filter(move |(_, record)| record.is_live(now_ms))
            .map(|(target, _)| target)
    }

    pub fn live_count(&self, now_ms: u64) -> usize {
        self.entries.count(|record| record.is_live(now_ms))
    }

    pub(super) fn newest_stamp(&self) -> Stamp {
        self.entries.values().map(|record| record.stamp).fold(self.cleared, Stamp::max)
    }

    /// Returns the part of `other` that was news, if any.
    pub(super) fn merge(&mut self, other: &Self) -> Option<Self> {
        let replaced = other.cleared > self.cleared;
        if replaced {
            self.cleared = other.cleared;
            self.retain(|record| record.stamp >= other.cleared);
        }
        let entries = if self.entries.is_empty() && other.cleared == self.cleared {
            self.entries = other.entries.clone();
            other.entries.clone()
        } else {
            let newer = other.entries.iter().filter(|&(target, record)| {
                record.stamp >= self.cleared && self.entries.get(target) < Some(record)
            });
            let newer: Table<Arc<Record>> = Table::from_sorted(newer);
            let changes = Table::from_sorted(
                newer.iter().map(|(target, record)| (target, Some(record.clone()))),
            );
            self.entries = self.entries.apply(&changes);
            newer.into()
        };
        (replaced || !entries.is_empty())
            .then_some(Self { cleared: if replaced { other.cleared } else { 0 }, entries })
    }

    pub(super) fn tidy(&mut self, source: &Source, now_ms: u64) {
        if source.is_copy() {
            // A copy is the whole truth as of its newest change, which stands in for all its removals.
            let newest = self.newest_stamp();
            if self.cleared < newest {
                *self = Self {
                    cleared: newest,
                    ..Self::of(self.live_targets(now_ms), Record::plain(newest))
                };
            }
            return;
        }
        // An ended ban may be all that hides an older and longer one in some other copy.
        let ended_kept_for = if *source == Source::Auto { 0 } else { RETENTION_MS };
        self.retain(|record| match record.removed {
            true => record.stamp / 1000 + RETENTION_MS > now_ms,
            false => record.expires.is_after(now_ms.saturating_sub(ended_kept_for)),
        });
    }

    fn retain(&mut self, keep: impl Fn(&Record) -> bool) {
        if !self.entries.values().all(|record| keep(record)) {
            self.entries =
                Table::from_sorted(self.entries.iter().filter(|(_, record)| keep(record))).into();
        }
    }
}
