//! Checkpoints and their trees.

use aenv_types::checkpoint::{
    CheckpointFork, CheckpointInfo, Diff, NewCheckpoint, Pruned, Rollback, Tree,
};
use aenv_types::e2b::Started;
use reqwest::Method;

use crate::client::encode;
use crate::{Client, Result, Sandbox};

fn path(checkpoint: &str) -> String {
    format!("/aenv/v1/checkpoints/{}", encode(checkpoint))
}

impl Sandbox {
    pub async fn checkpoint(&self, new: &NewCheckpoint) -> Result<CheckpointInfo> {
        self.client.post(&self.own_path("checkpoints"), new).await
    }

    pub async fn roll_back(&self, checkpoint: &str) -> Result<()> {
        let to = Rollback { checkpoint: checkpoint.into() };
        self.client.post::<Started>(&self.own_path("rollback"), &to).await.map(drop)
    }
}

impl Client {
    /// Each child starts or fails by itself.
    pub async fn fork_checkpoint(
        &self,
        id: &str,
        fork: &CheckpointFork,
    ) -> Result<Vec<Result<Sandbox>>> {
        Ok(Sandbox::all_of(self, self.post(&format!("{}/fork", path(id)), fork).await?))
    }

    /// Deletes its descendants too, and with `sandboxes` those that stand on any of them.
    pub async fn delete_checkpoint(&self, id: &str, sandboxes: bool) -> Result<Pruned> {
        let path = format!("{}?sandboxes={sandboxes}", path(id));
        self.ask(self.keyed(Method::DELETE, &path)).await
    }

    /// `id` is the tree's, or that of a sandbox or a checkpoint in it.
    pub async fn tree(&self, id: &str) -> Result<Tree> {
        self.get(&format!("/aenv/v1/trees/{}", encode(id))).await
    }

    pub async fn diff(&self, before: &str, after: &str, below: &str) -> Result<Diff> {
        let path = format!("{}/diff/{}?path={}", path(before), encode(after), encode(below));
        self.get(&path).await
    }
}
