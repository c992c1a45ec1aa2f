//! The nodes of a cluster.

use aenv_types::fleet::{Drained, NODES_PATH, NodeEntry, drain_path, node_path};
use reqwest::Method;

use crate::client::encode;
use crate::{Client, Result, reply};

impl Client {
    pub async fn nodes(&self) -> Result<Vec<NodeEntry>> {
        reply::json(self.send(self.keyed(Method::GET, NODES_PATH)).await?).await
    }

    /// `node` is a name or an id, here and below.
    pub async fn drain(&self, node: &str) -> Result<Drained> {
        reply::json(self.send(self.keyed(Method::PUT, &drain_path(&encode(node)))).await?).await
    }

    pub async fn undrain(&self, node: &str) -> Result<()> {
        self.request(Method::DELETE, &drain_path(&encode(node)), None).await.map(drop)
    }

    pub async fn give_up_node(&self, node: &str) -> Result<()> {
        self.request(Method::DELETE, &node_path(&encode(node)), None).await.map(drop)
    }
}
