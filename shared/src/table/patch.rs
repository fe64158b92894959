//! Copies a table with changes. Addresses between two changes are copied in one piece, so a few changes to millions are quick.

use std::ops::Range;

use itertools::{EitherOrBoth, Itertools};

use super::{Family, Runs, Table};

impl<V: Clone + PartialEq> Table<V> {
    /// `value_of` gives a change's new value, or `None` to remove the entry.
    #[must_use]
    pub fn patched<'a, C>(
        &'a self,
        changes: &'a Table<C>,
        value_of: impl Fn(&'a C) -> Option<&'a V>,
    ) -> Self {
        Self {
            v4: self.v4.patched(&changes.v4, &value_of),
            v6: self.v6.patched(&changes.v6, &value_of),
        }
    }
}

impl<A: Copy + Ord + Into<u128>, V: Clone + PartialEq> Family<A, V> {
    fn patched<'a, C>(
        &'a self,
        changes: &'a Family<A, C>,
        value_of: impl Fn(&'a C) -> Option<&'a V>,
    ) -> Self {
        let mut patched = Self::EMPTY;
        patched.addresses.reserve_exact(self.addresses.len() + changes.addresses.len());
        let mut copied = 0;
        let mut run = 0;
        for (&address, change) in changes.address_values.zip(&changes.addresses, 0) {
            let before = copied + count_below(&self.addresses[copied..], address);
            patched.copy_addresses(self, copied..before, &mut run);
            copied = before + usize::from(self.addresses.get(before) == Some(&address));
            if let Some(value) = value_of(change) {
                patched.push(address, address, value);
            }
        }
        patched.copy_addresses(self, copied..self.addresses.len(), &mut run);
        patched.addresses.shrink_to_fit();

        let old = self.range_values.zip(&self.ranges, 0);
        let new = changes.range_values.zip(&changes.ranges, 0);
        for pair in old.merge_join_by(new, |old, new| old.0.ends().cmp(&new.0.ends())) {
            let (range, value) = match pair {
                EitherOrBoth::Left((range, value)) => (range, Some(value)),
                EitherOrBoth::Right((range, change)) | EitherOrBoth::Both(_, (range, change)) => {
                    (range, value_of(change))
                }
            };
            if let Some(value) = value {
                patched.push(range.first, range.last, value);
            }
        }
        patched.build_indexes();
        patched
    }

    /// `run` is a run of `from` that does not start after the stretch does. It is moved along.
    fn copy_addresses(&mut self, from: &Self, stretch: Range<usize>, run: &mut usize) {
        if stretch.is_empty() {
            return;
        }
        let Runs { starts, values } = &from.address_values;
        let next_start = |run: usize| starts.get(run + 1).map_or(usize::MAX, |&at| at as usize);
        while next_start(*run) <= stretch.start {
            *run += 1;
        }
        let position = self.addresses.len();
        self.address_values.push(position, &values[*run]);
        while next_start(*run) < stretch.end {
            self.address_values.starts.push((position + next_start(*run) - stretch.start) as u32);
            *run += 1;
            self.address_values.values.push(values[*run].clone());
        }
        self.addresses.extend_from_slice(&from.addresses[stretch]);
    }
}

/// Takes steps in proportion to the logarithm of the answer, not of the length.
fn count_below<A: Copy + Ord>(sorted: &[A], address: A) -> usize {
    let mut reach = 1;
    while reach < sorted.len() && sorted[reach - 1] < address {
        reach *= 2;
    }
    sorted[..reach.min(sorted.len())].partition_point(|&other| other < address)
}
