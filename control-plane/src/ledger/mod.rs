//! Everything that the control plane stores, as a value that merges.
//!
//! A change is a small ledger, and the state is the merge of all changes. For each
//! target or note the newest stamp wins, and removals stay as records. So copies
//! merge in any order and any number of times, and a restore never reverses an unban.

pub mod codec;
mod list;
mod migration;
#[cfg(test)]
mod properties;
mod set_note;
mod source;

use std::{collections::BTreeMap, sync::Arc};

use sidegate_shared::time::now_ms;

pub use self::{
    list::{List, Record, longest_of_each},
    set_note::SetNote,
    source::Source,
};

/// How long a removal is remembered, and so how old a copy may be and still merge safely.
pub const RETENTION_MS: u64 = 30 * 86_400 * 1000;
const AUDIT_LIMIT: usize = 10_000;

/// Unix microseconds, raised above every stamp seen so far.
pub type Stamp = u64;

pub fn stamp_after(seen: Stamp) -> Stamp {
    (now_ms() * 1000).max(seen.saturating_add(1))
}

#[derive(Clone, Debug, Default)]
pub struct Ledger {
    pub lists: BTreeMap<Source, List>,
    pub notes: Notes,
    pub audit: BTreeMap<Stamp, Audit>,
    clock: Stamp,
}

/// Small facts by topic and key: the store's identity, the roster, drains, and the state of watched sets.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Notes(Arc<BTreeMap<String, Note>>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Note {
    stamp: Stamp,
    /// `None` once it is removed.
    value: Option<String>,
}

/// Their names are part of the stored format.
#[derive(Clone, Copy)]
pub enum Topic {
    /// The keys "id" and "epoch".
    Store,
    /// The stores whose sidecars may follow this one: those merged into it, and those that an operator accepted.
    Accepted,
    /// The service of each sidecar, by name.
    Roster,
    /// By "SERVICE UPSTREAM".
    Drained,
    Set,
    Feed,
    /// What the config last said of each set and feed, by source.
    Terms,
}

impl Topic {
    fn key(self, key: &str) -> String {
        let topic = match self {
            Self::Store => "store",
            Self::Accepted => "accepted",
            Self::Roster => "roster",
            Self::Drained => "drained",
            Self::Set => "set",
            Self::Feed => "feed",
            Self::Terms => "terms",
        };
        format!("{topic}:{key}")
    }
}

impl Notes {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, topic: Topic, key: &str) -> Option<&str> {
        self.0.get(&topic.key(key))?.value.as_deref()
    }

    pub fn all(&self, topic: Topic) -> impl Iterator<Item = (&str, &str)> {
        let prefix = topic.key("");
        let notes = self.0.range(prefix.clone()..);
        notes
            .map_while(move |(key, note)| Some((key.strip_prefix(&prefix)?, note)))
            .filter_map(|(key, note)| Some((key, note.value.as_deref()?)))
    }

    pub fn set(&mut self, topic: Topic, key: &str, stamp: Stamp, value: Option<String>) {
        self.insert(topic.key(key), Note { stamp, value });
    }

    fn insert(&mut self, key: String, note: Note) {
        Arc::make_mut(&mut self.0).insert(key, note);
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Audit {
    pub author: String,
    pub action: String,
    pub subject: String,
    pub reason: String,
}

impl Ledger {
    pub fn is_empty(&self) -> bool {
        self.lists.is_empty() && self.notes.is_empty() && self.audit.is_empty()
    }

    /// The newest stamp that was merged in.
    pub fn clock(&self) -> Stamp {
        self.clock
    }

    /// A copy that takes no time to make.
    pub fn without_audit(&self) -> Self {
        Self {
            lists: self.lists.clone(),
            notes: self.notes.clone(),
            audit: BTreeMap::new(),
            clock: self.clock,
        }
    }

    /// Becomes a copy that `without_audit` made, with all that was merged into that since.
    pub fn replace_with(&mut self, copy: Self) {
        self.merge(&Self { audit: copy.audit, ..Self::default() });
        self.lists = copy.lists;
        self.notes = copy.notes;
        self.clock = self.clock.max(copy.clock);
    }

    /// Takes in another ledger, and returns the part of it that was news.
    pub fn merge(&mut self, other: &Self) -> Self {
        let mut news = Self::default();
        for (source, list) in &other.lists {
            self.clock = self.clock.max(list.newest_stamp());
            if let Some(fresh) = self.merge_list(source, list) {
                news.lists.insert(source.clone(), fresh);
            }
        }
        for (key, note) in other.notes.0.iter() {
            self.clock = self.clock.max(note.stamp);
            if self.notes.0.get(key) < Some(note) {
                self.notes.insert(key.clone(), note.clone());
                news.notes.insert(key.clone(), note.clone());
            }
        }
        for (&stamp, entry) in other.audit.iter().rev() {
            self.clock = self.clock.max(stamp);
            let too_old =
                self.audit.len() >= AUDIT_LIMIT && self.audit.keys().next() > Some(&stamp);
            if !too_old && !self.audit.contains_key(&stamp) {
                self.audit.insert(stamp, entry.clone());
                news.audit.insert(stamp, entry.clone());
            }
            if self.audit.len() > AUDIT_LIMIT {
                self.audit.pop_first();
            }
        }
        news
    }

    fn merge_list(&mut self, source: &Source, list: &List) -> Option<List> {
        let for_all = source.writer().and_then(|_| self.lists.get(&source.by(None)));
        let list = for_all.map_or_else(|| list.clone(), |for_all| list.unless_lifted(for_all));
        let fresh = self.lists.entry(source.clone()).or_default().merge(&list)?;
        if source.is_for_all_writers() {
            for (other, own) in &mut self.lists {
                if other != source && other.is_part_of(source) {
                    own.drop_lifted(&fresh);
                }
            }
        }
        Some(fresh)
    }

    /// Forgets what no longer needs remembering. What is in force stays the same.
    pub fn tidy(&mut self, now_ms: u64) {
        for (source, list) in &mut self.lists {
            list.tidy(source, now_ms);
        }
        // Names come and go with pods, and a revived one only waits out its five minutes.
        let roster = Topic::Roster.key("");
        let keep = |key: &String, note: &Note| {
            let kept_for = if key.starts_with(&roster) { 3_600_000 } else { RETENTION_MS };
            note.value.is_some() || note.stamp / 1000 + kept_for > now_ms
        };
        if !self.notes.0.iter().all(|(key, note)| keep(key, note)) {
            Arc::make_mut(&mut self.notes.0).retain(|key, note| keep(key, note));
        }
    }
}
