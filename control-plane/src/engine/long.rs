//! The work of a long turn. It is done on a copy of the ledger, and stored in slices, with the writer free in between.
//!
//! Ledgers merge in any order, so the copy only has to take in the short changes that it missed.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use sidegate_shared::{
    blacklist::{Delta, LAYERS},
    table::Table,
    time::now_ms,
};
use tokio::task::block_in_place;

use super::{
    Engine, Kind, View,
    draft::{Draft, Touched},
    queue::Place,
    state::{ATTEMPTS, State},
    steps::Step,
};
use crate::{
    config::Config,
    ledger::{Ledger, codec},
    store::{
        Mark,
        journal::{Stale, Write},
    },
};

/// About a megabyte for each sync of the disk.
const PIECES_A_SLICE: usize = 4;

pub(super) enum Work {
    Change(Ledger, Kind),
    Reconfigure(Arc<Config>),
    /// Drops what has expired.
    Sweep,
    /// Works out every target again.
    Recheck,
}

impl Work {
    fn apply(&self, ledger: &mut Ledger, view: &View) -> Draft {
        let config = view.config.clone();
        match self {
            Self::Change(change, _) => {
                let news = ledger.merge(change);
                view.draft(ledger, config, Touched::By(&news))
            }
            Self::Reconfigure(config) => view.draft(ledger, config.clone(), Touched::Expired),
            Self::Sweep => {
                ledger.tidy(now_ms());
                view.draft(ledger, config, Touched::Expired)
            }
            Self::Recheck => view.draft(ledger, config, Touched::All),
        }
    }
}

impl Engine {
    /// Runs to its end even if the caller goes away, so that nothing is stored and left unpublished.
    pub(super) async fn run_long(self: Arc<Self>, work: Work, place: Place) -> Result<Arc<View>> {
        let running = tokio::spawn(async move {
            let _place = place;
            match &work {
                Work::Change(change, kind) => self.store_and_merge(&work, change, *kind).await,
                _ => Ok(self.merge_aside(&work).await),
            }
        });
        running.await?
    }

    async fn store_and_merge(&self, work: &Work, change: &Ledger, kind: Kind) -> Result<Arc<View>> {
        let pieces = block_in_place(|| codec::encode(change));
        let has_redis = self.era().await.is_some();
        let mut stored_in = None;
        match kind {
            Kind::Decision if has_redis => {
                stored_in = Some(self.store_in_redis(&pieces, Write::Change).await?)
            }
            Kind::Decision => {
                let outcome = self.store_locally(&pieces, None).await;
                self.state.lock().await.note_decision(outcome)?;
            }
            Kind::Fact => {}
        }
        let view = self.merge_aside(work).await;
        if kind == Kind::Fact || has_redis {
            let outcome = self.store_locally(&pieces, None).await;
            self.state.lock().await.note_local(outcome);
        }
        // Redis may have lost a decision before it was in the ledger, from which all else is restored.
        if self.era().await != stored_in
            && self.store_in_redis(&pieces, Write::Repair).await.is_err()
        {
            self.state.lock().await.owe(change).await;
        }
        Ok(view)
    }

    async fn era(&self) -> Option<u64> {
        self.state.lock().await.journal.as_ref().map(|journal| journal.era)
    }

    pub(super) async fn merge_aside(&self, work: &Work) -> Arc<View> {
        let mut state = self.state.lock().await;
        let mut copy = state.ledger.without_audit();
        let base = state.view();
        state.since_copy = Some(Ledger::default());
        drop(state);
        let draft = block_in_place(|| work.apply(&mut copy, &base));
        let mut state = self.state.lock().await;
        block_in_place(|| match state.since_copy.take() {
            Some(since) => state.take_copy(copy, draft, &since),
            // Redis had news meanwhile. That is a standby's lot, where nobody waits for the writer.
            None => {
                let view = state.view();
                let draft = work.apply(&mut state.ledger, &view);
                state.publish(draft.view, [draft.step]);
            }
        });
        // The lock goes before `base`, which may be the last to hold the old lists.
        let view = state.view();
        drop(state);
        view
    }

    /// With the last slice it drops the pieces before a mark.
    pub(super) async fn store_locally(
        &self,
        pieces: &[Vec<u8>],
        drop_before: Option<Mark>,
    ) -> Result<()> {
        let begun = self.state.lock().await.local.mark();
        let mut slices = pieces.chunks(PIECES_A_SLICE).peekable();
        while let Some(slice) = slices.next() {
            let drop_before = drop_before.filter(|_| slices.peek().is_none());
            let local = &mut self.state.lock().await.local;
            block_in_place(|| {
                let outcome = local.append(slice, drop_before);
                outcome.inspect_err(|_| drop(local.discard(&pieces[0], begun)))
            })?;
        }
        Ok(())
    }

    /// Returns the era in which it succeeded.
    async fn store_in_redis(&self, pieces: &[Vec<u8>], kind: Write) -> Result<u64> {
        for _ in 0..ATTEMPTS {
            let era = self.era().await.unwrap_or(0);
            match self.append_in_era(pieces, kind, era, None).await {
                Err(error) if error.is::<Stale>() => self.catch_up().await?,
                outcome => return outcome.map(|()| era),
            }
        }
        Err(Stale.into())
    }

    /// With the last piece it drops those before a mark.
    pub(super) async fn append_in_era(
        &self,
        pieces: &[Vec<u8>],
        kind: Write,
        era: u64,
        drop_before: Option<Mark>,
    ) -> Result<()> {
        for (count, piece) in (1..).zip(pieces) {
            let mut state = self.state.lock().await;
            let journal = state.journal.as_mut().context("Redis has left the config")?;
            ensure!(journal.era == era, Stale);
            journal.append(piece, kind, drop_before.filter(|_| count == pieces.len())).await?;
        }
        Ok(())
    }
}

impl State {
    /// `draft` is the view of the copy, and `since` is what the copy has missed.
    fn take_copy(&mut self, mut copy: Ledger, draft: Draft, since: &Ledger) {
        copy.merge(since);
        let whole = draft.view.draft(&copy, draft.view.config.clone(), Touched::By(since)).view;
        // Sidecars have the short changes already. The draft's delta may overwrite some, so a second step sets them right.
        let current = self.view();
        let touched: Vec<_> = draft.view.targets_to_check(&whole, Touched::By(since), 0).collect();
        let corrections: Delta = LAYERS.map(|layer| {
            let wrong = touched.iter().filter_map(|&target| {
                let [had, wanted] =
                    [&current, &whole].map(|view| view.blacklist.layer(layer).get(target));
                let sent = draft.delta[layer as usize].get(target).map_or(had, Option::as_ref);
                (sent != wanted).then(|| (target, wanted.copied()))
            });
            Table::from_sorted(wrong)
        });
        let correction = Step::new(Arc::new(corrections), &draft.view, &whole);
        self.ledger.replace_with(copy);
        self.publish(whole, [draft.step, correction]);
    }
}
