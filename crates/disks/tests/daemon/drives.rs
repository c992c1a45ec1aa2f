//! Writable files, and the layers that they become.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use aenv_disks::import_file;
use aenv_types::BlobId;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use crate::fixture::{Daemon, PAGE, SIZE, Scratch, noise, open, open_path, read, until};

#[tokio::test]
async fn writes_and_holes_at_any_alignment_survive_seals_and_a_new_daemon() {
    let daemon = Daemon::start().await;
    let drive = daemon.disks.drive(&[], SIZE).await.unwrap();
    let file = open(&drive);
    assert_eq!(drive.seal().await.unwrap(), []);
    assert_eq!(daemon.scratch.staged(), 0);

    let mut model = noise(1, 3 << 20);
    file.write_all_at(&model, 0).unwrap();
    let first = drive.seal().await.unwrap();
    model[777..9001].copy_from_slice(&noise(2, 8224));
    file.write_all_at(&model[777..9001], 777).unwrap();
    fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 5000, 1 << 20)
        .unwrap();
    model[5000..][..1 << 20].fill(0);
    fallocate(&file, FallocateFlags::ZERO_RANGE, 2 << 20, 8192).unwrap();
    model[2 << 20..][..8192].fill(0);
    file.sync_all().unwrap();
    assert!(read(&file, 0, model.len()) == model);

    let layers = drive.seal().await.unwrap();
    assert_eq!((layers.len(), &layers[..1]), (2, &first[..]));
    assert_eq!(drive.seal().await.unwrap(), layers);
    assert!(daemon.store.size(&layers[1]).unwrap() < 64 << 10);

    let daemon = Daemon::start_in(daemon.stop().await).await;
    assert!(daemon.read(&layers, 0, model.len()).await == model);
    daemon.stop().await;
}

#[tokio::test]
async fn a_drive_keeps_its_size_and_is_guarded_only_by_its_directory() {
    let daemon = Daemon::start().await;
    let drive = daemon.disks.drive(&[], SIZE).await.unwrap();
    let file = open(&drive);
    assert_eq!(file.write_at(&[1; 2], SIZE - 1).unwrap_err().kind(), ErrorKind::StorageFull);
    assert_eq!(file.read_at(&mut [0; 9], SIZE - 4).unwrap(), 4);
    assert!(file.set_len(0).is_err());
    assert_eq!(file.metadata().map(|m| (m.len(), m.mode() & 0o777)).unwrap(), (SIZE, 0o666));
    assert_eq!(fs::metadata(drive.path().ancestors().nth(2).unwrap()).unwrap().mode() % 512, 0o700);

    let as_nobody =
        ["--reuid=65534", "--regid=65534", "--clear-groups", "head", "-c4", "/dev/stdin"];
    let output = Command::new("setpriv").args(as_nobody).stdin(file).output().unwrap();
    assert_eq!(output.stdout, [0; 4], "{output:?}");

    let layers = daemon.layer(&[], 8192, b"x").await;
    let error = daemon.disks.drive(&layers, 4096).await.unwrap_err().to_string();
    assert!(error.contains("past the size of 4096"), "{error}");
    assert!(daemon.disks.drive(&[], u64::MAX).await.unwrap_err().to_string().contains("64 TiB"));
    daemon.stop().await;
}

