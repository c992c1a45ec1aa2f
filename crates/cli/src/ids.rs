//! Sandboxes as users name them: by id, or by a start of it that no other has.

use aenv_client::{Client, Sandbox, SandboxFilter, StatusCode};
use aenv_types::SandboxId;
use anyhow::Result;

use crate::failure::hinted;

const MOST_SHOWN: usize = 5;

#[derive(Debug, clap::Args)]
pub struct One {
    /// The sandbox's id, or the start of it
    pub id: String,
}

#[derive(Debug, clap::Args)]
pub struct Many {
    /// The sandboxes' ids, or the starts of them
    #[arg(required = true, value_name = "ID")]
    pub ids: Vec<String>,
}

impl One {
    pub async fn find(&self, client: &Client) -> Result<Sandbox> {
        find(client, &self.id).await
    }
}

pub async fn find(client: &Client, text: &str) -> Result<Sandbox> {
    match client.sandbox(&complete(client, text).await?).await {
        // One that has ended has its cause as the code.
        Err(error)
            if error.status() == Some(StatusCode::NOT_FOUND) && error.error_code().is_none() =>
        {
            Err(unknown(text))
        }
        found => Ok(found?),
    }
}

/// Expands the start of a sandbox's id to the whole id. A whole id is not looked up.
pub async fn complete(client: &Client, text: &str) -> Result<String> {
    if text.parse::<SandboxId>().is_ok() {
        return Ok(text.to_owned());
    }
    let all = client.sandboxes(&SandboxFilter::default()).await?;
    choose(text, all.into_iter().map(|sandbox| sandbox.identity.sandbox_id))
}

fn choose(prefix: &str, ids: impl Iterator<Item = String>) -> Result<String> {
    // An empty one is more likely an unset variable than a wish for the only sandbox.
    let matches: Vec<_> = ids.filter(|id| !prefix.is_empty() && id.starts_with(prefix)).collect();
    match &matches[..] {
        [] => Err(unknown(prefix)),
        [id] => Ok(id.clone()),
        _ => Err(hinted(
            format!("the ids of {} sandboxes start with `{prefix}`", matches.len()),
            format!("give more of one: {}", matches[..matches.len().min(MOST_SHOWN)].join(", ")),
        )),
    }
}

fn unknown(text: &str) -> anyhow::Error {
    let hint = "`aenv list` shows them all, and `aenv ends` those that are gone";
    hinted(format!("there is no sandbox `{text}`"), hint)
}
