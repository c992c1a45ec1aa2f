//! What the store has, and whether it is sound.

use std::collections::HashSet;
use std::time::Duration;

use aenv_disks::Fault;
use aenv_types::peers::PeerCall;
use aenv_types::storage::{BadBlob, CacheUsage, Tally, Usage, Verified};
use aenv_types::{BlobId, causes};
use futures_util::{StreamExt, stream};

use super::depot::{Depot, Failure, Result};
use super::fleet::LONG;
use crate::Node;

const PAGE: u32 = 1000;
const VERIFIED_AT_ONCE: usize = 4;
const USAGE_LIMIT: Duration = Duration::from_secs(5);

impl Node {
    /// It asks nothing of the shared store, so it also answers when that does not.
    pub async fn usage(&self) -> Result<Usage> {
        let depot = &self.parts.keeper.depot;
        let (own, stored) = (depot.own_usage().await?, depot.catalog.uploads.tally().await?);
        let Some(node) = depot.catalog.node() else { return Ok(Usage { stored, ..own }) };
        let mut usage =
            Usage { shared_store: own.shared_store.clone(), stored, ..Usage::default() };
        usage.add_node(node.clone(), Some(own));
        for (node, answer) in depot.ask_all(&PeerCall::Usage, USAGE_LIMIT).await? {
            usage.add_node(node, answer.ok());
        }
        Ok(usage)
    }

    /// Reads these blobs to their ends, or else every blob that anything holds.
    pub async fn verify(&self, only: Option<Vec<BlobId>>) -> Result<Verified> {
        let (depot, mut verified) = (&self.parts.keeper.depot, Verified::default());
        let elsewhere = depot.verify_elsewhere(only.as_deref(), &mut verified).await?;
        let mut after = None;
        loop {
            let mut page = match &only {
                Some(blobs) => blobs.clone(),
                None => depot.catalog.holds.held_blobs(after.as_ref(), PAGE).await?,
            };
            after = page.last().cloned().filter(|_| only.is_none());
            page.retain(|blob| !elsewhere.contains(blob));
            add(&mut verified, depot.verify(depot.readable_here(page).await?).await?);
            if after.is_none() {
                return Ok(verified);
            }
        }
    }
}

fn add(sum: &mut Verified, more: Verified) {
    sum.checked += more.checked;
    sum.bad.extend(more.bad);
}

impl Depot {
    /// All but what is stored.
    pub async fn own_usage(&self) -> Result<Usage> {
        let used = self.disks.usage().await?;
        let pending = match self.config.shared {
            Some(_) => self.catalog.uploads.pending().await?,
            None => Vec::new(),
        };
        let sizes = self.locally(move |store| {
            let bytes = pending.iter().filter_map(|blob| store.size(blob).ok()).sum();
            Ok((store.list()?.len() as u64, Tally { blobs: pending.len() as u64, bytes }))
        });
        let (local_blobs, pending) = sizes.await?;
        Ok(Usage {
            shared_store: self.config.shared.clone(),
            local: Tally { blobs: local_blobs, bytes: used.local_bytes },
            upload_problem: self.uploads.problem().filter(|_| pending.blobs > 0),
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
            reserved_bytes: self.config.reserve.0,
            nodes: Default::default(),
        })
    }

    /// Has other nodes check what only they have, and returns those blobs.
    async fn verify_elsewhere(
        &self,
        only: Option<&[BlobId]>,
        verified: &mut Verified,
    ) -> Result<HashSet<BlobId>> {
        let (Some(own), mut all) = (self.catalog.node(), HashSet::new()) else {
            return Ok(HashSet::new());
        };
        for node in
            self.catalog.snapshots.unstored_nodes().await?.into_iter().filter(|node| node != own)
        {
            let mut blobs = self.catalog.for_node(node.clone()).uploads.pending().await?;
            blobs.retain(|blob| only.is_none_or(|only| only.contains(blob)));
            for blobs in blobs.chunks(PAGE as usize) {
                match self.ask(&node, &PeerCall::Verify(blobs.to_vec()), LONG).await {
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
        if self.is_clustered() {
            let mut readable = HashSet::<BlobId>::from_iter(self.catalog.uploads.pending().await?);
            readable.extend(
                self.catalog.uploads.sizes(&blobs).await?.into_iter().map(|(blob, _)| blob),
            );
            blobs.retain(|blob| readable.contains(blob) || self.store.contains(blob));
        }
        Ok(blobs)
    }

    pub async fn verify(&self, blobs: Vec<BlobId>) -> Result<Verified> {
        // A link that is damaged is reported below.
        let _ = self.learn_logins(&blobs).await;
        let check = |blob| async move { (self.disks.verify(&blob).await, blob) };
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

    /// `None` if it has just been deleted, or is still being made.
    async fn bad(&self, blob: BlobId, problem: String) -> Result<Option<BadBlob>> {
        let mut needed_by = self.catalog.holds.needed_by(&blob).await?;
        needed_by.extend((blob == self.modules).then(|| "this server's kernel".to_owned()));
        Ok((!needed_by.is_empty()).then_some(BadBlob { blob, problem, needed_by }))
    }
}
