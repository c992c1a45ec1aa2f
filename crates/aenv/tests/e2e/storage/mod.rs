//! The shared store, the cache, and their upkeep. Tests that need MinIO have `minio_` in their names.

mod archives;
mod backups;
mod cache;
mod chains;
mod failures;
mod full;
mod levels;
mod loading;
mod stalls;

use std::fs;
use std::process::Stdio;

use aenv_client::Sandbox;
use aenv_harness::storage::SharedStore;
use aenv_harness::{Seed, Server, Shell, output_of};
use serde_json::Value;

use crate::replies::AsRows;

async fn server_with(store: &SharedStore, flags: &[&str]) -> Server {
    Server::with(Seed::Tiny, &[&["--store", store.location()], flags].concat()).await
}

/// The output of a command that must succeed.
fn aenv(server: &Server, args: &[&str]) -> String {
    output_of(server.cli().args(args)).trim_end().to_owned()
}

fn aenv_json(server: &Server, args: &[&str]) -> Value {
    serde_json::from_str(&aenv(server, args)).unwrap()
}

/// All that a command says, which must fail.
#[track_caller]
fn refusal(server: &Server, args: &[&str]) -> String {
    let output = server.cli().args(args).stdin(Stdio::null()).output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(1), "{args:?}: {said}");
    said
}

#[track_caller]
fn assert_says(said: &str, words: &str) {
    assert!(said.contains(words), "{words:?} is not in {said}");
}

/// Stops the server, and deletes its local blobs and its cache.
fn lose_local_blobs(server: &mut Server) {
    server.stop();
    fs::remove_dir_all(server.dir().join("private/store")).unwrap();
}

/// Random files in a guest's memory, on its disk, and on their way there.
pub struct Files(String);

impl Files {
    const PATHS: &str = "/dev/shm/kept /synced /cached";

    pub async fn write(sandbox: &Sandbox) -> Self {
        let paths = Self::PATHS;
        let write = format!("for f in {paths}; do head -c 1500000 /dev/urandom > $f; done");
        Self(sandbox.sh(&format!("{write}; sync /synced; md5sum {paths}")).await)
    }

    /// Also after the guest has forgotten what it had read of its disk.
    pub async fn check(&self, sandbox: &Sandbox) {
        let sums = format!("md5sum {}", Self::PATHS);
        let twice =
            sandbox.sh(&format!("{sums}; sync; echo 3 > /proc/sys/vm/drop_caches; {sums}")).await;
        assert_eq!(twice, format!("{0}\n{0}", self.0));
    }
}

/// Deletes every sandbox, snapshot and template, and collects.
async fn assert_empties(server: &Server, store: &SharedStore) {
    assert_ne!(store.blobs().len(), 0);
    for id in aenv(server, &["list", "--quiet"]).lines() {
        server.sandbox_named(id).await.kill().await.unwrap();
    }
    let (snapshots, templates) =
        (server.snapshots(None).await.rows().unwrap(), server.templates().await.rows().unwrap());
    let names = snapshots.iter().map(|snapshot| &snapshot["snapshotID"]);
    for name in names.chain(templates.iter().map(|template| &template["templateID"])) {
        server.delete_template(name.as_str().unwrap()).await.unwrap();
    }
    aenv(server, &["gc"]);
    assert_eq!(store.blobs(), [""; 0].map(std::path::PathBuf::from));
    assert_eq!(server.blobs().len(), 1, "only the kernel's modules are left here");
    assert_eq!(aenv_json(server, &["df"])["stored"]["blobs"], 0);
}
