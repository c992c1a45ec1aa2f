//! From an image to a template's snapshot.

use std::sync::Arc;

use aenv_catalog::CatalogError;
use aenv_disks::{DisksError, Fault};
use aenv_image::{
    ConvertError, FetchError, FilesystemError, Image, ImageConfig, OpenError, PullOptions,
    RegistryError, Source,
};
use aenv_node::{CapacityError, Config, Host, PrepareError, Variants};
use aenv_snapshots::{Hold, NoRoom};
use aenv_types::pull::{Credentials, PullEvent, PullLayer};
use aenv_types::storage::NO_ROOM_HINT;
use aenv_types::{BlobId, Defaults, Kind, Machine, Refusable, SnapshotId, Startup, Team};

pub type Report = Arc<dyn Fn(PullEvent) + Send + Sync>;

/// An image, and the template to make of it.
#[derive(Debug)]
pub struct Pull {
    pub team: Team,
    pub source: Source,
    pub credentials: Option<Credentials>,
    pub cpus: u32,
    pub memory_mib: u32,
    pub disk_mib: Option<u32>,
    /// A start command in place of the image's own, which only an image from `aenv push` has.
    pub startup: Option<Startup>,
    /// Whether to ignore the overlaybd images that refer to this image.
    pub plain: bool,
    /// Whether the template needs a real kernel.
    pub vm: bool,
}

/// A template's snapshot, which is held until this is dropped.
#[derive(Debug)]
pub struct Pulled {
    pub snapshot: SnapshotId,
    /// The digest that the image's name stood for.
    pub digest: String,
    _hold: Hold,
}

