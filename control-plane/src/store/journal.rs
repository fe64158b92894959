//! The journal as a Redis list. Every call names the last piece that the caller has
//! seen, so a flush, a failover that lost writes, or a rewrite is always noticed.

use std::sync::Arc;

use anyhow::{Result, bail};
use tokio::task::block_in_place;

use super::Growth;
use crate::{
    ledger::{Ledger, codec},
    redis::link::{Link, script},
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
    /// The whole ledger, in place of all that came before.
    Rewrite,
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
        }
    }

    pub fn is_overgrown(&self) -> bool {
        self.growth.is_overgrown()
    }

    fn script(&self, body: &str, position: usize, last_header: &[u8]) -> redis::Cmd {
        let keys = ["journal", "lease"].map(|name| self.link.own_key(name));
        let mut command = script(&format!("{CURSOR}{body}"), &[&keys[0], &keys[1]]);
        command.arg(position).arg(last_header);
        command
    }

    /// The cursor moves only once everything is read, so an error loses nothing.
    pub async fn read(&mut self) -> Result<Read> {
        let (mut position, mut last_header) = (self.position, self.last_header.clone());
        let (mut pieces, mut whole) = (Vec::<Vec<u8>>::new(), false);
        loop {
            let (from, length, more): (usize, usize, Vec<Vec<u8>>) =
                self.link.query(&self.script(READ, position, &last_header)).await?;
            if from == 0 {
                (pieces, whole) = (Vec::new(), true);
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
            (self.reader, self.growth) = Default::default();
        }
        // An unreadable piece leaves the reader in no known state, so the next call starts over.
        self.position = 0;
        let ledger = if pieces.is_empty() {
            Ledger::default()
        } else {
            block_in_place(|| self.join(pieces))?
        };
        (self.position, self.last_header) = (position, last_header);
        Ok(if whole { Read::Whole(ledger) } else { Read::More(ledger) })
    }

    fn join(&mut self, pieces: Vec<Vec<u8>>) -> Result<Ledger> {
        let mut ledger = Ledger::default();
        for piece in pieces {
            let change = self
                .reader
                .push(&piece)
                .map_err(|error| error.context(self.link.own_key("journal")))?;
            self.growth.add(&piece, change.is_some());
            change.iter().for_each(|change| drop(ledger.merge(change)));
        }
        Ok(ledger)
    }

    /// The cursor moves only once everything is written, so after an error `read` finds what got through.
    pub async fn write(&mut self, ledger: &Ledger, kind: Write) -> Result<()> {
        let pieces = block_in_place(|| codec::encode(ledger));
        let holder = if kind == Write::Repair { "" } else { &self.holder };
        let mut last_header = self.last_header.as_slice();
        for (index, piece) in pieces.iter().enumerate() {
            let drop_before =
                if kind == Write::Rewrite && index + 1 == pieces.len() { self.position } else { 0 };
            let mut append = self.script(APPEND, self.position + index, last_header);
            append.arg(holder).arg(piece).arg(drop_before);
            match self.link.query::<String>(&append).await?.as_str() {
                "ok" => last_header = &piece[..codec::HEADER_BYTES],
                "stale" => bail!(Stale),
                _ => bail!("this control plane no longer holds the lease in Redis"),
            }
        }
        self.last_header = last_header.to_vec();
        if kind == Write::Rewrite {
            (self.position, self.growth) = Default::default();
        }
        self.position += pieces.len();
        self.growth.add_ledger(&pieces);
        Ok(())
    }
}
