//! From a snapshot to an overlaybd image.

use std::sync::Arc;

use aenv_catalog::CatalogError;
use aenv_image::{
    Destination, FilesystemError, Image, ImageConfig, OpenError, Outgoing, PushReport, Reference,
    SendError, Source,
};
use aenv_node::{Host, InspectError, Inspector, PrepareError};
use aenv_snapshots::{Hold, NoRoom};
use aenv_types::pull::Credentials;
use aenv_types::{BlobId, Kind, Manifest, Refusable, Team};

use super::convert::{own_key, shared_key};
use super::pull::pull_options;

/// A snapshot, and the image to make of it.
#[derive(Debug)]
pub struct Push {
    pub team: Team,
    pub snapshot: Manifest,
    /// Whether the guest wrote out its disk before it was captured, as a template's does.
    pub is_flushed: bool,
    pub reference: Reference,
    pub credentials: Option<Credentials>,
    /// Whether `reference` is the image that the snapshot was pulled from, and gains a referrer.
    pub referrer: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum PushError {
    #[error(transparent)]
    Send(#[from] SendError),
    #[error(transparent)]
    Subject(#[from] OpenError),
    #[error("the template was not converted from the image that is there now")]
    NotItsImage,
    #[error("cannot restore the snapshot to have its files written out")]
    Settle(#[from] InspectError),
    #[error(transparent)]
    Filesystem(#[from] FilesystemError),
    #[error(transparent)]
    Prepare(#[from] PrepareError),
    #[error(transparent)]
    NoRoom(#[from] NoRoom),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
}

impl Refusable for PushError {
    fn kind(&self) -> Kind {
        match self {
            Self::Settle(error) => error.kind(),
            Self::Prepare(error) => error.kind(),
            Self::NoRoom(error) => error.kind(),
            Self::Catalog(error) => error.kind(),
            Self::Send(_) | Self::Subject(_) | Self::NotItsImage | Self::Filesystem(_) => {
                Kind::Invalid
            }
        }
    }

    fn hint(&self) -> Option<String> {
        match self {
            Self::Send(error) => error.hint(),
            Self::Subject(error) => error.hint(),
            Self::NotItsImage => {
                Some("`aenv pull --plain` that image, or push without `--referrer`".to_owned())
            }
            Self::NoRoom(error) => error.hint(),
            _ => None,
        }
    }
}

/// Writes snapshots to registries.
#[derive(Clone, Debug)]
pub struct Pusher {
    pub(crate) host: Arc<Host>,
    pub(crate) inspector: Inspector,
}

impl Pusher {
    /// Writes the snapshot's root disk and defaults, and gives the image's name by digest.
    pub async fn push(&self, push: Push, report: PushReport) -> Result<Reference, PushError> {
        // A task of its own, so that a guest is never abandoned halfway.
        let pusher = self.clone();
        let pushed = self.host.tasks.spawn(async move { pusher.run_push(push, &report).await });
        pushed.await.unwrap_or(Err(PrepareError::Stopping.into()))
    }

    async fn run_push(&self, push: Push, report: &PushReport) -> Result<Reference, PushError> {
        let Push { team, mut snapshot, is_flushed, reference, credentials, referrer } = push;
        let (config, hold) = (&self.host.config, self.host.snapshots.queue.hold());
        if !config.catalog.holds.hold_snapshot(&hold.holder, &snapshot.id).await? {
            return Err(PrepareError::Gone.into());
        }
        self.host.snapshots.loader.obtain(&snapshot).await.map_err(PrepareError::from)?;
        self.host.snapshots.stores.check_room()?;
        let mut options = pull_options(&self.host.config, credentials, true);
        // A mirror may be behind on what the tag means.
        options.registries.mirrors.clear();
        let destination =
            self.host.unless_stopping(Destination::open(&reference, &options)).await??;
        let mut _settled = None;
        if !referrer && !is_flushed {
            let (disk, hold) = self.inspector.settled_disk(&team, &snapshot.id).await?;
            (snapshot, _settled) = (disk, Some(hold));
        }
        let (disks, disk_bytes) = (&config.disks, snapshot.machine.disk_bytes());
        let sent = async {
            if referrer {
                let image = Image::open(&Source::Registry(reference), &options).await?;
                let layers = self.converted_part(&team, &snapshot, &image, &hold).await?;
                let (config, subject) = (image.config(), Some(&image));
                let disk = Outgoing { layers, replay: None, disk_bytes, config, subject };
                return Ok(destination.send(disks, disk, report).await?);
            }
            let layers = &snapshot.disk;
            let replay = aenv_image::replay_journal(disks, layers, disk_bytes).await?;
            if let Some(replay) = &replay {
                config.catalog.holds.hold_blob(&hold.holder, replay).await?;
            }
            let config =
                &ImageConfig { defaults: snapshot.defaults.clone(), ..ImageConfig::default() };
            let disk =
                Outgoing { layers, replay: replay.as_ref(), disk_bytes, config, subject: None };
            Ok(destination.send(disks, disk, report).await?)
        };
        self.host.unless_stopping(sent).await?
    }

    /// The layers that are `image` and nothing more. Whoever pulls that image gets a referrer's
    /// files in its place, so they must be the same.
    async fn converted_part<'a>(
        &self,
        team: &Team,
        snapshot: &'a Manifest,
        image: &Image,
        hold: &Hold,
    ) -> Result<&'a [BlobId], PushError> {
        let part = snapshot.disk.get(..=image.layers().len()).filter(|_| !image.is_overlaybd());
        let part = part.ok_or(PushError::NotItsImage)?;
        let keys = image.layers().iter().enumerate();
        let keys =
            keys.map(|(below, layer)| aenv_image::layer_key(&part[..=below], &layer.diff_id));
        let (catalog, base) =
            (&self.host.config.catalog, aenv_image::base_key(snapshot.machine.disk_bytes()));
        // Release 0.1.0 gave each team its own empty filesystem, and put no team in the other keys.
        let old_base = own_key(team, &base);
        let is_old =
            catalog.results.reuse_layer(&old_base, &hold.holder).await?.as_ref() == part.first();
        let keys: Vec<_> = if is_old {
            [old_base].into_iter().chain(keys).collect()
        } else {
            [shared_key(&base)].into_iter().chain(keys.map(|key| own_key(team, &key))).collect()
        };
        for (key, layer) in keys.iter().zip(part) {
            if catalog.results.reuse_layer(key, &hold.holder).await?.as_ref() != Some(layer) {
                return Err(PushError::NotItsImage);
            }
        }
        Ok(part)
    }
}
