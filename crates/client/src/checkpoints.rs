//! Checkpoints and their trees.

use aenv_types::checkpoint::{CHECKPOINTS_PATH, CheckpointInfo, Diff, NewCheckpoint, Pruned, Tree};
use reqwest::Method;
use serde_json::{Value, json};

use crate::client::encode;
use crate::{Client, Result, Sandbox, reply};

fn path(checkpoint: &str) -> String {
    format!("{CHECKPOINTS_PATH}/{}", encode(checkpoint))
}

impl Sandbox {
    pub async fn checkpoint(&self, new: &NewCheckpoint) -> Result<CheckpointInfo> {
        let path = format!("/aenv/v1/sandboxes/{}/checkpoints", encode(self.id()));
        reply::json(self.client.send(self.client.keyed(Method::POST, &path).json(new)).await?).await
    }

    pub async fn roll_back(&self, checkpoint: &str) -> Result<()> {
        let path = format!("/aenv/v1/sandboxes/{}/rollback", encode(self.id()));
        self.client
            .request(Method::POST, &path, Some(&json!({"checkpointID": checkpoint})))
            .await
            .map(drop)
    }
}

impl Client {
    /// `options` may have `count`, `timeout` and `metadata`. Each child starts or fails by itself.
    pub async fn fork_checkpoint(&self, id: &str, options: &Value) -> Result<Vec<Result<Sandbox>>> {
        let path = format!("{}/fork", path(id));
        Sandbox::all_of(self, &self.request(Method::POST, &path, Some(options)).await?.1)
    }

    /// Deletes its descendants too, and with `sandboxes` those that stand on any of them.
    pub async fn delete_checkpoint(&self, id: &str, sandboxes: bool) -> Result<Pruned> {
        let path = format!("{}?sandboxes={sandboxes}", path(id));
        reply::json(self.send(self.keyed(Method::DELETE, &path)).await?).await
    }

    /// `id` is the tree's, or that of a sandbox or a checkpoint in it.
    pub async fn tree(&self, id: &str) -> Result<Tree> {
        reply::json(
            self.send(self.keyed(Method::GET, &format!("/aenv/v1/trees/{}", encode(id)))).await?,
        )
        .await
    }

    pub async fn diff(&self, before: &str, after: &str, below: &str) -> Result<Diff> {
        let path = format!("{}/diff/{}?path={}", path(before), encode(after), encode(below));
        reply::json(self.send(self.keyed(Method::GET, &path)).await?).await
    }
}
