//! What lies where in a server's directory.

use std::io;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

pub const DEFAULT: &str = "/var/lib/aenv";
/// The name of the authority, in [`DataDir::authorities`], behind the server's own HTTPS.
pub const SERVER_AUTHORITY: &str = "server";

/// A server's data directory. Other users may enter it for the key, address and certificate.
/// Everything else is under `private`.
#[derive(Clone, Debug)]
pub struct DataDir(PathBuf);

impl DataDir {
    pub fn new(given: Option<&Path>) -> io::Result<Self> {
        let path = given.unwrap_or(Path::new(DEFAULT));
        path.canonicalize().or_else(|_| std::path::absolute(path)).map(Self)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// A short name that no other data directory on the host has.
    pub fn instance(&self) -> String {
        hex::encode(&Sha256::digest(self.0.as_os_str().as_encoded_bytes())[..4])
    }

    pub fn key(&self) -> PathBuf {
        self.0.join("api-key")
    }

    /// The file that says where the running server listens.
    pub fn address(&self) -> PathBuf {
        self.0.join("server.json")
    }

    /// What clients must trust when the server makes its own certificate.
    pub fn certificate(&self) -> PathBuf {
        self.0.join("ca.crt")
    }

    pub fn private(&self) -> PathBuf {
        self.0.join("private")
    }

    pub fn catalog(&self) -> PathBuf {
        self.private().join("catalog.db")
    }

    /// The file that holds this server's node id in a cluster.
    pub fn node_id(&self) -> PathBuf {
        self.private().join("node-id")
    }

    pub fn store(&self) -> PathBuf {
        self.private().join("store")
    }

    /// The file that remembers the shared store and the cache's size.
    pub fn storage(&self) -> PathBuf {
        self.private().join("storage.json")
    }

    pub fn daemon_config(&self) -> PathBuf {
        self.run().join("disks.json")
    }

    pub fn volumes(&self) -> PathBuf {
        self.private().join("volumes")
    }

    pub fn authorities(&self) -> PathBuf {
        self.private().join("authorities")
    }

    pub fn kernel(&self) -> PathBuf {
        self.private().join("kernel")
    }

    pub fn programs(&self) -> PathBuf {
        self.private().join("bin")
    }

    /// The images that `aenv setup` makes.
    pub fn images(&self) -> PathBuf {
        self.private().join("images")
    }

    /// Sockets, mounts and scratch files, none of which outlives the server.
    pub fn run(&self) -> PathBuf {
        self.private().join("run")
    }
}
