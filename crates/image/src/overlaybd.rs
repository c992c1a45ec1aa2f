//! The manifests of overlaybd images, whose annotations say what their layers are.

use serde_json::{Value, json};

use crate::manifest::{Descriptor, check_digest};
use crate::{OpenError, digest};

pub(crate) const ARTIFACT_TYPE: &str = "application/vnd.containerd.overlaybd.native.v1+json";
const PREFIX: &str = "containerd.io/snapshot/overlaybd/";
/// turboOCI's present name, and its former one.
const TURBO: [&str; 2] = ["turbo-oci", "fastoci"];

/// An image's layers, bottom first.
pub(crate) enum Layers {
    Tars(Vec<Descriptor>),
    /// The digests of the tars that a turboOCI image is an index of.
    Targets(Vec<String>),
    Blocks(Vec<Descriptor>),
}

fn note<'a>(layer: &'a Descriptor, key: &str) -> Option<&'a str> {
    layer.annotation(&format!("{PREFIX}{key}"))
}

fn target(layer: &Descriptor) -> Option<&str> {
    TURBO.iter().find_map(|name| note(layer, &format!("{name}/target-digest")))
}

fn is_blocks(layer: &Descriptor) -> bool {
    note(layer, "blob-digest").or(note(layer, "version")).is_some()
}

pub(crate) fn classify(mut layers: Vec<Descriptor>) -> Result<Layers, OpenError> {
    layers.iter().try_for_each(|layer| check_digest(&layer.digest).map(drop))?;
    if !layers.iter().any(|layer| is_blocks(layer) || target(layer).is_some()) {
        layers.iter().try_for_each(Descriptor::check_is_tar)?;
        return Ok(Layers::Tars(layers));
    }
    // It holds a trace for overlaybd's own prefetcher, and no part of the disk.
    layers.retain(|layer| note(layer, "acceleration-layer") != Some("yes"));
    if layers.iter().any(|layer| target(layer).is_some()) {
        return targets(&layers).map(Layers::Targets);
    }
    if !layers.iter().all(is_blocks) {
        return Err(OpenError::Mixed);
    }
    // Such a copy keeps the annotations, and can no longer be read by range.
    if layers.iter().any(|layer| note(layer, "blob-digest").is_some_and(|own| own != layer.digest))
    {
        return Err(OpenError::Recompressed);
    }
    let top = layers.last().ok_or_else(|| OpenError::Invalid("it has no disk".to_owned()))?;
    match note(top, "blob-fs-type") {
        None | Some("" | "ext4") => Ok(Layers::Blocks(layers)),
        Some(other) => Err(OpenError::Filesystem(other.to_owned())),
    }
}

fn targets(layers: &[Descriptor]) -> Result<Vec<String>, OpenError> {
    // The bottom one may be an empty filesystem, which a conversion makes for itself.
    let indexes = match layers {
        [base, rest @ ..] if target(base).is_none() && is_blocks(base) => rest,
        all => all,
    };
    let digest = |layer| {
        let digest = target(layer).ok_or(OpenError::Mixed)?;
        check_digest(digest).map(|_| digest.to_owned())
    };
    indexes.iter().map(digest).collect()
}

/// The manifest of these layers, bottom first, with `subject` if it is to refer to one.
pub(crate) fn manifest(
    config: &[u8],
    layers: &[aenv_layers::Descriptor],
    subject: Option<&Descriptor>,
) -> Value {
    let entry = |kind: &str, digest: &str, size: u64| json!({"mediaType": kind, "digest": digest, "size": size});
    let layers = layers.iter().map(|layer| {
        let mut entry = entry(aenv_layers::Descriptor::MEDIA_TYPE, &layer.digest, layer.size);
        entry["annotations"] = json!(layer.annotations());
        entry
    });
    let kind = "application/vnd.oci.image.config.v1+json";
    let mut manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": entry(kind, &digest::of(config), config.len() as u64),
        "layers": Vec::from_iter(layers),
    });
    if let Some(subject) = subject {
        manifest["artifactType"] = ARTIFACT_TYPE.into();
        manifest["subject"] = entry(&subject.media_type, &subject.digest, subject.size);
    }
    manifest
}
