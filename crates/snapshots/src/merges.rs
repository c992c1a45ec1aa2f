//! Keeping a sandbox's chains of layers short.
//!
//! A span is [`SPAN`] adjacent layers of one tier. A recorded manifest never changes, and a guest
//! reads the layers that it has. So a merged span is only remembered, and later captures list it in
//! the span's place. Spans are counted from the bottom, like the digits of a number, so successive
//! snapshots agree on them, and a byte is copied once for each tier.

use std::ops::Range;
use std::sync::Arc;

use aenv_catalog::{Garbage, Holder, Tier};
use aenv_types::{BlobId, Manifest, SnapshotId, causes};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::deletion::{Deleter, MergedSpans};
use crate::error::Result;
use crate::stores::Stores;

/// This many layers of one tier make one of the next.
pub(crate) const SPAN: usize = 16;

/// Puts merged layers in place of their spans in `stack`, and adds the spans to `replaced`.
pub(crate) fn substitute(known: &MergedSpans, stack: &mut Vec<BlobId>, replaced: &mut Vec<BlobId>) {
    for layer in std::mem::take(stack) {
        stack.push(layer);
        while let Some((span, merged)) = stack.last().and_then(|top| known.get(top))
            && stack.ends_with(span)
        {
            replaced.extend(stack.splice(stack.len() - span.len().., [merged.clone()]));
        }
    }
}

/// The lowest whole span above the last of a template's layers, and the tier that it makes.
fn next_span(tiers: &[Tier]) -> Option<(Range<usize>, u32)> {
    let own = tiers.iter().rposition(Option::is_none).map_or(0, |last| last + 1);
    let is_span = |span: &[Tier]| span.iter().all(|tier| *tier == span[0]);
    let start = own + tiers[own..].windows(SPAN).position(is_span)?;
    Some((start..start + SPAN, tiers[start]? + 1))
}

/// Merges spans of layers in the background.
#[derive(Debug)]
pub(crate) struct Merger {
    stores: Arc<Stores>,
    deleter: Arc<Deleter>,
    /// Snapshots that are long enough to look at, oldest first.
    queue: Mutex<Vec<SnapshotId>>,
    wanted: Notify,
    /// Held while a span is merged.
    pub busy: tokio::sync::Mutex<()>,
}

impl Merger {
    pub fn new(stores: Arc<Stores>, deleter: Arc<Deleter>) -> Self {
        let (queue, wanted, busy) = Default::default();
        Self { stores, deleter, queue, wanted, busy }
    }

    pub fn consider(&self, mut manifest: Manifest) {
        if manifest.stacks_mut().any(|stack| stack.len() > SPAN) {
            self.queue.lock().push(manifest.id);
            self.wanted.notify_one();
        }
    }

    pub async fn merge_forever(self: Arc<Self>) {
        loop {
            self.wanted.notified().await;
            let snapshots = std::mem::take(&mut *self.queue.lock());
            for id in snapshots {
                // The next capture of the same sandbox tries again.
                if let Err(error) = self.merge_snapshot(&id).await {
                    tracing::warn!(snapshot = %id, "cannot merge its layers: {}", causes(&error));
                }
            }
        }
    }

    async fn merge_snapshot(&self, id: &SnapshotId) -> Result<()> {
        let catalog = &self.stores.catalog;
        let Some(mut snapshot) = catalog.snapshots.get(id).await? else { return Ok(()) };
        let stacks: Vec<_> = snapshot.manifest.stacks_mut().map(std::mem::take).collect();
        for mut stack in stacks.into_iter().filter(|stack| stack.len() >= SPAN) {
            let mut tiers = catalog.results.tiers(&stack).await?;
            while let Some((range, tier)) = next_span(&tiers)
                && let Some(merged) =
                    self.merge_span(&stack[range.clone()], tier, range.start == 0).await?
            {
                stack.splice(range.clone(), [merged]);
                tiers.splice(range, [Some(tier)]);
            }
        }
        Ok(())
    }

