//! A map from targets to values that is cheap to copy and to change: a large
//! shared base, and a small overlay that is folded into it when it fills.

use std::{net::IpAddr, sync::Arc};

use itertools::{EitherOrBoth, Itertools};

use crate::{table::Table, target::Target};

/// A change copies the overlay, and a full overlay copies the base.
const OVERLAY_LIMIT: usize = if cfg!(test) { 8 } else { 4096 };

/// New values by target; `None` removes.
pub type Changes<V> = Table<Option<V>>;

#[derive(Clone, Debug)]
pub struct TargetMap<V> {
    base: Arc<Table<V>>,
    overlay: Arc<Changes<V>>,
    len: usize,
}

impl<V> Default for TargetMap<V> {
    fn default() -> Self {
        Table::default().into()
    }
}

impl<V> From<Table<V>> for TargetMap<V> {
    fn from(base: Table<V>) -> Self {
        Self { len: base.len(), base: Arc::new(base), overlay: Arc::default() }
    }
}

impl<V> TargetMap<V> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn get(&self, target: Target) -> Option<&V> {
        self.overlay.get(target).map_or_else(|| self.base.get(target), Option::as_ref)
    }

    /// The entries that contain an address, in no particular order.
    pub fn covering(&self, address: IpAddr) -> impl Iterator<Item = (Target, &V)> {
        let base =
            self.base.covering(address).filter(|&(target, _)| self.overlay.get(target).is_none());
        base.chain(
            self.overlay
                .covering(address)
                .filter_map(|(target, value)| Some((target, value.as_ref()?))),
        )
    }

    /// The entries from `from` on that share an address with `within`, in order.
    pub fn overlapping(&self, within: Target, from: Target) -> impl Iterator<Item = (Target, &V)> {
        let start = match within {
            Target::V4(first, _) => Target::V4(first, first),
            Target::V6(first, _) => Target::V6(first, first),
        };
        let earlier =
            self.covering(within.first()).filter(|(target, _)| (from..start).contains(target));
        let inside =
            self.iter_from(start.max(from)).take_while(move |(target, _)| target.overlaps(within));
        earlier.sorted_by_key(|&(target, _)| target).chain(inside)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Target, &V)> {
        self.iter_from(Target::MIN)
    }

    pub fn targets(&self) -> impl Iterator<Item = Target> {
        self.iter().map(|(target, _)| target)
    }

    pub fn iter_from(&self, from: Target) -> impl Iterator<Item = (Target, &V)> {
        let overlay = self.overlay.iter_from(from).map(|(target, value)| (target, value.as_ref()));
        join(self.base.iter_from(from), overlay)
            .filter_map(|(target, old, change)| Some((target, change.unwrap_or(old)?)))
    }

    /// Every value that occurs, and perhaps some that were lately replaced.
    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.base.values().chain(self.overlay.values().flatten())
    }

    /// Walks the entries only if some value fails the test.
    pub fn count(&self, test: impl Fn(&V) -> bool) -> usize {
        if self.values().all(&test) {
            self.len
        } else {
            self.iter().filter(|(_, value)| test(value)).count()
        }
    }
}

impl<V: Clone + PartialEq> TargetMap<V> {
    #[must_use]
    pub fn apply(&self, changes: &Changes<V>) -> Self {
        if changes.is_empty() {
            return self.clone();
        }
        if self.overlay.len() + changes.len() > OVERLAY_LIMIT {
            let changes = match self.overlay.is_empty() {
                true => changes,
                false => &self.overlay.patched(changes, Some),
            };
            return self.base.patched(changes, Option::as_ref).into();
        }
        let added = changes.iter().filter(|(_, value)| value.is_some()).count();
        let replaced = changes.iter().filter(|&(target, _)| self.get(target).is_some()).count();
        Self {
            base: self.base.clone(),
            overlay: Arc::new(self.overlay.patched(changes, Some)),
            len: self.len + added - replaced,
        }
    }
}

/// Pairs up two ascending sequences by target.
pub fn join<A, B>(
    left: impl Iterator<Item = (Target, A)>,
    right: impl Iterator<Item = (Target, B)>,
) -> impl Iterator<Item = (Target, Option<A>, Option<B>)> {
    left.merge_join_by(right, |left, right| left.0.cmp(&right.0)).map(|pair| match pair {
        EitherOrBoth::Left((target, left)) => (target, Some(left), None),
        EitherOrBoth::Right((target, right)) => (target, None, Some(right)),
        EitherOrBoth::Both((target, left), (_, right)) => (target, Some(left), Some(right)),
    })
}
