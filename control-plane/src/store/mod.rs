//! Where the ledger's journal is kept. The embedded store is always there. With
//! Redis, Redis is the store, and the embedded one is the copy that restores it.

pub mod embedded;
pub mod journal;

/// Tells when a journal has grown enough to be rewritten as one ledger.
#[derive(Default)]
struct Growth {
    first_ledger: Option<usize>,
    total: usize,
}

impl Growth {
    /// Small pieces cost more to read than their size says.
    const PIECE_COST: usize = 256;

    fn add(&mut self, piece: &[u8], ends_ledger: bool) {
        self.total += piece.len() + Self::PIECE_COST;
        if ends_ledger {
            self.first_ledger.get_or_insert(self.total);
        }
    }

    fn add_ledger(&mut self, pieces: &[Vec<u8>]) {
        (1..).zip(pieces).for_each(|(count, piece)| self.add(piece, count == pieces.len()));
    }

    fn is_overgrown(&self) -> bool {
        self.total > 2 * self.first_ledger.unwrap_or(0) + (1 << 20)
    }
}
