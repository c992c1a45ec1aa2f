//! Drives of either export, and the layers that they become.

use std::fs;
use std::io::{ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use aenv_disks::{DiskExport, Disks};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use rustix::process::Signal;

use crate::fixture::{
    Daemon, Direct, PAGE, SIZE, Scratch, export, noise, open, open_path, read, until,
};
use crate::process::Process;

#[tokio::test]
async fn writes_and_holes_at_any_alignment_survive_seals_and_a_new_daemon() {
    let daemon = Daemon::start().await;
    let drive = daemon.drive(&[]).await;
    let file = open(&drive);
    assert_eq!(drive.seal().await.unwrap(), []);
    assert_eq!(daemon.scratch.staged(), 0);

    let mut model = noise(1, 3 << 20);
    file.write_all_at(&model, 0).unwrap();
    let first = drive.seal().await.unwrap();
    model[777..9001].copy_from_slice(&noise(2, 8224));
    file.write_all_at(&model[777..9001], 777).unwrap();
    // The kernel takes only whole sectors for a device's holes.
    let hole = if export() == DiskExport::Ublk { 5120 } else { 5000 };
    fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, hole, 1 << 20)
        .unwrap();
    model[hole as usize..][..1 << 20].fill(0);
    fallocate(&file, FallocateFlags::ZERO_RANGE, 2 << 20, 8192).unwrap();
    model[2 << 20..][..8192].fill(0);
    file.sync_all().unwrap();
    assert!(read(&file, 0, model.len()) == model);
    assert!(Direct::open(&drive).read(0, model.len()).unwrap() == model);

    let layers = drive.seal().await.unwrap();
    assert_eq!((layers.len(), &layers[..1]), (2, &first[..]));
    assert_eq!(drive.seal().await.unwrap(), layers);
    assert!(daemon.store.size(&layers[1]).unwrap() < 64 << 10);

    let daemon = Daemon::start_in(daemon.stop().await).await;
    assert!(daemon.read(&layers, 0, model.len()).await == model);
    daemon.stop().await;
}

#[tokio::test]
async fn a_drive_keeps_its_size_which_may_be_far_over_the_stores() {
    const HUGE: u64 = 16 << 40;
    let daemon = Daemon::start().await;
    let sized = async |layers, size| daemon.disks.drive_as(export(), layers, size).await;
    let drive = sized(&[], HUGE).await.unwrap();
    let mut file = open(&drive);
    assert_eq!(file.seek(SeekFrom::End(0)).unwrap(), HUGE);
    assert_eq!(file.write_at(&[1], HUGE).unwrap_err().kind(), ErrorKind::StorageFull);
    assert_eq!(file.read_at(&mut [0; 9], HUGE - 4).unwrap(), 4);
    assert!(file.set_len(0).is_err());
    file.write_all_at(b"last", HUGE - 4).unwrap();
    fallocate(&file, FallocateFlags::ZERO_RANGE, 0, 64 << 30).unwrap();

    let layers = drive.seal().await.unwrap();
    assert!(daemon.store.size(&layers[0]).unwrap() < 32 << 10);
    assert_eq!(read(&open(&sized(&layers, HUGE).await.unwrap()), HUGE - 5, 5), b"\0last");
    let error = sized(&layers, 4096).await.unwrap_err().to_string();
    assert!(error.contains("past the size of 4096"), "{error}");
    assert!(sized(&[], u64::MAX).await.unwrap_err().to_string().contains("64 TiB"));
    daemon.stop().await;
}

