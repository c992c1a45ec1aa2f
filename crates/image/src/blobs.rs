//! Reads an image's documents by digest, from a registry's repository or an OCI layout.

use std::path::PathBuf;

use aenv_registry::{Client, OCI_MANIFEST, Repository};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::config::Config;
use crate::fetch::{Extent, blocking};
use crate::manifest::{self, Descriptor, Document};
use crate::{LayerInfo, Mismatch, OpenError, digest, layout, overlaybd};

/// Indexes may list indexes. Real images have two levels at most.
const MAX_NESTING: usize = 4;
const REQUESTS_AT_ONCE: usize = 8;

#[derive(Debug)]
pub(crate) enum Blobs {
    Registry(Client, Box<Repository>),
    Layout(PathBuf),
}

/// A manifest or an index whose digest has been checked.
pub(crate) struct Found {
    pub document: Document,
    pub descriptor: Descriptor,
    served: Option<aenv_registry::Document>,
}

impl Blobs {
    /// Reads the manifest or index `name`, which is a digest or, in a registry, a tag.
    pub async fn manifest(&self, name: &str) -> Result<Found, OpenError> {
        let (bytes, served) = match self {
            Self::Registry(client, repository) => {
                let served = client.manifest(repository, name).await?;
                (served.bytes.clone(), Some(served))
            }
            Self::Layout(dir) => (read_blob(layout::blob_path(dir, name)).await?, None),
        };
        if name.contains(':') {
            manifest::verify("manifest", &bytes, name)?;
        }
        let document: Document = manifest::parse("manifest", &bytes)?;
        let told = served.as_ref().and_then(|served| served.media_type.clone());
        let descriptor = Descriptor {
            media_type: document.media_type.clone().or(told).unwrap_or(OCI_MANIFEST.to_owned()),
            digest: digest::of(&bytes),
            size: bytes.len() as u64,
            platform: None,
            annotations: None,
        };
        Ok(Found { document, descriptor, served })
    }

    /// Reads the document that an index lists for linux/amd64.
    pub async fn choose(&self, entries: &[Descriptor]) -> Result<Found, OpenError> {
        let digest = &manifest::choose(entries)?.digest;
        manifest::check_digest(digest)?;
        self.manifest(digest).await
    }

    /// Goes down through indexes to the manifest for linux/amd64.
    pub async fn descend(&self, mut top: Found) -> Result<Found, OpenError> {
        for _ in 0..MAX_NESTING {
            let Some(entries) = &top.document.manifests else { break };
            top = self.choose(entries).await?;
        }
        if top.document.schema_version == Some(1) {
            return Err(OpenError::Unsupported("Docker's manifest schema 1".to_owned()));
        }
        Ok(top)
    }

    pub async fn config(&self, of: &Document) -> Result<Config, OpenError> {
        let Some(entry) = &of.config else {
            return Err(OpenError::Invalid("its manifest names no configuration".to_owned()));
        };
        entry.check_is_config()?;
        manifest::check_digest(&entry.digest)?;
        let bytes = match self {
            Self::Registry(client, repository) => {
                client.small_blob(repository, &entry.digest).await?
            }
            Self::Layout(dir) => read_blob(layout::blob_path(dir, &entry.digest)).await?,
        };
        manifest::verify("configuration", &bytes, &entry.digest)?;
        manifest::parse("configuration", &bytes)
    }

    /// Describes layers by asking for each blob's size, which shows that it is there and that this
    /// login may read it. A size that is given must be the right one.
    pub async fn probe(&self, of: Vec<(String, Option<u64>)>) -> Result<Vec<LayerInfo>, OpenError> {
        let layers = stream::iter(of).map(|(digest, expected)| self.layer(digest, expected));
        layers.buffered(REQUESTS_AT_ONCE).try_collect().await
    }

    async fn layer(&self, digest: String, expected: Option<u64>) -> Result<LayerInfo, OpenError> {
        let actual = match self {
            Self::Registry(client, repository) => client.blob_size(repository, &digest).await?,
            Self::Layout(dir) => {
                let path = layout::blob_path(dir, &digest);
                Some(Extent::open(&path).map_err(|source| OpenError::Read { path, source })?.len())
            }
        };
        match (expected, actual) {
            (Some(expected), Some(actual)) if expected != actual => {
                Err(OpenError::Layer { digest, source: Mismatch::Size { expected, actual } })
            }
            (Some(size), _) | (_, Some(size)) => {
                Ok(LayerInfo { diff_id: digest.clone(), digest, size })
            }
            (None, None) => Err(OpenError::Invalid(format!("nothing gives the size of {digest}"))),
        }
    }
}

impl Found {
    /// The overlaybd images that refer to this one, the last listed first.
    pub async fn overlaybd_referrers(&self) -> Result<Vec<Descriptor>, OpenError> {
        let Some(served) = &self.served else { return Ok(Vec::new()) };
        let listed = served.referrers(overlaybd::ARTIFACT_TYPE).await?;
        let last_first = listed.into_iter().rev();
        Ok(last_first.filter_map(|entry| serde_json::from_value(entry).ok()).collect())
    }
}

async fn read_blob(path: PathBuf) -> Result<Vec<u8>, OpenError> {
    blocking(move || layout::read_document(path)).await
}
