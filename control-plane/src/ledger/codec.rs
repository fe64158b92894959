//! The stored form of a ledger, the same in Redis and in the embedded store.
//!
//! A journal is a sequence of pieces. Each has a 16-byte header (a random id for its
//! ledger, its index and the number of pieces, big-endian) and a slice of one protobuf
//! message. Other ledgers may come between them. One whose pieces are not all there was never written.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::{Buf, BufMut};
use prost::Message;
use sidegate_shared::{
    table::{TableBuilder, pack_runs},
    time::Expiry,
};

use super::{Audit, Ledger, List, Note, Record, Source, migration};

const FORMAT: u32 = 2;
pub const HEADER_BYTES: usize = 16;
/// Small enough for managed Redis proxies, and not to stall Redis.
const PIECE_BYTES: usize = if cfg!(test) { 100 } else { 256 << 10 };

#[derive(Message)]
struct StoredLedger {
    #[prost(uint32, tag = "1")]
    format: u32,
    #[prost(message, repeated, tag = "2")]
    lists: Vec<StoredList>,
    #[prost(message, repeated, tag = "3")]
    notes: Vec<StoredNote>,
    #[prost(message, repeated, tag = "4")]
    audit: Vec<StoredAudit>,
}

#[derive(Message)]
struct StoredList {
    #[prost(string, tag = "1")]
    source: String,
    #[prost(uint64, tag = "2")]
    cleared: u64,
    #[prost(message, repeated, tag = "3")]
    records: Vec<StoredRecord>,
    #[prost(message, repeated, tag = "4")]
    runs: Vec<StoredRun>,
    #[prost(string, optional, tag = "5")]
    writer: Option<String>,
}

#[derive(Message)]
struct StoredRecord {
    #[prost(uint64, tag = "1")]
    stamp: u64,
    #[prost(bool, tag = "2")]
    removed: bool,
    #[prost(uint64, tag = "3")]
    expires_ms: u64,
    #[prost(string, tag = "4")]
    reason: String,
    #[prost(string, tag = "5")]
    author: String,
    #[prost(uint64, optional, tag = "6")]
    first_ms: Option<u64>,
    #[prost(bool, tag = "7")]
    hides: bool,
}

/// Packed targets that share the record at an index.
#[derive(Message)]
struct StoredRun {
    #[prost(uint32, tag = "1")]
    record: u32,
    #[prost(bytes, tag = "2")]
    targets: Vec<u8>,
}

#[derive(Message)]
struct StoredNote {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(uint64, tag = "2")]
    stamp: u64,
    #[prost(string, optional, tag = "3")]
    value: Option<String>,
}

#[derive(Message)]
struct StoredAudit {
    #[prost(uint64, tag = "1")]
    stamp: u64,
    #[prost(string, tag = "2")]
    author: String,
    #[prost(string, tag = "3")]
    action: String,
    #[prost(string, tag = "4")]
    subject: String,
    #[prost(string, tag = "5")]
    reason: String,
}

pub fn encode(ledger: &Ledger) -> Vec<Vec<u8>> {
    let notes = ledger.notes.0.iter();
    let stored = StoredLedger {
        format: FORMAT,
        lists: ledger.lists.iter().map(|(source, list)| encode_list(source, list)).collect(),
        notes: notes
            .map(|(key, note)| StoredNote {
                key: key.clone(),
                stamp: note.stamp,
                value: note.value.clone(),
            })
            .collect(),
        audit: (ledger.audit.clone().into_iter())
            .map(|(stamp, Audit { author, action, subject, reason })| StoredAudit {
                stamp,
                author,
                action,
                subject,
                reason,
            })
            .collect(),
    };
    let bytes = stored.encode_to_vec();
    let id = fastrand::u64(..);
    let count = bytes.len().div_ceil(PIECE_BYTES) as u32;
    let pieces = (0..).zip(bytes.chunks(PIECE_BYTES)).map(|(index, slice)| {
        let mut piece = Vec::with_capacity(HEADER_BYTES + slice.len());
        piece.put_u64(id);
        piece.put_u32(index);
        piece.put_u32(count);
        piece.put_slice(slice);
        piece
    });
    pieces.collect()
}

