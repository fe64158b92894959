//! Where the ledger's journal is kept. The embedded store is always there. With
//! Redis, Redis is the store, and the embedded one is the copy that restores it.

pub mod embedded;
pub mod journal;

use crate::ledger::codec;

/// A journal's end when its ledger was copied. Once the copy is written, all before this can go.
#[derive(Clone, Copy)]
pub struct Mark {
    position: u64,
    bytes: usize,
}

/// Tells when a journal has grown enough to be rewritten as one ledger.
#[derive(Default)]
struct Growth {
    largest_ledger: usize,
    total: usize,
}

impl Growth {
    /// Small pieces cost more to read than their size says.
    const PIECE_COST: usize = 256;

    fn add(&mut self, piece: &[u8]) {
        self.total += piece.len() + Self::PIECE_COST;
        self.largest_ledger = self.largest_ledger.max(codec::bytes_through(piece));
    }

    /// Call it before the last piece of the rewritten ledger is added.
    fn drop_before(&mut self, mark: Mark) {
        self.total = self.total.saturating_sub(mark.bytes);
        self.largest_ledger = 0;
    }

    fn is_overgrown(&self) -> bool {
        self.total > 2 * self.largest_ledger + (1 << 20)
    }
}
