//! Runs.

use aenv_types::runs::{RunLease, RunSummary, Swept};
use reqwest::Method;

use crate::client::encode;
use crate::{Client, Result};

fn path(run: &str, rest: &str) -> String {
    format!("/aenv/v1/runs/{}{rest}", encode(run))
}

impl Client {
    pub async fn runs(&self) -> Result<Vec<RunSummary>> {
        self.get("/aenv/v1/runs").await
    }

    pub async fn pause_run(&self, run: &str) -> Result<Swept> {
        self.ask(self.keyed(Method::POST, &path(run, "/pause"))).await
    }

    pub async fn delete_run(&self, run: &str, checkpoints: bool) -> Result<Swept> {
        let request = self.keyed(Method::DELETE, &path(run, ""));
        self.ask(request.query(&[("checkpoints", checkpoints.then_some(true))])).await
    }

    /// Without `seconds`, the run goes on with no lease.
    pub async fn lease_run(&self, run: &str, seconds: Option<u32>) -> Result<()> {
        let path = path(run, "/lease");
        let renew = |seconds| self.keyed(Method::PUT, &path).json(&RunLease { seconds });
        self.ask(seconds.map_or_else(|| self.keyed(Method::DELETE, &path), renew)).await
    }
}
