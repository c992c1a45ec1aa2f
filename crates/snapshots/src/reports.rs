//! What the store has, and whether it is sound.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_disks::Fault;
use aenv_types::peers::Call;
use aenv_types::storage::{BadBlob, CacheUsage, Tally, Usage, Verified};
use aenv_types::{BlobId, causes};
use futures_util::{StreamExt, stream};

use crate::error::{Failure, Result};
use crate::peers::{LONG, Peers};
use crate::stores::Stores;
use crate::uploads::Uploader;

const PAGE: u32 = 1000;
const VERIFIED_AT_ONCE: usize = 4;
const USAGE_LIMIT: Duration = Duration::from_secs(5);

fn add(sum: &mut Verified, more: Verified) {
    sum.checked += more.checked;
    sum.bad.extend(more.bad);
}

/// Measures and verifies the store, on this node and on the others.
#[derive(Debug)]
pub struct Reports {
    pub(crate) stores: Arc<Stores>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) uploader: Arc<Uploader>,
}

impl Reports {
    /// Sums up every node's storage. It also answers when the shared store does not.
    pub async fn usage(&self) -> Result<Usage> {
        let (own, stored) = (self.own_usage().await?, self.stores.catalog.uploads.tally().await?);
        let Some(node) = self.stores.catalog.node() else { return Ok(Usage { stored, ..own }) };
        let mut usage =
            Usage { shared_store: own.shared_store.clone(), stored, ..Usage::default() };
        usage.add_node(node.clone(), Some(own));
        for (node, answer) in self.peers.ask_all(&Call::Usage, USAGE_LIMIT).await? {
            usage.add_node(node, answer.ok());
        }
        Ok(usage)
    }

    /// Reads these blobs to their ends, or else every blob that anything holds.
    pub async fn verify(&self, only: Option<Vec<BlobId>>) -> Result<Verified> {
        let mut verified = Verified::default();
        let elsewhere = self.verify_elsewhere(only.as_deref(), &mut verified).await?;
        let mut after = None;
        loop {
            let mut page = match &only {
                Some(blobs) => blobs.clone(),
                None => self.stores.catalog.holds.held_blobs(after.as_ref(), PAGE).await?,
            };
            after = page.last().cloned().filter(|_| only.is_none());
            page.retain(|blob| !elsewhere.contains(blob));
            add(&mut verified, self.verify_here(self.readable_here(page).await?).await?);
            if after.is_none() {
                return Ok(verified);
            }
        }
    }

    /// This node's own figures, which leave out what is in the shared store.
    pub async fn own_usage(&self) -> Result<Usage> {
        let used = self.stores.disks.usage().await?;
        let pending = match self.stores.config.shared {
            Some(_) => self.stores.catalog.uploads.pending().await?,
            None => Vec::new(),
        };
        let sizes = self.stores.locally(move |store| {
            let bytes = pending.iter().filter_map(|blob| store.size(blob).ok()).sum();
            Ok((store.list()?.len() as u64, Tally { blobs: pending.len() as u64, bytes }))
        });
        let (local_blobs, pending) = sizes.await?;
        Ok(Usage {
            shared_store: self.stores.config.shared.clone(),
            local: Tally { blobs: local_blobs, bytes: used.local_bytes },
            upload_problem: self.uploader.problem().filter(|_| pending.blobs > 0),
            pending,
            stored: Tally::default(),
            uploaded_bytes: used.uploaded_bytes,
            cache: CacheUsage {
                bytes: used.cache_bytes,
                limit_bytes: used.cache_limit,
                hits: used.hits,
                misses: used.misses,
                requests: used.requests,
                fetched_bytes: used.fetched_bytes,
                peer_bytes: used.peer_bytes,
            },
            free_bytes: used.free_bytes,
            reserved_bytes: self.stores.config.reserve.0,
            nodes: Default::default(),
        })
    }

    /// Has other nodes check what only they have, and returns those blobs.
    async fn verify_elsewhere(
        &self,
        only: Option<&[BlobId]>,
        verified: &mut Verified,
    ) -> Result<HashSet<BlobId>> {
        let (catalog, mut all) = (&self.stores.catalog, HashSet::new());
        let Some(own) = catalog.node() else { return Ok(all) };
        for node in catalog.snapshots.unstored_nodes().await?.into_iter().filter(|node| node != own)
        {
            let mut blobs = catalog.for_node(node.clone()).uploads.pending().await?;
            blobs.retain(|blob| only.is_none_or(|only| only.contains(blob)));
            for blobs in blobs.chunks(PAGE as usize) {
                match self.peers.ask(&node, &Call::Verify(blobs.to_vec()), LONG).await {
                    Err(away @ Failure::Away(_)) => {
                        for blob in blobs {
                            verified.checked += 1;
                            verified.bad.extend(self.bad(blob.clone(), away.to_string()).await?);
                        }
                    }
                    answer => add(verified, answer?),
                }
            }
            all.extend(blobs);
        }
        Ok(all)
    }

    /// Leaves out what other nodes have made since they were asked, or have put in no snapshot.
    async fn readable_here(&self, mut blobs: Vec<BlobId>) -> Result<Vec<BlobId>> {
        if self.stores.is_clustered() {
            let uploads = &self.stores.catalog.uploads;
            let mut readable = HashSet::<BlobId>::from_iter(uploads.pending().await?);
            readable.extend(uploads.sizes(&blobs).await?.into_iter().map(|(blob, _)| blob));
            blobs.retain(|blob| readable.contains(blob) || self.stores.store.contains(blob));
        }
        Ok(blobs)
    }

    /// Checks the copies of `blobs` that this node can read.
    pub async fn verify_here(&self, blobs: Vec<BlobId>) -> Result<Verified> {
        // A link that is damaged is reported below.
        let _ = self.stores.learn_logins(&blobs).await;
        let check = |blob| async move { (self.stores.disks.verify(&blob).await, blob) };
        let mut checks = stream::iter(blobs).map(check).buffered(VERIFIED_AT_ONCE);
        let mut verified = Verified::default();
        while let Some((outcome, blob)) = checks.next().await {
            verified.checked += 1;
            let Err(error) = outcome else { continue };
            // A store that does not answer says nothing about its blobs.
            if !matches!(error.fault(), Some(Fault::Missing | Fault::Corrupt)) {
                return Err(error.into());
            }
            verified.bad.extend(self.bad(blob, causes(&error)).await?);
        }
        Ok(verified)
    }

    /// Describes a bad blob. Returns `None` if it has just been deleted, or is still being made.
    async fn bad(&self, blob: BlobId, problem: String) -> Result<Option<BadBlob>> {
        let mut needed_by = self.stores.catalog.holds.needed_by(&blob).await?;
        needed_by.extend((blob == self.stores.modules).then(|| "this server's kernel".to_owned()));
        Ok((!needed_by.is_empty()).then_some(BadBlob { blob, problem, needed_by }))
    }
}
