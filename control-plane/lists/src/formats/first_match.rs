//! For formats in which the first line that matches an address decides.

use std::collections::BTreeMap;

use sidegate_shared::target::{Target, TargetError};

use crate::reading::Reading;

/// What earlier lines allow: the widest targets by their first address, each with its line.
#[derive(Default)]
pub struct FirstMatch(BTreeMap<std::net::IpAddr, (Target, usize)>);

impl FirstMatch {
    fn covering(&self, target: Target) -> Option<usize> {
        let (_, &(allowed, line)) = self.0.range(..=target.first()).next_back()?;
        (allowed.overlaps(target) && allowed.last() >= target.last()).then_some(line)
    }

    pub fn allow(&mut self, line: usize, target: Option<Target>, reading: &mut Reading) {
        if let Some(target) = target.filter(|&target| self.covering(target).is_none()) {
            self.0.extract_if(target.first()..=target.last(), |_, _| true).for_each(drop);
            self.0.insert(target.first(), (target, line));
        }
        reading.allow(line, target);
    }

    pub fn ban(&self, line: usize, target: Result<Target, TargetError>, reading: &mut Reading) {
        match target.as_ref().ok().and_then(|&target| self.covering(target)) {
            Some(earlier) => reading.unreadable.note(
                line,
                format_args!("line {earlier} allows this address first: leave out one of the two"),
            ),
            None => reading.ban_plainly(line, target),
        }
    }
}
