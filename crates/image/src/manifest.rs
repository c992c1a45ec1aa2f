//! The documents of an image, in the fields that OCI's and Docker's formats share.

use std::collections::BTreeMap;
use std::fmt;

use aenv_types::Defaults;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{Mismatch, OpenError, digest};

/// The most that an index, a manifest or a configuration may take.
pub(crate) const MAX_DOCUMENT: u64 = 16 << 20;
const OVERLAYBD_ANNOTATIONS: &str = "containerd.io/snapshot/overlaybd/";
const DOCKER_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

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
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

#[derive(Clone, Deserialize)]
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
    pub fn check_is_config(&self) -> Result<(), OpenError> {
        match self.media_type.as_str() {
            ""
            | "application/octet-stream"
            | "application/vnd.oci.image.config.v1+json"
            | "application/vnd.docker.container.image.v1+json" => Ok(()),
            other => Err(OpenError::Unsupported(format!("an artifact of the type {other:?}"))),
        }
    }

    pub fn check_is_layer(&self) -> Result<(), OpenError> {
        check_digest(&self.digest)?;
        let mut keys = self.annotations.iter().flat_map(BTreeMap::keys);
        if keys.any(|key| key.starts_with(OVERLAYBD_ANNOTATIONS)) {
            return Err(OpenError::Overlaybd);
        }
        let kind = &self.media_type;
        let endings = [".tar", ".tar+gzip", ".tar.gzip", ".tar+zstd", ".tar.zstd"];
        if endings.iter().any(|ending| kind.ends_with(ending)) {
            return Ok(());
        }
        Err(OpenError::Unsupported(format!("a layer of the type {kind:?}")))
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    fn is_ours(&self) -> bool {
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

#[derive(Deserialize)]
pub(crate) struct Config {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Settings>,
    rootfs: RootFs,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    user: Option<String>,
    working_dir: Option<String>,
    env: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<String>>,
}

impl Config {
    /// The settings and diff ids of an image with this many layers, if it can run here.
    pub fn accept(self, layers: usize) -> Result<(Defaults, Vec<String>), OpenError> {
        if !self.platform.is_ours() {
            return Err(OpenError::Platform { platforms: vec![self.platform.to_string()] });
        }
        let diff_ids = self.rootfs.diff_ids.unwrap_or_default();
        if diff_ids.len() != layers {
            let listed = diff_ids.len();
            let reason = format!("it has {layers} layers, and its configuration lists {listed}");
            return Err(OpenError::Invalid(reason));
        }
        diff_ids.iter().try_for_each(|diff_id| check_digest(diff_id).map(drop))?;
        Ok((self.config.unwrap_or_default().into_defaults()?, diff_ids))
    }
}

impl Settings {
    fn into_defaults(self) -> Result<Defaults, OpenError> {
        let variables = self.env.unwrap_or_default();
        if variables.iter().chain(&self.user).chain(&self.working_dir).any(|s| s.contains('\0')) {
            return Err(OpenError::Invalid("one of its settings holds a NUL byte".to_owned()));
        }
        let mut env = BTreeMap::from([("PATH".to_owned(), DOCKER_PATH.to_owned())]);
        let pairs = variables.iter().filter_map(|variable| variable.split_once('='));
        env.extend(pairs.filter(|(name, _)| !name.is_empty()).map(|(n, v)| (n.into(), v.into())));
        let workdir = self.working_dir.unwrap_or_default();
        Ok(Defaults {
            startup: None,
            user: self.user.filter(|user| !user.is_empty()),
            workdir: Some(format!("/{}", workdir.trim_start_matches('/'))),
            env,
        })
    }
}
