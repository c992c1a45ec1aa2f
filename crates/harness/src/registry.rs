//! A real registry on loopback.

use std::process::{Command, Stdio};

use serde_json::json;

use crate::{Background, eventually, isolate, output_of};

const ADDRESS: &str = "127.0.0.1:5000";

#[derive(Debug)]
pub struct Registry {
    _process: Background,
    _dir: tempfile::TempDir,
}

impl Registry {
    pub async fn start() -> Self {
        isolate();
        let dir = tempfile::tempdir().unwrap();
        let storage = json!({"filesystem": {"rootdirectory": dir.path()}});
        let config = json!({"version": "0.1", "storage": storage, "http": {"addr": ADDRESS}});
        let file = dir.path().join("config.yml");
        std::fs::write(&file, config.to_string()).unwrap();
        let mut command = Command::new("docker-registry");
        let process = Background::spawn(
            command.arg("serve").arg(file).stdout(Stdio::null()).stderr(Stdio::null()),
        );
        eventually("the registry listens", async || std::net::TcpStream::connect(ADDRESS).is_ok())
            .await;
        Self { _process: process, _dir: dir }
    }

    /// Copies an `oci:` image into it, and returns the reference to pull.
    pub fn push(&self, image: &str, name: &str) -> String {
        let reference = format!("{ADDRESS}/{name}");
        let copy = ["copy", "--insecure-policy", "--dest-tls-verify=false", image];
        output_of(Command::new("skopeo").args(copy).arg(format!("docker://{reference}")));
        reference
    }
}
