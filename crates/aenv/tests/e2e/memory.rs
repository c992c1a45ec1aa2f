//! Memory that comes back. The lab runs these on Firecracker too.

use aenv_harness::{Seed, Server, Shell, eventually};
use aenv_types::MIB;

use crate::sleep::is_asleep;
use crate::{metric, vmm};

#[tokio::test]
async fn freed_memory_and_cold_cache_go_back_to_the_host_and_nothing_else_is_touched() {
    aenv_harness::needs_vm("it has no page cache to reclaim");
    let server = Server::start().await;
    let (sandbox, sibling) = (server.sandbox().await, server.sandbox().await);
    let check = "md5sum /dev/shm/kept /cached /bin/busybox";
    sandbox.sh("head -c 4000000 /dev/urandom > /dev/shm/kept").await;
    let before = vmm(&server, &sandbox).await.private_memory;
    let fill = "for i in $(seq 15); do cat /dev/shm/kept; done | tee /cached > /dev/shm/freed";
    let sums = sandbox.sh(&format!("{fill}; {check}")).await;
    assert!(vmm(&server, &sandbox).await.private_memory > before + 90 * MIB);

    sandbox.sh("rm /dev/shm/freed").await;

    eventually("most of it is back", async || {
        vmm(&server, &sandbox).await.private_memory < before + 40 * MIB
    })
    .await;
    assert_eq!(metric(&server, r#"aenv_events_total{event="reclaim"}"#).await, 1.0);
    let blobs = server.blobs();
    sandbox.pause().await.unwrap();
    let new = server.blobs().into_iter().filter(|(name, _)| !blobs.contains_key(name));
    let stored: u64 = new.map(|(_, size)| size).sum();
    assert!(stored < 60_000_000 + 45 * MIB, "the capture has free pages: it stored {stored} bytes");
    sandbox.resume().await.unwrap();
    assert_eq!(sandbox.sh(check).await, sums);
    assert!(sums.ends_with(&sibling.sh("md5sum /bin/busybox").await));
}

#[tokio::test]
async fn under_pressure_the_idlest_sleep_and_wake_whole() {
    let server = Server::with(Seed::Tiny, &["--memory-limit", "420"]).await;
    crate::pools::fill(&server, 0, false).await;
    let mut sandboxes = Vec::new();
    let grow = "head -c 1000000 /dev/urandom > /dev/shm/a; for i in $(seq 100); do cat /dev/shm/a; done > /dev/shm/big";
    for _ in 0..4 {
        sandboxes.push(server.sandbox().await);
    }

    let mut sums = Vec::new();
    for sandbox in &sandboxes {
        sums.push(sandbox.sh(&format!("{grow}; tail -c 2000000 /dev/shm/big | md5sum")).await);
    }

    eventually("the first to be idle sleeps", async || is_asleep(&sandboxes[0]).await).await;
    assert!(metric(&server, r#"aenv_events_total{event="pressure_sleep"}"#).await > 0.0);
    for (sandbox, sum) in sandboxes.iter().zip(sums) {
        assert_eq!(sandbox.sh("tail -c 2000000 /dev/shm/big | md5sum").await, sum);
    }
}