/// An image as a disk that has never been booted.
#[derive(Clone, Debug)]
pub(crate) struct ImageDisk {
    /// The layers, bottom first. The host must not mount them, as they may be a registry's blocks.
    pub layers: Vec<BlobId>,
    pub disk_mib: u32,
    pub config: ImageConfig,
}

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
    NoRoom(#[from] NoRoom),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error("a disk has at most 8 TiB")]
    DiskTooLarge,
    #[error("cannot sync a converted layer")]
    Sync(#[source] DisksError),
    #[error("cannot use the image's overlaybd layers")]
    Layers(#[source] DisksError),
    #[error("cannot copy an overlaybd layer")]
    Copy(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error(transparent)]
    Filesystem(#[from] FilesystemError),
    #[error("an overlaybd image has a disk of its own size, here {0} MiB")]
    OwnSize(u32),
}

impl Refusable for PullError {
    /// Separates what is wrong with the image or the login from the failures of the platform.
    fn kind(&self) -> Kind {
        match self {
            Self::Prepare(error) => error.kind(),
            Self::Catalog(error) => error.kind(),
            Self::Capacity(error) => error.kind(),
            _ if self.is_full() => Kind::Full,
            _ if self.is_unavailable() => Kind::Unavailable,
            Self::Convert(error) if !error.is_images_fault() => Kind::Fault,
            Self::Sync(_)
            | Self::Fetch(FetchError::Scratch { .. })
            | Self::Filesystem(FilesystemError::Disks(_) | FilesystemError::Read(_)) => Kind::Fault,
            _ => match self.registry_error().map(RegistryError::own) {
                Some(RegistryError::NotFound { .. }) => Kind::NotFound,
                Some(RegistryError::Denied { .. } | RegistryError::NotAllowed { .. }) => {
                    Kind::Forbidden
                }
                Some(RegistryError::Client(_)) => Kind::Fault,
                _ => Kind::Invalid,
            },
        }
    }

    fn hint(&self) -> Option<String> {
        match self {
            _ if self.is_full() => Some(NO_ROOM_HINT.to_owned()),
            Self::Prepare(error) => error.hint(),
            Self::Catalog(error) => error.hint(),
            Self::Open(error) => error.hint(),
            Self::Fetch(error) => error.hint(),
            Self::Convert(error) => error.hint(),
            Self::OwnSize(_) => Some("pull it without `--disk`".to_owned()),
            _ => None,
        }
    }
}

impl PullError {
    /// Whether the host's disk had no room for the image.
    fn is_full(&self) -> bool {
        match self {
            Self::NoRoom(_) | Self::Convert(ConvertError::NoRoom(_)) => true,
            Self::Open(_) | Self::Fetch(_) | Self::Copy(_) => Fault::of(self) == Some(Fault::Full),
            _ => false,
        }
    }

    /// Whether a registry or the store did not answer, and may later.
    fn is_unavailable(&self) -> bool {
        match self {
            Self::Layers(error) | Self::Filesystem(FilesystemError::Disks(error)) => {
                error.fault() == Some(Fault::Unavailable)
            }
            _ => self.registry_error().is_some_and(RegistryError::is_transient),
        }
    }

    /// The registry's failure, if that is why the pull failed.
    pub fn registry_error(&self) -> Option<&RegistryError> {
        match self {
            Self::Open(OpenError::Registry(error))
            | Self::Fetch(FetchError::Download { source: error, .. }) => Some(error),
            _ => None,
        }
    }
}

/// Turns images into disks and templates.
#[derive(Clone, Debug)]
pub struct Puller {
    pub(crate) host: Arc<Host>,
    pub(crate) variants: Variants,
}

impl Puller {
    /// Converts the layers that no earlier pull has, and boots the disk to make a snapshot.
    pub async fn pull(&self, pull: Pull, report: Report) -> Result<Pulled, PullError> {
        let Pull { team, source, credentials, cpus, memory_mib, disk_mib, startup, plain, vm } =
            pull;
        let machine = Machine { cpus, memory_mib, ..Machine::default() };
        self.host.config.capacity.check(machine)?;
        // A task of its own, so that a conversion or a boot is never abandoned halfway.
        let puller = self.clone();
        let pulled = self.host.tasks.spawn(async move {
            // A referrer's disk has a size of its own.
            let plain = plain || disk_mib.is_some();
            let image = puller.open_image(&source, credentials, plain).await?;
            let digest = image.source_digest().to_owned();
            let hold = puller.host.snapshots.queue.hold();
            let ImageDisk { layers, disk_mib, config } =
                puller.disk_of(&team, image, disk_mib, &hold, &report).await?;
            report(PullEvent::Booting);
            let startup = startup.or(config.defaults.startup);
            let defaults = Defaults { startup, vm: vm || config.defaults.vm, ..config.defaults };
            let machine = Machine { disk_mib, ..machine };
            let manifest =
                puller.variants.prepare(&team, &layers, machine, defaults, &hold).await?;
            Ok(Pulled { snapshot: manifest.id, digest, _hold: hold })
        });
        pulled.await.unwrap_or(Err(PrepareError::Stopping.into()))
    }

    /// The digest that the image's name stands for now, to compare with [`Pulled::digest`].
    pub async fn image_digest(
        &self,
        source: &Source,
        credentials: Option<Credentials>,
    ) -> Result<String, PullError> {
        let options = pull_options(&self.host.config, credentials, true);
        Ok(self.host.unless_stopping(Image::current_digest(source, &options)).await??)
    }

    pub(crate) async fn open_image(
        &self,
        source: &Source,
        credentials: Option<Credentials>,
        plain: bool,
    ) -> Result<Arc<Image>, PullError> {
        let options = pull_options(&self.host.config, credentials, plain);
        Ok(Arc::new(self.host.unless_stopping(Image::open(source, &options)).await??))
    }

    /// Converts or links an image's layers, which last as long as the hold. Without `disk_mib`, the
    /// disk has the usual size, or that of an overlaybd image.
    pub(crate) async fn disk_of(
        &self,
        team: &Team,
        image: Arc<Image>,
        disk_mib: Option<u32>,
        hold: &Hold,
        report: &Report,
    ) -> Result<ImageDisk, PullError> {
        let layers = image.layers().iter();
        let layers =
            layers.map(|layer| PullLayer { digest: layer.digest.clone(), size: layer.size });
        report(PullEvent::Resolved { layers: layers.collect() });
        let (layers, disk_mib) = if image.is_overlaybd() {
            self.adopt(team, &image, disk_mib, hold, report).await?
        } else {
            let disk_mib = disk_mib.unwrap_or(Machine::default().disk_mib);
            (self.convert(team, &image, disk_mib, hold, report).await?, disk_mib)
        };
        Ok(ImageDisk { layers, disk_mib, config: image.config().clone() })
    }
}

pub(super) fn pull_options(
    config: &Config,
    credentials: Option<Credentials>,
    plain: bool,
) -> PullOptions {
    let (registries, scratch) = (config.registries.clone(), config.scratch.clone());
    PullOptions { credentials, registries, scratch, plain }
}
