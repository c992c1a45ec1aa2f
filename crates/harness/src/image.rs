//! Small OCI images, written by the test.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

use crate::output_of;

const WORKLOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/workload"));
/// Debian's and Ubuntu's `busybox-static`.
const BUSYBOX: &str = "/bin/busybox";

#[derive(Clone, Debug, Default)]
pub struct Layer(Vec<(String, Header, Vec<u8>)>);

impl Layer {
    fn with(mut self, path: &str, kind: EntryType, mode: u32, contents: Vec<u8>) -> Self {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        self.0.push((path.trim_start_matches('/').to_owned(), header, contents));
        self
    }

    pub fn file(self, path: &str, mode: u32, contents: impl Into<Vec<u8>>) -> Self {
        self.with(path, EntryType::Regular, mode, contents.into())
    }

    pub fn link(self, path: &str, target: &str) -> Self {
        self.with(path, EntryType::Symlink, 0o777, target.into())
    }

    /// A copy of the host's `program` at `path`, with the libraries that it needs.
    pub fn program(mut self, path: &str, program: impl AsRef<Path>) -> Self {
        let listed = Command::new("ldd").arg(program.as_ref()).output().unwrap().stdout;
        let listed = String::from_utf8(listed).unwrap();
        let libraries = listed.split_whitespace().filter(|word| word.starts_with('/'));
        for library in BTreeSet::from_iter(libraries) {
            if !self.0.iter().any(|(had, ..)| had == &library[1..]) {
                self = self.file(library, 0o755, fs::read(library).unwrap());
            }
        }
        self.file(path, 0o755, fs::read(program).unwrap())
    }

    /// A copy of the host's directory `source` at `path`.
    pub fn tree(mut self, path: &str, source: &Path) -> Self {
        for entry in fs::read_dir(source).unwrap().map(Result::unwrap) {
            let (path, source) = (format!("{path}/{}", entry.file_name().display()), entry.path());
            self = match fs::read_link(&source) {
                Ok(target) => self.link(&path, target.to_str().unwrap()),
                Err(_) if source.is_dir() => self.tree(&path, &source),
                Err(_) => self.copy(&path, &source),
            };
        }
        self
    }

    /// A copy of the host's file `source` at `path`. It keeps the time of the last change, without
    /// which Python would take its bytecode to be stale.
    pub fn copy(self, path: &str, source: &Path) -> Self {
        let mut layer = self.file(path, 0o644, fs::read(source).unwrap());
        let (_, header, _) = layer.0.last_mut().unwrap();
        header.set_mtime(fs::metadata(source).unwrap().mtime().cast_unsigned());
        layer
    }

    /// Busybox with all its commands, and so a shell that is not bash.
    pub fn busybox() -> Self {
        let commands = output_of(Command::new(BUSYBOX).arg("--list"));
        let layer = Self::default().program(BUSYBOX, BUSYBOX);
        let commands = commands.lines().filter(|&command| command != "busybox");
        commands.fold(layer, |layer, command| layer.link(&format!("bin/{command}"), "busybox"))
    }

    fn tar(&self) -> Vec<u8> {
        let mut tar = tar::Builder::new(Vec::new());
        for (path, header, contents) in &self.0 {
            let mut header = header.clone();
            if header.entry_type() == EntryType::Symlink {
                tar.append_link(&mut header, path, str::from_utf8(contents).unwrap()).unwrap();
            } else {
                header.set_size(contents.len() as u64);
                tar.append_data(&mut header, path, &contents[..]).unwrap();
            }
        }
        tar.into_inner().unwrap()
    }
}

#[derive(Clone, Debug)]
pub struct Image {
    layers: Vec<Layer>,
    config: Value,
    architecture: &'static str,
}

impl Image {
    pub fn of(layers: impl IntoIterator<Item = Layer>) -> Self {
        Self { layers: layers.into_iter().collect(), config: json!({}), architecture: "amd64" }
    }

    /// Busybox, and `/bin/workload`, which counts in memory while it writes to disk.
    pub fn tiny() -> Self {
        Self::of([Layer::busybox().file("bin/workload", 0o755, WORKLOAD)])
    }

    /// Stands in for a distribution's image: bash, busybox, accounts and a profile, and no sudo.
    pub fn distribution() -> Self {
        let profile = "PATH=/usr/bin:/bin\nfor f in /etc/profile.d/*; do . $f; done\n";
        let layer = Layer::busybox()
            .program("bin/bash", "/bin/bash")
            .program("usr/bin/install", "/usr/bin/install")
            .link("usr/bin/env", "/bin/busybox")
            .file("etc/passwd", 0o644, "root:x:0:0:root:/root:/bin/bash\n")
            .file("etc/group", 0o644, "root:x:0:\n")
            .file("etc/profile", 0o644, profile)
            .file("etc/skel/.bashrc", 0o644, "# from the skeleton\n")
            .file("root/.bashrc", 0o644, "")
            .with("tmp", EntryType::Directory, 0o1777, Vec::new());
        Self::of([layer]).config(json!({"Cmd": ["/bin/bash"], "Env": ["FROM_IMAGE=yes"]}))
    }

    pub fn and(mut self, layer: Layer) -> Self {
        self.layers.push(layer);
        self
    }

    /// Sets the image's configuration: `Env`, `User`, `WorkingDir` and so on.
    pub fn config(self, config: Value) -> Self {
        Self { config, ..self }
    }

    /// Changes only what the configuration claims.
    pub fn architecture(self, architecture: &'static str) -> Self {
        Self { architecture, ..self }
    }

    /// Writes an OCI layout, and returns the reference to pull.
    pub fn write(&self, dir: &Path) -> String {
        let blobs = dir.join("blobs/sha256");
        fs::create_dir_all(&blobs).unwrap();
        let blob = |kind: &str, bytes: &[u8]| {
            let digest = hex::encode(Sha256::digest(bytes));
            fs::write(blobs.join(&digest), bytes).unwrap();
            let kind = format!("application/vnd.oci.image.{kind}");
            json!({"mediaType": kind, "digest": format!("sha256:{digest}"), "size": bytes.len()})
        };
        let layers: Vec<_> =
            self.layers.iter().map(|layer| blob("layer.v1.tar", &layer.tar())).collect();
        let rootfs = json!({"type": "layers", "diff_ids": layers.iter().map(|l| &l["digest"]).collect::<Vec<_>>()});
        let config = json!({"architecture": self.architecture, "os": "linux", "config": self.config, "rootfs": rootfs});
        let config = blob("config.v1+json", config.to_string().as_bytes());
        let manifest = json!({"schemaVersion": 2, "config": config, "layers": layers});
        let mut manifest = blob("manifest.v1+json", manifest.to_string().as_bytes());
        manifest["annotations"] = json!({"org.opencontainers.image.ref.name": "latest"});
        let index = json!({"schemaVersion": 2, "manifests": [manifest]});
        fs::write(dir.join("index.json"), index.to_string()).unwrap();
        fs::write(dir.join("oci-layout"), r#"{"imageLayoutVersion": "1.0.0"}"#).unwrap();
        format!("oci:{}:latest", dir.display())
    }
}
