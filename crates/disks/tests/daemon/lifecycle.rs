//! How exports, caches and the daemon itself begin and end.

use std::fs;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixListener;

use aenv_disks::{DaemonConfig, DaemonError, Disks, DisksError, run_daemon};
use futures_util::FutureExt;
use futures_util::future::join_all;

use crate::fixture::{Daemon, SIZE, open, open_path, read, until};

#[tokio::test]
async fn releasing_or_dropping_an_export_removes_its_file_and_its_top() {
    let daemon = Daemon::start().await;
    let released = daemon.disks.drive(&[], SIZE).await.unwrap();
    let dropped = daemon.disks.recorder(&[], SIZE).await.unwrap();
    let (file, path) = (open(&released), released.path().to_owned());
    file.write_all_at(b"x", 0).unwrap();
    open(&dropped).write_all_at(b"x", 0).unwrap();
    assert_eq!(daemon.scratch.staged(), 2);

    released.release().await.unwrap();
    assert_eq!((daemon.scratch.staged(), path.exists()), (1, false));
    assert!(file.read_at(&mut [0], 0).is_err());
    drop(dropped);
    until("nothing is left", || daemon.files() + daemon.descriptors() == 0).await;
    assert_eq!(daemon.scratch.staged(), 0);
    daemon.stop().await;
}

#[tokio::test]
async fn cancelled_calls_leak_nothing_and_lose_nothing() {
    let daemon = Daemon::start().await;
    for _ in 0..20 {
        assert!(daemon.disks.drive(&[], SIZE).now_or_never().is_none());
    }
    let drive = daemon.disks.drive(&[], SIZE).await.unwrap();
    open(&drive).write_all_at(b"kept", 0).unwrap();
    assert!(drive.seal().now_or_never().is_none());
    assert_eq!(daemon.read(&drive.seal().await.unwrap(), 0, 4).await, b"kept");
    assert!(drive.release().now_or_never().is_none());
    until("every export is released", || daemon.files() == 0).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_stuck_call_holds_up_no_other() {
    let daemon = Daemon::start().await;
    let layers = daemon.layer(&[], 0, b"x").await;
    // Opening a FIFO waits for its other end.
    let slow = [aenv_types::BlobId::random()];
    let fifo = daemon.scratch.blob(&slow[0]);
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU).unwrap();
    let mut stuck = Box::pin(daemon.disks.shared(&slow, SIZE));
    assert!((&mut stuck).now_or_never().is_none());

    let others = join_all((0..100).map(|_| daemon.disks.shared(&layers, SIZE))).await;
    let others: Vec<_> = others.into_iter().map(Result::unwrap).collect();
    assert!(others.iter().all(|export| export.path() == others[0].path()));
    assert!((&mut stuck).now_or_never().is_none());
    let _other_end = open_path(&fifo);
    assert!(stuck.await.is_err());
    daemon.stop().await;
}

#[tokio::test]
async fn paused_sandboxes_pin_a_bounded_number_of_files_and_forgetting_frees_those() {
    let daemon = Daemon::start().await;
    let base = daemon.layer(&[], 0, b"base").await;
    let mut blobs = base.clone();
    for _ in 0..600 {
        let layers = daemon.layer(&base, 4096, b"own").await;
        daemon.disks.shared(&layers, SIZE).await.unwrap().release().await.unwrap();
        blobs.push(layers[1].clone());
    }
    assert_eq!(daemon.files(), 64);
    until("the evicted layers are closed", || daemon.descriptors() <= 257).await;
    assert_eq!(daemon.read(&blobs[..2], 4096, 3).await, b"own");

    let in_use = daemon.disks.shared(&base, SIZE).await.unwrap();
    daemon.disks.forget(&blobs).await.unwrap();
    assert_eq!(read(&open(&in_use), 0, 4), b"base");
    drop(in_use);
    until("nothing is left", || daemon.files() + daemon.descriptors() == 0).await;
    daemon.stop().await;
}

