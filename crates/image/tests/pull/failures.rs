//! A conversion that cannot finish says why, and leaves nothing.

use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use aenv_image::{ConvertError, convert, format};
use aenv_types::MIB;
use rustix::process::{Signal, kill_process};
use tar::EntryType;

use crate::daemon::Daemon;
use crate::fixture::{Layout, Tar, assert_says, digest, gzip, noise, open};

fn plain(tar: &[u8]) -> Layout {
    Layout::raw(tar, &digest(tar))
}

fn large(mib: usize) -> Layout {
    plain(&Tar::default().file("large", noise(mib << 20)).end())
}

/// Waits until the store holds `files` files and no loop device is left.
async fn assert_settles(daemon: &Daemon, files: usize) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while daemon.has_loop_device() || daemon.stored().len() != files {
        assert!(Instant::now() < deadline, "{:?}", daemon.stored());
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

#[tokio::test]
async fn a_damaged_or_senseless_layer_is_refused_by_its_cause() {
    let outside = tempfile::NamedTempFile::new().unwrap();
    let tar = Tar::default;
    let good = tar().file("a", noise(100_000)).file("b", "").end();
    let flipped = |mut bytes: Vec<u8>, at: usize| {
        bytes[at] ^= 1;
        bytes
    };
    let packed = gzip(&good);
    let cases = [
        (
            Layout::raw(&flipped(good.clone(), 600), &digest(&good)),
            "not those that the image names",
        ),
        (Layout::raw(&[&good[..], b"more"].concat(), &digest(&good)), "not those that the image"),
        (Layout::raw(&packed[..50_000], &digest(&good)), "cannot decompress"),
        (Layout::raw(&flipped(packed.clone(), 50_000), &digest(&good)), "cannot decompress"),
        (
            Layout::raw(&zstd::encode_all(&good[..], 1).unwrap()[..900], &digest(&good)),
            "decompress",
        ),
        (plain(b"\xfd7zXZ\0 and so on"), "xz"),
        (plain(&good[..50_000]), "`/a`: the layer is cut short"),
        (plain(&flipped(good.clone(), 0)), "a header is damaged"),
        (plain(&noise(4096)), "a header is damaged"),
        (plain(&tar().symlink(".", "/etc").end()), "the root can only be a directory"),
        (plain(&tar().dir("a").file("a/.wh...", "").end()), "names no file"),
        (plain(&tar().link("a", outside.path().to_str().unwrap()).end()), "is not there"),
        (plain(&tar().symlink("a", "a").file("a/b", "").end()), "levels of symbolic links"),
        (plain(&tar().file("a", "").file("a/b", "").end()), "Not a directory"),
        (plain(&tar().with("uid", "4294967296").file("a", "").end()), "out of range"),
        (plain(&tar().with("comment", noise(2 << 20)).file("a", "").end()), "larger than 1 MiB"),
        (plain(&tar().entry(EntryType::new(b'Z'), "a", 0, &[]).end()), "no entry type"),
    ];
    let daemon = Daemon::start().await;
    let base = [format(&daemon.disks, daemon.disk_bytes).await.unwrap()];
    let files = daemon.stored().len();
    for (layout, words) in cases {
        let layer = open(&layout.source()).await.unwrap().fetch(0, |_| {}).await.unwrap();
        assert_says(convert(&daemon.disks, &base, daemon.disk_bytes, layer, |_| {}).await, words);
        assert!(!daemon.has_loop_device());
    }
    assert_settles(&daemon, files).await;
}

#[tokio::test]
async fn an_image_larger_than_its_disk_is_an_error() {
    let daemon = Daemon::with(64 * MIB, "2g").await;
    assert_says(daemon.pull(&large(64).source()).await, "does not fit on a disk of 64 MiB");
    assert!(!daemon.has_loop_device());
}

#[tokio::test]
async fn a_full_store_is_an_error_and_never_a_short_layer() {
    let daemon = Daemon::with(1024 * MIB, "4m").await;
    let error = daemon.pull(&large(8).source()).await.unwrap_err();
    assert!(error.hint().unwrap().contains("free space"), "{error:?}");
    assert!(!daemon.has_loop_device());
}

#[tokio::test]
async fn the_daemons_death_is_an_error() {
    let (daemon, layout) = (Daemon::start().await, large(32));
    let base = [format(&daemon.disks, daemon.disk_bytes).await.unwrap()];
    let layer = open(&layout.source()).await.unwrap().fetch(0, |_| {}).await.unwrap();
    let pid = daemon.pid();
    let kill = move |bytes| {
        if bytes > 30 * MIB {
            kill_process(pid, Signal::KILL).unwrap();
        }
    };
    let result = convert(&daemon.disks, &base, daemon.disk_bytes, layer, kill).await;
    assert!(matches!(result, Err(ConvertError::Write(_) | ConvertError::Unpack(_))), "{result:?}");
    assert!(!daemon.has_loop_device());
}

#[tokio::test]
async fn a_dropped_conversion_stops_and_cleans_up() {
    let (daemon, layout) = (Daemon::start().await, large(32));
    let base = [format(&daemon.disks, daemon.disk_bytes).await.unwrap()];
    let files = daemon.stored().len();
    let layer = open(&layout.source()).await.unwrap().fetch(0, |_| {}).await.unwrap();
    let (midway, consumed) = (Arc::new(tokio::sync::Notify::new()), Arc::new(AtomicU64::new(0)));
    let (go_on, held) = mpsc::channel::<()>();
    let progress = {
        let (midway, consumed, held) = (midway.clone(), consumed.clone(), Mutex::new(held));
        move |bytes| {
            consumed.store(bytes, Ordering::Relaxed);
            // More than the queues hold, so the filesystem is mounted by now.
            if bytes > 24 * MIB {
                midway.notify_one();
                let _ = held.lock().unwrap().recv();
            }
        }
    };
    tokio::select! {
        result = convert(&daemon.disks, &base, daemon.disk_bytes, layer, progress) => {
            panic!("{result:?}")
        }
        () = midway.notified() => assert!(daemon.has_loop_device()),
    }
    drop(go_on);
    assert_settles(&daemon, files).await;
    assert!(consumed.load(Ordering::Relaxed) < 26 * MIB);
}

#[tokio::test]
async fn a_child_forked_meanwhile_does_not_hold_the_mount() {
    let (daemon, layout) = (Daemon::start().await, large(32));
    let base = format(&daemon.disks, daemon.disk_bytes).await.unwrap();
    let image = open(&layout.source()).await.unwrap();
    let (seen, consumed) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicU64::new(0)));
    let progress = {
        let (seen, consumed) = (seen.clone(), consumed.clone());
        move |bytes| {
            assert!(consumed.swap(bytes, Ordering::Relaxed) <= bytes);
            if bytes > 24 * MIB && !seen.swap(true, Ordering::Relaxed) {
                // The table that a fork copies.
                let table = format!("/proc/{}/fd", std::process::id());
                let table = Command::new("ls").args(["-l", &table]).output().unwrap().stdout;
                let table = String::from_utf8(table).unwrap();
                assert!(!table.contains("/dev/loop") && !table.contains("-> /\n"), "{table}");
            }
        }
    };
    let (parents, layer) = ([base.clone()], image.fetch(0, |_| {}).await.unwrap());
    let top = convert(&daemon.disks, &parents, daemon.disk_bytes, layer, progress).await.unwrap();
    assert!(seen.load(Ordering::Relaxed) && !daemon.has_loop_device());
    assert_eq!(consumed.load(Ordering::Relaxed), image.layers()[0].size);
    assert!(daemon.size_of(&top) < 33 * MIB);
    assert!(daemon.describe(&[base, top]).await.contains(&digest(&noise(32 << 20))[7..]));
}
