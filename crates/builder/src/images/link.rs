//! An overlaybd image's layers as a disk: linked where they are in a registry, or else copied.

use aenv_image::{Image, RemoteBlob};
use aenv_node::PrepareError;
use aenv_snapshots::{Failure, Hold};
use aenv_types::pull::{Credentials, LayerStage, PullEvent};
use aenv_types::{BlobId, MIB, Team};

use super::convert::{MOST_DISK_MIB, own_key};
use super::{PullError, Puller, Report};

impl Puller {
    /// Links or copies the layers. Gives them with the disk's size, which must match `asked`.
    pub(super) async fn adopt(
        &self,
        team: &Team,
        image: &Image,
        asked: Option<u32>,
        hold: &Hold,
        report: &Report,
    ) -> Result<(Vec<BlobId>, u32), PullError> {
        let mut layers = Vec::new();
        for (index, layer) in image.layers().iter().enumerate() {
            let (blob, stage) = match image.remote(layer) {
                Some(remote) => (self.link(team, remote, hold).await?, LayerStage::Linked),
                None => self.copy(team, image, index, hold).await?,
            };
            report(PullEvent::Layer { index, stage, bytes: layer.size });
            layers.push(blob);
        }
        let disks = &self.host.config.disks;
        let bytes = disks.stack_size(&layers).await.map_err(PullError::Layers)?;
        let disk_mib = u32::try_from(bytes.div_ceil(MIB)).ok().filter(|&mib| mib <= MOST_DISK_MIB);
        let disk_mib = disk_mib.ok_or(PullError::DiskTooLarge)?;
        if asked.is_some_and(|asked| asked != disk_mib) {
            return Err(PullError::OwnSize(disk_mib));
        }
        aenv_image::check_ext4(disks, &layers, u64::from(disk_mib.max(1)) * MIB).await?;
        Ok((layers, disk_mib))
    }

    /// Whether a layer of this disk is read from its registry with another login than `login`.
    pub async fn links_with_other_login(
        &self,
        disk: &[BlobId],
        login: Option<&Credentials>,
    ) -> Result<bool, Failure> {
        for layer in disk {
            // Links are always at the bottom of a disk.
            let Some(target) = self.host.config.disks.linked(layer).await? else { break };
            if target.repositories.first().is_some_and(|first| first.login.as_ref() != login) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A range cannot be checked against a digest, so only within one registry does a digest
    /// stand for the same bytes.
    async fn link(
        &self,
        team: &Team,
        remote: RemoteBlob,
        hold: &Hold,
    ) -> Result<BlobId, PullError> {
        let registry = remote.repositories.first().map_or("", |repository| &repository.registry);
        let key = format!("link/{registry}/{}/{}", remote.digest, remote.size);
        let (disks, new) = (&self.host.config.disks, BlobId::random());
        let make = async {
            disks.link(&new, remote.clone()).await.map_err(PullError::Layers)?;
            Ok(new.clone())
        };
        let blob = self.layer(&own_key(team, &key), hold, make).await?;
        // This login has just proved itself, and the earlier one may have lapsed.
        if blob != new {
            disks.link(&blob, remote).await.map_err(PullError::Layers)?;
        }
        self.host.snapshots.stores.share_login(&blob).await.map_err(PrepareError::from)?;
        Ok(blob)
    }

    async fn copy(
        &self,
        team: &Team,
        image: &Image,
        index: usize,
        hold: &Hold,
    ) -> Result<(BlobId, LayerStage), PullError> {
        let new = BlobId::random();
        let make = async {
            let fetched = self.host.unless_stopping(image.fetch(index, |_| {})).await??;
            let (store, id) = (self.host.config.store.clone(), new.clone());
            let reserve = self.host.config.storage.reserve;
            let copied = tokio::task::spawn_blocking(move || {
                let staged = store.stage()?;
                fetched.copy_to(reserve.guard(staged.file()))?;
                store.commit(&staged, &id)?;
                Ok(id)
            });
            copied.await.map_err(Into::into).flatten().map_err(PullError::Copy)
        };
        let key = format!("blocks/{}", image.layers()[index].digest);
        let blob = self.layer(&own_key(team, &key), hold, make).await?;
        let stage = if blob == new { LayerStage::Copied } else { LayerStage::Reused };
        Ok((blob, stage))
    }
}
