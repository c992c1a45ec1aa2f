//! Limits on disks, bandwidth and descriptors.

use std::time::{Duration, Instant};

use aenv_client::Sandbox;
use aenv_harness::{Seed, Server, Shell, eventually};
use aenv_types::MIB;
use aenv_types::checkpoint::NewCheckpoint;
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use super::Sink;

async fn time_of(sandbox: &Sandbox, script: &str) -> Duration {
    let start = Instant::now();
    sandbox.sh(script).await;
    start.elapsed()
}

#[tokio::test]
async fn disks_are_held_to_their_rates_until_the_limits_are_lifted() {
    aenv_harness::needs_vm("it has no limits on a disk's rates");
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
async fn a_guests_checkpoints_do_not_use_up_the_disk_daemons_descriptors() {
    let server = Server::with(Seed::Tiny, &["--pool-memory=0"]).await;
    let (sandbox, neighbour) = (server.sandbox().await, server.sandbox().await);
    let daemon = Pid::from_raw(server.daemon().unwrap().cast_signed());
    prlimit(daemon, Resource::Nofile, Rlimit { current: Some(100), maximum: Some(100) }).unwrap();

    for step in 0..60 {
        sandbox.sh(&format!("echo {step} > /step-{step}; sync")).await;
        sandbox.checkpoint(&NewCheckpoint::default()).await.unwrap();
    }

    neighbour.pause().await.unwrap();
    let steps = sandbox.sh("echo 3 > /proc/sys/vm/drop_caches; cat /step-* | sort -n").await;
    assert_eq!(steps, Vec::from_iter((0..60).map(|step| step.to_string())).join("\n"));
}
