//! The node's memory, pools and metrics.

use aenv_types::server::{NODE_PATH, NodeStatus, PoolSize, pool_path};
use reqwest::Method;

use crate::client::encode;
use crate::{Client, Error, Result};

impl Client {
    pub async fn node_status(&self) -> Result<NodeStatus> {
        self.get(NODE_PATH).await
    }

    pub async fn set_pool(&self, template: &str, size: PoolSize) -> Result<()> {
        self.send(self.keyed(Method::PUT, &pool_path(&encode(template))).json(&size))
            .await
            .map(drop)
    }

    /// In the OpenMetrics text format.
    pub async fn metrics(&self) -> Result<String> {
        self.send(self.keyed(Method::GET, "/metrics")).await?.text().await.map_err(Error::broken)
    }
}
