//! Secrets, which network rules put into requests after they have left the guest.

use std::collections::BTreeMap;

use aenv_catalog::{Page, PageRequest, Secret};
use aenv_types::{Kind, Refusal};

use crate::names::is_word;
use crate::{Result, limits};

const MOST_VALUE_BYTES: usize = 16 * 1024;

fn check_value(value: &str) -> Result<()> {
    if value.len() > MOST_VALUE_BYTES || http::HeaderValue::try_from(value).is_err() {
        let most = MOST_VALUE_BYTES;
        return Err(Refusal::invalid(format!(
            "a secret goes into a header, so it may have {most} bytes and no control character"
        )));
    }
    Ok(())
}

fn not_found(which: &str) -> Refusal {
    Refusal::new(Kind::NotFound, format!("the secret `{which}` does not exist"))
}

subject! {
    /// The secrets of the caller's team.
    pub struct Secrets { node: aenv_node::Sandboxes }
}

impl Secrets {
    pub async fn add_secret(
        &self,
        name: &str,
        value: &str,
        metadata: &BTreeMap<String, String>,
    ) -> Result<Secret> {
        let name = name.to_lowercase();
        if !is_word(&name) || name.starts_with(Secret::ID_PREFIX) {
            return Err(Refusal::invalid(format!("{name:?} cannot be a secret's name")));
        }
        check_value(value)?;
        limits::metadata(metadata)?;
        let taken = || Refusal::new(Kind::Conflict, format!("the secret `{name}` already exists"));
        let added = self.catalog.secrets.add(self.team(), &name, value, metadata).await?;
        let secret = added.ok_or_else(taken)?;
        self.node.enforce_outbound(self.team()).await.map_err(Refusal::midway)?;
        Ok(secret)
    }

    /// `which` is an id or a name, here and below.
    pub async fn secret(&self, which: &str) -> Result<Secret> {
        let secret = self.catalog.secrets.get(self.team(), &which.to_lowercase()).await?;
        secret.ok_or_else(|| not_found(which))
    }

    /// Running sandboxes use the new value once this has returned.
    pub async fn update_secret(
        &self,
        which: &str,
        value: &str,
        metadata: Option<&BTreeMap<String, String>>,
    ) -> Result<Secret> {
        check_value(value)?;
        metadata.map_or(Ok(()), limits::metadata)?;
        let lower = which.to_lowercase();
        let secret = self.catalog.secrets.update(self.team(), &lower, value, metadata).await?;
        let secret = secret.ok_or_else(|| not_found(which))?;
        self.node.enforce_outbound(self.team()).await?;
        Ok(secret)
    }

    /// Deletes a secret. Headers that named it are no longer injected.
    pub async fn delete_secret(&self, which: &str) -> Result<()> {
        if !self.catalog.secrets.remove(self.team(), &which.to_lowercase()).await? {
            return Err(not_found(which));
        }
        self.node.enforce_outbound(self.team()).await.map_err(Refusal::midway)
    }

    pub async fn secrets(&self, page: &PageRequest) -> Result<Page<Secret>> {
        Ok(self.catalog.secrets.list(self.team(), page).await?)
    }
}
