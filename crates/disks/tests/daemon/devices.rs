//! What holds only for drives that are block devices. The test in `lab` runs these.

use std::fs;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::PathBuf;
use std::process::Command;

use aenv_disks::{DiskExport, Disks, Export};
use aenv_types::BlobId;
use rustix::process::Signal;

use crate::fixture::{Daemon, Direct, PAGE, SIZE, Scratch, noise, open, until};
use crate::process::Process;

async fn device(disks: &Disks, layers: &[BlobId]) -> Export {
    disks.drive_as(DiskExport::Ublk, layers, SIZE).await.unwrap()
}

/// The character device behind it, which is what outlives a daemon.
fn server_side(device: &Export) -> PathBuf {
    device.path().to_str().unwrap().replace("ublkb", "ublkc").into()
}

#[tokio::test]
#[ignore = "needs ublk, so the lab runs it"]
async fn a_seal_takes_in_what_is_still_in_the_hosts_cache() {
    let daemon = Daemon::start().await;
    let drive = device(&daemon.disks, &[]).await;
    assert!(fs::metadata(drive.path()).unwrap().file_type().is_block_device());
    let (file, model) = (open(&drive), noise(1, 2 << 20));
    file.write_all_at(&model, 0).unwrap();
    assert_eq!(daemon.scratch.staged(), 0, "the daemon has seen the write already");

    assert!(daemon.read(&drive.seal().await.unwrap(), 0, model.len()).await == model);
    daemon.stop().await;
}

#[tokio::test]
#[ignore = "needs ublk, so the lab runs it"]
async fn a_device_that_has_lost_a_cached_write_is_never_sealed_or_read_again() {
    let daemon = Daemon::start_in(Scratch::small()).await;
    let drive = device(&daemon.disks, &[]).await;
    let (file, direct) = (open(&drive), Direct::open(&drive));
    let filler = daemon.scratch.config.store.join("filler");
    fs::write(&filler, vec![1; 4 << 20]).unwrap_err();
    // Otherwise the write would wait for room.
    drive.abandon().await.unwrap();
    file.write_all_at(&noise(1, PAGE), 0).unwrap();
    // Firecracker does this before it saves its devices, and only logs the failure.
    file.sync_all().unwrap_err();
    fs::remove_file(filler).unwrap();

    until("reads fail", || direct.read(0, PAGE).is_err()).await;
    for _ in 0..2 {
        let error = drive.seal().await.unwrap_err().to_string();
        assert!(error.contains("lost writes") && error.contains("No space left"), "{error}");
    }
    daemon.stop().await;
}

#[tokio::test]
#[ignore = "needs ublk, so the lab runs it"]
async fn a_discard_hides_the_layers_and_frees_the_top() {
    let daemon = Daemon::start().await;
    let drive = device(&daemon.disks, &daemon.layer(&[], 0, &noise(1, 1 << 20)).await).await;
    let direct = Direct::open(&drive);
    direct.write(&noise(2, 1 << 20), 1 << 19).unwrap();

    assert!(Command::new("blkdiscard").arg(drive.path()).status().unwrap().success());

    assert!(direct.read(0, 2 << 20).unwrap() == vec![0; 2 << 20]);
    let layers = drive.seal().await.unwrap();
    assert!(daemon.store.size(&layers[1]).unwrap() < 32 << 10);
    daemon.stop().await;
}

#[tokio::test]
#[ignore = "needs ublk, so the lab runs it"]
async fn the_host_does_not_look_for_partitions_in_what_a_guest_wrote() {
    let daemon = Daemon::start().await;
    let mut table = [0; 512];
    // One Linux partition, of 2,048 sectors from sector 2,048.
    table[446..462].copy_from_slice(&[0, 0, 0, 0, 0x83, 0, 0, 0, 0, 8, 0, 0, 0, 8, 0, 0]);
    table[510..].copy_from_slice(&[0x55, 0xAA]);
    let drive = device(&daemon.disks, &daemon.layer(&[], 0, &table).await).await;

    assert_eq!(Direct::open(&drive).read(0, 512).unwrap(), table);
    assert!(!fs::exists(format!("{}p1", drive.path().display())).unwrap());
    daemon.stop().await;
}

#[tokio::test]
#[ignore = "needs ublk, so the lab runs it"]
async fn a_daemon_removes_the_devices_of_its_killed_predecessor_and_no_others() {
    let (ours, theirs, mut left) = (Scratch::new(), Scratch::new(), Vec::new());
    let neighbour = Daemon::start().await;
    let living = device(&neighbour.disks, &[]).await;
    for scratch in [&ours, &theirs] {
        let process = Process::start(&scratch.config);
        let drive = device(&Disks::connect(&scratch.config.run_dir).await.unwrap(), &[]).await;
        // As a VMM that has outlived the daemon would, with writes in the host's cache.
        let file = open(&drive);
        file.write_all_at(b"dirty", 0).unwrap();
        process.end(Signal::KILL);
        left.push((server_side(&drive), file));
    }
    let are_left = || left.iter().map(|(path, _)| path.exists()).collect::<Vec<_>>();
    assert_eq!(are_left(), [true, true]);

    Daemon::start_in(ours).await.stop().await;
    assert_eq!(are_left(), [false, true]);
    Daemon::start_in(theirs).await.stop().await;
    assert_eq!(are_left(), [false, false]);

    assert_eq!(Direct::open(&living).read(0, PAGE).unwrap(), [0; PAGE]);
    neighbour.stop().await;
    assert!(!living.path().exists() && !server_side(&living).exists());
}

#[tokio::test]
async fn a_device_of_a_part_of_a_sector_is_refused() {
    let daemon = Daemon::start().await;
    let error = daemon.disks.drive_as(DiskExport::Ublk, &[], 1000).await.unwrap_err().to_string();
    assert!(error.contains("cannot have 1000 bytes"), "{error}");
    daemon.stop().await;
}

#[tokio::test]
#[ignore = "needs ublk, so the lab runs it"]
async fn there_is_room_for_more_devices_than_the_drivers_default_of_64() {
    let (daemon, mut drives) = (Daemon::start().await, Vec::new());
    for _ in 0..66 {
        drives.push(device(&daemon.disks, &[]).await);
    }
    assert!(drives.iter().all(|it| fs::metadata(it.path()).unwrap().file_type().is_block_device()));
    daemon.stop().await;
}
