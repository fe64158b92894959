//! The journal in a local redb file. A write returns once it is on disk.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use redb::{Database, ReadableTable, TableDefinition};

use super::Growth;
use crate::ledger::{Ledger, codec};

const JOURNAL: TableDefinition<u64, &[u8]> = TableDefinition::new("journal");
const NODE: TableDefinition<(), u64> = TableDefinition::new("node");

pub struct Embedded {
    path: PathBuf,
    /// `None` after a failed write, because redb takes no more until it is opened again.
    database: Option<Database>,
    growth: Growth,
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

impl Embedded {
    pub fn open(folder: &Path) -> Result<(Self, Ledger)> {
        let path = folder.join("store.redb");
        Self::read(path.clone()).with_context(|| {
            format!("cannot open the store {}; restore it from a backup, or move it away to start without it", path.display())
        })
    }

    fn read(path: PathBuf) -> Result<(Self, Ledger)> {
        if !path.try_exists()? {
            create_database(&path)?;
        }
        let database = open_database(&path)?;
        let (mut ledger, mut growth, mut reader) =
            (Ledger::default(), Growth::default(), codec::Reader::default());
        let transaction = database.begin_write()?;
        for row in transaction.open_table(JOURNAL)?.iter()? {
            let (_, piece) = row?;
            let change = reader.push(piece.value())?;
            growth.add(piece.value(), change.is_some());
            change.iter().for_each(|change| drop(ledger.merge(change)));
        }
        let mut nodes = transaction.open_table(NODE)?;
        let node = nodes.get(())?.map_or_else(|| fastrand::u64(..), |node| node.value());
        nodes.insert((), node)?;
        drop(nodes);
        transaction.commit()?;
        Ok((Self { path, database: Some(database), growth, node }, ledger))
    }

    pub fn is_overgrown(&self) -> bool {
        self.growth.is_overgrown()
    }

    pub fn append(&mut self, change: &Ledger) -> Result<()> {
        self.write(change, false)
    }

    pub fn rewrite(&mut self, ledger: &Ledger) -> Result<()> {
        self.write(ledger, true)
    }

    fn write(&mut self, ledger: &Ledger, replace: bool) -> Result<()> {
        let pieces = codec::encode(ledger);
        self.commit(&pieces, replace)
            .with_context(|| format!("cannot write to {}", self.path.display()))?;
        if replace {
            self.growth = Growth::default();
        }
        self.growth.add_ledger(&pieces);
        Ok(())
    }

    fn commit(&mut self, pieces: &[Vec<u8>], replace: bool) -> Result<()> {
        let database = self.database.take().map_or_else(|| open_database(&self.path), Ok)?;
        let transaction = database.begin_write()?;
        if replace {
            transaction.delete_table(JOURNAL)?;
        }
        let mut table = transaction.open_table(JOURNAL)?;
        let next = table.last()?.map_or(0, |(position, _)| position.value() + 1);
        for (position, piece) in (next..).zip(pieces) {
            table.insert(position, piece.as_slice())?;
        }
        drop(table);
        transaction.commit()?;
        self.database = Some(database);
        Ok(())
    }
}
