//! Bans that overtook a large update. They hold beside the snapshot until that has caught up with them.

use sidegate_proto::Version;
use sidegate_shared::{
    blacklist::{Blacklist, Delta, LAYERS, combined},
    table::Table,
    update::Versioned,
};

#[derive(Default)]
pub struct Ahead {
    /// Oldest first.
    deltas: Vec<(Version, Delta)>,
    /// All of them together, for the disk.
    whole: Blacklist,
}

fn is_beyond(version: &Version, held: &Version) -> bool {
    version.store == held.store && !held.includes(version)
}

impl Ahead {
    /// From what `push` returned last.
    pub fn restored(Versioned { version, blacklist }: Versioned) -> Self {
        let delta = LAYERS.map(|layer| {
            let entries = blacklist.layer(layer).iter();
            Table::from_sorted(entries.map(|(target, &expiry)| (target, Some(expiry))))
        });
        Self { deltas: vec![(version, delta)], whole: blacklist }
    }

    /// Returns what has to be on disk beside the snapshot that is there, whose version is `saved`.
    pub fn push(&mut self, version: Version, delta: Delta, saved: Option<&Version>) -> Versioned {
        let count = self.deltas.len();
        self.deltas.retain(|(version, _)| saved.is_none_or(|saved| is_beyond(version, saved)));
        if self.deltas.len() < count {
            self.whole =
                Blacklist::default().apply(&combined(self.deltas.iter().map(|(_, delta)| delta)));
        }
        self.whole = self.whole.apply(&delta);
        self.deltas.push((version.clone(), delta));
        Versioned { version, blacklist: self.whole.clone() }
    }

    /// A snapshot's bans, with those that are still ahead of it.
    pub fn beside(&self, bans: &Versioned) -> Versioned {
        // They are in order, so the usual case takes one comparison.
        let ahead = self.deltas.iter().rev();
        let count = ahead.take_while(|(version, _)| is_beyond(version, &bans.version)).count();
        let deltas = self.deltas[self.deltas.len() - count..].iter().map(|(_, delta)| delta);
        Versioned {
            version: bans.version.clone(),
            blacklist: bans.blacklist.apply(&combined(deltas)),
        }
    }
}

#[cfg(test)]
mod tests {
    use sidegate_shared::{blacklist::Layer, target::Target, time::Expiry};

    use super::*;

    #[test]
    fn a_ban_holds_until_the_snapshot_includes_it_and_stays_on_disk_until_that_is_saved() {
        let version = |sequence| Version { store: "a".to_owned(), epoch: 1, sequence };
        let ban = |n| {
            let entries = Table::from_sorted([(Target::V4(n, n), Some(Expiry::NEVER))]);
            [entries, Table::default(), Table::default()]
        };
        let count = |bans: Versioned| bans.blacklist.layer(Layer::Ban).len();
        let beside = |ahead: &Ahead, version| {
            count(ahead.beside(&Versioned { version, blacklist: Blacklist::default() }))
        };
        let mut ahead = Ahead::default();
        ahead.push(version(3), ban(1), Some(&version(1)));
        assert_eq!(count(ahead.push(version(5), ban(2), Some(&version(2)))), 2);
        assert_eq!([2, 3, 5].map(|sequence| beside(&ahead, version(sequence))), [2, 1, 0]);
        assert_eq!(beside(&ahead, Version { store: "b".to_owned(), ..version(1) }), 0);
        let on_disk = ahead.push(version(6), ban(3), Some(&version(4)));
        assert_eq!(beside(&Ahead::restored(on_disk), version(4)), 2);
    }
}
