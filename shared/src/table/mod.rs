//! An immutable, sorted and compact map from targets to values. A single IPv4
//! address takes four bytes, and neighbours that share a value store it once.

mod patch;

use std::net::IpAddr;

use itertools::{Either, Itertools};

use crate::target::{Malformed, Target};

const ADDRESSES_A_BUCKET: usize = if cfg!(test) { 2 } else { 8 };

#[derive(Clone, Debug)]
pub struct Table<V> {
    v4: Family<u32, V>,
    v6: Family<u128, V>,
}

#[derive(Clone, Debug)]
struct Family<A, V> {
    addresses: Vec<A>,
    address_index: Index,
    address_values: Runs<V>,
    ranges: Vec<Range<A>>,
    range_index: Index,
    range_values: Runs<V>,
}

#[derive(Clone, Debug)]
struct Range<A> {
    first: A,
    last: A,
    /// Where the range is that ends last, of this one and all before it. If that ends too soon for an address, all do.
    farthest: u32,
    /// One past the nearest earlier range that ends later; 0 if none does.
    /// A search for all that cover an address follows these, skipping what ends too soon.
    outlasted_by: u32,
}

impl<A: Copy> Range<A> {
    fn ends(&self) -> (A, A) {
        (self.first, self.last)
    }
}

/// In a large table, where each value of the leading bits starts. It spares a search most of its cache misses.
#[derive(Clone, Debug)]
struct Index(Vec<u32>);

impl Index {
    fn bucket<A: Into<u128>>(address: A, buckets: usize) -> usize {
        (((address.into() >> (size_of::<A>() * 8 - 32)) as u64 * buckets as u64) >> 32) as usize
    }

    fn new<A: Into<u128>>(sorted: impl ExactSizeIterator<Item = A>) -> Self {
        let buckets = sorted.len() / ADDRESSES_A_BUCKET;
        if buckets < 2 {
            return Self(Vec::new());
        }
        let mut starts = vec![0; buckets + 1];
        for address in sorted {
            starts[Self::bucket(address, buckets) + 1] += 1;
        }
        for bucket in 1..=buckets {
            starts[bucket] += starts[bucket - 1];
        }
        Self(starts)
    }

    /// The entries that start near an address, and how many come before them.
    fn near<'a, T>(&self, entries: &'a [T], address: impl Into<u128>) -> (usize, &'a [T]) {
        let Some(buckets) = self.0.len().checked_sub(1) else { return (0, entries) };
        let bucket = Self::bucket(address, buckets);
        let (from, to) = (self.0[bucket] as usize, self.0[bucket + 1] as usize);
        (from, &entries[from..to])
    }
}

/// Values by position, run-length encoded.
#[derive(Clone, Debug)]
struct Runs<V> {
    starts: Vec<u32>,
    values: Vec<V>,
}

impl<V> Runs<V> {
    const EMPTY: Self = Self { starts: Vec::new(), values: Vec::new() };

    fn run_at(&self, position: usize) -> usize {
        self.starts.partition_point(|&start| start as usize <= position).saturating_sub(1)
    }

    fn at(&self, position: usize) -> &V {
        &self.values[self.run_at(position)]
    }

    /// Pairs each key, from `position` on, with its value.
    fn zip<'a, K>(
        &'a self,
        keys: &'a [K],
        position: usize,
    ) -> impl Iterator<Item = (&'a K, &'a V)> {
        let mut run = self.run_at(position);
        keys.iter().enumerate().skip(position).map(move |(position, key)| {
            run += usize::from(
                self.starts.get(run + 1).is_some_and(|&next| next as usize == position),
            );
            (key, &self.values[run])
        })
    }

    fn push(&mut self, position: usize, value: &V)
    where
        V: Clone + PartialEq,
    {
        if self.values.last() != Some(value) {
            self.starts.push(position as u32);
            self.values.push(value.clone());
        }
    }
}

impl<A: Copy + Ord + Into<u128>, V> Family<A, V> {
    const EMPTY: Self = Self {
        addresses: Vec::new(),
        address_index: Index(Vec::new()),
        address_values: Runs::EMPTY,
        ranges: Vec::new(),
        range_index: Index(Vec::new()),
        range_values: Runs::EMPTY,
    };

