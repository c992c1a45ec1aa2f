//! The nodes of a cluster.

use aenv_types::fleet::{Drained, NODES_PATH, NodeEntry, drain_path, node_path};
use reqwest::Method;

use crate::client::encode;
use crate::{Client, Result};

impl Client {
    pub async fn nodes(&self) -> Result<Vec<NodeEntry>> {
        self.get(NODES_PATH).await
    }

    /// `node` is a name or an id, here and below.
    pub async fn drain(&self, node: &str) -> Result<Drained> {
        self.ask(self.keyed(Method::PUT, &drain_path(&encode(node)))).await
    }

    pub async fn undrain(&self, node: &str) -> Result<()> {
        self.ask(self.keyed(Method::DELETE, &drain_path(&encode(node)))).await
    }

    pub async fn give_up_node(&self, node: &str) -> Result<()> {
        self.ask(self.keyed(Method::DELETE, &node_path(&encode(node)))).await
    }
}
