//! The daemon's calls about blobs, with a directory as the shared store. These tests need root.
#![cfg(test)]

mod copies;
#[expect(dead_code, reason = "the daemon's own tests use the rest")]
#[path = "../daemon/fixture.rs"]
mod fixture;
mod remote;

use aenv_disks::{Location, SharedStore};

use crate::fixture::{Daemon, Scratch};

const MIB: usize = 1 << 20;

async fn start_shared(mut scratch: Scratch) -> Daemon {
    let location = Location::Directory(scratch.dir.path().join("shared"));
    scratch.config.shared = Some(SharedStore::new(location, "me".into()));
    Daemon::start_in(scratch).await
}

/// The same daemon on a machine that has nothing.
async fn cold(daemon: Daemon) -> Daemon {
    let scratch = daemon.stop().await;
    for dir in ["cache", "blobs"] {
        std::fs::remove_dir_all(scratch.config.store.join(dir)).unwrap();
    }
    Daemon::start_in(scratch).await
}
