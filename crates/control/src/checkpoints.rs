//! What users do with checkpoints.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use aenv_node::Inspector;
use aenv_snapshots::SyncQueue;
use aenv_types::checkpoint::{Checkpoint, CheckpointInfo, Diff, Lineage, NewCheckpoint, Pruned};
use aenv_types::peers::{Act, Child};
use aenv_types::sandbox::{Sandbox, Settings};
use aenv_types::{CheckpointId, Kind, Refusal};
use sha2::{Digest, Sha256};

use crate::cluster::Cluster;
use crate::jobs::{Job, Jobs};
use crate::sandboxes::Sandboxes;
use crate::{Result, limits};

subject! {
    /// The checkpoints of the caller's team.
    pub struct Checkpoints {
        jobs: Jobs,
        sandboxes: Sandboxes,
        node: aenv_node::Sandboxes,
        queue: SyncQueue,
        inspector: Inspector,
        cluster: Cluster,
    }
}

impl Checkpoints {
    pub async fn checkpoint(
        &self,
        id: &str,
        new: NewCheckpoint,
        key: Option<String>,
    ) -> Result<CheckpointInfo> {
        new.name.as_deref().map_or(Ok(()), limits::name)?;
        limits::metadata(&new.labels)?;
        let named = |key| CheckpointId::of_digest(&Sha256::digest(format!("{id} {key}")).into());
        let take = async |id| self.node.checkpoint(&id, key.map(named), new).await;
        Ok(self.sandboxes.on(id, "checkpoint", take).await?.info)
    }

    pub async fn roll_back(&self, id: &str, checkpoint: &str) -> Result<Arc<Sandbox>> {
        let roll_back = async |id| {
            let checkpoint = self.find_checkpoint(checkpoint).await?;
            Result::Ok(self.node.roll_back(&id, checkpoint).await?)
        };
        self.sandboxes.on(id, "roll back", roll_back).await
    }

    /// Gives the outcome of each child. `metadata` is laid over what they inherit.
    pub async fn fork_checkpoint(
        &self,
        id: &str,
        count: u32,
        timeout_seconds: u32,
        metadata: BTreeMap<String, String>,
        key: Option<String>,
    ) -> Result<Vec<Result<Arc<Sandbox>>>> {
        limits::forks(count, limits::MOST_CHECKPOINT_FORKS)?;
        limits::timeout(timeout_seconds)?;
        let checkpoint = self.find_checkpoint(id).await?;
        let manifest = self.manifest_of(&checkpoint).await?;
        let Checkpoint { info, team, template, alias, settings, .. } = checkpoint;
        let mut settings = Settings { timeout_seconds, ..settings };
        settings.metadata.extend(metadata);
        limits::metadata(&settings.metadata)?;
        let lineage =
            Lineage { tree: Some(info.tree), checkpoint: Some(info.id), forked_from: None };
        let key = key.map(|key| format!("fork {id} {key}"));
        let child = Child { team, template, alias, manifest, settings, lineage, key };
        let children = self.cluster.start_many(&child, count).await.into_iter();
        let action = format!("fork checkpoint {id}");
        Ok(children.map(|child| child.map_err(|refusal| refusal.cannot(&action))).collect())
    }

    /// Deletes a checkpoint and its descendants, and with `sandboxes` the sandboxes based on them.
    pub async fn delete_subtree(&self, id: &str, sandboxes: bool) -> Result<Pruned> {
        let CheckpointInfo { id, tree, .. } = self.find_checkpoint(id).await?.info;
        let (removed, garbage) = self.catalog.checkpoints.remove_subtree(&tree, &id).await?;
        self.queue.delete(garbage);
        if !sandboxes {
            return Ok(Pruned { checkpoints: removed.len(), sandboxes: 0 });
        }
        let removed = HashSet::<_>::from_iter(removed);
        let doomed = self.catalog.sandboxes.in_tree(self.team(), &tree, u32::MAX).await;
        let mut doomed = doomed.map_err(Refusal::midway)?;
        doomed.retain(|it| it.lineage.checkpoint.as_ref().is_some_and(|id| removed.contains(id)));
        let ids = doomed.into_iter().map(|sandbox| sandbox.id).collect();
        let swept = self.cluster.actor().act_on_all(ids, Act::Kill).await;
        if let Some((id, why)) = swept.failed.first_key_value() {
            let left = swept.failed.len();
            let message = format!(
                "the checkpoints are deleted, but {left} of their sandboxes are left; {id}: {why}"
            );
            return Err(Refusal::new(Kind::Fault, message));
        }
        Ok(Pruned { checkpoints: removed.len(), sandboxes: swept.done })
    }

    pub async fn diff(&self, before: &str, after: &str, below: &str) -> Result<Diff> {
        let goes_up = below.split('/').any(|part| part == "..");
        if !below.starts_with('/') || below.contains('\0') || goes_up {
            return Err(Refusal::invalid("the path must be absolute, with no `..` in it"));
        }
        let (a, b) = (self.find_checkpoint(before).await?, self.find_checkpoint(after).await?);
        let (earlier, _slot) =
            (a.info.created_at.min(b.info.created_at), self.jobs.begin(Job::Transfer)?);
        let diff =
            self.inspector.diff(self.team(), [&a.snapshot, &b.snapshot], below, earlier).await;
        diff.map_err(|error| {
            Refusal::from(error).cannot(format_args!("compare {before} with {after}"))
        })
    }
}
