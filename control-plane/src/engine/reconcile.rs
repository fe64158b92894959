//! Merges all that Redis has with all that this control plane has, when either may lack some.

use sidegate_shared::time::now_ms;

use super::{departures, draft::Touched, state::State};
use crate::ledger::{
    Ledger, List, RETENTION_MS, Record, SetNote, Source, Stamp, Topic, stamp_after,
};

impl State {
    pub(super) fn reconcile(&mut self, mut stored: Ledger, last_stamp: &mut Stamp) {
        let now = now_ms();
        let own_id = self.ledger.notes.get(Topic::Store, "id");
        let same_store = own_id.is_some_and(|id| stored.notes.get(Topic::Accepted, id).is_some());
        if same_store
            && stored.clock() > self.ledger.clock()
            && self.ledger.clock() / 1000 + RETENTION_MS < now
        {
            // This copy may hold bans whose removals everyone else has forgotten.
            self.ledger = stored.clone();
            self.local_behind = true;
            self.recheck(Touched::All);
        }
        stored.tidy(now);
        let mut incoming = stored.clone();
        if !same_store && stored.notes.get(Topic::Store, "id").is_some() {
            *last_stamp = stamp_after(stored.clock().max(self.ledger.clock()).max(*last_stamp));
            let mut kept = sets_on_hold(&self.ledger, *last_stamp, now);
            departures::meet(&self.ledger.notes, &stored.notes, &mut kept.notes, *last_stamp);
            incoming.merge(&kept);
        }
        self.adopt(&incoming);
        self.ledger.tidy(now);
        self.owed = stored.merge(&self.ledger);
    }
}

/// The other store began from a Redis that may have lost these members, so its newer copies must not void them.
fn sets_on_hold(ledger: &Ledger, stamp: Stamp, now: u64) -> Ledger {
    let mut kept = Ledger::default();
    for (source, list) in &ledger.lists {
        if let Source::Set(key) = source
            && let members @ 1.. = list.live_count(now)
        {
            let list = List::of(list.live_targets(now), Record::plain(stamp));
            kept.lists.insert(source.clone(), list);
            SetNote { hold: Some(members), ..SetNote::default() }.store(
                &mut kept.notes,
                key,
                stamp,
            );
        }
    }
    kept
}
