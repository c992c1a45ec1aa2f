//! What holds only for drives that are files.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Command;

use aenv_disks::import_file;
use aenv_types::BlobId;

use crate::fixture::{Daemon, SIZE, noise, open, read};

#[tokio::test]
async fn a_drive_is_guarded_only_by_its_directory() {
    let daemon = Daemon::start().await;
    let drive = daemon.disks.drive(&[], SIZE).await.unwrap();
    let file = open(&drive);
    assert_eq!(file.metadata().map(|m| (m.len(), m.mode() & 0o777)).unwrap(), (SIZE, 0o666));
    assert_eq!(fs::metadata(drive.path().ancestors().nth(2).unwrap()).unwrap().mode() % 512, 0o700);

    let as_nobody =
        ["--reuid=65534", "--regid=65534", "--clear-groups", "head", "-c4", "/dev/stdin"];
    let output = Command::new("setpriv").args(as_nobody).stdin(file).output().unwrap();
    assert_eq!(output.stdout, [0; 4], "{output:?}");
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
async fn hundreds_of_drives_at_once_each_keep_their_own_large_writes() {
    const LENGTH: usize = 256 << 10;
    let daemon = Daemon::start().await;
    let base = daemon.layer(&[], LENGTH as u64, b"base").await;
    let drives = futures_util::future::join_all((0..200).map(|_| daemon.drive(&base))).await;
    std::thread::scope(|threads| {
        for (own, drive) in (0..=u8::MAX).zip(&drives) {
            threads.spawn(move || {
                let (file, bytes) = (open(drive), vec![own; LENGTH]);
                file.write_all_at(&bytes, 0).unwrap();
                assert!(read(&file, 0, LENGTH + 4) == [&bytes[..], b"base"].concat());
            });
        }
    });
    drop(drives);
    daemon.stop().await;
}
