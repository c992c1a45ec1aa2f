//! Finishing the storage work that the previous server left.

use aenv_catalog::Holder;

use crate::OpenError;
use crate::parts::{Config, Parts};

pub(crate) async fn recover(parts: &Parts) -> Result<(), OpenError> {
    let Config { catalog, store, system, modules_image, .. } = &parts.config;
    keep_what_a_newer_catalog_may_need(parts).await?;
    // What these leave behind is found below, with every other blob that nothing holds.
    let _ = catalog.holds.release_all_work().await?;
    // This server's own hold, which the next one releases above.
    catalog.holds.hold_blob(&Holder::work(), &system.modules).await?;

    let keeps_modules = !parts.keeper.depot.is_clustered();
    let (store, modules, image) = (store.clone(), system.modules.clone(), modules_image.clone());
    let blobs = tokio::task::spawn_blocking(move || {
        let blobs = store.list()?;
        // The same file always gives the same layer, so a copy in the shared store stays true.
        if keeps_modules && !blobs.contains(&modules) {
            aenv_disks::import_file(&store, &modules, &image)?;
            store.sync(&[modules])?;
        }
        Ok(blobs)
    });
    let blobs = blobs.await.map_err(Into::into).flatten().map_err(OpenError::Store)?;
    parts.keeper.delete(catalog.holds.unheld(blobs).await?);
    // A cluster looks for these each minute, and must not once more for each node that starts.
    if !parts.keeper.depot.is_clustered() {
        parts.keeper.depot.removals.add(catalog.uploads.abandoned().await?);
    }
    for snapshot in catalog.snapshots.unsynced(&parts.boot_id).await? {
        parts.keeper.sync(snapshot);
    }
    Ok(())
}

/// Comes before anything is deleted, so that a restore of the catalog can be undone.
async fn keep_what_a_newer_catalog_may_need(parts: &Parts) -> Result<(), OpenError> {
    let (depot, catalog) = (&parts.keeper.depot, &parts.config.catalog);
    let failed = |error: super::Failure| OpenError::Store(error.into());
    let local = async || depot.locally(|store| store.list()).await.map_err(failed);
    let generation = depot.locally(|store| store.generation()).await.map_err(failed)?;
    match generation {
        Some(number) if number <= catalog.backups.generation().await? => return Ok(()),
        Some(_) => {
            tracing::warn!(
                "the catalog is older than the store, so every blob is kept until `aenv gc --unknown`"
            );
            catalog.backups.keep_all_known().await?;
            catalog.backups.keep(&local().await?).await?;
        }
        // A store without a generation cannot say whether this is the catalog that it last had.
        None => catalog.backups.keep(&catalog.holds.unheld(local().await?).await?.0).await?,
    }
    Ok(depot.sync_catalog(catalog.backups.next_generation(generation.unwrap_or(0)).await?).await?)
}
