//! The one volume that holds every cache mount, so that what they hold is in no layer.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_types::{VolumeId, causes};
use tokio::sync::OwnedRwLockReadGuard;

use super::StepError;
use crate::Node;

/// Keeps the volume from being deleted.
#[derive(Debug)]
pub(super) struct Caches {
    pub volume: VolumeId,
    _in_use: OwnedRwLockReadGuard<()>,
}

impl Node {
    /// The volume has no name and no record in the catalog, so users cannot see or mount it.
    fn caches_file(&self) -> PathBuf {
        self.parts.config.scratch.join("build-caches")
    }

    fn caches_volume(&self) -> Option<VolumeId> {
        let id = std::fs::read_to_string(self.caches_file()).ok()?.parse().ok()?;
        self.volumes().volume(&id).is_ok().then_some(id)
    }

    pub(super) async fn caches(&self) -> Result<Caches, StepError> {
        let _in_use = Arc::clone(&self.parts.builds.caches).read_owned().await;
        let _only_maker = self.parts.making.lock("build caches").await;
        let node = self.clone();
        let find_or_make = move || {
            if let Some(volume) = node.caches_volume() {
                return Ok(volume);
            }
            let volume = node.volumes().create().map_err(io::Error::other)?;
            std::fs::write(node.caches_file(), volume.as_str()).map(|()| volume)
        };
        let volume = async { tokio::task::spawn_blocking(find_or_make).await? };
        Ok(Caches { volume: volume.await.map_err(StepError::Caches)?, _in_use })
    }

    pub(super) async fn delete_caches(&self) {
        let Ok(_unused) = self.parts.builds.caches.try_write() else { return };
        let node = self.clone();
        let delete = move || node.caches_volume().map_or(Ok(()), |id| node.volumes().delete(&id));
        if let Ok(Err(error)) = tokio::task::spawn_blocking(delete).await {
            tracing::warn!("cannot delete the cache mounts of builds: {}", causes(&error));
        }
    }
}
