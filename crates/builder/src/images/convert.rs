//! Converts an image's tars to the layers of a disk, and reuses the layers that exist.
//!
//! A manifest can name any layer, also one that only another team may read. So a converted layer is
//! remembered under two kinds of key. A team's own key says that the team has had the layer, and
//! needs no further proof. The shared key names the registry that the layer came from, and a team
//! may follow it only after that registry has let the team's own login read the layer.

use std::slice;
use std::sync::Arc;

use aenv_image::{FetchError, FetchedLayer, Image, LayerInfo};
use aenv_node::PrepareError;
use aenv_snapshots::Hold;
use aenv_types::pull::{LayerStage, PullEvent};
use aenv_types::{BlobId, MIB, Team};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::{PullError, Puller, Report};

/// Layers convert one by one, while this many download.
const DOWNLOADS_AHEAD: usize = 3;
pub(super) const MOST_DISK_MIB: u32 = 8 << 20;

pub(super) fn own_key(team: &Team, key: &str) -> String {
    format!("{team} {key}")
}

/// No team is named `*`, so this never equals a team's own key.
pub(super) fn shared_key(key: &str) -> String {
    format!("* {key}")
}

impl Puller {
    /// An empty filesystem. All teams use the same one, as a layer fits only its exact parents.
    pub async fn scratch_disk(&self, disk_mib: u32, hold: &Hold) -> Result<Vec<BlobId>, PullError> {
        if disk_mib > MOST_DISK_MIB {
            return Err(PullError::DiskTooLarge);
        }
        let (disks, bytes) = (&self.host.config.disks, u64::from(disk_mib) * MIB);
        let format = async { Ok(aenv_image::format(disks, bytes).await?) };
        Ok(vec![self.layer(&shared_key(&aenv_image::base_key(bytes)), hold, format).await?])
    }

    pub(super) async fn convert(
        &self,
        team: &Team,
        image: &Arc<Image>,
        disk_mib: u32,
        hold: &Hold,
        report: &Report,
    ) -> Result<Vec<BlobId>, PullError> {
        let (disks, disk_bytes) = (&self.host.config.disks, u64::from(disk_mib) * MIB);
        let mut disk = self.scratch_disk(disk_mib, hold).await?;
        // Started at the first layer that is missing.
        let mut downloads = None;
        for (index, layer) in image.layers().iter().enumerate() {
            let mut stage = LayerStage::Reused;
            let convert = async {
                stage = LayerStage::Converted;
                let downloads =
                    downloads.get_or_insert_with(|| Downloads::start(image, index, report));
                let fetched = self.host.unless_stopping(downloads.take(index)).await??;
                let report = Arc::clone(report);
                let progress = move |bytes| {
                    report(PullEvent::Layer { index, stage: LayerStage::Converting, bytes })
                };
                Ok(aenv_image::convert(disks, &disk, disk_bytes, fetched, progress).await?)
            };
            let blob = self.converted_layer(team, image, layer, &disk, hold, convert).await?;
            report(PullEvent::Layer { index, stage, bytes: layer.size });
            disk.push(blob);
        }
        Ok(disk)
    }

    /// The conversion of `layer` on `parents` that the team may use, or else what `convert` gives.
    async fn converted_layer(
        &self,
        team: &Team,
        image: &Image,
        layer: &LayerInfo,
        parents: &[BlobId],
        hold: &Hold,
        convert: impl Future<Output = Result<BlobId, PullError>>,
    ) -> Result<BlobId, PullError> {
        let (key, convert) = (aenv_image::layer_key(parents, &layer.diff_id), Box::pin(convert));
        let own = own_key(team, &key);
        let Some(origin) = image.layer_origin(layer) else {
            return self.layer(&own, hold, convert).await;
        };
        let _only_maker_in_team = self.host.lock(&own).await?;
        if let Some(blob) = self.find_layer(&own, hold).await? {
            return Ok(blob);
        }
        let shared = shared_key(&format!("{origin} {key}"));
        let _only_maker = self.host.lock(&shared).await?;
        let blob = match self.find_layer(&shared, hold).await? {
            Some(blob) if self.host.unless_stopping(image.can_download(layer)).await? => blob,
            // Without the proof, the download either succeeds or tells the caller why it cannot.
            _ => self.make_layer(&shared, hold, convert).await?,
        };
        self.host.config.catalog.results.alias_layer(&own, &blob, &hold.holder).await?;
        Ok(blob)
    }

    /// The layer remembered under `key`, or else the one that `make` gives.
    pub(super) async fn layer(
        &self,
        key: &str,
        hold: &Hold,
        make: impl Future<Output = Result<BlobId, PullError>>,
    ) -> Result<BlobId, PullError> {
        let _only_maker = self.host.lock(key).await?;
        match self.find_layer(key, hold).await? {
            Some(layer) => Ok(layer),
            None => self.make_layer(key, hold, make).await,
        }
    }

    async fn find_layer(&self, key: &str, hold: &Hold) -> Result<Option<BlobId>, PrepareError> {
        match self.host.config.catalog.results.reuse_layer(key, &hold.holder).await? {
            Some(layer) if self.host.snapshots.loader.obtain_layer(&layer).await? => {
                Ok(Some(layer))
            }
            _ => Ok(None),
        }
    }

    /// Runs `make` and remembers its layer. The caller must hold the lock for `key`.
    async fn make_layer(
        &self,
        key: &str,
        hold: &Hold,
        make: impl Future<Output = Result<BlobId, PullError>>,
    ) -> Result<BlobId, PullError> {
        let catalog = &self.host.config.catalog;
        self.host.snapshots.stores.check_room()?;
        let layer = make.await?;
        let remembered = async {
            // Later pulls build on it without looking, so it must be whole after a loss of power.
            self.host.config.disks.sync(slice::from_ref(&layer)).await.map_err(PullError::Sync)?;
            Ok(catalog.results.remember_layer(key, &layer, &hold.holder).await?)
        };
        let undo = |_: &PullError| self.host.snapshots.queue.delete_if_unheld(vec![layer.clone()]);
        remembered.await.inspect_err(undo)?;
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
