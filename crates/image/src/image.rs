//! An image whose manifest and configuration have been read, from any source.

use std::slice;

use aenv_disks::Scratch;
use aenv_registry::{Registries, RemoteBlob, Repository};
use aenv_types::{Defaults, causes};

use crate::blobs::{Blobs, Found};
use crate::fetch::{self, Extent, LayerInfo, blocking};
use crate::manifest::Descriptor;
use crate::overlaybd::{self, Layers};
use crate::{Credentials, FetchError, FetchedLayer, ImageConfig, OpenError, Reference, Source};
use crate::{archive, layout};

/// How many of an image's overlaybd referrers are tried.
const MOST_REFERRERS: usize = 4;

#[derive(Clone, Debug)]
pub struct PullOptions {
    pub credentials: Option<Credentials>,
    pub registries: Registries,
    pub scratch: Scratch,
    /// Whether to take the image's own layers, even if an overlaybd image refers to it.
    pub plain: bool,
}

#[derive(Debug)]
pub struct Image {
    contents: Contents,
    config: ImageConfig,
    source_digest: String,
    format: Format,
    layers: Vec<LayerInfo>,
    scratch: Scratch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Format {
    Tars,
    /// The tars behind a turboOCI image, which does not give their diff ids.
    Targets,
    Overlaybd,
}

#[derive(Debug)]
enum Contents {
    /// A registry or a layout, and the descriptor of the image's manifest in it.
    Blobs(Blobs, Box<Descriptor>),
    /// Each layer, and whether its digest is that of its bytes as stored.
    Archive(Vec<(Extent, bool)>),
}

impl Image {
    /// Reads the manifest and the configuration for linux/amd64, and no layer.
    pub async fn open(source: &Source, options: &PullOptions) -> Result<Self, OpenError> {
        let scratch = options.scratch.clone();
        match source.clone() {
            Source::Registry(reference) => {
                let repository =
                    reference.repository(&options.registries, options.credentials.clone());
                let blobs = Blobs::Registry(options.registries.client.clone(), repository.into());
                let name = reference.digest.as_ref().or(reference.tag.as_ref());
                let top = blobs.manifest(name.map_or("latest", String::as_str)).await?;
                // A digest vouches for the image's own layers, and for no referrer's.
                let plain = options.plain || reference.digest.is_some();
                Self::resolve(blobs, top, plain, scratch).await
            }
            Source::Layout { dir, tag } => {
                let blobs = Blobs::Layout(dir.clone());
                let entries = blocking(move || layout::entries(&dir, tag.as_deref())).await?;
                let top = blobs.choose(&entries).await?;
                Self::resolve(blobs, top, true, scratch).await
            }
            Source::Archive { file, reference } => {
                let spool = scratch.clone();
                let saved = blocking(move || archive::open(&file, reference.as_ref(), &spool));
                let archive::Saved { config, layers, extents } = saved.await?;
                let (contents, source_digest) = (Contents::Archive(extents), config.digest.clone());
                Ok(Self { contents, config, source_digest, format: Format::Tars, layers, scratch })
            }
        }
    }

    /// What [`Self::source_digest`] would be if the image were opened now. For a tag in a registry,
    /// this takes one request and downloads nothing.
    pub async fn current_digest(
        source: &Source,
        options: &PullOptions,
    ) -> Result<String, OpenError> {
        let Source::Registry(reference @ Reference { tag: Some(tag), digest: None, .. }) = source
        else {
            return Ok(Self::open(source, options).await?.source_digest);
        };
        let repository = reference.repository(&options.registries, options.credentials.clone());
        Ok(options.registries.client.tag_digest(&repository, tag).await?)
    }

    /// The digest that the source's name stood for. For a multi-platform image it is the index's.
    pub fn source_digest(&self) -> &str {
        &self.source_digest
    }

    pub fn config(&self) -> &ImageConfig {
        &self.config
    }

    pub fn defaults(&self) -> Defaults {
        self.config.defaults.clone()
    }

    /// The image's layers, bottom first.
    pub fn layers(&self) -> &[LayerInfo] {
        &self.layers
    }

    /// Whether the layers are the blocks of a whole disk, and not tars to convert.
    /// The host must never mount those.
    pub fn is_overlaybd(&self) -> bool {
        self.format == Format::Overlaybd
    }

    pub(crate) fn manifest(&self) -> Option<&Descriptor> {
        match &self.contents {
            Contents::Blobs(_, manifest) => Some(manifest),
            Contents::Archive(_) => None,
        }
    }

    /// Where a layer can be read from later, if the image is in a registry.
    pub fn remote(&self, layer: &LayerInfo) -> Option<RemoteBlob> {
        let Contents::Blobs(Blobs::Registry(_, repository), _) = &self.contents else {
            return None;
        };
        let repositories = vec![Repository::clone(repository)];
        Some(RemoteBlob { digest: layer.digest.clone(), size: layer.size, repositories })
    }

