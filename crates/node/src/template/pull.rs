//! From an image to a template's snapshot.

use std::sync::Arc;

use aenv_catalog::CatalogError;
use aenv_image::{ConvertError, FetchError, FetchedLayer, Image, OpenError, PullOptions, Source};
use aenv_types::pull::{Credentials, LayerStage, PullEvent, PullLayer};
use aenv_types::{BlobId, Defaults, Machine, Manifest, Startup};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::{CapacityError, Hold, Node, PrepareError};

/// Layers convert one by one, while this many download.
const DOWNLOADS_AHEAD: usize = 3;

pub(crate) type Report = Arc<dyn Fn(PullEvent) + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum PullError {
    #[error(transparent)]
    Capacity(#[from] CapacityError),
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Fetch(#[from] FetchError),
    #[error(transparent)]
    Convert(#[from] ConvertError),
    #[error(transparent)]
    Prepare(#[from] PrepareError),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error("cannot sync a converted layer")]
    Sync(#[source] Box<dyn std::error::Error + Send + Sync>),
}

impl PullError {
    pub fn hint(&self) -> Option<String> {
        match self {
            Self::Open(error) => error.hint(),
            Self::Fetch(error) => error.hint(),
            Self::Convert(error) => error.hint(),
            _ => None,
        }
    }
}

impl Node {
    /// Converts what no earlier pull has, and boots it. The snapshot lasts as long as the hold.
    pub async fn pull(
        &self,
        source: Source,
        credentials: Option<Credentials>,
        machine: Machine,
        startup: Option<Startup>,
        report: Report,
    ) -> Result<(Manifest, Hold), PullError> {
        let config = &self.parts.config;
        config.capacity.check(machine)?;
        let options = PullOptions {
            credentials,
            insecure_registries: config.registries.insecure.clone(),
            scratch: config.scratch.clone(),
        };
        // A task of its own, so that a conversion or a boot is never abandoned halfway.
        let node = self.clone();
        let pulled = self.parts.tasks.spawn(async move {
            let image = Arc::new(node.unless_stopping(Image::open(&source, &options)).await??);
            let layers = image.layers().iter();
            let layers =
                layers.map(|layer| PullLayer { digest: layer.digest.clone(), size: layer.size });
            report(PullEvent::Resolved { layers: layers.collect() });
            let hold = node.parts.keeper.hold();
            let disk = node.convert(&image, machine.disk_bytes(), &hold, &report).await?;
            report(PullEvent::Booting);
            let manifest = node
                .prepare(&disk, machine, Defaults { startup, ..image.defaults() }, &hold)
                .await?;
            Ok((manifest, hold))
        });
        pulled.await.unwrap_or(Err(PrepareError::Stopping.into()))
    }

    async fn unless_stopping<T>(&self, work: impl Future<Output = T>) -> Result<T, PrepareError> {
        self.stopping.run_until_cancelled(work).await.ok_or(PrepareError::Stopping)
    }

    async fn convert(
        &self,
        image: &Arc<Image>,
        disk_bytes: u64,
        hold: &Hold,
        report: &Report,
    ) -> Result<Vec<BlobId>, PullError> {
        let disks = &self.parts.config.disks;
        let format = async { Ok(aenv_image::format(disks, disk_bytes).await?) };
        let mut disk = vec![self.layer(&aenv_image::base_key(disk_bytes), hold, format).await?];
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
    async fn layer(
        &self,
        key: &str,
        hold: &Hold,
        make: impl Future<Output = Result<BlobId, PullError>>,
    ) -> Result<BlobId, PullError> {
        let catalog = &self.parts.config.catalog;
        let _only_maker = self.parts.making.lock(key).await;
        if let Some(layer) = catalog.reuse_layer(key, &hold.holder).await? {
            return Ok(layer);
        }
        let layer = make.await?;
        let remembered = async {
            // Later pulls build on it without looking, so it must be whole after a loss of power.
            let (store, blobs) = (self.parts.config.store.clone(), [layer.clone()]);
            let synced =
                async { Ok(tokio::task::spawn_blocking(move || store.sync(&blobs)).await??) };
            synced.await.map_err(PullError::Sync)?;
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
