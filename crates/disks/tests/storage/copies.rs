//! Merging layers, and copying them out and in.

use std::io::Write;
use std::os::unix::fs::FileExt;
use std::{fs, slice};

use aenv_disks::{Fault, import_layer};
use aenv_types::BlobId;
use rustix::fs::{FallocateFlags, fallocate};

use crate::fixture::{Daemon, PAGE, SIZE, Scratch, noise, open, open_path};
use crate::{MIB, cold, start_shared};

/// Layers of writes and discards within the first mebibyte, over one that fills it, and its bytes.
async fn history(daemon: &Daemon, depth: usize) -> (Vec<BlobId>, Vec<u8>) {
    let (mut model, mut layers) = (noise(0, MIB), Vec::new());
    let drive = daemon.disks.drive(&daemon.layer(&[], 0, &model).await, SIZE).await.unwrap();
    let file = open(&drive);
    for (seed, step) in (1..).zip(noise(9, depth * 4 * 2).chunks(2)) {
        let (at, length) = (usize::from(step[0]) * 3584, (usize::from(step[1]) + 1) * 512);
        if seed % 2 == 0 {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(&file, punch, at as u64, length as u64).unwrap();
            model[at..at + length].fill(0);
        } else {
            model[at..at + length].copy_from_slice(&noise(seed, length));
            file.write_all_at(&model[at..at + length], at as u64).unwrap();
        }
        if seed % 4 == 0 {
            layers = drive.seal().await.unwrap();
        }
    }
    (layers, model)
}

#[tokio::test]
async fn any_run_of_layers_merges_into_one_that_reads_the_same() {
    let daemon = start_shared(Scratch::new()).await;
    let (layers, model) = history(&daemon, 5).await;
    daemon.disks.upload(&layers).await.unwrap();
    let daemon = cold(daemon).await;
    for start in 0..layers.len() {
        for end in start + 1..=layers.len() {
            let into = BlobId::random();
            daemon.disks.merge(&layers[start..end], &into, start == 0).await.unwrap();
            let merged = [&layers[..start], &[into], &layers[end..]].concat();
            assert!(daemon.read(&merged, 0, MIB).await == model, "{start}..{end}");
            assert_eq!(daemon.disks.stack_size(&merged).await.unwrap(), SIZE);
        }
    }
    daemon.stop().await;
}

#[tokio::test]
async fn layers_are_copied_out_in_each_form_and_back_in() {
    let daemon = start_shared(Scratch::new()).await;
    let (layers, model) = history(&daemon, 3).await;
    let (disks, path) = (&daemon.disks, daemon.scratch.dir.path().join("out"));
    let plain = fs::read(daemon.scratch.blob(&layers[0])).unwrap();
    disks.upload(&layers).await.unwrap();
    disks.copy_out(&layers[0], &path).await.unwrap();
    assert!(fs::read(&path).unwrap() == plain);
    disks.flatten(&layers, MIB as u64, &path).await.unwrap();
    assert!(fs::read(&path).unwrap() == model);

    let export =
        async || disks.export_overlaybd(&layers[1..], false, 2 * SIZE, &layers[1], &path).await;
    let descriptor = export().await.unwrap();
    assert_eq!(export().await.unwrap(), descriptor);
    descriptor.verify(&fs::read(&path).unwrap()).unwrap();
    let imported = [layers[0].clone(), BlobId::random()];
    import_layer(&daemon.store, Default::default(), &imported[1], &path).unwrap();
    assert!(daemon.read(&imported, 0, MIB).await == model);
    assert_eq!(disks.stack_size(&imported).await.unwrap(), 2 * SIZE);

    // Damage that only the ZFile's own checksums show.
    open_path(&path).write_all_at(b"damage", 20_000).unwrap();
    assert!(import_layer(&daemon.store, Default::default(), &BlobId::random(), &path).is_err());
    let (staged, damaged) = (daemon.store.stage().unwrap(), BlobId::random());
    staged.file().write_all(&fs::read(&path).unwrap()).unwrap();
    daemon.store.commit(&staged, &damaged).unwrap();
    let error = disks.flatten(slice::from_ref(&damaged), SIZE, &path).await.unwrap_err();
    assert_eq!((error.fault(), error.blob()), (Some(Fault::Corrupt), Some(&damaged)));
    daemon.stop().await;
}

#[tokio::test]
async fn no_copy_hides_damage_in_a_local_layer() {
    let daemon = Daemon::start().await;
    let layers = daemon.layer(&[], 0, &noise(1, MIB)).await;
    let (disks, path) = (&daemon.disks, daemon.scratch.dir.path().join("out"));
    disks.sync(&layers).await.and(disks.verify(&layers[0]).await).unwrap();
    open_path(&daemon.scratch.blob(&layers[0])).write_all_at(b"damage", 9 * PAGE as u64).unwrap();
    for outcome in [
        disks.verify(&layers[0]).await,
        disks.merge(&layers, &BlobId::random(), true).await,
        disks.copy_out(&layers[0], &path).await,
        disks.flatten(&layers, SIZE, &path).await,
        disks.export_overlaybd(&layers, true, 0, &layers[0], &path).await.map(drop),
    ] {
        let error = outcome.unwrap_err();
        assert_eq!((error.fault(), error.blob()), (Some(Fault::Corrupt), Some(&layers[0])));
    }
    daemon.stop().await;
}
