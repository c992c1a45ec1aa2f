//! Where the shared store is.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const DEFAULT_CACHE_SIZE: u64 = 20 << 30;
pub const MIN_CACHE_SIZE: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Location {
    /// The standard `AWS_*` variables say how to reach it. `prefix` has no slash at either end.
    S3 { bucket: String, prefix: String },
    /// The directory is created if it is missing, but its parent must exist.
    Directory(PathBuf),
}

#[derive(Debug, thiserror::Error)]
#[error("`{text}` is neither s3://BUCKET[/PREFIX] nor a directory: {reason}")]
pub struct InvalidLocation {
    text: String,
    reason: &'static str,
}

impl FromStr for Location {
    type Err = InvalidLocation;

    fn from_str(text: &str) -> Result<Self, InvalidLocation> {
        let invalid = |reason| InvalidLocation { text: text.to_owned(), reason };
        let rest = match text.split_once("://") {
            Some(("s3", rest)) => rest,
            Some(_) => return Err(invalid("its scheme is unknown")),
            None => {
                let path = std::path::absolute(text).map_err(|_| invalid("it is not a path"))?;
                return Ok(Self::Directory(path.components().collect()));
            }
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        if !bucket.starts_with(char::is_alphanumeric) || !bucket.bytes().all(allowed) {
            return Err(invalid("a bucket's name has letters, digits, dots and hyphens"));
        }
        let prefix = object_store::path::Path::parse(prefix)
            .map_err(|_| invalid("a part of its prefix is empty, `.`, `..` or unprintable"))?;
        Ok(Self::S3 { bucket: bucket.to_owned(), prefix: prefix.into() })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::S3 { bucket, prefix } if prefix.is_empty() => write!(f, "s3://{bucket}"),
            Self::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
            Self::Directory(path) => path.display().fmt(f),
        }
    }
}

/// A store that outlives this machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedStore {
    pub location: Location,
    /// Names the catalog that decides which blobs go. A store takes only the first owner to come.
    pub owner: String,
    /// How long one request may take, with all of its tries.
    pub patience: Duration,
    /// Other nodes have blobs in it, so a store without its mark is the wrong one.
    #[serde(default)]
    pub in_use: bool,
    #[serde(skip)]
    pub(crate) variables: Option<Variables>,
}

/// The `AWS_*` variables that say how to reach S3.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Variables(pub(crate) Vec<(String, String)>);

impl Variables {
    pub fn of_this_process() -> Self {
        let all = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Self(all.filter(|(name, _)| name.starts_with("AWS_")).collect())
    }
}

impl SharedStore {
    pub fn new(location: Location, owner: String) -> Self {
        Self { location, owner, patience: Duration::from_secs(30), in_use: false, variables: None }
    }

    /// Takes these `AWS_*` variables in place of the environment's. They are not serialised.
    #[must_use]
    pub fn with_variables(self, variables: Vec<(String, String)>) -> Self {
        Self { variables: Some(Variables(variables)), ..self }
    }
}

impl fmt::Debug for Variables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(name, _)| name)).finish()
    }
}
