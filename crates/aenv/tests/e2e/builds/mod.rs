//! Building templates.

mod bench;
mod cache;
mod comparison;
mod contexts;
mod dockerfiles;
mod fidelity;
mod logins;
mod meaning;

use std::fs;
use std::path::Path;
use std::process::Command;

use aenv_client::Sandbox;
use aenv_harness::{Image, Layer, Registry, Seed, Server};
use aenv_types::build::{BuildRequest, Failure, Tally};
use serde_json::json;

/// The flags of a server for which [`Hub`] is Docker Hub.
pub const MIRROR: [&str; 2] = ["--registry-mirror", "http://127.0.0.1:5000"];

/// A registry with stand-ins for the images that Dockerfiles usually name.
pub struct Hub(Registry);

impl Hub {
    pub async fn start() -> Self {
        let hub = Self(Registry::start().await);
        hub.push(&Image::distribution(), &["library/ubuntu:22.04", "e2bdev/base:latest"]);
        hub.push(&Image::of([Layer::busybox()]), &["library/busybox:latest"]);
        hub
    }

    fn push(&self, image: &Image, names: &[&str]) {
        let layout = tempfile::tempdir().unwrap();
        let image = image.write(layout.path());
        names.iter().for_each(|name| drop(self.0.push(&image, name)));
    }
}

fn write(dir: &Path, files: &[(&str, &str)]) {
    for (name, text) in files {
        fs::create_dir_all(dir.join(name).parent().unwrap()).unwrap();
        fs::write(dir.join(name), text).unwrap();
    }
}

/// Whether it succeeded, its standard output, and its standard error.
fn outcome(command: &mut Command) -> (bool, String, String) {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.success(), text(output.stdout), text(output.stderr))
}

pub fn request(name: &str, dockerfile: &str) -> BuildRequest {
    let (name, dockerfile) = (name.into(), dockerfile.into());
    BuildRequest { name, dockerfile, memory_mib: Some(256), lazy: true, ..BuildRequest::default() }
}

/// How it ended, and its log.
pub async fn build(
    server: &Server,
    request: &BuildRequest,
) -> (Result<Tally, Failure>, Vec<String>) {
    let (started, mut log) = (server.start_build(request).await.unwrap(), Vec::new());
    let ended = server.follow_build(&started.build, |line| log.push(line.text.clone())).await;
    (ended.unwrap(), log)
}

pub async fn sandbox(server: &Server, template: &str) -> Sandbox {
    let created = server.create(template, json!({"timeout": 3600})).await;
    created.unwrap_or_else(|error| panic!("{error:?}"))
}

async fn server_with_hub(seed: Seed) -> (Server, Hub) {
    (Server::with(seed, &MIRROR).await, Hub::start().await)
}
