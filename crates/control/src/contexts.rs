//! The files that callers upload for their builds.

use std::io::Read;
use std::sync::Arc;

use aenv_builder::Builder;
use aenv_builder::build::Archive;
use aenv_types::Refusal;
use sha2::{Digest, Sha256};

use crate::Result;
use crate::jobs::{Job, Jobs};

subject! {
    /// The build contexts of the caller's team.
    pub struct Contexts { jobs: Jobs, builder: Arc<Builder> }
}

impl Contexts {
    pub async fn has_upload(&self, digest: &str) -> Result<bool> {
        Ok(self.builder.contexts.has(&self.upload_name(checked_digest(digest)?)).await?)
    }

    pub(crate) async fn uploaded(&self, digest: &str) -> Result<Option<Arc<Archive>>> {
        Ok(self.builder.contexts.get(&self.upload_name(digest)).await?)
    }

    /// Nothing proves that an upload has its digest, so no team may use another's.
    fn upload_name(&self, digest: &str) -> String {
        hex::encode(Sha256::digest(format!("{} {digest}", self.team())))
    }

    /// The digest is only a name: E2B's is not that of the tar.
    pub async fn upload(&self, digest: &str, tar: impl Read + Send + 'static) -> Result<()> {
        let (name, _slot) =
            (self.upload_name(checked_digest(digest)?), self.jobs.begin(Job::Transfer)?);
        let added = self.builder.contexts.add(&name, tar).await;
        added.map_err(|error| Refusal::from(error).cannot("take the context"))
    }
}

fn checked_digest(digest: &str) -> Result<&str> {
    let fits =
        (1..=128).contains(&digest.len()) && digest.bytes().all(|c| c.is_ascii_alphanumeric());
    let wrong = || Refusal::invalid(format!("{digest:.130?} is not the hash of any files"));
    fits.then_some(digest).ok_or_else(wrong)
}
