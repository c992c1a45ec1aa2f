//! What the store has, and whether it is sound.

use aenv_disks::Fault;
use aenv_types::storage::{BadBlob, CacheUsage, Tally, Usage, Verified};
use aenv_types::{BlobId, causes};
use futures_util::{StreamExt, stream};

use super::depot::{Depot, Result};
use crate::Node;

const PAGE: u32 = 1000;
const VERIFIED_AT_ONCE: usize = 4;

impl Node {
    /// It asks nothing of the shared store, so it also answers when that does not.
    pub async fn usage(&self) -> Result<Usage> {
        let depot = &self.parts.keeper.depot;
        let used = depot.disks.usage().await?;
        let pending = match depot.config.shared {
            Some(_) => depot.catalog.pending_uploads().await?,
            None => Vec::new(),
        };
        let sizes = depot.locally(move |store| {
            let bytes = pending.iter().filter_map(|blob| store.size(blob).ok()).sum();
            Ok((store.list()?.len() as u64, Tally { blobs: pending.len() as u64, bytes }))
        });
        let (local_blobs, pending) = sizes.await?;
        Ok(Usage {
            shared_store: depot.config.shared.clone(),
            local: Tally { blobs: local_blobs, bytes: used.local_bytes },
            upload_problem: depot.uploads.problem().filter(|_| pending.blobs > 0),
            pending,
            stored: depot.catalog.upload_tally().await?,
            uploaded_bytes: used.uploaded_bytes,
            cache: CacheUsage {
                bytes: used.cache_bytes,
                limit_bytes: used.cache_limit,
                hits: used.hits,
                misses: used.misses,
                requests: used.requests,
                fetched_bytes: used.fetched_bytes,
            },
            free_bytes: used.free_bytes,
            reserved_bytes: depot.config.reserved_bytes,
        })
    }

    /// Reads these blobs to their ends, or else every blob that anything holds.
    pub async fn verify(&self, only: Option<Vec<BlobId>>) -> Result<Verified> {
        let (depot, mut verified) = (&self.parts.keeper.depot, Verified::default());
        if let Some(blobs) = only {
            return depot.verify(blobs, &mut verified).await.map(|()| verified);
        }
        let mut after = None;
        loop {
            let page = depot.catalog.held_blobs(after.as_ref(), PAGE).await?;
            let Some(last) = page.last() else { return Ok(verified) };
            after = Some(last.clone());
            depot.verify(page, &mut verified).await?;
        }
    }
}

impl Depot {
    async fn verify(&self, blobs: Vec<BlobId>, verified: &mut Verified) -> Result<()> {
        let check = |blob| async move { (self.disks.verify(&blob).await, blob) };
        let mut checks = stream::iter(blobs).map(check).buffered(VERIFIED_AT_ONCE);
        while let Some((outcome, blob)) = checks.next().await {
            verified.checked += 1;
            let Err(error) = outcome else { continue };
            // A store that does not answer says nothing about its blobs.
            if !matches!(error.fault(), Some(Fault::Missing | Fault::Corrupt)) {
                return Err(error.into());
            }
            let mut needed_by = self.catalog.needed_by(&blob).await?;
            needed_by.extend((blob == self.modules).then(|| "this server's kernel".to_owned()));
            // Otherwise it has just been deleted, or is still being made.
            if !needed_by.is_empty() {
                verified.bad.push(BadBlob { blob, problem: causes(&error), needed_by });
            }
        }
        Ok(())
    }
}
