//! The volume that holds a team's cache mounts, so that what they hold is in no layer.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_types::{Team, VolumeId, causes};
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
    /// Each team has a file here with its volume's id.
    fn caches_dir(&self) -> PathBuf {
        self.parts.config.scratch.dir.join("cache-volumes")
    }

    fn caches_volume(&self, file: &Path) -> Option<VolumeId> {
        let id = std::fs::read_to_string(file).ok()?.parse().ok()?;
        self.volumes().volume(&id).is_ok().then_some(id)
    }

    pub(super) async fn caches(&self, team: &Team) -> Result<Caches, StepError> {
        let _in_use = Arc::clone(&self.parts.builds.caches).read_owned().await;
        let _only_maker = self.parts.making.lock("build caches").await;
        let (node, file) = (self.clone(), self.caches_dir().join(team.as_str()));
        let find_or_make = move || {
            if let Some(volume) = node.caches_volume(&file) {
                return Ok(volume);
            }
            std::fs::create_dir_all(node.caches_dir())?;
            let volume = node.volumes().create().map_err(io::Error::other)?;
            std::fs::write(file, volume.as_str()).map(|()| volume)
        };
        let volume = async { tokio::task::spawn_blocking(find_or_make).await? };
        Ok(Caches { volume: volume.await.map_err(StepError::Caches)?, _in_use })
    }

    pub(super) async fn delete_caches(&self) {
        let Ok(_unused) = self.parts.builds.caches.try_write() else { return };
        let node = self.clone();
        let delete = move || {
            let files = std::fs::read_dir(node.caches_dir()).into_iter().flatten().flatten();
            let mut volumes = files.filter_map(|file| node.caches_volume(&file.path()));
            volumes.try_for_each(|id| node.volumes().delete(&id))
        };
        if let Ok(Err(error)) = tokio::task::spawn_blocking(delete).await {
            tracing::warn!("cannot delete the cache mounts of builds: {}", causes(&error));
        }
    }
}
