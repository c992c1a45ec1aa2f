//! Finishing the storage work that the previous server left.

use aenv_catalog::Holder;

use crate::OpenError;
use crate::parts::{Config, Parts};

pub(crate) async fn recover(parts: &Parts) -> Result<(), OpenError> {
    let Config { catalog, store, system, modules_image, .. } = &parts.config;
    // What these leave behind is found below, with every other blob that nothing holds.
    let _ = catalog.release_all_work().await?;
    // This server's own hold, which the next one releases above.
    catalog.hold_blob(&Holder::work(), &system.modules).await?;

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
    parts.keeper.delete(catalog.unheld(blobs).await?);
    // A cluster looks for these each minute, and must not once more for each node that starts.
    if !parts.keeper.depot.is_clustered() {
        parts.keeper.depot.removals.add(catalog.abandoned_uploads().await?);
    }
    for snapshot in catalog.unsynced_snapshots(&parts.boot_id).await? {
        parts.keeper.sync(snapshot);
    }
    Ok(())
}
