//! Keeping a sandbox's chains of layers short.
//!
//! A recorded manifest never changes, and a guest reads the layers that it has. So a merged run is
//! only remembered, and later captures list it in the run's place. Runs are counted from the
//! bottom, like the digits of a number, so successive snapshots agree on them, and a byte is copied
//! once for each tier.

use std::ops::Range;
use std::sync::Arc;

use aenv_catalog::{Garbage, Holder, Tier};
use aenv_types::{BlobId, Manifest, SnapshotId, causes};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::deletion::{Deleter, MergedRuns};
use crate::error::Result;
use crate::stores::Stores;

/// This many layers of one tier make one of the next.
pub(crate) const RUN: usize = 16;

#[derive(Debug, Default)]
pub(crate) struct Merges {
    /// Snapshots that are long enough to look at, oldest first.
    queue: Mutex<Vec<SnapshotId>>,
    wanted: Notify,
    /// Held while a run is merged.
    pub busy: tokio::sync::Mutex<()>,
}

impl Merges {
    pub fn consider(&self, mut manifest: Manifest) {
        if manifest.stacks_mut().any(|stack| stack.len() > RUN) {
            self.queue.lock().push(manifest.id);
            self.wanted.notify_one();
        }
    }
}

pub(crate) fn substitute(known: &MergedRuns, stack: &mut Vec<BlobId>, replaced: &mut Vec<BlobId>) {
    for layer in std::mem::take(stack) {
        stack.push(layer);
        while let Some((run, merged)) = stack.last().and_then(|top| known.get(top))
            && stack.ends_with(run)
        {
            replaced.extend(stack.splice(stack.len() - run.len().., [merged.clone()]));
        }
    }
}

/// The lowest whole run above the last of a template's layers, and the tier that it makes.
fn next_run(tiers: &[Tier]) -> Option<(Range<usize>, u32)> {
    let own = tiers.iter().rposition(Option::is_none).map_or(0, |last| last + 1);
    let is_run = |run: &[Tier]| run.iter().all(|tier| *tier == run[0]);
    let start = own + tiers[own..].windows(RUN).position(is_run)?;
    Some((start..start + RUN, tiers[start]? + 1))
}

/// Merges runs of layers in the background.
#[derive(Debug)]
pub(crate) struct Merger {
    pub(crate) stores: Arc<Stores>,
    pub(crate) deleter: Arc<Deleter>,
    pub merges: Merges,
}

impl Merger {
    pub async fn merge_forever(self: Arc<Self>) {
        loop {
            self.merges.wanted.notified().await;
            let snapshots = std::mem::take(&mut *self.merges.queue.lock());
            for id in snapshots {
                // The next capture of the same sandbox tries again.
                if let Err(error) = self.merge_snapshot(&id).await {
                    tracing::warn!(snapshot = %id, "cannot merge its layers: {}", causes(&error));
                }
            }
        }
    }

    async fn merge_snapshot(&self, id: &SnapshotId) -> Result<()> {
        let Some(mut snapshot) = self.stores.catalog.snapshots.get(id).await? else {
            return Ok(());
        };
        let stacks: Vec<_> = snapshot.manifest.stacks_mut().map(std::mem::take).collect();
        for mut stack in stacks.into_iter().filter(|stack| stack.len() >= RUN) {
            let mut tiers = self.stores.catalog.results.tiers(&stack).await?;
            while let Some((range, tier)) = next_run(&tiers)
                && let Some(merged) =
                    self.merge_run(&stack[range.clone()], tier, range.start == 0).await?
            {
                stack.splice(range.clone(), [merged]);
                tiers.splice(range, [Some(tier)]);
            }
        }
        Ok(())
    }

    /// `None` if the run has been deleted.
    async fn merge_run(&self, run: &[BlobId], tier: u32, bottom: bool) -> Result<Option<BlobId>> {
        let _busy = self.merges.busy.lock().await;
        let holder = Holder::work();
        if !self.stores.catalog.holds.hold_living(&holder, run).await? {
            return Ok(None);
        }
        let merged = self.find_or_merge(run, tier, bottom).await;
        if let Ok(merged) = &merged {
            self.deleter
                .merged_runs
                .lock()
                .insert(run[RUN - 1].clone(), (run.to_vec(), merged.clone()));
        }
        self.deleter.delete(self.stores.catalog.holds.release(&holder).await?).await?;
        merged.map(Some)
    }

    async fn find_or_merge(&self, run: &[BlobId], tier: u32, bottom: bool) -> Result<BlobId> {
        // Merging again is quicker than having another node upload what it merged.
        if let Some(merged) = self.stores.catalog.results.merged(run).await?
            && (!self.stores.is_clustered()
                || self.stores.store.contains(&merged)
                || self.stores.catalog.uploads.has(&merged).await?)
        {
            return Ok(merged);
        }
        self.stores.check_room()?;
        let merged = BlobId::random();
        let made = async {
            self.stores.disks.merge(run, &merged, bottom).await?;
            // Captures list it without looking, so it must be whole after a loss of power.
            self.stores.disks.sync(std::slice::from_ref(&merged)).await?;
            self.stores.catalog.results.remember_merged(run, &merged, tier).await?;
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
    fn a_templates_layers_are_never_in_a_run() {
        let tiers = [vec![Some(0); RUN], vec![None; 2 * RUN], vec![Some(0); RUN]].concat();
        assert_eq!(next_run(&tiers), Some((3 * RUN..4 * RUN, 1)));
        assert_eq!(next_run(&tiers[..4 * RUN - 1]), None);
    }

    #[test]
    fn a_long_chain_keeps_its_order_stays_short_and_is_copied_once_a_tier() {
        let (mut known, mut tiers, mut copied) = (MergedRuns::new(), HashMap::new(), 0);
        let mut contents: HashMap<BlobId, Vec<usize>> = HashMap::new();
        let mut stack = Vec::new();
        for capture in 0..RUN.pow(3) {
            stack.push(BlobId::random());
            contents.insert(stack[stack.len() - 1].clone(), vec![capture]);
            substitute(&known, &mut stack, &mut Vec::new());
            assert!(stack.len() <= 3 * RUN);
            // A merger that falls behind must come to the same runs.
            if capture % 3 != 0 {
                continue;
            }
            let mut planned = stack.clone();
            loop {
                let of = |layer| Some(*tiers.get(layer).unwrap_or(&0));
                let Some((range, tier)) = next_run(&planned.iter().map(of).collect::<Vec<_>>())
                else {
                    break;
                };
                let (run, merged) = (planned[range.clone()].to_vec(), BlobId::random());
                contents.insert(
                    merged.clone(),
                    run.iter().flat_map(|layer| contents[layer].clone()).collect(),
                );
                copied += contents[&merged].len();
                tiers.insert(merged.clone(), tier);
                planned.splice(range, [merged.clone()]);
                known.insert(run[RUN - 1].clone(), (run, merged));
            }
        }
        substitute(&known, &mut stack, &mut Vec::new());
        assert_eq!((stack.len(), copied), (1, 3 * RUN.pow(3)));
        assert!(contents[&stack[0]].iter().copied().eq(0..RUN.pow(3)));
    }
}