    /// Names a layer's bytes in a way that is the same for everyone who may read them. It is absent
    /// for an image in local files.
    ///
    /// A manifest can claim anything about a layer, and anyone can run a registry that claims to
    /// have it. So the name has the registry's host and every claim that a download verifies.
    pub fn layer_origin(&self, layer: &LayerInfo) -> Option<String> {
        let Contents::Blobs(Blobs::Registry(_, repository), _) = &self.contents else {
            return None;
        };
        Some(format!("{}/{}/{}", repository.registry, layer.digest, layer.size))
    }

    /// Whether the registry lets this image's login download the layer. It asks for one byte.
    pub async fn can_download(&self, layer: &LayerInfo) -> bool {
        let Contents::Blobs(Blobs::Registry(client, repository), _) = &self.contents else {
            return false;
        };
        // The size tells the layer from another successful answer, such as a sign-in page.
        client.blob_size(repository, &layer.digest).await.is_ok_and(|size| size == Some(layer.size))
    }

    /// Gets and checks one layer. `progress` is told the total so far, up to the layer's size.
    pub async fn fetch(
        &self,
        index: usize,
        progress: impl Fn(u64) + Send + Sync,
    ) -> Result<FetchedLayer, FetchError> {
        let layer = self.layers.get(index).ok_or(FetchError::NoSuchLayer(index))?;
        let extent = match &self.contents {
            Contents::Blobs(Blobs::Registry(client, repository), _) => {
                let from = slice::from_ref(&**repository);
                match fetch::download(client, from, layer, &self.scratch, &progress).await {
                    Err(error @ FetchError::Corrupt { .. }) if !repository.mirrors.is_empty() => {
                        let direct = [Repository { mirrors: Vec::new(), ..from[0].clone() }];
                        let again =
                            fetch::download(client, &direct, layer, &self.scratch, &progress);
                        again.await.map_err(|_| error)?
                    }
                    downloaded => downloaded?,
                }
            }
            Contents::Blobs(Blobs::Layout(dir), _) => {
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
        let diff_id = (self.format != Format::Targets).then(|| layer.diff_id.clone());
        Ok(FetchedLayer { extent, diff_id })
    }

    async fn resolve(
        blobs: Blobs,
        top: Found,
        plain: bool,
        scratch: Scratch,
    ) -> Result<Self, OpenError> {
        let source_digest = top.descriptor.digest.clone();
        let found = blobs.descend(top).await?;
        let stored = found.document.layers.clone().unwrap_or_default();
        let count = stored.len();
        let referred = async {
            if plain || !matches!(overlaybd::classify(stored.clone()), Ok(Layers::Tars(_))) {
                return None;
            }
            referred_blocks(&blobs, &found).await
        };
        let (config, referred) = tokio::join!(blobs.config(&found.document), referred);
        let (config, diff_ids) = config?.accept(count, found.descriptor.digest.clone())?;
        let (format, layers) = match (referred, overlaybd::classify(stored)?) {
            (Some(layers), _) => (Format::Overlaybd, layers),
            (None, Layers::Blocks(layers)) => (Format::Overlaybd, readable(&blobs, layers).await?),
            (None, Layers::Targets(digests)) => {
                let wanted = digests.into_iter().map(|digest| (digest, None));
                (Format::Targets, blobs.probe(wanted.collect()).await?)
            }
            (None, Layers::Tars(layers)) => {
                let mut tars = Vec::new();
                for (Descriptor { digest, size, .. }, diff_id) in layers.into_iter().zip(diff_ids) {
                    tars.push(LayerInfo { digest, diff_id, size });
                }
                (Format::Tars, tars)
            }
        };
        let contents = Contents::Blobs(blobs, found.descriptor.into());
        Ok(Self { contents, config, source_digest, format, layers, scratch })
    }
}

/// The layers of an overlaybd version of `image`. Whatever goes wrong, its own layers still serve.
async fn referred_blocks(blobs: &Blobs, image: &Found) -> Option<Vec<LayerInfo>> {
    let passed_over = |error: OpenError| {
        let image = &image.descriptor.digest;
        tracing::warn!(%image, "cannot use an overlaybd referrer: {}", causes(&error));
    };
    let mut referrers = image.overlaybd_referrers().await.map_err(passed_over).ok()?;
    referrers.truncate(MOST_REFERRERS);
    for referrer in referrers {
        let layers = async {
            let found = blobs.descend(blobs.choose(&[referrer]).await?).await?;
            match overlaybd::classify(found.document.layers.unwrap_or_default())? {
                Layers::Blocks(layers) => readable(blobs, layers).await,
                _ => Err(OpenError::Invalid("it has no overlaybd layers".to_owned())),
            }
        };
        if let Ok(layers) = layers.await.map_err(passed_over) {
            return Some(layers);
        }
    }
    None
}

/// Checks that this login may read the layers, as a manifest can name those of another login too.
async fn readable(blobs: &Blobs, layers: Vec<Descriptor>) -> Result<Vec<LayerInfo>, OpenError> {
    blobs.probe(layers.into_iter().map(|layer| (layer.digest, Some(layer.size))).collect()).await
}
