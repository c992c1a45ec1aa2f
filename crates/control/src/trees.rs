//! Reading checkpoints and their trees, which needs only the catalog.

use aenv_catalog::{CheckpointFilter, Order, Page, PageRequest};
use aenv_cluster::Demand;
use aenv_types::checkpoint::{Checkpoint, Leaf, Tree};
use aenv_types::{Kind, Manifest, Refusal, SandboxId, SnapshotId};

use crate::Result;
use crate::records::Records;

fn no_such_checkpoint(id: &str) -> Refusal {
    Refusal::new(Kind::NotFound, format!("there is no checkpoint {id:.40}"))
        .hint("one with no name expires once its tree has no sandbox")
}

impl Records {
    pub async fn find_checkpoint(&self, id: &str) -> Result<Checkpoint> {
        let parsed = id.parse().map_err(|_| no_such_checkpoint(id))?;
        let found = self.catalog.checkpoints.get(self.team(), &parsed).await?;
        found.ok_or_else(|| no_such_checkpoint(id))
    }

    pub(crate) async fn manifest_of(&self, checkpoint: &Checkpoint) -> Result<Manifest> {
        let manifest = self.whole_manifest(&checkpoint.snapshot).await?;
        manifest.ok_or_else(|| no_such_checkpoint(checkpoint.info.id.as_str()))
    }

    pub(crate) async fn whole_manifest(&self, id: &SnapshotId) -> Result<Option<Manifest>> {
        let Some(snapshot) = self.catalog.snapshots.get(id).await? else { return Ok(None) };
        if snapshot.level == aenv_catalog::Level::Torn {
            return Err(aenv_node::CommandError::Torn(snapshot.manifest.id).into());
        }
        Ok(Some(snapshot.manifest))
    }

    /// What a fork of the checkpoint needs of its node.
    pub async fn checkpoint_demand(&self, id: &str) -> Result<Demand> {
        Ok(Demand::of(&self.manifest_of(&self.find_checkpoint(id).await?).await?, true))
    }

    pub async fn checkpoints(
        &self,
        filter: &CheckpointFilter,
        page: &PageRequest,
    ) -> Result<Page<Checkpoint>> {
        Ok(self.catalog.checkpoints.list(self.team(), filter, page).await?)
    }

    /// `id` is that of a tree, or of any sandbox or checkpoint in it.
    pub async fn tree(&self, id: &str) -> Result<Tree> {
        let none =
            || Refusal::new(Kind::NotFound, format!("{id:.40} is no sandbox, checkpoint or tree"));
        let named: SandboxId = id.parse().map_err(|_| none())?;
        let tree =
            match self.catalog.sandboxes.get(&named).await?.filter(|it| it.team == *self.team()) {
                Some(sandbox) => sandbox.tree().clone(),
                None => match self.find_checkpoint(id).await {
                    Err(Refusal { kind: Kind::NotFound, .. }) => named,
                    found => found?.info.tree,
                },
            };
        let filter = CheckpointFilter { tree: Some(tree.clone()), name: None };
        let page = PageRequest { order: Order::OldestFirst, ..PageRequest::ALL };
        let checkpoints = self.checkpoints(&filter, &page).await?.items;
        let checkpoints = Vec::from_iter(checkpoints.into_iter().map(|it| it.info));
        let mut sandboxes =
            self.catalog.sandboxes.in_tree(self.team(), &tree, Tree::MOST_LISTED + 1).await?;
        if checkpoints.is_empty() && sandboxes.is_empty() {
            return Err(none());
        }
        let truncated = sandboxes.len() > Tree::MOST_LISTED as usize;
        sandboxes.truncate(Tree::MOST_LISTED as usize);
        let leaves = sandboxes.into_iter().map(|sandbox| Leaf {
            paused: sandbox.pause().is_some(),
            id: sandbox.id,
            checkpoint: sandbox.lineage.checkpoint,
            forked_from: sandbox.lineage.forked_from,
        });
        Ok(Tree { id: tree, checkpoints, sandboxes: leaves.collect(), truncated })
    }
}
