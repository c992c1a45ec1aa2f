//! The volume that holds a team's cache mounts, so that what they hold is in no layer.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_node::Host;
use aenv_types::{Team, VolumeId, causes};
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

use super::StepError;

/// A team's cache volume, which cannot be deleted while this value lives.
#[derive(Debug)]
pub(super) struct Caches {
    pub volume: VolumeId,
    _in_use: OwnedRwLockReadGuard<()>,
}

/// The volume of each team that has used cache mounts.
#[derive(Clone, Debug)]
pub(super) struct CacheVolumes {
    pub host: Arc<Host>,
    /// Each build that has a volume holds this for reading.
    pub in_use: Arc<RwLock<()>>,
}

impl CacheVolumes {
    /// The volume has no name and no record in the catalog, so users cannot see or mount it.
    /// Each team has a file here with its volume's id.
    fn dir(&self) -> PathBuf {
        self.host.config.scratch.dir.join("cache-volumes")
    }

    fn volume_in(&self, file: &Path) -> Option<VolumeId> {
        let id = std::fs::read_to_string(file).ok()?.parse().ok()?;
        self.host.config.volumes.volume(&id).is_ok().then_some(id)
    }

    pub(super) async fn of(&self, team: &Team) -> Result<Caches, StepError> {
        let _in_use = Arc::clone(&self.in_use).read_owned().await;
        let _only_maker = self.host.locks.lock_here("build caches").await;
        let (caches, file) = (self.clone(), self.dir().join(team.as_str()));
        let find_or_make = move || {
            if let Some(volume) = caches.volume_in(&file) {
                return Ok(volume);
            }
            std::fs::create_dir_all(caches.dir())?;
            let volume = caches.host.config.volumes.create().map_err(io::Error::other)?;
            std::fs::write(file, volume.as_str()).map(|()| volume)
        };
        let volume = async { tokio::task::spawn_blocking(find_or_make).await? };
        Ok(Caches { volume: volume.await.map_err(StepError::Caches)?, _in_use })
    }

    pub(super) async fn delete_all(&self) {
        let Ok(_unused) = self.in_use.try_write() else { return };
        let caches = self.clone();
        let delete = move || {
            let files = std::fs::read_dir(caches.dir()).into_iter().flatten().flatten();
            let mut volumes = files.filter_map(|file| caches.volume_in(&file.path()));
            volumes.try_for_each(|id| caches.host.config.volumes.delete(&id))
        };
        if let Ok(Err(error)) = tokio::task::spawn_blocking(delete).await {
            tracing::warn!("cannot delete the cache mounts of builds: {}", causes(&error));
        }
    }
}
