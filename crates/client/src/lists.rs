//! Lists, with all their pages.

use aenv_types::Time;
use aenv_types::checkpoint::CheckpointInfo;
use aenv_types::e2b::{Listed, Snapshot, Template};
use aenv_types::end::{Cause, SandboxEnd};
use reqwest::Method;
use serde::de::DeserializeOwned;

use crate::client::encode;
use crate::{Client, Result, reply};

/// The default matches every sandbox.
#[derive(Clone, Debug, Default)]
pub struct SandboxFilter {
    /// `running` or `paused`.
    pub state: Option<String>,
    pub template: Option<String>,
    /// Every pair must match.
    pub metadata: Vec<(String, String)>,
}

/// The default matches every end.
#[derive(Clone, Debug, Default)]
pub struct EndFilter {
    pub cause: Option<Cause>,
    pub after: Option<Time>,
    /// Every pair must match.
    pub metadata: Vec<(String, String)>,
}

fn metadata_query(pairs: &[(String, String)]) -> Option<String> {
    let twice = |text| encode(&encode(text));
    let pairs = pairs.iter().map(|(key, value)| format!("{}={}", twice(key), twice(value)));
    pairs.reduce(|all, pair| format!("{all}&{pair}"))
}

impl Client {
    /// All that match, newest first.
    pub async fn ends(&self, filter: &EndFilter) -> Result<Vec<SandboxEnd>> {
        let metadata = metadata_query(&filter.metadata);
        let after = filter.after.map(|time| time.to_rfc3339());
        let query = [
            ("cause", filter.cause.map(Cause::name)),
            ("endedAfter", after.as_deref()),
            ("metadata", metadata.as_deref()),
        ];
        self.pages("/aenv/v1/ends", &query).await
    }

    pub async fn end_of(&self, sandbox: &str) -> Result<SandboxEnd> {
        let path = format!("/aenv/v1/ends/{}", encode(sandbox));
        self.get(&path).await
    }

    /// All that match, newest first.
    pub async fn sandboxes(&self, filter: &SandboxFilter) -> Result<Vec<Listed>> {
        let metadata = metadata_query(&filter.metadata);
        let query = [
            ("state", filter.state.as_deref()),
            ("template", filter.template.as_deref()),
            ("metadata", metadata.as_deref()),
        ];
        self.pages("/v2/sandboxes", &query).await
    }

    pub async fn templates(&self) -> Result<Vec<Template>> {
        self.pages("/templates", &[]).await
    }

    /// All snapshots, or those taken of one sandbox.
    pub async fn snapshots(&self, sandbox: Option<&str>) -> Result<Vec<Snapshot>> {
        self.pages("/snapshots", &[("sandboxID", sandbox)]).await
    }

    /// The tags of the snapshot that has this name or id, or the one tag that it names.
    pub async fn snapshots_named(&self, name: &str) -> Result<Vec<Snapshot>> {
        self.pages("/snapshots", &[("name", Some(name))]).await
    }

    pub async fn checkpoints(&self, name: Option<&str>) -> Result<Vec<CheckpointInfo>> {
        self.pages("/aenv/v1/checkpoints", &[("name", name)]).await
    }

    async fn pages<T: DeserializeOwned>(
        &self,
        path: &str,
        query: &[(&str, Option<&str>)],
    ) -> Result<Vec<T>> {
        self.first_pages(path, query, usize::MAX).await
    }

    pub(crate) async fn first_pages<T: DeserializeOwned>(
        &self,
        path: &str,
        query: &[(&str, Option<&str>)],
        most: usize,
    ) -> Result<Vec<T>> {
        let (mut items, mut token) = (Vec::new(), None::<String>);
        loop {
            let request = self.keyed(Method::GET, path).query(query);
            let response = self.send(request.query(&[("nextToken", &token)])).await?;
            let next = response.headers().get("x-next-token");
            token = next.and_then(|next| next.to_str().ok()).map(str::to_owned);
            items.extend(reply::json::<Vec<T>>(response).await?);
            if token.is_none() || items.len() >= most {
                items.truncate(most);
                return Ok(items);
            }
        }
    }
}