#[tokio::test]
async fn an_export_outlives_its_client() {
    let daemon = Daemon::start().await;
    let run_dir = daemon.scratch.config.run_dir.clone();
    let client = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        let drive =
            runtime.block_on(async { Disks::connect(&run_dir).await?.drive(&[], SIZE).await });
        // Without its runtime it closes its connections and says nothing, as in a crash.
        drop(runtime);
        drive.unwrap().path().to_owned()
    });
    let file = open_path(&client.join().unwrap());
    file.write_all_at(b"alive", 0).unwrap();
    assert_eq!(read(&file, 0, 5), b"alive");
    daemon.stop().await;
}

#[tokio::test]
async fn a_client_that_takes_over_gets_the_exports_and_shuts_the_earlier_one_out() {
    let daemon = Daemon::start().await;
    let config = &daemon.scratch.config;
    let earlier = Disks::connect(&config.run_dir).await.unwrap();
    let drive = earlier.drive(&[], SIZE).await.unwrap();
    open(&drive).write_all_at(b"sealed", 0).unwrap();
    let sealed = drive.seal().await.unwrap();
    open(&drive).write_all_at(b" and not", 6).unwrap();

    let later = Disks::connect(&config.run_dir).await.unwrap();
    let other = DaemonConfig { cache_size: config.cache_size + 1, ..config.clone() };
    assert!(!later.take_over(&other).await.unwrap());
    assert!(later.take_over(config).await.unwrap());

    assert!(drive.seal().await.is_err());
    let [leased] = later.leases().await.unwrap().try_into().unwrap();
    assert_eq!((&leased.lease, &leased.layers), (drive.lease(), &sealed));
    let layers = later.adopt(leased).seal().await.unwrap();
    let file = later.shared(&layers, SIZE).await.unwrap();
    assert_eq!(read(&open(&file), 0, 14), b"sealed and not");
    daemon.stop().await;
}

#[tokio::test]
async fn a_call_waits_for_the_next_daemon_and_an_export_is_lost_with_its_own() {
    let daemon = Daemon::start().await;
    let (disks, replacer) =
        Disks::connect_replaceable(&daemon.scratch.config.run_dir).await.unwrap();
    let old = disks.drive(&[], SIZE).await.unwrap();
    assert!(!old.is_lost());

    let scratch = daemon.stop().await;
    old.lost().await;
    let replace = async {
        let daemon = Daemon::start_in(scratch).await;
        replacer.reconnect().await.unwrap();
        daemon
    };
    let (new, daemon) = tokio::join!(disks.drive(&[], SIZE), replace);

    assert!(old.is_lost() && old.seal().await.is_err());
    assert!(!new.unwrap().is_lost());
    daemon.stop().await;
}

#[tokio::test]
async fn a_shutdown_does_not_wait_for_open_files_and_every_client_learns_of_it() {
    let daemon = Daemon::start().await;
    let other = Disks::connect(&daemon.scratch.config.run_dir).await.unwrap();
    let drive = other.drive(&[], SIZE).await.unwrap();
    let file = open(&drive);
    file.write_all_at(b"x", 0).unwrap();
    assert!(other.closed().now_or_never().is_none());

    let scratch = daemon.stop().await;
    tokio::join!(other.closed(), other.closed());
    assert_eq!(scratch.staged(), 0);
    assert!(file.read_at(&mut [0], 0).is_err());
    assert!(drive.seal().await.is_err());
    let refused = Disks::connect(&scratch.config.run_dir).await;
    assert!(matches!(refused, Err(DisksError::Connect { .. })));
}

#[tokio::test]
async fn a_second_daemon_is_refused_and_disturbs_nothing() {
    let daemon = Daemon::start().await;
    let second = run_daemon(&daemon.scratch.config, || panic!("it started"));
    assert!(matches!(second, Err(DaemonError::AlreadyRunning(_))));
    assert_eq!(daemon.read(&[], 0, 1).await, [0]);
    daemon.stop().await;
}

#[tokio::test]
async fn a_daemon_with_another_protocol_is_refused() {
    let dir = tempfile::TempDir::new().unwrap();
    fs::create_dir(dir.path().join("diskd")).unwrap();
    let listener = UnixListener::bind(dir.path().join("diskd/socket")).unwrap();
    std::thread::spawn(move || listener.accept().unwrap().0.write_all(b"{\"version\":99}\n"));
    let refused = Disks::connect(dir.path()).await;
    assert!(matches!(refused, Err(DisksError::Version { daemon: 99, .. })));
}
