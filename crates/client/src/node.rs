//! The node's memory, pools and metrics.

use aenv_types::server::{NodeStatus, PoolSize};
use reqwest::Method;

use crate::client::encode;
use crate::{Client, Error, Result};

impl Client {
    pub async fn node_status(&self) -> Result<NodeStatus> {
        self.get("/aenv/v1/node").await
    }

    pub async fn set_pool(&self, template: &str, size: PoolSize) -> Result<()> {
        let path = format!("/aenv/v1/pools/{}", encode(template));
        self.ask(self.keyed(Method::PUT, &path).json(&size)).await
    }

    /// The server's metrics, in the OpenMetrics text format.
    pub async fn metrics(&self) -> Result<String> {
        self.send(self.keyed(Method::GET, "/metrics")).await?.text().await.map_err(Error::broken)
    }
}