fn encode_list(source: &Source, list: &List) -> StoredList {
    let mut records = Vec::new();
    let mut indices = std::collections::BTreeMap::new();
    let runs = pack_runs(list.entries.iter(), usize::MAX).map(|(record, targets)| {
        let index = indices.entry(record).or_insert_with(|| {
            let Record { stamp, removed, expires, reason, author, first_ms, hides } =
                Record::clone(record);
            records.push(StoredRecord {
                stamp,
                removed,
                expires_ms: expires.to_wire(),
                reason,
                author,
                first_ms,
                hides,
            });
            records.len() as u32 - 1
        });
        StoredRun { record: *index, targets }
    });
    StoredList {
        source: source.to_string(),
        writer: source.writer().map(str::to_owned),
        cleared: list.cleared,
        runs: runs.collect(),
        records,
    }
}

fn decode(bytes: &[u8]) -> Result<Ledger> {
    let stored = StoredLedger::decode(bytes)?;
    ensure!(
        (1..=FORMAT).contains(&stored.format),
        "it has format {}, and this release reads up to format {FORMAT}",
        stored.format
    );
    let mut ledger = Ledger::default();
    for list in stored.lists {
        let records: Vec<_> = (list.records.into_iter())
            .map(|StoredRecord { stamp, removed, expires_ms, reason, author, first_ms, hides }| {
                Arc::new(Record {
                    stamp,
                    removed,
                    expires: Expiry::from_wire(expires_ms),
                    reason,
                    author,
                    first_ms,
                    // Format 1 did not say, and lifts older bans of a list with writers in another way.
                    hides: hides || (stored.format == 1 && list.source == "allow"),
                })
            })
            .collect();
        let mut entries = TableBuilder::default();
        for run in list.runs {
            entries.push_packed(
                &run.targets,
                records.get(run.record as usize).context("a record is missing")?,
            )?;
        }
        let source: Source = list.source.parse().map_err(|cause: String| anyhow!(cause))?;
        let source = source.by(list.writer.as_deref());
        ledger
            .lists
            .insert(source, List { cleared: list.cleared, entries: entries.finish().into() });
    }
    if stored.format == 1 {
        ledger.lists = migration::from_format_1(ledger.lists);
    }
    for StoredNote { key, stamp, value } in stored.notes {
        ledger.notes.insert(key, Note { stamp, value });
    }
    for StoredAudit { stamp, author, action, subject, reason } in stored.audit {
        ledger.audit.insert(stamp, Audit { author, action, subject, reason });
    }
    Ok(ledger)
}

/// The id of a piece's ledger.
pub fn id_of(piece: &[u8]) -> Option<&[u8; 8]> {
    piece.first_chunk()
}

/// The bytes of a piece's ledger, up to and with this piece.
pub fn bytes_through(piece: &[u8]) -> usize {
    let index = piece.get(8..12).map_or(0, |mut index| index.get_u32());
    index as usize * PIECE_BYTES + piece.len()
}

/// Joins a journal's pieces into ledgers.
#[derive(Default)]
pub struct Reader {
    /// By id: the index of the next piece, and the bytes so far.
    unfinished: HashMap<u64, (u32, Vec<u8>)>,
}

impl Reader {
    pub fn push(&mut self, mut piece: &[u8]) -> Result<Option<Ledger>> {
        ensure!(piece.len() >= HEADER_BYTES, "a piece of the journal is too short");
        let id = piece.get_u64();
        let index = piece.get_u32();
        let count = piece.get_u32();
        // A writer that starts again sends the first piece again.
        let earlier = self.unfinished.remove(&id).filter(|_| index > 0);
        let (expected, mut bytes) = earlier.unwrap_or_default();
        ensure!(index == expected, "a piece of the journal is missing");
        bytes.extend_from_slice(piece);
        if index + 1 < count {
            self.unfinished.insert(id, (index + 1, bytes));
            return Ok(None);
        }
        decode(&bytes).map(Some).context("an entry of the journal is unreadable")
    }
}
