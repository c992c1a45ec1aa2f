//! Tars and layouts made to order.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_disks::{Reserve, Scratch};
use aenv_image::{Image, OpenError, PullOptions, Registries};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};
use tempfile::TempDir;

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";

/// Runs a script with arguments, and returns what it printed.
pub fn sh(script: &str, arguments: &[&dyn AsRef<std::ffi::OsStr>]) -> String {
    let output = Command::new("sh").args(["-euc", script, "sh"]).args(arguments).output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{script}: {out}{err}");
    out.into_owned()
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Bytes that do not compress, the same for the same length.
pub fn noise(len: usize) -> Vec<u8> {
    let mut bytes: Vec<_> =
        (0..1 << 15).flat_map(|n: u32| Sha256::digest(n.to_le_bytes())).collect();
    bytes = bytes.repeat(len.div_ceil(bytes.len()));
    bytes.truncate(len);
    bytes
}

pub fn options() -> PullOptions {
    let (registries, scratch) = (Registries::default(), std::env::temp_dir());
    PullOptions {
        credentials: None,
        registries,
        scratch: Scratch { dir: scratch, reserve: Reserve(0) },
        plain: false,
    }
}

pub async fn open(source: &str) -> Result<Image, OpenError> {
    Image::open(&source.parse().unwrap(), &options()).await
}

#[track_caller]
pub fn assert_says<T>(result: Result<T, impl std::error::Error>, words: &str) {
    let said = aenv_types::causes(&result.err().expect("it should fail"));
    assert!(said.contains(words), "{said:?} lacks {words:?}");
}

/// Writes names as given, however wrong, and gives each entry a time of its own.
#[derive(Default)]
pub struct Tar {
    bytes: Vec<u8>,
    records: Vec<(String, Vec<u8>)>,
}

impl Tar {
    /// A PAX record for the next entry.
    pub fn with(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.records.push((key.to_owned(), value.as_ref().to_vec()));
        self
    }

    pub fn entry(mut self, kind: EntryType, path: &str, mode: u32, data: &[u8]) -> Self {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_mtime(1_000_000_000 + self.bytes.len() as u64);
        header.set_size(data.len() as u64);
        header.set_device_major(7).and(header.set_device_minor(300)).unwrap();
        if path.len() <= 100 {
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        } else {
            self = self.with("path", path);
        }
        header.set_cksum();
        let mut builder = tar::Builder::new(Vec::new());
        builder.append_pax_extensions(self.records.iter().map(|(k, v)| (&k[..], &v[..]))).unwrap();
        builder.append(&header, data).unwrap();
        self.bytes.extend_from_slice(builder.get_ref());
        self.records.clear();
        self
    }

    pub fn file(self, path: &str, data: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, 0o644, data.as_ref())
    }

    pub fn dir(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path, 0o755, &[])
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.with("linkpath", target).entry(EntryType::Symlink, path, 0o777, &[])
    }

    pub fn link(self, path: &str, target: &str) -> Self {
        self.with("linkpath", target).entry(EntryType::Link, path, 0, &[])
    }

    pub fn end(mut self) -> Vec<u8> {
        self.bytes.extend([0; 1024]);
        self.bytes
    }
}

pub struct Layout(TempDir);

impl Layout {
    pub fn empty() -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir_all(dir.path().join("blobs/sha256")).unwrap();
        fs::write(dir.path().join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        Self(dir)
    }

    /// One image, tagged `latest`, of these tars in gzip.
    pub fn of(tars: &[Vec<u8>]) -> Self {
        Self::edited(tars, |_, _| {})
    }

    /// The same, after `edit` has had the configuration and the layers' descriptors.
    pub fn edited(tars: &[Vec<u8>], edit: impl FnOnce(&mut Value, &mut Value)) -> Self {
        let layout = Self::empty();
        layout.tag(&[("latest", layout.image(tars, edit))]);
        layout
    }

    /// One layer, stored and named as given.
    pub fn raw(stored: &[u8], diff_id: &str) -> Self {
        let layout = Self::empty();
        let image = layout.image(&[vec![]], |config, layers| {
            config["rootfs"]["diff_ids"][0] = diff_id.into();
            layers[0] = layout.blob("application/vnd.oci.image.layer.v1.tar", stored);
        });
        layout.tag(&[("latest", image)]);
        layout
    }

    pub fn image(&self, tars: &[Vec<u8>], edit: impl FnOnce(&mut Value, &mut Value)) -> Value {
        let diff_ids: Vec<_> = tars.iter().map(|tar| digest(tar)).collect();
        let rootfs = json!({ "type": "layers", "diff_ids": diff_ids });
        let mut config = json!({ "os": "linux", "architecture": "amd64", "rootfs": rootfs });
        let kind = "application/vnd.oci.image.layer.v1.tar+gzip";
        let mut layers = tars.iter().map(|tar| self.blob(kind, &gzip(tar))).collect();
        edit(&mut config, &mut layers);
        let config = self.document("application/vnd.oci.image.config.v1+json", &config);
        let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers });
        self.document(MANIFEST, &manifest)
    }

    /// An index of images, each with its architecture in the variable `ARCH`.
    pub fn index(&self, architectures: &[&str]) -> Value {
        let entry = |architecture: &&str| {
            let mut entry = self.image(&[Tar::default().end()], |config, _| {
                config["architecture"] = (*architecture).into();
                config["config"] = json!({ "Env": [format!("ARCH={architecture}")] });
            });
            entry["platform"] = json!({ "os": "linux", "architecture": architecture });
            entry
        };
        let entries: Vec<_> = architectures.iter().map(entry).collect();
        self.document(
            INDEX,
            &json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": entries }),
        )
    }

    pub fn tag(&self, images: &[(&str, Value)]) {
        let named = images.iter().cloned().map(|(tag, mut entry)| {
            entry["annotations"] = json!({ "org.opencontainers.image.ref.name": tag });
            entry
        });
        let index = json!({ "schemaVersion": 2, "manifests": named.collect::<Vec<_>>() });
        fs::write(self.path().join("index.json"), index.to_string()).unwrap();
    }

    fn document(&self, kind: &str, document: &Value) -> Value {
        self.blob(kind, document.to_string().as_bytes())
    }

    pub fn blob(&self, kind: &str, bytes: &[u8]) -> Value {
        fs::write(self.blob_path(&digest(bytes)), bytes).unwrap();
        json!({ "mediaType": kind, "digest": digest(bytes), "size": bytes.len() })
    }

    pub fn blob_path(&self, digest: &str) -> PathBuf {
        self.path().join("blobs").join(digest.replace(':', "/"))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn source(&self) -> String {
        format!("oci:{}", self.path().display())
    }

    /// The tree that umoci unpacks, described.
    pub fn by_umoci(&self) -> String {
        let bundle = tempfile::tempdir().unwrap();
        let script = r#"umask 022; umoci raw unpack --image "$1:latest" "$2/rootfs" >&2
            python3 -c "$3" "$2/rootfs""#;
        sh(script, &[&self.path(), &bundle.path(), &include_str!("describe.py")])
    }
}
