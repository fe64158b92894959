//! The journal in a local redb file. A write returns once it is on disk.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use redb::{Database, ReadableTable, StorageBackend, TableDefinition, backends::InMemoryBackend};

use rustix::io::Errno;

use super::{Growth, Mark};
use crate::ledger::{Ledger, codec};

const JOURNAL: TableDefinition<u64, &[u8]> = TableDefinition::new("journal");
const NODE: TableDefinition<(), u64> = TableDefinition::new("node");

const MAKE_ROOM: &str = "make room on its disk, and keep the store";

pub struct Embedded {
    path: PathBuf,
    /// `None` after a failed write, because redb takes no more until it is opened again.
    database: Option<Database>,
    growth: Growth,
    /// One past the last piece that is known to be written.
    end: u64,
    /// Lets a control plane that restarts know its own lease.
    pub node: u64,
}

fn open_database(path: &Path) -> Result<Database> {
    Ok(Database::builder().set_cache_size(2 << 20).create(path)?)
}

/// A process that dies while redb sets up a file leaves one that cannot be opened, so it gets its name last.
fn create_database(path: &Path) -> Result<()> {
    let unfinished = path.with_extension("new");
    File::create(&unfinished)?;
    drop(open_database(&unfinished)?);
    Ok(fs::rename(unfinished, path)?)
}

/// redb writes to a file as it opens it, which a full disk may refuse.
fn open_copy_in_memory(path: &Path) -> Result<Database> {
    let bytes = fs::read(path)?;
    let memory = InMemoryBackend::new();
    memory.set_len(bytes.len() as u64)?;
    memory.write(0, &bytes)?;
    Ok(Database::builder().create_with_backend(memory)?)
}

/// redb's errors hold the system's only as text.
fn is_disk_full(error: &anyhow::Error) -> bool {
    let text = format!("{error:#}");
    [Errno::NOSPC, Errno::DQUOT].iter().any(|errno| text.contains(&errno.to_string()))
}

impl Embedded {
    /// On a full disk it still gives what is stored.
    pub fn open(folder: &Path) -> Result<(Self, Ledger)> {
        let path = folder.join("store.redb");
        let on_disk = || {
            if !path.try_exists()? {
                create_database(&path)?;
            }
            Self::read(path.clone(), open_database(&path)?)
        };
        let opened = match on_disk() {
            Err(error) if is_disk_full(&error) && path.exists() => open_copy_in_memory(&path)
                .and_then(|copy| Self::read(path.clone(), copy))
                .map(|(store, ledger)| (Self { database: None, ..store }, ledger)),
            opened => opened,
        };
        opened.map_err(|error| {
            let advice = match is_disk_full(&error) {
                true => MAKE_ROOM,
                false => "restore it from a backup, or move it away to start without it",
            };
            error.context(format!("cannot open the store {}; {advice}", path.display()))
        })
    }

    fn read(path: PathBuf, database: Database) -> Result<(Self, Ledger)> {
        let mut ledger = Ledger::default();
        let mut growth = Growth::default();
        let mut reader = codec::Reader::default();
        let mut end = 0;
        let transaction = database.begin_write()?;
        for row in transaction.open_table(JOURNAL)?.iter()? {
            let (position, piece) = row?;
            end = position.value() + 1;
            growth.add(piece.value());
            if let Some(change) = reader.push(piece.value())? {
                ledger.merge(&change);
            }
        }
        let mut nodes = transaction.open_table(NODE)?;
        let node = nodes.get(())?.map_or_else(|| fastrand::u64(..), |node| node.value());
        nodes.insert((), node)?;
        drop(nodes);
        transaction.commit()?;
        Ok((Self { path, database: Some(database), growth, end, node }, ledger))
    }

    pub fn is_overgrown(&self) -> bool {
        self.growth.is_overgrown()
    }

    pub fn mark(&self) -> Mark {
        Mark { position: self.end, bytes: self.growth.total }
    }

    /// Adds the pieces, and drops those before a mark, all together or not at all.
    pub fn append(&mut self, pieces: &[Vec<u8>], drop_before: Option<Mark>) -> Result<()> {
        let end = self.end;
        self.end = self.change(|table| {
            // A position is never used twice, since a mark may name one whose piece was discarded.
            let next = table.last()?.map_or(0, |(position, _)| position.value() + 1).max(end);
            for (position, piece) in (next..).zip(pieces) {
                table.insert(position, piece.as_slice())?;
            }
            if let Some(mark) = drop_before {
                table.retain_in(..mark.position, |_, _| false)?;
            }
            Ok(next + pieces.len() as u64)
        })?;
        if let Some(mark) = drop_before {
            self.growth.drop_before(mark);
        }
        pieces.iter().for_each(|piece| self.growth.add(piece));
        Ok(())
    }

    /// Gives back the room of a ledger that was begun after a mark, and could not be finished.
    pub fn discard(&mut self, first_piece: &[u8], begun: Mark) -> Result<()> {
        let id = codec::id_of(first_piece);
        self.change(|table| {
            Ok(table.retain_in(begun.position.., |_, piece| codec::id_of(piece) != id)?)
        })
    }

    fn change<T>(
        &mut self,
        edit: impl FnOnce(&mut redb::Table<u64, &[u8]>) -> Result<T>,
    ) -> Result<T> {
        let commit = || {
            let database = self.database.take().map_or_else(|| open_database(&self.path), Ok)?;
            let transaction = database.begin_write()?;
            let outcome = edit(&mut transaction.open_table(JOURNAL)?)?;
            transaction.commit()?;
            self.database = Some(database);
            anyhow::Ok(outcome)
        };
        commit()
            .map_err(|error| match is_disk_full(&error) {
                true => error.context(MAKE_ROOM),
                false => error,
            })
            .with_context(|| format!("cannot write to {}", self.path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::Topic;

    #[test]
    fn a_rewrite_after_a_write_that_was_given_up_keeps_everything() {
        let folder = tempfile::tempdir().unwrap();
        let mut ledger = Ledger::default();
        ledger.notes.set(Topic::Store, "id", 1, Some("x".repeat(1000)));
        let (mut store, _) = Embedded::open(folder.path()).unwrap();
        let begun = store.mark();
        let unfinished = codec::encode(&ledger);
        store.append(&unfinished[..4], None).unwrap();
        store.discard(&unfinished[0], begun).unwrap();
        store.append(&codec::encode(&ledger), Some(store.mark())).unwrap();
        drop(store);
        assert_eq!(Embedded::open(folder.path()).unwrap().1.notes, ledger.notes);
    }
}
