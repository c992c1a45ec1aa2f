//! Finishing the storage work that the previous server left.

use std::error::Error;
use std::path::Path;

use aenv_catalog::Holder;

use crate::error::Failure;
use crate::queue::SyncQueue;
use crate::stores::Stores;

impl SyncQueue {
    /// Runs once, before the server serves. `modules_image` is the file from which the layer of the
    /// kernel's modules is made if the store lacks it.
    pub async fn recover(&self, modules_image: &Path) -> Result<(), Box<dyn Error + Send + Sync>> {
        let (stores, deleter) = (&*self.loader.stores, &self.loader.levels.deleter);
        let Stores { catalog, store, modules, boot_id, .. } = stores;
        keep_what_a_newer_catalog_may_need(stores).await?;
        // What these leave behind is found below, with every other blob that nothing holds.
        let _ = catalog.holds.release_all_work().await?;
        // This server's own hold, which the next one releases above.
        catalog.holds.hold_blob(&Holder::work(), modules).await?;

        let keeps_modules = !stores.is_clustered();
        let (store, modules, image) = (store.clone(), modules.clone(), modules_image.to_owned());
        let blobs = tokio::task::spawn_blocking(move || {
            let blobs = store.list()?;
            // The same file always gives the same layer, so a copy in the shared store stays true.
            if keeps_modules && !blobs.contains(&modules) {
                aenv_disks::import_file(&store, &modules, &image)?;
                store.sync(&[modules])?;
            }
            Ok::<_, Box<dyn Error + Send + Sync>>(blobs)
        });
        let blobs = blobs.await??;
        self.delete(catalog.holds.unheld(blobs).await?);
        // A cluster looks for these each minute, and must not once more for each node that starts.
        if !stores.is_clustered() {
            deleter.remove_later(catalog.uploads.abandoned().await?);
        }
        for snapshot in catalog.snapshots.unsynced(boot_id).await? {
            self.sync(snapshot);
        }
        Ok(())
    }
}

/// Comes before anything is deleted, so that a restore of the catalog can be undone.
async fn keep_what_a_newer_catalog_may_need(stores: &Stores) -> Result<(), Failure> {
    let catalog = &stores.catalog;
    let local = async || stores.locally(|store| store.list()).await;
    let generation = stores.locally(|store| store.generation()).await?;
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
    Ok(stores.sync_catalog(catalog.backups.next_generation(generation.unwrap_or(0)).await?).await?)
}