#[tokio::test]
async fn each_seal_under_a_writer_running_flat_out_is_of_one_instant() {
    const SLOTS: u64 = 16;
    let daemon = Daemon::start().await;
    let drive = daemon.disks.drive(&[], SIZE).await.unwrap();
    let (file, written) = (open(&drive), Arc::new(AtomicU64::new(0)));
    let progress = Arc::downgrade(&written);
    let writer = std::thread::spawn(move || {
        while let Some(written) = progress.upgrade() {
            let count = written.load(Ordering::SeqCst) + 1;
            let page = count.to_le_bytes().repeat(PAGE / 8);
            file.write_all_at(&page, count % SLOTS * PAGE as u64).unwrap();
            written.store(count, Ordering::SeqCst);
        }
    });

    let mut before = SLOTS;
    for _ in 0..50 {
        until("the writer moves on", || written.load(Ordering::SeqCst) > before).await;
        before = written.load(Ordering::SeqCst);
        let layers = drive.seal().await.unwrap();
        let sealed = daemon.read(&layers, 0, SLOTS as usize * PAGE).await;
        let count = |page: &[u8]| {
            assert!(page == page[..8].repeat(PAGE / 8));
            u64::from_le_bytes(page[..8].try_into().unwrap())
        };
        let mut counts: Vec<_> = sealed.chunks(PAGE).map(count).collect();
        counts.sort_unstable();
        assert!(counts.windows(2).all(|pair| pair[0] + 1 == pair[1]), "{counts:?}");
        assert!(counts[0] + SLOTS > before);
    }
    drop(written);
    writer.join().unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn a_failed_seal_loses_nothing() {
    let daemon = Daemon::start().await;
    let drive = daemon.disks.drive(&[], SIZE).await.unwrap();
    let (file, model) = (open(&drive), noise(1, 3 * PAGE));
    let store = &daemon.scratch.config.store;
    file.write_all_at(&model[..2 * PAGE], 0).unwrap();

    fs::rename(store.join("blobs"), store.join("away")).unwrap();
    let error = drive.seal().await.unwrap_err().to_string();
    assert!(error.contains("blobs: No such file"), "{error}");
    file.write_all_at(&model[2 * PAGE..], 2 * PAGE as u64).unwrap();
    fs::rename(store.join("away"), store.join("blobs")).unwrap();

    let layers = drive.seal().await.unwrap();
    let daemon = Daemon::start_in(daemon.stop().await).await;
    assert!(daemon.read(&layers, 0, model.len()).await == model);
    daemon.stop().await;
}

#[tokio::test]
async fn a_full_store_fails_writes_and_seals_and_harms_nothing() {
    let daemon = Daemon::start_in(Scratch::small()).await;
    let mut model = noise(1, 1 << 20);
    let base = daemon.layer(&[], 0, &model).await;
    let drive = daemon.disks.drive(&base, SIZE).await.unwrap();
    let file = open(&drive);
    model[..PAGE].fill(7);
    file.write_all_at(&model[..PAGE], 0).unwrap();

    // Room for a part of the write.
    let filler = daemon.scratch.config.store.join("filler");
    fs::write(&filler, vec![1; 4 << 20]).unwrap_err();
    open_path(&filler).set_len(fs::metadata(&filler).unwrap().len() - 16384).unwrap();
    let error = file.write_all_at(&noise(2, 16 * PAGE), 0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::StorageFull);
    assert!(read(&file, 0, model.len()) == model);

    fs::write(&filler, vec![1; 4 << 20]).unwrap_err();
    assert!(drive.seal().await.unwrap_err().to_string().contains("No space left"));
    fs::remove_file(&filler).unwrap();
    let layers = drive.seal().await.unwrap();
    let daemon = Daemon::start_in(daemon.stop().await).await;
    assert!(daemon.read(&layers, 0, model.len()).await == model);
    daemon.stop().await;
}

#[tokio::test]
async fn a_damaged_layer_is_named_even_if_cached_and_never_reads_as_zeros() {
    let daemon = Daemon::start().await;
    let layers = daemon.layer(&[], 0, &noise(1, 16 * PAGE)).await;
    let drive = daemon.disks.drive(&layers, SIZE).await.unwrap();
    let shared = daemon.disks.shared(&layers, SIZE).await.unwrap();
    let refused = async |cause: &str| {
        let disks = &daemon.disks;
        for result in [disks.drive(&layers, SIZE).await, disks.shared(&layers, SIZE).await] {
            let error = result.unwrap_err().to_string();
            assert!(error.contains(layers[0].as_str()) && error.contains(cause), "{error}");
        }
    };

    open_path(&daemon.scratch.blob(&layers[0])).set_len(4 * PAGE as u64).unwrap();
    refused("truncated").await;
    for export in [&drive, &shared] {
        let error = open(export).read_at(&mut [0; PAGE], 8 * PAGE as u64).unwrap_err();
        assert_eq!(Errno::from_io_error(&error), Some(Errno::IO));
    }
    daemon.store.put(&layers[0], &noise(2, 4 * PAGE)).unwrap();
    refused("does not start with a header").await;
    daemon.store.remove(&layers[0]).unwrap();
    refused("missing").await;
    daemon.stop().await;
}

#[tokio::test]
async fn an_imported_file_reads_back_and_its_zeros_take_no_space() {
    let daemon = Daemon::start().await;
    let path = daemon.scratch.dir.path().join("plain");
    let file = File::create(&path).unwrap();
    file.write_all_at(&[noise(1, 5000), vec![0; 2 << 20], noise(2, 10)].concat(), 100).unwrap();
    file.write_all_at(&noise(3, 777), 9 << 20).unwrap();
    let (model, id) = (fs::read(&path).unwrap(), [BlobId::random()]);

    import_file(&daemon.store, &id[0], &path).unwrap();
    assert!(daemon.store.size(&id[0]).unwrap() < 32 << 10);
    let shared = daemon.disks.shared(&id, model.len() as u64).await.unwrap();
    assert!(fs::read(shared.path()).unwrap() == model);

    file.set_len(0).unwrap();
    import_file(&daemon.store, &id[0], &path).unwrap();
    assert_eq!(daemon.read(&id, 100, 4).await, [0; 4]);
    daemon.stop().await;
}

#[tokio::test]
async fn a_filesystem_made_through_a_loop_device_with_direct_io_is_clean() {
    let daemon = Daemon::start().await;
    let drive = daemon.disks.drive(&[], 1 << 30).await.unwrap();
    let script = r#"
        device=$(losetup --find --show --direct-io=on "$1")
        trap 'losetup --detach "$device"' EXIT
        test $(losetup --noheadings --output DIO "$device") = 1
        mkfs.ext4 -q "$device"
        mkdir "$2"
        mount "$device" "$2"
        echo kept > "$2/file"
        umount "$2"
    "#;
    let mut shell = Command::new("sh");
    shell.args(["-ec", script, "sh"]).arg(drive.path()).arg(daemon.scratch.dir.path().join("mnt"));
    let output = shell.output().unwrap();
    assert!(output.status.success(), "{output:?}");

    let layers = drive.seal().await.unwrap();
    assert!(daemon.store.size(&layers[0]).unwrap() < 8 << 20);
    let copy = daemon.disks.drive(&layers, 1 << 30).await.unwrap();
    let check = Command::new("e2fsck").arg("-fn").arg(copy.path()).output().unwrap();
    assert!(check.status.success(), "{check:?}");
    let cat = Command::new("debugfs").args(["-R", "cat /file"]).arg(copy.path()).output().unwrap();
    assert_eq!(cat.stdout, b"kept\n");
    daemon.stop().await;
}
