//! Runs.

use aenv_types::runs::{RUNS_PATH, Swept};
use reqwest::Method;
use serde_json::json;

use crate::client::encode;
use crate::{Client, Result, reply};

fn path(run: &str, rest: &str) -> String {
    format!("{RUNS_PATH}/{}{rest}", encode(run))
}

impl Client {
    pub async fn pause_run(&self, run: &str) -> Result<Swept> {
        reply::json(self.send(self.keyed(Method::POST, &path(run, "/pause"))).await?).await
    }

    pub async fn delete_run(&self, run: &str) -> Result<Swept> {
        reply::json(self.send(self.keyed(Method::DELETE, &path(run, ""))).await?).await
    }

    /// Without `seconds`, the run goes on with no lease.
    pub async fn lease_run(&self, run: &str, seconds: Option<u32>) -> Result<()> {
        let body = seconds.map(|seconds| json!({"seconds": seconds}));
        let method = if body.is_some() { Method::PUT } else { Method::DELETE };
        self.request(method, &path(run, "/lease"), body.as_ref()).await.map(drop)
    }
}
