//! What sandboxes did, and their last states.

use aenv_types::e2b::Metric;
use aenv_types::history::{LastStateStart, Report};

use crate::client::encode;
use crate::{Client, Result, Sandbox};

impl Client {
    /// A sandbox's history, also after it has ended.
    pub async fn history(&self, id: &str) -> Result<Report> {
        let path = format!("/aenv/v1/sandboxes/{}/history", encode(id));
        self.get(&path).await
    }

    /// A sandbox's samples of usage from `start` on, which is in seconds since 1970.
    pub async fn samples(&self, id: &str, start: i64) -> Result<Vec<Metric>> {
        self.get(&format!("/sandboxes/{}/metrics?start={start}", encode(id))).await
    }

    /// A new sandbox, from the state in which this one ended.
    pub async fn start_last_state(&self, id: &str, timeout: u32) -> Result<Sandbox> {
        let path = format!("/aenv/v1/sandboxes/{}/last-state", encode(id));
        Ok(Sandbox::of(self, self.post(&path, &LastStateStart { timeout: Some(timeout) }).await?))
    }
}
