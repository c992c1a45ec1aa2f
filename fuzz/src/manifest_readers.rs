//! Each input as an OCI index, manifest and configuration, and as a snapshot's manifest.
#![no_main]
#![allow(dead_code, reason = "only the readers of the included files are used")]

#[path = "../../crates/image/src/config.rs"]
mod config;
#[path = "../../crates/registry/src/digest.rs"]
mod digest;
#[path = "../../crates/image/src/error.rs"]
mod error;
#[path = "../../crates/image/src/manifest.rs"]
mod manifest;
#[path = "../../crates/image/src/overlaybd.rs"]
mod overlaybd;

use aenv_types::{BlobId, Defaults, Machine, Manifest, SnapshotId, Startup, causes};
use serde_json::{Value, json};

use self::config::{Config, ImageConfig};
use self::error::{Mismatch, OpenError};
use self::manifest::{Descriptor, Document};
use self::overlaybd::Layers;

/// No reader makes one.
#[derive(Debug, thiserror::Error)]
pub enum RegistryError {}

impl RegistryError {
    fn hint(&self) -> Option<String> {
        match *self {}
    }
}

libfuzzer_sys::fuzz_target!(init: aenv_fuzz::seed("manifest", seeds()), |input: &[u8]| {
    for error in [document(input), configuration(input)].into_iter().filter_map(Result::err) {
        let _ = (causes(&error), error.hint());
    }
    snapshot(input);
});

/// Every digest that is accepted becomes a path or a URL.
fn document(input: &[u8]) -> Result<(), OpenError> {
    let Document { manifests, config, layers, .. } = manifest::parse("manifest", input)?;
    manifests.as_deref().map(manifest::choose).transpose()?;
    config.iter().try_for_each(Descriptor::check_is_config)?;
    let digests = match overlaybd::classify(layers.unwrap_or_default())? {
        Layers::Targets(digests) => digests,
        Layers::Tars(all) | Layers::Blocks(all) => all.into_iter().map(|one| one.digest).collect(),
    };
    assert!(digests.iter().all(|digest| digest.len() == 71 && !digest.contains(['/', '.', '?'])));
    Ok(())
}

/// What is pulled, pushed and pulled again has the same defaults.
fn configuration(input: &[u8]) -> Result<(), OpenError> {
    let accept = |bytes: &[u8]| manifest::parse::<Config>("config", bytes)?.accept(1, String::new());
    let (first, diff_ids) = accept(input)?;
    let (second, _) = accept(first.to_document(&[&diff_ids[0]]).to_string().as_bytes()).unwrap();
    assert_eq!(first.defaults, second.defaults);
    Ok(())
}

fn snapshot(input: &[u8]) {
    let Ok(read) = serde_json::from_slice::<Manifest>(input) else { return };
    assert!(read.blobs().all(|blob| !blob.as_str().contains(['/', '.'])));
    let _ = (read.machine.disk_bytes(), read.machine.memory_bytes());
    assert_eq!(serde_json::from_value::<Manifest>(json!(read)).unwrap(), read);
}

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let defaults = Defaults {
        user: Some("app:1".into()),
        env: [("A".into(), "b=c".into())].into(),
        startup: Some(Startup { command: "serve".into(), ready: "true".into() }),
        ..Defaults::default()
    };
    let (blob, layer) = (BlobId::random(), digest::of(b"layer"));
    let snapshot = json!({
        "version": Manifest::VERSION,
        "id": SnapshotId::random(),
        "machine": Machine::default(),
        "defaults": defaults,
        "disk": [blob],
        "memory": {
            "layers": [blob],
            "devices": blob,
            "platform": {"runtime": "firecracker", "version": "1.16", "cpu": "any"},
            "system": {"kernel": "6.12", "modules": blob, "modules_bytes": 1, "agent": "a"},
        },
    });
    let snapshot = json!(serde_json::from_value::<Manifest>(snapshot).unwrap());
    let config = ImageConfig { defaults, cmd: Some(vec!["sh".into()]), ..ImageConfig::default() };
    let config = config.to_document(&[&layer]);

    let layers = vec![aenv_layers::Descriptor { size: 5, digest: layer.clone() }; 2];
    let blocks = overlaybd::manifest(b"{}", &layers, None);
    let noted = |key: &str, value: &str| {
        let mut manifest = blocks.clone();
        let key = format!("containerd.io/snapshot/overlaybd/{key}");
        manifest["layers"][1]["annotations"][key] = value.into();
        manifest
    };
    let (mut tars, mut entry) = (blocks.clone(), blocks["config"].clone());
    tars["layers"].as_array_mut().unwrap().iter_mut().for_each(|l| l["annotations"] = Value::Null);
    entry["platform"] = json!({"os": "linux", "architecture": "amd64", "variant": "v2"});
    let index = json!({"schemaVersion": 2, "manifests": [entry, blocks["config"]]});
    let variants = [
        noted("turbo-oci/target-digest", &layer),
        noted("acceleration-layer", "yes"),
        noted("blob-fs-type", "ext4"),
    ];
    let all = [snapshot, config, blocks, tars, index].into_iter().chain(variants);
    all.map(|document| document.to_string().into_bytes())
}
