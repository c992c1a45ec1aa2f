//! What sandboxes did, and their last states.

use aenv_types::history::Report;
use reqwest::Method;
use serde_json::json;

use crate::client::encode;
use crate::{Client, Result, Sandbox, reply};

impl Client {
    /// Also of one that has ended.
    pub async fn history(&self, id: &str) -> Result<Report> {
        let path = format!("/aenv/v1/sandboxes/{}/history", encode(id));
        reply::json(self.send(self.keyed(Method::GET, &path)).await?).await
    }

    /// A new sandbox, from the state in which this one ended.
    pub async fn start_last_state(&self, id: &str, timeout: u32) -> Result<Sandbox> {
        let path = format!("/aenv/v1/sandboxes/{}/last-state", encode(id));
        let started = self.request(Method::POST, &path, Some(&json!({"timeout": timeout}))).await?;
        Sandbox::of(self, &started.1)
    }
}
