//! Drives of either export, over a store that does not answer.

use std::os::unix::fs::FileExt;
use std::time::Duration;
use std::{fs, thread};

use aenv_store::{Location, SharedStore};

use crate::fixture::{Daemon, Direct, PAGE, Scratch, noise, open, read};

/// More than the daemon has threads for the kernel, and fewer than a device has in flight.
const READERS: usize = 48;

#[tokio::test]
async fn reads_that_wait_for_the_store_hold_up_nothing_else_and_then_get_their_bytes() {
    let mut scratch = Scratch::new();
    let (shared, away) = (scratch.dir.path().join("shared"), scratch.dir.path().join("away"));
    let mut store = SharedStore::new(Location::Directory(shared.clone()), "test".into());
    store.patience = Duration::from_secs(120);
    scratch.config.shared = Some(store);
    let daemon = Daemon::start_in(scratch).await;
    let mut model = noise(1, 2 << 20);
    let far = daemon.layer(&[], 0, &model).await;
    daemon.disks.upload(&far).await.unwrap();
    let scratch = daemon.stop().await;
    fs::remove_dir_all(scratch.config.store.join("cache")).unwrap();
    let daemon = Daemon::start_in(scratch).await;
    let (drive, other) = (daemon.drive(&far).await, daemon.drive(&far).await);
    fs::rename(&shared, &away).unwrap();

    let misses = async || daemon.disks.usage().await.unwrap().misses as usize;
    let before = misses().await;
    let offsets = (0..READERS).map(|reader| (1 << 19) + reader * 4 * PAGE);
    let readers = offsets.map(|offset| {
        let file = Direct::open(&drive);
        (offset, thread::spawn(move || file.read(offset as u64, PAGE).unwrap()))
    });
    let readers: Vec<_> = readers.collect();
    // The rest of this sector is far away too.
    let (file, odd) = (open(&other), (3 << 19) + 7);
    let writer = thread::spawn(move || file.write_all_at(b"odd", odd as u64).unwrap());
    aenv_harness::eventually("all are waiting", async || misses().await > before + READERS).await;

    let near = daemon.layer(&[], 0, b"near").await;
    assert_eq!(read(&open(&daemon.drive(&near).await), 0, 4), b"near");
    Direct::open(&drive).write(&[7; PAGE], 0).unwrap();
    assert_eq!(drive.seal().await.unwrap().len(), 2);
    assert!(!writer.is_finished() && readers.iter().all(|(_, reader)| !reader.is_finished()));

    fs::rename(&away, &shared).unwrap();
    for (offset, reader) in readers {
        assert!(reader.join().unwrap() == model[offset..][..PAGE]);
    }
    writer.join().unwrap();
    model[odd..][..3].copy_from_slice(b"odd");
    assert!(daemon.read(&other.seal().await.unwrap(), 0, model.len()).await == model);
    daemon.stop().await;
}
