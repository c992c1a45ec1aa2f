//! Lists, with all their pages. Their items are in E2B's shapes.

use reqwest::Method;
use serde_json::Value;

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

impl Client {
    /// Newest first.
    pub async fn sandboxes(&self, filter: &SandboxFilter) -> Result<Vec<Value>> {
        let twice = |text| encode(&encode(text));
        let pairs = filter.metadata.iter().map(|(k, v)| format!("{}={}", twice(k), twice(v)));
        let metadata = pairs.reduce(|all, pair| format!("{all}&{pair}"));
        let query = [
            ("state", filter.state.as_deref()),
            ("template", filter.template.as_deref()),
            ("metadata", metadata.as_deref()),
        ];
        self.pages("/v2/sandboxes", &query).await
    }

    pub async fn templates(&self) -> Result<Vec<Value>> {
        self.pages("/templates", &[]).await
    }

    /// All of them, or those taken of one sandbox.
    pub async fn snapshots(&self, sandbox: Option<&str>) -> Result<Vec<Value>> {
        self.pages("/snapshots", &[("sandboxID", sandbox)]).await
    }

    /// The tags of the snapshot that has this name or id, or the one tag that it names.
    pub async fn snapshots_named(&self, name: &str) -> Result<Vec<Value>> {
        self.pages("/snapshots", &[("name", Some(name))]).await
    }

    async fn pages(&self, path: &str, query: &[(&str, Option<&str>)]) -> Result<Vec<Value>> {
        let (mut items, mut token) = (Vec::new(), None::<String>);
        loop {
            let request = self.keyed(Method::GET, path).query(query);
            let response = self.send(request.query(&[("nextToken", &token)])).await?;
            let next = response.headers().get("x-next-token");
            token = next.and_then(|next| next.to_str().ok()).map(str::to_owned);
            items.extend(reply::json::<Vec<Value>>(response).await?);
            if token.is_none() {
                return Ok(items);
            }
        }
    }
}
