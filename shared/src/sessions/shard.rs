//! The entries of one shard, in the order of their hashes.
//!
//! They are kept in blocks of one size. Were each shard one allocation, all shards would grow from one size
//! of the allocator's to the next together, and the last few in each size would keep all its pages in memory.

use itertools::Itertools;

use super::IdHash;

const BLOCK: usize = 16;

type Block<T> = Box<[(IdHash, T)]>;

#[derive(Clone, PartialEq)]
pub struct Shard<T> {
    /// All but the last are full.
    blocks: Box<[Block<T>]>,
    len: usize,
}

impl<T> Default for Shard<T> {
    fn default() -> Self {
        Self { blocks: Box::default(), len: 0 }
    }
}

impl<T> Shard<T> {
    fn position(&self, hash: IdHash) -> Option<usize> {
        let hash_at = |at: usize| self.blocks[at / BLOCK][at % BLOCK].0;
        // Hashes are uniform, so the entry is within a few places of where its value puts it.
        let mut at = (((hash.0 << 12 >> 32) * self.len as u64) >> 32) as usize;
        while at > 0 && hash_at(at) > hash {
            at -= 1;
        }
        (at..self.len).find(|&at| hash_at(at) >= hash).filter(|&at| hash_at(at) == hash)
    }

    pub fn get(&self, hash: IdHash) -> Option<&T> {
        self.position(hash).map(|at| &self.blocks[at / BLOCK][at % BLOCK].1)
    }

    pub fn get_mut(&mut self, hash: IdHash) -> Option<&mut T> {
        self.position(hash).map(|at| &mut self.blocks[at / BLOCK][at % BLOCK].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(IdHash, T)> + Clone {
        self.blocks.iter().flatten()
    }

    pub fn into_entries(self) -> impl Iterator<Item = (IdHash, T)> {
        self.blocks.into_iter().flatten()
    }
}

/// From entries that are in order.
impl<T> FromIterator<(IdHash, T)> for Shard<T> {
    fn from_iter<I: IntoIterator<Item = (IdHash, T)>>(entries: I) -> Self {
        let blocks = entries.into_iter().batching(|entries| {
            let mut block = Vec::with_capacity(BLOCK);
            block.extend(entries.take(BLOCK));
            (!block.is_empty()).then(|| block.into_boxed_slice())
        });
        let blocks: Box<[Block<T>]> = blocks.collect();
        Self { len: blocks.iter().map(|block| block.len()).sum(), blocks }
    }
}
