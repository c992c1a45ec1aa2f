//! A real registry, on every address of the test's namespace.

mod front;

use std::process::{Command, Stdio};

use serde_json::json;

pub use self::front::{Front, State};
use crate::{Background, eventually, isolate, output_of};

pub const ADDRESS: &str = "127.0.0.1:5000";

#[derive(Debug)]
pub struct Registry {
    process: Option<Background>,
    dir: tempfile::TempDir,
}

impl Registry {
    pub async fn start() -> Self {
        isolate();
        let dir = tempfile::tempdir().unwrap();
        let storage = json!({"filesystem": {"rootdirectory": dir.path()}});
        let config =
            json!({"version": "0.1", "storage": storage, "http": {"addr": "0.0.0.0:5000"}});
        std::fs::write(dir.path().join("config.yml"), config.to_string()).unwrap();
        let mut registry = Self { process: None, dir };
        registry.restart().await;
        registry
    }

    /// Kills the registry, and keeps its images.
    pub fn stop(&mut self) {
        self.process = None;
    }

    pub async fn restart(&mut self) {
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(self.dir.path().join("config.yml"));
        self.process = Some(Background::spawn(command.stdout(Stdio::null()).stderr(Stdio::null())));
        eventually("the registry listens", async || std::net::TcpStream::connect(ADDRESS).is_ok())
            .await;
    }

    /// Copies an `oci:` image into it, and returns the reference to pull.
    pub fn push(&self, image: &str, name: &str) -> String {
        let reference = format!("{ADDRESS}/{name}");
        let copy = ["copy", "--insecure-policy", "--dest-tls-verify=false", image];
        output_of(Command::new("skopeo").args(copy).arg(format!("docker://{reference}")));
        reference
    }
}
