//! Converts a tar to a block layer: the host's kernel writes the files into a drive's top layer.

mod loop_device;
mod mkfs;
mod mount;
mod stream;

use std::io;
use std::path::Path;
use std::process::ExitStatus;

use aenv_disks::{Disks, DisksError, Fault};
use aenv_types::{BlobId, MIB};
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use crate::fetch::{blocking, joined};
use crate::{FetchedLayer, Mismatch, UnpackError, unpack};

/// Raised when the same input would give another filesystem or another tree.
const CONVERTER_VERSION: u32 = 1;
pub(crate) const TOOL_PATH: &str = "/usr/local/sbin:/usr/sbin:/sbin:/usr/local/bin:/usr/bin:/bin";

#[derive(Debug, thiserror::Error)]
pub enum ConvertError {
    #[error("the disk daemon failed to {action}")]
    Disks { action: &'static str, source: DisksError },
    #[error("a disk of {0} bytes is too small, or not a whole number of 4 KiB blocks")]
    DiskSize(u64),
    #[error("cannot run `mke2fs`")]
    NoMkfs(#[source] io::Error),
    #[error("`mke2fs` failed ({status}): {said}")]
    Mkfs { status: ExitStatus, said: String },
    #[error("cannot attach a loop device")]
    Loop(#[source] io::Error),
    #[error("cannot mount the image's filesystem")]
    Mount(#[source] io::Error),
    #[error("cannot decompress the layer")]
    Decompress(#[source] io::Error),
    #[error(transparent)]
    Unpack(UnpackError),
    #[error("the layer's contents are not those that the image names")]
    DiffId(#[source] Mismatch),
    #[error("the image does not fit on a disk of {} MiB", disk_bytes / MIB)]
    DiskFull { disk_bytes: u64, source: UnpackError },
    #[error("cannot write the layer")]
    Write(#[source] io::Error),
    #[error(transparent)]
    NoRoom(DisksError),
    #[error("the conversion was cancelled")]
    Cancelled,
}

/// Whether the host's storage failed under the filesystem that was being written.
fn is_io(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EIO | libc::EROFS))
}

impl ConvertError {
    /// Whether the image or the requested disk is the cause, so that any host would fail alike.
    pub fn is_images_fault(&self) -> bool {
        match self {
            Self::Unpack(UnpackError::Entry { source, .. }) => !is_io(source),
            Self::Unpack(_) | Self::Decompress(_) | Self::DiffId(_) => true,
            Self::DiskSize(_) | Self::DiskFull { .. } => true,
            _ => false,
        }
    }

    pub fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoMkfs(_) => "install the package `e2fsprogs`",
            Self::Loop(_) | Self::Mount(_) => "`aenv doctor` shows what the host lacks",
            Self::Decompress(_) | Self::DiffId(_) | Self::Unpack(UnpackError::Archive(_)) => {
                "the image is damaged: build it again"
            }
            Self::Unpack(UnpackError::Entry { source, .. }) if !is_io(source) => return None,
            Self::Write(_) | Self::Unpack(_) => "check that the data directory has free space",
            _ => return None,
        };
        Some(hint.to_owned())
    }
}

/// The cache key of what [`format`] makes.
pub fn base_key(disk_bytes: u64) -> String {
    format!("ext4/v{CONVERTER_VERSION}/{disk_bytes}")
}

/// The cache key of what [`convert`] makes. A block layer fits only its exact parents, and no
/// two conversions give the same blocks, so the parents count by identity and not by content.
pub fn layer_key(parents: &[BlobId], diff_id: &str) -> String {
    let mut hash = Sha256::new();
    parents.iter().for_each(|parent| hash.update(parent.as_str()));
    format!("layer/v{CONVERTER_VERSION}/{}/{diff_id}", hex::encode(hash.finalize()))
}

/// Makes the empty ext4 that is the bottom layer of every image of this disk size.
pub async fn format(disks: &Disks, disk_bytes: u64) -> Result<BlobId, ConvertError> {
    mkfs::check_size(disk_bytes)?;
    add_layer(disks, &[], disk_bytes, move |disk, _| mkfs::run(disk, disk_bytes)).await
}

/// Makes the one layer that `layer` adds to `parents`. `progress` is told how many of the
/// fetched bytes are consumed so far. Dropping the future stops the work and cleans up.
///
/// The host's kernel mounts `parents`, so they must come from [`format`] and this function,
/// never from a guest.
pub async fn convert(
    disks: &Disks,
    parents: &[BlobId],
    disk_bytes: u64,
    layer: FetchedLayer,
    progress: impl Fn(u64) + Send + Sync + 'static,
) -> Result<BlobId, ConvertError> {
    add_layer(disks, parents, disk_bytes, move |disk, cancel| {
        stream::feed(layer, &progress, cancel, |chunks| {
            mount::with_root(disk, move |root, flusher| {
                let tar = stream::reader(chunks, |bytes| flusher.wrote(bytes));
                unpack::apply(root, tar).map_err(|error| explain(error, disk_bytes))
            })
        })
    })
    .await
}

fn explain(error: UnpackError, disk_bytes: u64) -> ConvertError {
    match &error {
        UnpackError::Entry { source, .. } if source.kind() == io::ErrorKind::StorageFull => {
            ConvertError::DiskFull { disk_bytes, source: error }
        }
        _ => ConvertError::Unpack(error),
    }
}

/// Seals what `write` does to a drive over `parents`.
async fn add_layer(
    disks: &Disks,
    parents: &[BlobId],
    disk_bytes: u64,
    write: impl FnOnce(&Path, &CancellationToken) -> Result<(), ConvertError> + Send + 'static,
) -> Result<BlobId, ConvertError> {
    let export = disks.drive(parents, disk_bytes).await.map_err(daemon("export a disk"))?;
    let cancel = CancellationToken::new();
    let _cancel_on_drop = cancel.clone().drop_guard();
    let (disks, parents) = (disks.clone(), parents.to_vec());
    // A task of its own, so that the export outlives the mount even if the caller is gone.
    joined(tokio::spawn(async move {
        let sealed = async {
            let (disk, stop) = (export.path().to_owned(), cancel.clone());
            blocking(move || write(&disk, &stop)).await?;
            if cancel.is_cancelled() {
                return Err(ConvertError::Cancelled);
            }
            match export.seal().await.map_err(daemon("seal a layer"))?.strip_prefix(&parents[..]) {
                Some([layer]) => Ok(layer.clone()),
                _ => Err(daemon("seal one layer")(DisksError::Unexpected)),
            }
        };
        let mut sealed = sealed.await;
        // The filesystem reports a refused write as an I/O error. The space is still taken here.
        if sealed.is_err()
            && let Err(full) = disks.check_room().await
            && full.fault() == Some(Fault::Full)
        {
            sealed = Err(ConvertError::NoRoom(full));
        }
        let released = export.release().await.map_err(daemon("release a disk"));
        sealed.and_then(|layer| released.map(|()| layer))
    }))
    .await
}

fn daemon(action: &'static str) -> impl FnOnce(DisksError) -> ConvertError {
    move |source| ConvertError::Disks { action, source }
}
