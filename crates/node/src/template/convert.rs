//! An image's tars as layers of a disk, each made once for each team.

use std::slice;
use std::sync::Arc;

use aenv_image::{FetchError, FetchedLayer, Image};
use aenv_types::pull::{LayerStage, PullEvent};
use aenv_types::{BlobId, MIB, Team};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::{PullError, Report};
use crate::{Hold, Node, PrepareError};

/// Layers convert one by one, while this many download.
const DOWNLOADS_AHEAD: usize = 3;
pub(super) const MOST_DISK_MIB: u32 = 8 << 20;

/// A manifest can name any layer, also one that only another team may read. So no team reuses
/// another's. A converted layer's key has its parents in it, so only the bottom one needs this.
pub(super) fn own_key(team: &Team, key: &str) -> String {
    format!("{team} {key}")
}

impl Node {
    /// An empty filesystem.
    pub async fn scratch_disk(
        &self,
        team: &Team,
        disk_mib: u32,
        hold: &Hold,
    ) -> Result<Vec<BlobId>, PullError> {
        if disk_mib > MOST_DISK_MIB {
            return Err(PullError::DiskTooLarge);
        }
        let (disks, bytes) = (&self.parts.config.disks, u64::from(disk_mib) * MIB);
        let format = async { Ok(aenv_image::format(disks, bytes).await?) };
        Ok(vec![self.layer(&own_key(team, &aenv_image::base_key(bytes)), hold, format).await?])
    }

    pub(super) async fn convert(
        &self,
        team: &Team,
        image: &Arc<Image>,
        disk_mib: u32,
        hold: &Hold,
        report: &Report,
    ) -> Result<Vec<BlobId>, PullError> {
        let (disks, disk_bytes) = (&self.parts.config.disks, u64::from(disk_mib) * MIB);
        let mut disk = self.scratch_disk(team, disk_mib, hold).await?;
        // Started at the first layer that is missing.
        let mut downloads = None;
        for (index, layer) in image.layers().iter().enumerate() {
            let mut stage = LayerStage::Reused;
            let convert = async {
                stage = LayerStage::Converted;
                let downloads =
                    downloads.get_or_insert_with(|| Downloads::start(image, index, report));
                let fetched = self.unless_stopping(downloads.take(index)).await??;
                let report = Arc::clone(report);
                let progress = move |bytes| {
                    report(PullEvent::Layer { index, stage: LayerStage::Converting, bytes })
                };
                Ok(aenv_image::convert(disks, &disk, disk_bytes, fetched, progress).await?)
            };
            let blob =
                self.layer(&aenv_image::layer_key(&disk, &layer.diff_id), hold, convert).await?;
            report(PullEvent::Layer { index, stage, bytes: layer.size });
            disk.push(blob);
        }
        Ok(disk)
    }

    /// The layer remembered under `key`, or else the one that `make` gives.
    pub(super) async fn layer(
        &self,
        key: &str,
        hold: &Hold,
        make: impl Future<Output = Result<BlobId, PullError>>,
    ) -> Result<BlobId, PullError> {
        let catalog = &self.parts.config.catalog;
        let _only_maker = self.unless_stopping(self.parts.turn(key)).await??;
        if let Some(layer) = catalog.reuse_layer(key, &hold.holder).await?
            && self.parts.obtain_layer(&layer).await.map_err(PrepareError::from)?
        {
            return Ok(layer);
        }
        self.parts.check_room()?;
        let layer = make.await?;
        let remembered = async {
            // Later pulls build on it without looking, so it must be whole after a loss of power.
            self.parts.config.disks.sync(slice::from_ref(&layer)).await.map_err(PullError::Sync)?;
            Ok(catalog.remember_layer(key, &layer, &hold.holder).await?)
        };
        let remembered: Result<(), PullError> = remembered.await;
        remembered.inspect_err(|_| self.parts.keeper.delete_if_unheld(vec![layer.clone()]))?;
        Ok(layer)
    }
}

/// Fetches layers in order, ahead of their conversion.
struct Downloads {
    fetched: mpsc::Receiver<(usize, Result<FetchedLayer, FetchError>)>,
    _task: AbortOnDropHandle<()>,
}

impl Downloads {
    fn start(image: &Arc<Image>, first: usize, report: &Report) -> Self {
        let (sender, fetched) = mpsc::channel(image.layers().len());
        let (image, report) = (Arc::clone(image), Arc::clone(report));
        let task = tokio::spawn(async move {
            let (image, report) = (&image, &report);
            let fetch = |index| async move {
                let progress = |bytes| {
                    report(PullEvent::Layer { index, stage: LayerStage::Downloading, bytes })
                };
                (index, image.fetch(index, progress).await)
            };
            let mut layers =
                stream::iter(first..image.layers().len()).map(fetch).buffered(DOWNLOADS_AHEAD);
            while let Some(layer) = layers.next().await
                && sender.send(layer).await.is_ok()
            {}
        });
        Self { fetched, _task: AbortOnDropHandle::new(task) }
    }

    /// Passes over layers that another pull has converted in the meantime.
    async fn take(&mut self, wanted: usize) -> Result<FetchedLayer, PullError> {
        while let Some((index, layer)) = self.fetched.recv().await {
            if index == wanted {
                return Ok(layer?);
            }
        }
        Err(PrepareError::Stopping.into())
    }
}
