//! Bans that overtook a large update. They hold beside the snapshot until that has caught up with them.

use std::sync::Arc;

use anyhow::{Context, Result};
use sidegate_proto::{self as pb, Version};
use sidegate_shared::{
    blacklist::{Delta, combined},
    update::{Assembly, Versioned},
};

/// One notice.
pub struct BansAhead {
    pub notice: pb::Ahead,
    pub version: Version,
    pub delta: Delta,
}

impl TryFrom<pb::Ahead> for BansAhead {
    type Error = anyhow::Error;

    fn try_from(notice: pb::Ahead) -> Result<Self> {
        let mut assembly = Assembly::default();
        assembly.push(&notice.entries)?;
        let version = notice.version.clone().context("some bans have no version")?;
        Ok(Self { notice, version, delta: assembly.finish() })
    }
}

impl BansAhead {
    pub fn is_beyond(&self, held: &Version) -> bool {
        self.version.store == held.store && !held.includes(&self.version)
    }
}

/// Oldest first.
pub type Ahead = Vec<Arc<BansAhead>>;

/// A snapshot's bans, with those that are still ahead of it.
pub fn beside(bans: &Versioned, ahead: &Ahead) -> Versioned {
    let beyond = ahead.iter().filter(|ahead| ahead.is_beyond(&bans.version));
    let blacklist = bans.blacklist.apply(&combined(beyond.map(|ahead| &ahead.delta)));
    Versioned { version: bans.version.clone(), blacklist }
}

#[cfg(test)]
mod tests {
    use sidegate_shared::blacklist::{Blacklist, Layer};

    use super::*;

    #[test]
    fn a_ban_holds_until_a_snapshot_includes_it_or_is_of_another_store() {
        let version =
            |store: &str, sequence| Version { store: store.to_owned(), epoch: 1, sequence };
        let ban = |sequence: u8| {
            let targets = vec![0, 192, 0, 2, sequence].into();
            let entries = vec![pb::Entries { targets, ..Default::default() }];
            let notice = pb::Ahead { entries, version: Some(version("a", sequence.into())) };
            Arc::new(notice.try_into().unwrap())
        };
        let count = |(store, sequence)| {
            let held =
                Versioned { version: version(store, sequence), blacklist: Blacklist::default() };
            beside(&held, &vec![ban(3), ban(5)]).blacklist.layer(Layer::Ban).len()
        };
        assert_eq!([("a", 2), ("a", 3), ("a", 5), ("b", 2)].map(count), [2, 1, 0, 0]);
    }
}
