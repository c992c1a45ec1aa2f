//! Writing a disk to a registry as an overlaybd image.

use std::fs::File;
use std::io;
use std::sync::Arc;

use aenv_disks::{Disks, DisksError, Scratch};
use aenv_layers::Descriptor;
use aenv_registry::{Client, Pusher, RemoteBlob};
use aenv_types::BlobId;
use aenv_types::pull::{PushEvent, PushStage};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{FetchError, Image, ImageConfig, LayerInfo, PullOptions, Reference, RegistryError};
use crate::{fetch, overlaybd};

/// The most layers that overlaybd's own tools stack.
const MOST_LAYERS: usize = 255;
/// One layer is packed while another is sent. Each takes its packed size in the scratch directory.
const LAYERS_AT_ONCE: usize = 2;

pub type PushReport = Arc<dyn Fn(PushEvent) + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    #[error(transparent)]
    Registry(#[from] RegistryError),
    #[error("cannot pack a layer")]
    Pack(#[from] DisksError),
    #[error(transparent)]
    Fetch(#[from] FetchError),
    #[error("cannot keep a packed layer")]
    Scratch(#[from] io::Error),
}

impl SendError {
    pub fn hint(&self) -> Option<String> {
        match self {
            Self::Registry(error) => error.hint(),
            Self::Fetch(error) => error.hint(),
            Self::Pack(_) | Self::Scratch(_) => None,
        }
    }
}

/// A disk to push.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing<'a> {
    /// The disk's layers, bottom first.
    pub layers: &'a [BlobId],
    /// The layer from [`replay_journal`](crate::replay_journal). It is packed with the top layer.
    pub replay: Option<&'a BlobId>,
    pub disk_bytes: u64,
    pub config: &'a ImageConfig,
    /// The image that this one is a version of. That one then keeps the tag.
    pub subject: Option<&'a Image>,
}

/// A repository that the login may push to.
#[derive(Debug)]
pub struct Destination {
    reference: Reference,
    pusher: Pusher,
    client: Client,
    scratch: Scratch,
}

impl Destination {
    pub async fn open(reference: &Reference, options: &PullOptions) -> Result<Self, SendError> {
        let client = options.registries.client.clone();
        let repository = reference.repository(&options.registries, options.credentials.clone());
        let pusher = client.pusher(&repository).await?;
        Ok(Self { reference: reference.clone(), pusher, client, scratch: options.scratch.clone() })
    }

    /// Pushes `disk` and gives its name by digest. The manifest is last, so a failure moves no tag.
    pub async fn send(
        &self,
        disks: &Disks,
        disk: Outgoing<'_>,
        report: &PushReport,
    ) -> Result<Reference, SendError> {
        let layers = groups(disk.layers, disk.replay).into_iter().enumerate();
        let layers = layers.map(|(index, group)| {
            let report = Arc::clone(report);
            let tell =
                move |stage, bytes, size| report(PushEvent::Layer { index, stage, bytes, size });
            self.send_layer(disks, group, index == 0, disk.disk_bytes, tell)
        });
        let layers = stream::iter(Vec::from_iter(layers)).buffered(LAYERS_AT_ONCE);
        let layers: Vec<_> = layers.try_collect().await?;

        let diff_ids: Vec<_> = layers.iter().map(|layer| layer.digest.as_str()).collect();
        let config = disk.config.to_document(&diff_ids).to_string().into_bytes();
        self.pusher.put_bytes(&config).await?;
        let subject = disk.subject.and_then(Image::manifest);
        let tag = self.reference.tag.clone().filter(|_| subject.is_none());
        let manifest = overlaybd::manifest(&config, &layers, subject);
        let digest = self.pusher.put_manifest(tag.as_deref(), &manifest).await?;
        Ok(Reference { tag, digest: Some(digest), ..self.reference.clone() })
    }

    async fn send_layer(
        &self,
        disks: &Disks,
        group: Vec<BlobId>,
        bottom: bool,
        disk_bytes: u64,
        tell: impl Fn(PushStage, u64, u64) + Clone + Send + Sync + 'static,
    ) -> Result<Descriptor, SendError> {
        tell(PushStage::Packing, 0, 0);
        let linked = if let [layer] = &group[..] { disks.linked(layer).await? } else { None };
        let (layer, missing) = match linked {
            Some(remote) => {
                let file = self.download_if_missing(&remote).await?;
                (Descriptor { size: remote.size, digest: remote.digest }, file)
            }
            None => {
                let dir = tempfile::tempdir_in(&self.scratch.dir)?;
                let path = dir.path().join("layer");
                let layer =
                    disks.export_overlaybd(&group, bottom, disk_bytes, &group[0], &path).await?;
                let is_there = self.pusher.has(&layer.digest).await?;
                (layer, (!is_there).then(|| File::open(path)).transpose()?)
            }
        };
        let size = layer.size;
        let Some(file) = missing else {
            tell(PushStage::Present, size, size);
            return Ok(layer);
        };
        let progress = tell.clone();
        let progress = move |bytes| progress(PushStage::Uploading, bytes, size);
        self.pusher.put_file(&layer.digest, file, size, progress).await?;
        tell(PushStage::Uploaded, size, size);
        Ok(layer)
    }

    /// Downloads a linked layer, unless the registry has it in this repository or another.
    async fn download_if_missing(&self, remote: &RemoteBlob) -> Result<Option<File>, SendError> {
        let RemoteBlob { digest, size, repositories } = remote;
        if self.pusher.has(digest).await? {
            return Ok(None);
        }
        for repository in repositories {
            if self.pusher.mount(digest, repository).await {
                return Ok(None);
            }
        }
        let layer = LayerInfo { digest: digest.clone(), diff_id: digest.clone(), size: *size };
        let extent =
            fetch::download(&self.client, repositories, &layer, &self.scratch, |_| {}).await?;
        Ok(Some(extent.file().try_clone()?))
    }
}

/// The layers that make each blob. They stay apart, so that images share what their disks share.
fn groups(layers: &[BlobId], replay: Option<&BlobId>) -> Vec<Vec<BlobId>> {
    let (apart, top) = layers.split_at(layers.len().min(MOST_LAYERS).saturating_sub(1));
    let top: Vec<_> = top.iter().chain(replay).cloned().collect();
    let groups = apart.iter().map(|layer| vec![layer.clone()]).chain([top]);
    groups.filter(|group| !group.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deep_disk_keeps_every_layer_in_order_in_no_more_blobs_than_overlaybd_takes() {
        let (layers, replay) =
            (Vec::from_iter((0..300).map(|_| BlobId::random())), BlobId::random());
        for (depth, blobs) in [(1, 1), (255, 255), (300, 255)] {
            let groups = groups(&layers[..depth], Some(&replay));
            assert_eq!(groups.len(), blobs);
            assert_eq!(groups.concat(), [&layers[..depth], std::slice::from_ref(&replay)].concat());
        }
    }
}
