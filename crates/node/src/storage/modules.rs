//! The layer of the kernel's modules in a cluster.
//!
//! No two nodes make the same bytes of one kernel's modules, and saved memory fits only the bytes
//! that its guest had. So all nodes of a kernel use the layer of the first to come.

use std::error::Error;
use std::slice;

use aenv_catalog::Holder;
use aenv_types::BlobId;
use sha2::{Digest, Sha256};

use crate::Config;

pub(crate) async fn agree_on_modules(
    config: &mut Config,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    if config.storage.fleet.is_none() {
        return Ok(());
    }
    let kernel = hex::encode(Sha256::digest(tokio::fs::read(&config.boot.kernel).await?));
    let name = format!("modules {kernel} {}", config.system.modules_bytes);
    config.system.modules = match config.catalog.agreements.get(&name).await? {
        Some(layer) => layer.parse()?,
        None => {
            let layer =
                config.catalog.agreements.agree_on_blob(&name, &upload_own(config).await?).await?;
            // Nodes that start a new cluster together may have been given different stores.
            config.disks.stack_size(slice::from_ref(&layer)).await?;
            layer
        }
    };
    Ok(())
}

/// Its hold is released with those of the previous server.
async fn upload_own(config: &Config) -> Result<BlobId, Box<dyn Error + Send + Sync>> {
    let layer = BlobId::random();
    config.catalog.holds.hold_blob(&Holder::work(), &layer).await?;
    let (store, id, image) = (config.store.clone(), layer.clone(), config.modules_image.clone());
    tokio::task::spawn_blocking(move || aenv_disks::import_file(&store, &id, &image)).await??;
    let bytes = config.store.size(&layer)?;
    config.disks.upload(slice::from_ref(&layer)).await?;
    config.catalog.uploads.add(&layer, bytes).await?;
    Ok(layer)
}
