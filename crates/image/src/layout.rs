//! An OCI image layout: a directory of blobs and an index that names some of them.

use std::io;
use std::path::{Path, PathBuf};

use crate::OpenError;
use crate::fetch::Extent;
use crate::manifest::{self, Descriptor, Document};

const NAME_ANNOTATION: &str = "org.opencontainers.image.ref.name";

pub(crate) fn blob_path(dir: &Path, digest: &str) -> PathBuf {
    dir.join("blobs").join(digest.replace(':', "/"))
}

pub(crate) fn read_document(path: PathBuf) -> Result<Vec<u8>, OpenError> {
    Extent::open(&path)
        .and_then(Extent::read_document)
        .map_err(|source| OpenError::Read { path, source })
}

/// The entries that `tag` names: one, or one for each platform.
pub(crate) fn entries(dir: &Path, tag: Option<&str>) -> Result<Vec<Descriptor>, OpenError> {
    dir.metadata().map_err(|source| OpenError::Read { path: dir.to_owned(), source })?;
    let index = match read_document(dir.join("index.json")) {
        Err(OpenError::Read { source, .. })
            if matches!(source.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
        {
            return Err(OpenError::NotALayout(dir.to_owned()));
        }
        other => other?,
    };
    let mut entries = manifest::parse::<Document>("index", &index)?.manifests.unwrap_or_default();
    let name = |entry: &Descriptor| entry.annotation(NAME_ANNOTATION).map(str::to_owned);
    let mut names: Vec<_> = entries.iter().filter_map(name).collect();
    names.sort();
    names.dedup();

    let one_image = entries.len() <= 1
        || (names.len() <= 1 && entries.iter().all(|entry| entry.platform.is_some()));
    if tag.is_none() && one_image {
        return Ok(entries);
    }
    let count = entries.len();
    entries.retain(|entry| name(entry).as_deref() == Some(tag.unwrap_or("latest")));
    match tag {
        _ if !entries.is_empty() => Ok(entries),
        Some(tag) => Err(OpenError::NoSuchName { wanted: tag.to_owned(), names }),
        None => Err(OpenError::Ambiguous { count, names }),
    }
}
