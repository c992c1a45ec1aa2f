//! Why an image cannot be opened, or one of its layers fetched.

use std::io;
use std::path::PathBuf;

use crate::RegistryError;

/// How a blob differs from the digest or size that its image gives for it.
#[derive(Debug, thiserror::Error)]
pub enum Mismatch {
    #[error("its digest is {actual}, not {expected}")]
    Digest { expected: String, actual: String },
    #[error("it has {actual} bytes, not {expected}")]
    Size { expected: u64, actual: u64 },
    #[error("it has more than its {expected} bytes")]
    Oversize { expected: u64 },
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Registry(#[from] RegistryError),
    #[error("cannot read {}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("{} is not an OCI layout: it has no index.json", .0.display())]
    NotALayout(PathBuf),
    #[error("{} is not an archive from `docker save`", path.display())]
    NotAnArchive { path: PathBuf, source: io::Error },
    #[error("it holds no image named `{wanted}`")]
    NoSuchName { wanted: String, names: Vec<String> },
    #[error("it holds {count} images, and none was named")]
    Ambiguous { count: usize, names: Vec<String> },
    #[error("the image is not built for linux/amd64, only for: {}", platforms.join(", "))]
    Platform { platforms: Vec<String> },
    #[error("the image's {what} is corrupt")]
    Corrupt { what: &'static str, source: Mismatch },
    #[error("the image's {what} is malformed")]
    Malformed { what: &'static str, source: serde_json::Error },
    #[error("the image is invalid: {0}")]
    Invalid(String),
    #[error("{0} is not supported")]
    Unsupported(String),
    #[error("the image's overlaybd layers hold `{}`, and guests boot only ext4", .0.escape_debug())]
    Filesystem(String),
    #[error("the image mixes overlaybd layers with layers of files")]
    Mixed,
    #[error("the image's overlaybd layers were compressed again when it was copied")]
    Recompressed,
    #[error("the layer {digest} is not there as the image says")]
    Layer { digest: String, source: Mismatch },
}

impl OpenError {
    pub fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Registry(error) => return error.hint(),
            Self::NoSuchName { names, .. } | Self::Ambiguous { names, .. } if !names.is_empty() => {
                &format!("after the path, put a colon and one of: {}", names.join(", "))
            }
            Self::NotALayout(_) => "for a file from `docker save`, write docker-archive:FILE",
            Self::NotAnArchive { .. } => "for an OCI layout, write oci:DIR",
            Self::Platform { .. } => "build it with `--platform linux/amd64`",
            Self::Recompressed => "copy it with `skopeo copy --preserve-digests`",
            Self::Filesystem(_) | Self::Mixed => "pull the image that it was converted from",
            _ => return None,
        };
        Some(hint.to_owned())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error("the image has no layer {0}")]
    NoSuchLayer(usize),
    #[error("cannot download the layer {digest}")]
    Download { digest: String, source: RegistryError },
    #[error("cannot read the layer {digest}")]
    Read { digest: String, source: io::Error },
    #[error("cannot keep a layer in {}", dir.display())]
    Scratch { dir: PathBuf, source: io::Error },
    #[error("the layer {digest} is corrupt")]
    Corrupt { digest: String, source: Mismatch },
}

impl FetchError {
    pub fn hint(&self) -> Option<String> {
        match self {
            Self::Download { source, .. } => source.hint(),
            Self::Corrupt { .. } => Some("push or save the image again".to_owned()),
            _ => None,
        }
    }
}