#[tokio::test]
async fn each_seal_under_a_writer_running_flat_out_is_of_one_instant() {
    const SLOTS: u64 = 16;
    let daemon = Daemon::start().await;
    let drive = daemon.drive(&[]).await;
    let (file, written) = (Direct::open(&drive), Arc::new(AtomicU64::new(0)));
    let progress = Arc::downgrade(&written);
    let writer = std::thread::spawn(move || {
        while let Some(written) = progress.upgrade() {
            let count = written.load(Ordering::SeqCst) + 1;
            let page = count.to_le_bytes().repeat(PAGE / 8);
            file.write(&page, count % SLOTS * PAGE as u64).unwrap();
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
    let drive = daemon.drive(&[]).await;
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
async fn a_write_waits_for_room_on_a_full_disk_until_its_drive_is_abandoned() {
    let daemon = Daemon::start_in(Scratch::small()).await;
    let drive = daemon.drive(&[]).await;
    let (file, bytes) = (Direct::open(&drive), noise(1, 16 * PAGE));
    let filler = daemon.scratch.config.store.join("filler");

    fs::write(&filler, vec![1; 4 << 20]).unwrap_err();
    std::thread::scope(|scope| {
        let write = scope.spawn(|| file.write(&bytes, 0));
        std::thread::sleep(std::time::Duration::from_millis(200));
        fs::remove_file(&filler).unwrap();
        write.join().unwrap().unwrap();
    });
    assert!(file.read(0, bytes.len()).unwrap() == bytes);

    fs::write(&filler, vec![1; 4 << 20]).unwrap_err();
    let write = std::thread::spawn(move || file.write(&bytes, 1 << 20));
    aenv_harness::eventually("it waits", async || {
        daemon.disks.starving().await.unwrap().iter().any(|it| it.lease == *drive.lease())
    })
    .await;
    drive.abandon().await.unwrap();
    assert_eq!(write.join().unwrap().unwrap_err().kind(), ErrorKind::StorageFull);
    daemon.stop().await;
}

#[tokio::test]
async fn a_full_store_fails_writes_and_seals_and_harms_nothing() {
    let daemon = Daemon::start_in(Scratch::small()).await;
    let mut model = noise(1, 1 << 20);
    let base = daemon.layer(&[], 0, &model).await;
    let drive = daemon.drive(&base).await;
    let file = Direct::open(&drive);
    model[..PAGE].fill(7);
    file.write(&model[..PAGE], 0).unwrap();

    // Room for a part of the write, which must not wait for more.
    drive.abandon().await.unwrap();
    let filler = daemon.scratch.config.store.join("filler");
    fs::write(&filler, vec![1; 4 << 20]).unwrap_err();
    open_path(&filler).set_len(fs::metadata(&filler).unwrap().len() - 16384).unwrap();
    let error = file.write(&noise(2, 16 * PAGE), 0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::StorageFull);
    assert!(file.read(0, model.len()).unwrap() == model);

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
    let drive = daemon.drive(&layers).await;
    let shared = daemon.disks.shared(&layers, SIZE).await.unwrap();
    let refused = async |cause: &str| {
        let disks = &daemon.disks;
        for result in
            [disks.drive_as(export(), &layers, SIZE).await, disks.shared(&layers, SIZE).await]
        {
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
async fn a_filesystem_made_on_a_drive_is_clean() {
    let daemon = Daemon::start().await;
    let drive = daemon.disks.drive_as(export(), &[], 1 << 30).await.unwrap();
    let script = r#"
        device=$1
        if test -f "$1"; then
            device=$(losetup --find --show --direct-io=on "$1")
            trap 'losetup --detach "$device"' EXIT
            test $(losetup --noheadings --output DIO "$device") = 1
        fi
        mkfs.ext4 -q "$device"
        mkdir "$2"
        mount -t ext4 "$device" "$2"
        echo kept > "$2/file"
        umount "$2"
    "#;
    let mut shell = Command::new("sh");
    shell.args(["-ec", script, "sh"]).arg(drive.path()).arg(daemon.scratch.dir.path().join("mnt"));
    let output = shell.output().unwrap();
    assert!(output.status.success(), "{output:?}");

    let layers = drive.seal().await.unwrap();
    assert!(daemon.store.size(&layers[0]).unwrap() < 8 << 20);
    let copy = daemon.disks.drive_as(export(), &layers, 1 << 30).await.unwrap();
    let check = Command::new("e2fsck").arg("-fn").arg(copy.path()).output().unwrap();
    assert!(check.status.success(), "{check:?}");
    let cat = Command::new("debugfs").args(["-R", "cat /file"]).arg(copy.path()).output().unwrap();
    assert_eq!(cat.stdout, b"kept\n");
    daemon.stop().await;
}

#[tokio::test]
async fn a_layer_is_open_and_cached_once_however_many_drives_read_it() {
    let daemon = Daemon::start().await;
    let (old, new) = (noise(1, 64 * PAGE), noise(2, 64 * PAGE));
    let layers = daemon.layer(&[], 0, &old).await;
    let drives = futures_util::future::join_all((0..8).map(|_| daemon.drive(&layers))).await;
    // A file needs no `O_DIRECT` for this.
    let read_all = |drive| match export() {
        DiskExport::Fuse => read(&open(drive), 0, old.len()),
        DiskExport::Ublk => Direct::open(drive).read(0, old.len()).unwrap(),
    };
    assert!(drives.iter().all(|drive| read_all(drive) == old));
    until("the layer is open once", || daemon.descriptors() == 1).await;

    // A drive that had a copy of its own would not see the layer's pages change.
    open_path(&daemon.scratch.blob(&layers[0])).write_all_at(&new, PAGE as u64).unwrap();
    assert!(drives.iter().all(|drive| read_all(drive) == new));
    daemon.stop().await;
}

#[tokio::test]
async fn a_released_drive_is_gone_for_who_has_it_open_and_the_next_has_nothing_of_it() {
    let daemon = Daemon::start().await;
    let drive = daemon.drive(&[]).await;
    let (path, cached, direct) = (drive.path().to_owned(), open(&drive), Direct::open(&drive));
    direct.write(&noise(1, PAGE), 0).unwrap();
    cached.write_all_at(&noise(2, PAGE), PAGE as u64).unwrap();

    drive.release().await.unwrap();
    assert_eq!((daemon.scratch.staged(), path.exists()), (0, false));
    let next = daemon.drive(&[]).await;
    assert!(direct.read(0, PAGE).is_err() && direct.write(&[1; PAGE], 0).is_err());
    drop((cached, direct));

    // This one may get the first one's number.
    for drive in [next, daemon.drive(&[]).await] {
        assert!(read(&open(&drive), 0, 2 * PAGE) == [0; 2 * PAGE]);
        assert_eq!(drive.seal().await.unwrap(), []);
    }
    until("the top is closed", || daemon.descriptors() == 0).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_killed_daemon_is_cleared_up_after_and_a_terminated_one_clears_up_itself() {
    if Process::serve_if_asked() {
        return;
    }
    let scratch = Scratch::new();
    for (signal, left_behind) in [(Signal::KILL, 1), (Signal::TERM, 0)] {
        let process = Process::start(&scratch.config);
        assert_eq!((scratch.mounts(), scratch.staged()), (1, 0));
        let disks = Disks::connect(&scratch.config.run_dir).await.unwrap();
        let drive = disks.drive_as(export(), &[], SIZE).await.unwrap();
        let file = Direct::open(&drive);
        file.write(&[1; PAGE], 0).unwrap();

        assert_eq!(process.end(signal), signal == Signal::TERM);
        disks.closed().await;
        assert_eq!((scratch.mounts(), scratch.staged()), (left_behind, left_behind));
        assert!(file.read(0, PAGE).is_err());
    }
}
