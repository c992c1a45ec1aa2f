//! Exports over layers that are in the shared store.

use std::fs;
use std::os::unix::fs::FileExt;

use aenv_disks::{Fault, import_file};
use aenv_types::BlobId;

use crate::fixture::{PAGE, SIZE, Scratch, noise, open, open_path, read};
use crate::{MIB, cold, start_shared};

#[tokio::test]
async fn exports_run_on_through_an_upload_and_start_on_a_machine_that_has_nothing() {
    let (daemon, bytes) = (start_shared(Scratch::new()).await, noise(1, 2 * MIB));
    let (layers, devices) = (daemon.layer(&[], 0, &bytes).await, BlobId::random());
    daemon.store.put(&devices, &bytes[..200_000]).unwrap();
    let drive = daemon.disks.drive(&layers, SIZE).await.unwrap();
    let memory = daemon.disks.shared(&layers, SIZE).await.unwrap();

    let all = [layers[0].clone(), devices.clone()];
    daemon.disks.sync(&all).await.and(daemon.disks.upload(&all).await).unwrap();
    assert_eq!(daemon.store.list().unwrap(), []);
    assert!(read(&open(&drive), 0, 2 * MIB) == bytes);
    // Sandboxes from before and after the upload share their pages.
    assert_eq!(daemon.disks.shared(&layers, SIZE).await.unwrap().path(), memory.path());
    assert_eq!(daemon.disks.usage().await.unwrap().fetched_bytes, 0);

    let daemon = cold(daemon).await;
    assert!(daemon.disks.read_small(&devices).await.unwrap() == bytes[..200_000]);
    assert!(daemon.read(&layers, 0, 2 * MIB).await == bytes);
    assert_eq!(daemon.disks.list().await.unwrap().len(), 2);
    daemon.disks.remove(&all).await.unwrap();
    assert_eq!(daemon.disks.list().await.unwrap(), []);
    assert_eq!(daemon.disks.usage().await.unwrap().cache_bytes, 0);
    let error = daemon.disks.drive(&layers, SIZE).await.unwrap_err();
    assert_eq!((error.fault(), error.blob()), (Some(Fault::Missing), Some(&layers[0])));
    daemon.stop().await;
}

#[tokio::test]
async fn after_a_prefetch_opening_and_reading_many_layers_takes_no_request() {
    let (daemon, bytes) = (start_shared(Scratch::new()).await, noise(1, MIB));
    let mut layers = Vec::new();
    for depth in 0..12 {
        layers = daemon.layer(&layers, depth << 20, &bytes).await;
    }
    let work = async |daemon: &crate::Daemon| {
        for depth in [3, 7] {
            let at = (depth << 20) + 500_000 / PAGE * PAGE;
            assert!(daemon.read(&layers, at as u64, PAGE).await == bytes[at % MIB..][..PAGE]);
        }
    };
    let (trace, saved) = (daemon.disks.start_trace(&layers).await.unwrap(), BlobId::random());
    work(&daemon).await;
    trace.finish(&saved).await.unwrap();
    daemon.disks.upload(&[&layers[..], std::slice::from_ref(&saved)].concat()).await.unwrap();

    let daemon = cold(daemon).await;
    work(&daemon).await;
    assert!(daemon.disks.usage().await.unwrap().requests <= 2 * 12 + 2);

    let daemon = cold(daemon).await;
    daemon.disks.prefetch(&saved).await.unwrap();
    let before = daemon.disks.usage().await.unwrap();
    work(&daemon).await;
    daemon.disks.prefetch(&saved).await.unwrap();
    assert_eq!(daemon.disks.usage().await.unwrap().requests, before.requests);
    assert!(before.fetched_bytes < 3 * MIB as u64);
    daemon.stop().await;
}

#[tokio::test]
async fn damage_in_the_shared_store_fails_reads_and_exports() {
    let daemon = start_shared(Scratch::new()).await;
    let layers = daemon.layer(&[], 0, &noise(1, MIB)).await;
    daemon.disks.upload(&layers).await.unwrap();
    let object =
        open_path(&daemon.scratch.dir.path().join("shared/packed").join(layers[0].as_str()));
    object.write_all_at(b"damage", 300_000).unwrap();

    let daemon = cold(daemon).await;
    let drive = daemon.disks.drive(&layers, SIZE).await.unwrap();
    assert!(open(&drive).read_exact_at(&mut vec![0; MIB], 0).is_err());
    object.set_len(400_000).unwrap();
    let daemon = cold(daemon).await;
    let disks = &daemon.disks;
    for error in [disks.drive(&layers, SIZE).await.err(), disks.verify(&layers[0]).await.err()] {
        let error = error.unwrap();
        assert_eq!((error.fault(), error.blob()), (Some(Fault::Corrupt), Some(&layers[0])));
    }
    daemon.stop().await;
}

#[tokio::test]
async fn on_a_full_disk_reads_go_on_new_blobs_are_refused_and_the_cache_leaves_some_room() {
    let (daemon, bytes) = (start_shared(Scratch::small()).await, noise(1, 3 * MIB));
    let (file, layers) = (daemon.scratch.dir.path().join("file"), [BlobId::random()]);
    fs::write(&file, &bytes).unwrap();
    import_file(&daemon.store, &layers[0], &file).unwrap();
    daemon.disks.upload(&layers).await.unwrap();

    let daemon = cold(daemon).await;
    let ballast = daemon.scratch.config.store.join("ballast");
    fs::write(&ballast, vec![1; 3 * MIB]).unwrap();
    // Backwards and one at a time, as fetches that end together can each take a slot of that room.
    let drive = daemon.disks.drive(&layers, SIZE).await.unwrap();
    for (at, piece) in bytes.chunks(16 * PAGE).enumerate().rev() {
        assert!(read(&open(&drive), (at * piece.len()) as u64, piece.len()) == piece);
    }
    let usage = daemon.disks.usage().await.unwrap();
    assert!(usage.cache_bytes > 0 && usage.free_bytes > 0, "{usage:?}");

    assert!(fs::write(&ballast, vec![1; 4 * MIB]).is_err());
    assert!(daemon.read(&layers, 0, 3 * MIB).await == bytes);
    let error = daemon.disks.merge(&layers, &BlobId::random(), true).await.unwrap_err();
    assert_eq!((error.fault(), daemon.scratch.staged()), (Some(Fault::Full), 0), "{error}");
    daemon.stop().await;
}