    fn push(&mut self, first: A, last: A, value: &V)
    where
        V: Clone + PartialEq,
    {
        if first == last {
            self.address_values.push(self.addresses.len(), value);
            self.addresses.push(first);
            return;
        }
        let position = self.ranges.len();
        let outlasted_by = self.outlasting(position, |end| end > last) as u32;
        let earlier = self.ranges.last().map(|range| range.farthest);
        let farthest =
            earlier.filter(|&at| self.ranges[at as usize].last >= last).unwrap_or(position as u32);
        self.range_values.push(position, value);
        self.ranges.push(Range { first, last, farthest, outlasted_by });
    }

    /// One past the last range before a position whose end is late enough; 0 if there is none.
    fn outlasting(&self, mut before: usize, is_late_enough: impl Fn(A) -> bool) -> usize {
        while before > 0 && !is_late_enough(self.ranges[before - 1].last) {
            before = self.ranges[before - 1].outlasted_by as usize;
        }
        before
    }

    fn build_indexes(&mut self) {
        self.address_index = Index::new(self.addresses.iter().copied());
        self.range_index = Index::new(self.ranges.iter().map(|range| range.first));
    }

    fn get(&self, first: A, last: A) -> Option<&V> {
        if first == last {
            let (from, near) = self.address_index.near(&self.addresses, first);
            near.binary_search(&first).ok().map(|at| self.address_values.at(from + at))
        } else {
            let (from, near) = self.range_index.near(&self.ranges, first);
            near.binary_search_by_key(&(first, last), Range::ends)
                .ok()
                .map(|at| self.range_values.at(from + at))
        }
    }

    /// The first range that it yields, or that there is none, takes the same few steps however deeply they nest.
    fn covering(&self, address: A) -> impl Iterator<Item = ((A, A), &V)> {
        let (from, near) = self.range_index.near(&self.ranges, address);
        let mut before = from + near.partition_point(|range| range.first <= address);
        let farthest = before.checked_sub(1).map(|at| self.ranges[at].farthest as usize);
        let farthest = farthest.filter(|&at| self.ranges[at].last >= address);
        let others = std::iter::from_fn(move || {
            farthest?;
            before = self.outlasting(before, |end| end >= address).checked_sub(1)?;
            Some(before)
        });
        let ranges =
            farthest.into_iter().chain(others.fuse().filter(move |&at| Some(at) != farthest));
        let ranges = ranges.map(|at| (self.ranges[at].ends(), self.range_values.at(at)));
        self.get(address, address)
            .map(|value| ((address, address), value))
            .into_iter()
            .chain(ranges)
    }

    fn iter_from(&self, from: (A, A)) -> impl Iterator<Item = ((A, A), &V)> {
        let addresses = self
            .address_values
            .zip(&self.addresses, self.addresses.partition_point(|&a| (a, a) < from));
        let ranges = self
            .range_values
            .zip(&self.ranges, self.ranges.partition_point(|range| range.ends() < from));
        addresses
            .map(|(&address, value)| ((address, address), value))
            .merge_by(ranges.map(|(range, value)| (range.ends(), value)), |a, b| a.0 < b.0)
    }
}

impl<V> Default for Table<V> {
    fn default() -> Self {
        Self { v4: Family::EMPTY, v6: Family::EMPTY }
    }
}

fn v4<V>(((first, last), value): ((u32, u32), V)) -> (Target, V) {
    (Target::V4(first, last), value)
}

fn v6<V>(((first, last), value): ((u128, u128), V)) -> (Target, V) {
    (Target::V6(first, last), value)
}

