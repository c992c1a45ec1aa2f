//! The nodes of a cluster.

use aenv_types::fleet::{Drained, NodeEntry};
use reqwest::Method;

use crate::client::encode;
use crate::{Client, Result};

fn path(node: &str, rest: &str) -> String {
    format!("/aenv/v1/nodes/{}{rest}", encode(node))
}

impl Client {
    pub async fn nodes(&self) -> Result<Vec<NodeEntry>> {
        self.get("/aenv/v1/nodes").await
    }

    /// Moves a node's sandboxes to the others. `node` is a name or an id.
    pub async fn drain(&self, node: &str) -> Result<Drained> {
        self.ask(self.keyed(Method::PUT, &path(node, "/drain"))).await
    }

    pub async fn undrain(&self, node: &str) -> Result<()> {
        self.ask(self.keyed(Method::DELETE, &path(node, "/drain"))).await
    }

    pub async fn give_up_node(&self, node: &str) -> Result<()> {
        self.ask(self.keyed(Method::DELETE, &path(node, ""))).await
    }
}
