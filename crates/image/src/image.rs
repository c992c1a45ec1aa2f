//! An image whose manifest and configuration have been read, from any source.

use std::path::PathBuf;

use aenv_types::Defaults;

use crate::compression::Compression;
use crate::fetch::{self, Extent, blocking};
use crate::manifest::{self, Config, Descriptor, Document};
use crate::registry::Registry;
use crate::{Credentials, FetchError, FetchedLayer, OpenError, Reference, Source, archive, layout};

/// Indexes may list indexes. Real images have two levels at most.
const MAX_NESTING: usize = 4;

#[derive(Clone, Debug)]
pub struct PullOptions {
    pub credentials: Option<Credentials>,
    /// Hosts, with a port or without, that may speak plain HTTP or show any certificate.
    pub insecure_registries: Vec<String>,
    /// A directory for downloads, which get no name in it.
    pub scratch: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LayerInfo {
    /// Of the layer as stored, or its diff id where an archive records no other.
    pub digest: String,
    /// The digest of the uncompressed tar.
    pub diff_id: String,
    /// As stored, in bytes.
    pub size: u64,
}

#[derive(Debug)]
pub struct Image {
    contents: Contents,
    defaults: Defaults,
    layers: Vec<LayerInfo>,
    scratch: PathBuf,
}

#[derive(Debug)]
enum Contents {
    Blobs(Blobs),
    /// Each layer, and whether its digest is that of its bytes as stored.
    Archive(Vec<(Extent, bool)>),
}

/// A place that is read by digest.
#[derive(Debug)]
enum Blobs {
    Registry(Box<Registry>),
    Layout(PathBuf),
}

impl Image {
    /// Reads the manifest and the configuration for linux/amd64, and no layer.
    pub async fn open(source: &Source, options: &PullOptions) -> Result<Self, OpenError> {
        let scratch = options.scratch.clone();
        match source.clone() {
            Source::Registry(reference) => {
                let registry = Registry::connect(&reference, options).await?;
                let name = reference.digest.as_ref().or(reference.tag.as_ref());
                let bytes = registry.manifest(name.map_or("latest", String::as_str)).await?;
                if let Some(digest) = &reference.digest {
                    manifest::verify("manifest", &bytes, digest)?;
                }
                let top = manifest::parse("manifest", &bytes)?;
                Self::resolve(Blobs::Registry(Box::new(registry)), top, scratch).await
            }
            Source::Layout { dir, tag } => {
                let blobs = Blobs::Layout(dir.clone());
                let entries = blocking(move || layout::entries(&dir, tag.as_deref())).await?;
                let top = blobs.manifest(manifest::choose(&entries)?).await?;
                Self::resolve(blobs, top, scratch).await
            }
            Source::Archive { file, reference } => {
                blocking(move || Self::from_archive(file, reference, scratch)).await
            }
        }
    }

    /// The image's `ENV`, `USER` and `WORKDIR`, with Docker's `PATH` and `/` where it has none.
    pub fn defaults(&self) -> Defaults {
        self.defaults.clone()
    }

    /// Bottom first.
    pub fn layers(&self) -> &[LayerInfo] {
        &self.layers
    }

    /// Gets and checks one layer. `progress` is told the total so far, up to the layer's size.
    pub async fn fetch(
        &self,
        index: usize,
        progress: impl Fn(u64) + Send + Sync,
    ) -> Result<FetchedLayer, FetchError> {
        let layer = self.layers.get(index).ok_or(FetchError::NoSuchLayer(index))?;
        let extent = match &self.contents {
            Contents::Blobs(Blobs::Registry(registry)) => {
                fetch::download(registry, layer, &self.scratch, &progress).await?
            }
            Contents::Blobs(Blobs::Layout(dir)) => {
                let extent = Extent::open(&layout::blob_path(dir, &layer.digest))
                    .map_err(|source| FetchError::Read { digest: layer.digest.clone(), source })?;
                fetch::verify(&extent, layer, &progress).await?;
                extent
            }
            Contents::Archive(members) => {
                let (extent, has_digest) = &members[index];
                if *has_digest {
                    fetch::verify(extent, layer, &progress).await?;
                } else {
                    progress(layer.size);
                }
                extent.clone()
            }
        };
        Ok(FetchedLayer { extent, diff_id: layer.diff_id.clone() })
    }

    async fn resolve(blobs: Blobs, mut top: Document, scratch: PathBuf) -> Result<Self, OpenError> {
        for _ in 0..MAX_NESTING {
            let Some(entries) = &top.manifests else { break };
            top = blobs.manifest(manifest::choose(entries)?).await?;
        }
        if top.schema_version == Some(1) {
            return Err(OpenError::Unsupported("Docker's manifest schema 1".to_owned()));
        }
        let Some(config) = top.config else {
            return Err(OpenError::Invalid("its manifest names no configuration".to_owned()));
        };
        config.check_is_config()?;
        let stored = top.layers.unwrap_or_default();
        stored.iter().try_for_each(Descriptor::check_is_layer)?;
        let (defaults, diff_ids) = blobs.config(&config).await?.accept(stored.len())?;
        let layers = stored
            .into_iter()
            .zip(diff_ids)
            .map(|(layer, diff_id)| LayerInfo { digest: layer.digest, diff_id, size: layer.size })
            .collect();
        Ok(Self { contents: Contents::Blobs(blobs), defaults, layers, scratch })
    }

    fn from_archive(
        path: PathBuf,
        reference: Option<Reference>,
        scratch: PathBuf,
    ) -> Result<Self, OpenError> {
        let saved = archive::open(&path, reference.as_ref(), &scratch)?;
        let (defaults, diff_ids) = saved.config.accept(saved.layers.len())?;
        let (mut layers, mut members) = (Vec::new(), Vec::new());
        for (layer, diff_id) in saved.layers.into_iter().zip(diff_ids) {
            let compression = Compression::of(&layer.extent)
                .map_err(|source| OpenError::Read { path: path.clone(), source })?;
            let has_digest = layer.digest.is_some() || compression == Compression::None;
            let digest = layer.digest.unwrap_or_else(|| diff_id.clone());
            layers.push(LayerInfo { digest, diff_id, size: layer.extent.len() });
            members.push((layer.extent, has_digest));
        }
        Ok(Self { contents: Contents::Archive(members), defaults, layers, scratch })
    }
}

impl Blobs {
    async fn manifest(&self, entry: &Descriptor) -> Result<Document, OpenError> {
        manifest::check_digest(&entry.digest)?;
        let bytes = match self {
            Self::Registry(registry) => registry.manifest(&entry.digest).await?,
            Self::Layout(dir) => read_blob(layout::blob_path(dir, &entry.digest)).await?,
        };
        manifest::verify("manifest", &bytes, &entry.digest)?;
        manifest::parse("manifest", &bytes)
    }

    async fn config(&self, entry: &Descriptor) -> Result<Config, OpenError> {
        manifest::check_digest(&entry.digest)?;
        let bytes = match self {
            Self::Registry(registry) => registry.small_blob(&entry.digest).await?,
            Self::Layout(dir) => read_blob(layout::blob_path(dir, &entry.digest)).await?,
        };
        manifest::verify("configuration", &bytes, &entry.digest)?;
        manifest::parse("configuration", &bytes)
    }
}

async fn read_blob(path: PathBuf) -> Result<Vec<u8>, OpenError> {
    blocking(move || layout::read_document(path)).await
}

/// How the operator wants registries reached.
#[derive(Clone, Debug, Default)]
pub struct Registries {
    /// Hosts that may be reached over plain HTTP.
    pub insecure: Vec<String>,
}
