//! What is stored about a watched set, beside its members.

use serde::{Deserialize, Serialize};

use super::{Notes, Stamp, Topic};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SetNote {
    /// The value last written to the marker key; 0 if none could be.
    pub marker: u64,
    /// A hash of the tag when no removal was waiting.
    pub tag: Option<u64>,
    /// Set while only additions apply, to the number of members that Redis lost.
    pub hold: Option<usize>,
}

impl SetNote {
    /// `None` for a set that was never read.
    pub fn stored(notes: &Notes, key: &str) -> Option<Self> {
        serde_json::from_str(notes.get(Topic::Set, key)?).ok()
    }

    pub fn store(&self, notes: &mut Notes, key: &str, stamp: Stamp) {
        notes.set(Topic::Set, key, stamp, serde_json::to_string(self).ok());
    }
}
