//! Numbered changes, of which the latest are kept. Bans and sessions both reach sidecars through one of these:
//! a sidecar gets the changes since its number, or a snapshot if they are no longer all there.

use std::collections::VecDeque;

pub struct History<T> {
    /// Oldest first, each with its weight.
    changes: VecDeque<(T, usize)>,
    weight: usize,
    max_weight: usize,
    /// The number of the newest change.
    last: u64,
}

impl<T: Clone> History<T> {
    pub fn new(last: u64, max_weight: usize) -> Self {
        Self { changes: VecDeque::new(), weight: 0, max_weight, last }
    }

    pub fn last(&self) -> u64 {
        self.last
    }

    /// Returns the change's number.
    pub fn push(&mut self, change: T, weight: usize) -> u64 {
        while self.weight + weight > self.max_weight
            && let Some((_, oldest)) = self.changes.pop_front()
        {
            self.weight -= oldest;
        }
        self.changes.push_back((change, weight));
        self.weight += weight;
        self.last += 1;
        self.last
    }

    /// The changes that lead from one number to another.
    pub fn between(&self, from: u64, to: u64) -> Option<Vec<T>> {
        let index = |number: u64| {
            let behind = usize::try_from(self.last.checked_sub(number)?).ok()?;
            self.changes.len().checked_sub(behind)
        };
        let range = index(from).filter(|_| from <= to)?..index(to)?;
        Some(self.changes.range(range).map(|(change, _)| change.clone()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_given_whole_or_not_at_all() {
        let mut history = History::new(1, 10);
        assert_eq!(['a', 'b', 'c'].map(|change| history.push(change, 4)), [2, 3, 4]);
        assert_eq!(history.between(2, 4), Some(vec!['b', 'c']));
        assert_eq!(history.between(2, 3), Some(vec!['b']));
        assert_eq!(history.between(4, 4), Some(vec![]));
        for (from, to) in [(1, 4), (4, 5), (4, 3)] {
            assert_eq!(history.between(from, to), None);
        }
    }
}
