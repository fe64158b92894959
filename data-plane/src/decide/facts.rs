//! What is known of a request. Each fact is worked out once.

use std::time::Instant;

use sidegate_shared::{
    path::{Ambiguous, CanonicalPath},
    policy::Subject,
};

use super::client_address::Origin;
use crate::wire::{Head, Name};

pub struct Facts<'a> {
    pub head: &'a Head,
    pub origin: Origin,
    pub host: &'a [u8],
    pub path: CanonicalPath<'a>,
    pub time: Moment<'a>,
}

#[derive(Clone, Copy)]
pub struct Moment<'a> {
    pub instant: Instant,
    /// Only a timed ban needs it, so it is asked for only then.
    pub unix_ms: &'a dyn Fn() -> u64,
}

impl<'a> Facts<'a> {
    pub fn gather(head: &'a Head, origin: Origin, time: Moment<'a>) -> Self {
        let host = head.get(Name::Host).unwrap_or_default();
        Self { head, origin, host, path: CanonicalPath::parse(head.path()), time }
    }

    /// What `choose` makes of the request, provided that every reading of its path leads to the same choice.
    #[inline]
    pub fn select<T: PartialEq>(&self, choose: impl Fn(Subject<'_>) -> T) -> Result<T, Ambiguous> {
        self.path
            .select(|path| choose(Subject { method: &self.head.method, host: self.host, path }))
    }
}
