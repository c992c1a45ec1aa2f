//! The operator's limits on disks and bandwidth.

use std::time::{Duration, Instant};

use aenv_client::{Method, Sandbox};
use aenv_harness::storage::SmallDisk;
use aenv_harness::{Seed, Server, Shell, cache, eventually};
use aenv_types::MIB;
use serde_json::json;

use super::Sink;

async fn time_of(sandbox: &Sandbox, script: &str) -> Duration {
    let start = Instant::now();
    sandbox.sh(script).await;
    start.elapsed()
}

#[tokio::test]
async fn disks_are_held_to_their_rates_until_the_limits_are_lifted() {
    let mut server = Server::with(Seed::Tiny, &["--disk-limit=1M", "--iops-limit=30"]).await;
    let sandbox = server.sandbox().await;
    let write = |how| format!("dd if=/dev/zero of=/file oflag=direct conv=notrunc {how}");
    // Either runtime allows up to a second's worth at once.
    let scripts = [write("bs=256k count=12"), write("bs=4k count=90")];
    let mut limited = Duration::ZERO;
    for script in &scripts {
        let time = time_of(&sandbox, script).await;
        assert!(time > Duration::from_millis(1800), "{script} took {time:?}");
        limited += time;
    }

    server.stop();
    server.restart_with(&[]).await;

    let sandbox = server.sandbox_named(sandbox.id()).await;
    let both = scripts.join("; ");
    eventually("they are faster", async || time_of(&sandbox, &both).await < limited * 2 / 3).await;
}

#[tokio::test]
async fn bandwidth_is_held_to_its_rate_each_way() {
    let sink = Sink::start().await;
    let server = Server::with(Seed::Tiny, &[Sink::FLAG, "--network-limit=512K"]).await;
    let sandbox = server.sandbox().await;
    sandbox.sh("head -c 1048576 /dev/zero > /dev/shm/sent").await;

    let send = format!("nc {} < /dev/shm/sent", Sink::TAKES);
    let receive = format!("nc {} -e sh -c 'cat > /dev/shm/got'", Sink::GIVES);
    for script in [send, receive] {
        let time = time_of(&sandbox, &script).await;
        assert!(time > Duration::from_millis(1600), "{script} took {time:?}");
    }

    assert_eq!(sink.received(), MIB);
    assert_eq!(sandbox.sh("wc -c < /dev/shm/got").await, MIB.to_string());
}

#[tokio::test]
async fn a_volume_cannot_take_the_hosts_reserve() {
    let (small, dir) = (SmallDisk::new(40), tempfile::tempdir_in(cache()).unwrap());
    let volumes = dir.path().join("private/volumes");
    std::fs::create_dir(dir.path().join("private")).unwrap();
    std::os::unix::fs::symlink(small.path(), &volumes).unwrap();
    let server = Server::in_dir(dir.path(), Seed::Tiny, &["--reserve=32M"]).await;
    server.request(Method::POST, "/volumes", Some(&json!({"name": "v"}))).await.unwrap();
    let sandbox = server.sandbox_with(json!({"volumeMounts": [{"name": "v", "path": "/v"}]})).await;

    let said =
        sandbox.sh("! dd if=/dev/zero of=/v/all bs=1M conv=fsync 2>&1 && ! mkdir /v/more").await;

    assert!(said.contains("No space left"), "{said}");
    let space = rustix::fs::statvfs(&volumes).unwrap();
    assert!((31 * MIB..32 * MIB).contains(&(space.f_bavail * space.f_frsize)));
    let log = std::fs::read_to_string(dir.path().join("log")).unwrap();
    assert_eq!(log.matches("refusing guests' writes to volumes").count(), 1);
    assert_eq!(sandbox.sh("echo again > /v/all; cat /v/all").await, "again");
}
