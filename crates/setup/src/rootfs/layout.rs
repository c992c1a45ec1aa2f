//! Writing an OCI image layout.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::files::{self, At, FileError};

pub(super) const MARKER: &str = "oci-layout";
const RECIPE_ANNOTATION: &str = "aenv.recipe";

pub(super) struct Writer {
    dir: PathBuf,
}

pub(super) struct Layer {
    descriptor: Value,
    diff_id: String,
}

/// Whether `dir` was made from this recipe and still has every blob at its full size.
pub(super) fn holds(dir: &Path, fingerprint: &str) -> bool {
    let blob = |descriptor: &Value| {
        let path = blob_path(dir, descriptor["digest"].as_str()?);
        (path.metadata().ok()?.len() == descriptor["size"].as_u64()?).then_some(path)
    };
    let whole = || {
        let index = read(dir.join("index.json"))?;
        let manifest = read(blob(&index["manifests"][0])?)?;
        let mut blobs = manifest["layers"].as_array()?.iter().chain([&manifest["config"]]);
        let current = index["annotations"][RECIPE_ANNOTATION] == fingerprint;
        Some(current && blobs.all(|descriptor| blob(descriptor).is_some()))
    };
    whole().unwrap_or(false)
}

fn read(path: PathBuf) -> Option<Value> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn layers(dir: &Path) -> Option<Vec<Layer>> {
    let document = |descriptor: &Value| read(blob_path(dir, descriptor["digest"].as_str()?));
    let manifest = document(&read(dir.join("index.json"))?["manifests"][0])?;
    let config = document(&manifest["config"])?;
    let pairs = manifest["layers"].as_array()?.iter().zip(config["rootfs"]["diff_ids"].as_array()?);
    let layer = |(descriptor, diff_id): (&Value, &Value)| {
        Some(Layer { descriptor: descriptor.clone(), diff_id: diff_id.as_str()?.to_owned() })
    };
    pairs.map(layer).collect()
}

impl Layer {
    fn path(&self, dir: &Path) -> PathBuf {
        blob_path(dir, self.descriptor["digest"].as_str().unwrap_or_default())
    }
}

fn blob_path(dir: &Path, digest: &str) -> PathBuf {
    dir.join("blobs").join(digest.replace(':', "/"))
}

fn digest(hash: Sha256) -> String {
    format!("sha256:{}", hex::encode(hash.finalize()))
}

impl Writer {
    pub fn create(dir: &Path) -> Result<Self, FileError> {
        for dir in [dir.to_owned(), dir.join("blobs"), dir.join("blobs/sha256")] {
            files::make_dir(&dir)?;
        }
        Ok(Self { dir: dir.to_owned() })
    }

    pub fn add_layer(&self, tar: impl Read) -> io::Result<Layer> {
        let partial = self.dir.join("partial");
        let mut plain = Hashing::new(zstd::Encoder::new(Hashing::new(File::create(&partial)?), 1)?);
        io::copy(&mut io::BufReader::with_capacity(1 << 20, tar), &mut plain)?;
        let Hashing { inner: file, hash } = plain.inner.finish()?;
        file.sync_all()?;
        files::set_mode(&partial, 0o644).map_err(io::Error::other)?;
        let (stored, size) = (digest(hash), file.metadata()?.len());
        fs::rename(partial, blob_path(&self.dir, &stored))?;
        let kind = "application/vnd.oci.image.layer.v1.tar+zstd";
        let descriptor = json!({ "mediaType": kind, "digest": stored, "size": size });
        Ok(Layer { descriptor, diff_id: digest(plain.hash) })
    }

    /// Takes over another layout's layers, and where it can, their very files.
    pub fn share_layers(&self, other: &Path) -> Result<Vec<Layer>, FileError> {
        let layers =
            layers(other).ok_or(io::ErrorKind::InvalidData).at("read the layout", other)?;
        for layer in &layers {
            let (from, to) = (layer.path(other), layer.path(&self.dir));
            if fs::hard_link(&from, &to).is_err() {
                fs::copy(&from, &to).at("copy", &from)?;
                files::sync(&to)?;
            }
        }
        Ok(layers)
    }

    pub fn read_layer(&self, layer: &Layer) -> Result<impl Read, FileError> {
        let path = layer.path(&self.dir);
        File::open(&path).and_then(zstd::Decoder::new).at("read", &path)
    }

    pub fn finish(
        self,
        layers: &[Layer],
        settings: &Value,
        fingerprint: &str,
    ) -> Result<(), FileError> {
        const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
        let diff_ids: Vec<_> = layers.iter().map(|layer| &layer.diff_id).collect();
        let config = json!({
            "architecture": "amd64",
            "os": "linux",
            "config": settings,
            "rootfs": { "type": "layers", "diff_ids": diff_ids },
        });
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": self.add_document("application/vnd.oci.image.config.v1+json", &config)?,
            "layers": layers.iter().map(|layer| &layer.descriptor).collect::<Vec<_>>(),
        });
        let mut entry = self.add_document(MANIFEST, &manifest)?;
        entry["annotations"] = json!({ "org.opencontainers.image.ref.name": "latest" });
        let index = json!({
            "schemaVersion": 2,
            "manifests": [entry],
            "annotations": { RECIPE_ANNOTATION: fingerprint },
        });
        files::publish(&self.dir.join(MARKER), br#"{"imageLayoutVersion":"1.0.0"}"#)?;
        files::publish(&self.dir.join("index.json"), index.to_string().as_bytes())
    }

    fn add_document(&self, kind: &str, document: &Value) -> Result<Value, FileError> {
        let text = document.to_string();
        let digest = digest(Sha256::new_with_prefix(&text));
        files::publish(&blob_path(&self.dir, &digest), text.as_bytes())?;
        Ok(json!({ "mediaType": kind, "digest": digest, "size": text.len() }))
    }
}

struct Hashing<W> {
    inner: W,
    hash: Sha256,
}

impl<W> Hashing<W> {
    fn new(inner: W) -> Self {
        Self { inner, hash: Sha256::new() }
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.hash.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_layout_is_valid_and_holds_only_while_whole_and_of_its_recipe() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = scratch.path().join("layout");
        let writer = Writer::create(&dir).unwrap();
        let layer = writer.add_layer(&[0; 1024][..]).unwrap();
        let blob = blob_path(&dir, layer.descriptor["digest"].as_str().unwrap());
        writer.finish(&[layer], &json!({}), "one").unwrap();

        let from = format!("oci:{}:latest", dir.display());
        let to = format!("oci:{}/copy:latest", scratch.path().display());
        assert!(
            Command::new("skopeo").args(["copy", "-q", &from, &to]).status().unwrap().success()
        );
        assert!(holds(&dir, "one"));
        assert!(!holds(&dir, "another"));
        fs::write(blob, "").unwrap();
        assert!(!holds(&dir, "one"));
    }
}
