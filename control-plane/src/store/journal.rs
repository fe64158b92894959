//! The journal as a Redis list. Every call names the last piece that the caller has
//! seen, so a flush, a failover that lost writes, or a rewrite is always noticed.

use std::sync::Arc;

use anyhow::{Result, bail};
use tokio::task::block_in_place;

use super::{Growth, Mark};
use crate::{
    ledger::{Ledger, codec},
    redis::{
        lease::JournalEnd,
        link::{Link, script},
    },
};

/// Starts each script. KEYS are the journal and the lease; ARGV start with the cursor.
const CURSOR: &str = r"
local position = tonumber(ARGV[1])
local valid = position == 0 or string.sub(redis.call('LINDEX', KEYS[1], position - 1) or '', 1, 16) == ARGV[2]
";

/// A reply stays near a megabyte, so that on a slow link it neither times out nor holds up the lease.
const READ: &str = r"
if not valid then position = 0 end
local pieces, bytes = {}, 0
for index = position, position + 255 do
  local piece = bytes < 1000000 and redis.call('LINDEX', KEYS[1], index)
  if not piece then break end
  pieces[#pieces + 1], bytes = piece, bytes + #piece
end
return {position, redis.call('LLEN', KEYS[1]), pieces}
";

/// Appends ARGV[4], if the lease is ARGV[3] or that is empty, then drops the pieces before ARGV[5].
const APPEND: &str = r"
if ARGV[3] ~= '' and redis.call('GET', KEYS[2]) ~= ARGV[3] then return 'lease' end
if not valid or redis.call('LLEN', KEYS[1]) ~= position then return 'stale' end
redis.call('RPUSH', KEYS[1], ARGV[4])
if ARGV[5] ~= '0' then redis.call('LTRIM', KEYS[1], ARGV[5], -1) end
return 'ok'
";

pub struct Journal {
    link: Arc<Link>,
    /// The lease's value while this control plane holds it.
    holder: String,
    /// How many pieces were read or written, and the header of the last.
    position: usize,
    last_header: Vec<u8>,
    reader: codec::Reader,
    growth: Growth,
    /// Changes whenever a read finds that others have written, or that Redis has lost data. A write of several steps must then start again.
    pub era: u64,
}

pub enum Read {
    /// What was appended since the last call.
    More(Ledger),
    /// All that Redis has, which may be less than before.
    Whole(Ledger),
}

/// The journal changed since it was last read. Read it, then write again.
#[derive(Debug, thiserror::Error)]
#[error("the journal in Redis keeps changing under this write")]
pub struct Stale;

#[derive(Clone, Copy, PartialEq)]
pub enum Write {
    /// A decision, which takes the lease.
    Change,
    /// What Redis has lost. Any control plane may bring it back, since merging it is harmless.
    Repair,
}

impl Journal {
    pub fn new(link: Arc<Link>, holder: String) -> Self {
        Self {
            link,
            holder,
            position: 0,
            last_header: Vec::new(),
            reader: codec::Reader::default(),
            growth: Growth::default(),
            era: fastrand::u64(..),
        }
    }

    pub fn is_overgrown(&self) -> bool {
        self.growth.is_overgrown()
    }

    pub fn mark(&self) -> Mark {
        Mark { position: self.position as u64, bytes: self.growth.total }
    }

    pub fn has_read_to(&self, end: &JournalEnd) -> bool {
        self.position > 0 && self.position == end.length && self.last_header == end.last_header
    }

    fn script(&self, body: &str, position: usize, last_header: &[u8]) -> redis::Cmd {
        let keys = ["journal", "lease"].map(|name| self.link.own_key(name));
        let mut command = script(&format!("{CURSOR}{body}"), &[&keys[0], &keys[1]]);
        command.arg(position).arg(last_header);
        command
    }

    pub async fn read(&mut self) -> Result<Read> {
        let continues = self.position > 0;
        match self.read_on().await {
            // The last piece of a write whose answer was lost cannot be read without the earlier ones.
            Err(_) if continues && self.position == 0 => self.read_on().await,
            outcome => outcome,
        }
    }

    /// The cursor moves only once everything is read, so an error loses nothing.
    async fn read_on(&mut self) -> Result<Read> {
        let mut position = self.position;
        let mut last_header = self.last_header.clone();
        let mut pieces = Vec::<Vec<u8>>::new();
        let mut whole = false;
        loop {
            let (from, length, more): (usize, usize, Vec<Vec<u8>>) =
                self.link.query(&self.script(READ, position, &last_header)).await?;
            if from == 0 {
                pieces.clear();
                whole = true;
            }
            position = from + more.len();
            pieces.extend(more);
            if let Some(last) = pieces.last() {
                last_header = last.iter().copied().take(codec::HEADER_BYTES).collect();
            }
            if position >= length {
                break;
            }
        }
        if whole {
            self.reader = codec::Reader::default();
            self.growth = Growth::default();
        }
        if whole || !pieces.is_empty() {
            self.era = self.era.wrapping_add(1);
        }
        // An unreadable piece leaves the reader in no known state, so the next call starts over.
        self.position = 0;
        let ledger = if pieces.is_empty() {
            Ledger::default()
        } else {
            block_in_place(|| self.join(pieces))?
        };
        self.position = position;
        self.last_header = last_header;
        Ok(if whole { Read::Whole(ledger) } else { Read::More(ledger) })
    }

    fn join(&mut self, pieces: Vec<Vec<u8>>) -> Result<Ledger> {
        let mut ledger = Ledger::default();
        for piece in pieces {
            let change = self
                .reader
                .push(&piece)
                .map_err(|error| error.context(self.link.own_key("journal")))?;
            self.growth.add(&piece);
            if let Some(change) = change {
                ledger.merge(&change);
            }
        }
        Ok(ledger)
    }

    /// Adds one piece, and with it drops those before a mark. After an error, `read` finds whether it got through.
    pub async fn append(
        &mut self,
        piece: &[u8],
        kind: Write,
        drop_before: Option<Mark>,
    ) -> Result<()> {
        let holder = if kind == Write::Repair { "" } else { &self.holder };
        let dropped = drop_before.map_or(0, |mark| mark.position as usize);
        let mut append = self.script(APPEND, self.position, &self.last_header);
        append.arg(holder).arg(piece).arg(dropped);
        match self.link.query::<String>(&append).await?.as_str() {
            "ok" => {}
            "stale" => bail!(Stale),
            _ => bail!("this control plane no longer holds the lease in Redis"),
        }
        self.position = self.position + 1 - dropped;
        self.last_header = piece[..codec::HEADER_BYTES].to_vec();
        if let Some(mark) = drop_before {
            self.growth.drop_before(mark);
        }
        self.growth.add(piece);
        Ok(())
    }

    pub async fn write(&mut self, pieces: &[Vec<u8>], kind: Write) -> Result<()> {
        for piece in pieces {
            self.append(piece, kind, None).await?;
        }
        Ok(())
    }
}
