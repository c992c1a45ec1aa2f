//! Measuring the teams that have a quota of stored bytes.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_node::{Config, Host};
use aenv_snapshots::Failure;
use aenv_types::{MIB, Team, causes, random_hex};

const LOOK_EVERY: Duration = Duration::from_secs(2);

/// After a measurement, its node waits for this many times as long as that took.
const REST: u32 = 10;

pub(super) async fn measure_forever(host: Arc<Host>) {
    let Config { catalog, volumes, services, .. } = &host.config;
    // Uploads and guests each get the whole allowance, until the next measurement.
    let allow = async |team: &Team, bytes| {
        volumes.allow(team, bytes);
        services.allow(team, bytes).await.is_ok()
    };
    let mut changes = catalog.teams.changes();
    // An earlier instance may have left a limit in the daemon for any of them.
    let mut limited = BTreeSet::from_iter(changes.borrow().teams.keys().cloned());
    let token = random_hex::<12>();
    loop {
        let (roster, began) = (changes.borrow_and_update().clone(), Instant::now());
        for team in roster.teams.keys() {
            if let Some(most) = roster.quota(team).stored_mib {
                limited.insert(team.clone());
                match stored_bytes(&host, team, &token).await {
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
        let _ =
            tokio::time::timeout(LOOK_EVERY.max(REST * began.elapsed()), changes.changed()).await;
    }
}

/// In a cluster one node at a time measures a team, and the others read its figure.
async fn stored_bytes(host: &Host, team: &Team, token: &str) -> Result<u64, Failure> {
    let (stores, catalog) = (&host.snapshots.stores, &host.config.catalog);
    let recorded = catalog.quotas.stored_bytes(team).await?;
    if stores.is_clustered()
        && !catalog.locks.take(&format!("measure {team}"), token, REST * LOOK_EVERY).await?
    {
        return Ok(recorded);
    }
    let (volumes, owned) = (host.config.volumes.clone(), catalog.volumes.list(team).await?);
    let in_volumes = tokio::task::spawn_blocking(move || {
        // One that cannot be opened is being deleted.
        let opened = owned.iter().filter_map(|volume| volumes.volume(&volume.id).ok());
        opened.map(|volume| volume.size()).sum::<io::Result<u64>>()
    });
    let bytes = in_volumes.await.map_err(io::Error::from)??
        + stores.sizes(catalog.quotas.blobs_of_team(team).await?).await?.values().sum::<u64>();
    if bytes != recorded {
        catalog.quotas.set_stored_bytes(team, bytes).await?;
    }
    Ok(bytes)
}
