//! The layer of the kernel's modules in a cluster.
//!
//! No two nodes make the same bytes of one kernel's modules, and saved memory fits only the bytes
//! that its guest had. So all nodes of a kernel use the layer of the first to come.

use std::error::Error;
use std::path::Path;
use std::slice;

use aenv_catalog::Holder;
use aenv_types::BlobId;
use sha2::{Digest, Sha256};

use crate::stores::Stores;

impl Stores {
    /// Sets [`Self::modules`] to the cluster's layer for the kernel in the file `kernel`. If there
    /// is none yet, it proposes a layer of the file `image`.
    pub async fn agree_on_modules(
        &mut self,
        kernel: &Path,
        image: &Path,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        if !self.is_clustered() {
            return Ok(());
        }
        let kernel = hex::encode(Sha256::digest(tokio::fs::read(kernel).await?));
        let name = format!("modules {kernel} {}", image.metadata()?.len());
        self.modules = match self.catalog.agreements.get(&name).await? {
            Some(layer) => layer.parse()?,
            None => {
                let own = self.upload_own(image).await?;
                let layer = self.catalog.agreements.agree_on_blob(&name, &own).await?;
                // Nodes that start a new cluster together may have been given different stores.
                self.disks.stack_size(slice::from_ref(&layer)).await?;
                layer
            }
        };
        Ok(())
    }

    /// Uploads a layer of `image`. Its hold is released with those of the previous server.
    async fn upload_own(&self, image: &Path) -> Result<BlobId, Box<dyn Error + Send + Sync>> {
        let layer = BlobId::random();
        self.catalog.holds.hold_blob(&Holder::work(), &layer).await?;
        let (store, id, image) = (self.store.clone(), layer.clone(), image.to_owned());
        tokio::task::spawn_blocking(move || aenv_disks::import_file(&store, &id, &image)).await??;
        let bytes = self.store.size(&layer)?;
        self.disks.upload(slice::from_ref(&layer)).await?;
        self.catalog.uploads.add(&layer, bytes).await?;
        Ok(layer)
    }
}
