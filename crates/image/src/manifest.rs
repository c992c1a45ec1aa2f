//! The documents of an image, in the fields that OCI's and Docker's formats share.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{Mismatch, OpenError, digest};

pub(crate) fn parse<T: DeserializeOwned>(what: &'static str, bytes: &[u8]) -> Result<T, OpenError> {
    serde_json::from_slice(bytes).map_err(|source| OpenError::Malformed { what, source })
}

pub(crate) fn check_digest(text: &str) -> Result<&str, OpenError> {
    digest::hex_of(text).ok_or_else(|| {
        OpenError::Invalid(format!("`{}` is not a SHA-256 digest", text.escape_debug()))
    })
}

pub(crate) fn verify(what: &'static str, bytes: &[u8], expected: &str) -> Result<(), OpenError> {
    let actual = digest::of(bytes);
    if actual == expected {
        return Ok(());
    }
    Err(OpenError::Corrupt { what, source: Mismatch::Digest { expected: expected.into(), actual } })
}

/// An index if it has `manifests`, otherwise a manifest. Media types are optional in both.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Document {
    pub schema_version: Option<u32>,
    pub media_type: Option<String>,
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: String,
    pub size: u64,
    pub platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(String::as_str)
    }

    pub fn check_is_config(&self) -> Result<(), OpenError> {
        match self.media_type.as_str() {
            ""
            | "application/octet-stream"
            | "application/vnd.oci.image.config.v1+json"
            | "application/vnd.docker.container.image.v1+json" => Ok(()),
            other => Err(OpenError::Unsupported(format!("an artifact of the type {other:?}"))),
        }
    }

    pub fn check_is_tar(&self) -> Result<(), OpenError> {
        check_digest(&self.digest)?;
        let kind = &self.media_type;
        let endings = [".tar", ".tar+gzip", ".tar.gzip", ".tar+zstd", ".tar.zstd"];
        if endings.iter().any(|ending| kind.ends_with(ending)) {
            return Ok(());
        }
        Err(OpenError::Unsupported(format!("a layer of the type {kind:?}")))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    pub fn is_ours(&self) -> bool {
        matches!(self.os.as_str(), "linux" | "")
            && matches!(self.architecture.as_str(), "amd64" | "x86_64" | "")
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os.escape_debug(), self.architecture.escape_debug())?;
        self.variant.iter().try_for_each(|variant| write!(f, "/{}", variant.escape_debug()))
    }
}

/// The entry for linux/amd64 that asks least of the CPU, or else one that names no platform.
pub(crate) fn choose(entries: &[Descriptor]) -> Result<&Descriptor, OpenError> {
    let described = || entries.iter().filter_map(|entry| Some((entry, entry.platform.as_ref()?)));
    let ours = described().filter(|(_, platform)| platform.is_ours());
    let best = ours.min_by_key(|(_, platform)| &platform.variant).map(|(entry, _)| entry);
    best.or_else(|| entries.iter().find(|entry| entry.platform.is_none())).ok_or_else(|| {
        // Attestations are listed as `unknown/unknown`.
        let real = described().filter(|(_, platform)| platform.os != "unknown");
        let platforms: Vec<_> = real.map(|(_, platform)| platform.to_string()).collect();
        if platforms.is_empty() {
            return OpenError::Invalid("its index lists no image".to_owned());
        }
        OpenError::Platform { platforms }
    })
}