impl<V> Table<V> {
    pub fn len(&self) -> usize {
        self.v4.addresses.len()
            + self.v4.ranges.len()
            + self.v6.addresses.len()
            + self.v6.ranges.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn get(&self, target: Target) -> Option<&V> {
        match target {
            Target::V4(first, last) => self.v4.get(first, last),
            Target::V6(first, last) => self.v6.get(first, last),
        }
    }

    /// The entries that contain an address, in no particular order.
    pub fn covering(&self, address: IpAddr) -> impl Iterator<Item = (Target, &V)> {
        match Target::from(address) {
            Target::V4(address, _) => Either::Left(self.v4.covering(address).map(v4)),
            Target::V6(address, _) => Either::Right(self.v6.covering(address).map(v6)),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Target, &V)> {
        self.iter_from(Target::MIN)
    }

    /// The entries from `from` on, in order.
    pub fn iter_from(&self, from: Target) -> impl Iterator<Item = (Target, &V)> {
        let (from_v4, from_v6) = match from {
            Target::V4(first, last) => (Some((first, last)), (0, 0)),
            Target::V6(first, last) => (None, (first, last)),
        };
        let first = from_v4.into_iter().flat_map(|from| self.v4.iter_from(from)).map(v4);
        first.chain(self.v6.iter_from(from_v6).map(v6))
    }

    /// Every value that occurs, without a walk over the entries that share it.
    pub fn values(&self) -> impl Iterator<Item = &V> {
        [
            &self.v4.address_values,
            &self.v4.range_values,
            &self.v6.address_values,
            &self.v6.range_values,
        ]
        .into_iter()
        .flat_map(|runs| &runs.values)
    }
}

/// Builds a table from entries in ascending order.
#[derive(Debug)]
pub struct TableBuilder<V> {
    table: Table<V>,
    last: Option<Target>,
}

impl<V> Default for TableBuilder<V> {
    fn default() -> Self {
        Self { table: Table::default(), last: None }
    }
}

impl<V: Clone + PartialEq> TableBuilder<V> {
    /// Adds an entry, unless its target is not above the last. Of equal targets the first wins.
    pub fn push(&mut self, target: Target, value: &V) -> bool {
        if self.last >= Some(target) {
            return false;
        }
        self.last = Some(target);
        match target {
            Target::V4(first, last) => self.table.v4.push(first, last, value),
            Target::V6(first, last) => self.table.v6.push(first, last, value),
        }
        true
    }

    pub fn push_packed(&mut self, packed: &[u8], value: &V) -> Result<(), Malformed> {
        Target::unpack_all(packed)
            .try_for_each(|target| self.push(target?, value).then_some(()).ok_or(Malformed))
    }

    pub fn finish(mut self) -> Table<V> {
        self.table.v4.build_indexes();
        self.table.v6.build_indexes();
        self.table
    }
}

impl<V: Clone + PartialEq> Table<V> {
    /// Collects entries that are already in ascending order.
    pub fn from_sorted(
        entries: impl IntoIterator<Item = (Target, impl std::borrow::Borrow<V>)>,
    ) -> Self {
        let mut builder = TableBuilder::default();
        entries.into_iter().for_each(|(target, value)| {
            debug_assert!(builder.last <= Some(target));
            builder.push(target, value.borrow());
        });
        builder.finish()
    }
}

/// Gathers targets in any order, at about the size that they take in a table.
#[derive(Debug, Default)]
pub struct TargetSet {
    v4_addresses: Vec<u32>,
    others: Vec<Target>,
}

impl TargetSet {
    pub fn insert(&mut self, target: Target) {
        match target {
            Target::V4(first, last) if first == last => self.v4_addresses.push(first),
            other => self.others.push(other),
        }
    }

    /// Counts a target once for each time that it was inserted.
    pub fn inserted(&self) -> usize {
        self.v4_addresses.len() + self.others.len()
    }

    /// In no order, and with repeats.
    pub fn iter(&self) -> impl Iterator<Item = Target> {
        let addresses = self.v4_addresses.iter().map(|&address| Target::V4(address, address));
        addresses.chain(self.others.iter().copied())
    }

    /// With repeats.
    pub fn sorted(&mut self) -> impl Iterator<Item = Target> {
        self.v4_addresses.sort_unstable();
        self.others.sort_unstable();
        let addresses = self.v4_addresses.iter().map(|&address| Target::V4(address, address));
        addresses.merge(self.others.iter().copied())
    }

    pub fn into_table(mut self) -> Table<()> {
        Table::from_sorted(self.sorted().map(|target| (target, ())))
    }
}

impl FromIterator<Target> for Table<()> {
    fn from_iter<I: IntoIterator<Item = Target>>(targets: I) -> Self {
        let mut set = TargetSet::default();
        targets.into_iter().for_each(|target| set.insert(target));
        set.into_table()
    }
}

/// Packs runs of ascending entries that share a value, into pieces of at most about `limit` bytes.
pub fn pack_runs<V: PartialEq>(
    entries: impl Iterator<Item = (Target, V)>,
    limit: usize,
) -> impl Iterator<Item = (V, Vec<u8>)> {
    entries.peekable().batching(move |entries| {
        let (target, value) = entries.next()?;
        let mut packed = Vec::new();
        target.pack(&mut packed);
        while packed.len() < limit
            && let Some((target, _)) = entries.next_if(|(_, next)| *next == value)
        {
            target.pack(&mut packed);
        }
        Some((value, packed))
    })
}