    /// `None` if the span has been deleted.
    async fn merge_span(&self, span: &[BlobId], tier: u32, bottom: bool) -> Result<Option<BlobId>> {
        let _busy = self.busy.lock().await;
        let holder = Holder::work();
        if !self.stores.catalog.holds.hold_living(&holder, span).await? {
            return Ok(None);
        }
        let merged = self.find_or_merge(span, tier, bottom).await;
        if let Ok(merged) = &merged {
            let top = span[SPAN - 1].clone();
            self.deleter.merged_spans.lock().insert(top, (span.to_vec(), merged.clone()));
        }
        self.deleter.delete(self.stores.catalog.holds.release(&holder).await?).await?;
        merged.map(Some)
    }

    async fn find_or_merge(&self, span: &[BlobId], tier: u32, bottom: bool) -> Result<BlobId> {
        let Stores { catalog, store, disks, .. } = &*self.stores;
        // Merging again is quicker than having another node upload what it merged.
        if let Some(merged) = catalog.results.merged(span).await?
            && (!self.stores.is_clustered()
                || store.contains(&merged)
                || catalog.uploads.has(&merged).await?)
        {
            return Ok(merged);
        }
        self.stores.check_room()?;
        let merged = BlobId::random();
        let made = async {
            disks.merge(span, &merged, bottom).await?;
            // Captures list it without looking, so it must be whole after a loss of power.
            disks.sync(std::slice::from_ref(&merged)).await?;
            catalog.results.remember_merged(span, &merged, tier).await?;
            self.deleter.note_recorded([merged.clone()]);
            Ok(())
        };
        match made.await {
            Ok(()) => Ok(merged),
            Err(error) => self.deleter.delete(Garbage(vec![merged])).await.and(Err(error)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn a_templates_layers_are_never_in_a_span() {
        let tiers = [vec![Some(0); SPAN], vec![None; 2 * SPAN], vec![Some(0); SPAN]].concat();
        assert_eq!(next_span(&tiers), Some((3 * SPAN..4 * SPAN, 1)));
        assert_eq!(next_span(&tiers[..4 * SPAN - 1]), None);
    }

    #[test]
    fn a_long_chain_keeps_its_order_stays_short_and_is_copied_once_a_tier() {
        let (mut known, mut tiers, mut copied) = (MergedSpans::new(), HashMap::new(), 0);
        let mut contents: HashMap<BlobId, Vec<usize>> = HashMap::new();
        let mut stack = Vec::new();
        for capture in 0..SPAN.pow(3) {
            stack.push(BlobId::random());
            contents.insert(stack[stack.len() - 1].clone(), vec![capture]);
            substitute(&known, &mut stack, &mut Vec::new());
            assert!(stack.len() <= 3 * SPAN);
            // A merger that falls behind must come to the same spans.
            if capture % 3 != 0 {
                continue;
            }
            let mut planned = stack.clone();
            loop {
                let of = |layer| Some(*tiers.get(layer).unwrap_or(&0));
                let Some((range, tier)) = next_span(&planned.iter().map(of).collect::<Vec<_>>())
                else {
                    break;
                };
                let (span, merged) = (planned[range.clone()].to_vec(), BlobId::random());
                let content = span.iter().flat_map(|layer| contents[layer].clone()).collect();
                contents.insert(merged.clone(), content);
                copied += contents[&merged].len();
                tiers.insert(merged.clone(), tier);
                planned.splice(range, [merged.clone()]);
                known.insert(span[SPAN - 1].clone(), (span, merged));
            }
        }
        substitute(&known, &mut stack, &mut Vec::new());
        assert_eq!((stack.len(), copied), (1, 3 * SPAN.pow(3)));
        assert!(contents[&stack[0]].iter().copied().eq(0..SPAN.pow(3)));
    }
}
