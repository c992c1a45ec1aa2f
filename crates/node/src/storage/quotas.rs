//! Measuring the teams that have a quota of stored bytes.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

use aenv_types::{BlobId, MIB, Team, causes, random_hex};

use super::depot::{Depot, Result};
use crate::Node;
use crate::parts::Parts;

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// After a measurement, its node waits for this many times as long as that took.
const REST: u32 = 10;

impl Node {
    pub(super) async fn measure_teams_forever(self) {
        let crate::Config { catalog, volumes, services, .. } = &self.parts.config;
        // Uploads and guests each get the whole allowance, until the next measurement.
        let allow = async |team: &Team, bytes| {
            volumes.allow(team, bytes);
            services.allow(team, bytes).await.is_ok()
        };
        let mut changes = catalog.teams.changes();
        // An earlier server may have left a limit in the daemon for any of them.
        let mut limited = BTreeSet::from_iter(changes.borrow().teams.keys().cloned());
        let token = random_hex::<12>();
        loop {
            let (roster, began) = (changes.borrow_and_update().clone(), Instant::now());
            for team in roster.teams.keys() {
                if let Some(most) = roster.quota(team).stored_mib {
                    limited.insert(team.clone());
                    match self.stored_bytes(team, &token).await {
                        Ok(bytes) => {
                            allow(team, (u64::from(most) * MIB).saturating_sub(bytes)).await;
                        }
                        Err(error) => {
                            tracing::warn!(%team, "cannot measure what it stores: {}", causes(&error))
                        }
                    }
                } else if limited.contains(team) && allow(team, u64::MAX).await {
                    limited.remove(team);
                }
            }
            let _ = tokio::time::timeout(LOOK_EVERY.max(REST * began.elapsed()), changes.changed())
                .await;
        }
    }

    /// In a cluster one node at a time measures a team, and the others read its figure.
    async fn stored_bytes(&self, team: &Team, token: &str) -> Result<u64> {
        let (depot, catalog) = (&self.parts.keeper.depot, &self.parts.config.catalog);
        let recorded = catalog.quotas.stored_bytes(team).await?;
        if depot.is_clustered()
            && !catalog.locks.take(&format!("measure {team}"), token, REST * LOOK_EVERY).await?
        {
            return Ok(recorded);
        }
        let (volumes, owned) = (self.volumes().clone(), catalog.volumes.list(team).await?);
        let in_volumes = tokio::task::spawn_blocking(move || {
            // One that cannot be opened is being deleted.
            let opened = owned.iter().filter_map(|volume| volumes.volume(&volume.id).ok());
            opened.map(|volume| volume.size()).sum::<io::Result<u64>>()
        });
        let bytes = in_volumes.await.map_err(io::Error::from)??
            + depot.size_of(catalog.quotas.blobs_of_team(team).await?).await?;
        if bytes != recorded {
            catalog.quotas.set_stored_bytes(team, bytes).await?;
        }
        Ok(bytes)
    }
}

impl Depot {
    async fn size_of(&self, blobs: Vec<BlobId>) -> Result<u64> {
        let local = self.locally(move |store| {
            Ok(Vec::from_iter(blobs.into_iter().map(|blob| store.size(&blob).map_err(|_| blob))))
        });
        let (mut bytes, mut elsewhere) = (0, Vec::new());
        for size in local.await? {
            size.map_or_else(|blob| elsewhere.push(blob), |size| bytes += size);
        }
        for blobs in elsewhere.chunks(10_000) {
            bytes +=
                self.catalog.uploads.sizes(blobs).await?.iter().map(|(_, size)| size).sum::<u64>();
        }
        Ok(bytes)
    }
}

impl Parts {
    /// The uncompressed size of `blobs`, less those that only another node has.
    pub(crate) async fn size_of(&self, blobs: Vec<BlobId>) -> Result<u64> {
        self.keeper.depot.size_of(blobs).await
    }
}
