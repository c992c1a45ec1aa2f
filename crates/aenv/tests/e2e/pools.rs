//! Guests and VMMs that are made ahead. The lab runs these on Firecracker too.

use std::collections::BTreeSet;
use std::time::SystemTime;

use aenv_client::StatusCode;
use aenv_harness::{Seed, Server, Shell, eventually};
use aenv_types::server::PoolSize;
use serde_json::json;

use crate::{metric, vmm};

pub const POOLED_STARTS: &str = r#"aenv_operation_seconds_count{operation="start_pooled"}"#;

pub async fn fill(server: &Server, size: u32, restricted: bool) {
    server.set_pool("tiny", PoolSize { size: Some(size), restricted }).await.unwrap();
    eventually("the pool is full", async || {
        metric(server, "aenv_pooled_guests ").await >= size.into()
    })
    .await;
}

#[tokio::test]
async fn pooled_guests_get_their_own_identity_time_entropy_and_variables() {
    let host_time = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let server = Server::start().await;
    fill(&server, 2, false).await;
    let (waiting, earliest, mut drawn) = (server.vmms(), host_time(), BTreeSet::new());

    for name in ["one", "two"] {
        let sandbox = server.sandbox_with(json!({"envVars": {"NAME": name}})).await;
        assert!(waiting.contains(&vmm(&server, &sandbox).await.pid));
        assert_eq!(
            sandbox.sh("echo $NAME $E2B_SANDBOX_ID").await,
            format!("{name} {}", sandbox.id())
        );
        let time = sandbox.sh("date +%s").await.parse().unwrap();
        assert!((earliest..=host_time()).contains(&time));
        assert!(drawn.insert(sandbox.sh("head -c 16 /dev/urandom | md5sum").await));

        sandbox.sh(&format!("test ! -e /left; echo {name} | tee /left > /dev/shm/left")).await;
        sandbox.pause().await.unwrap();
        sandbox.resume().await.unwrap();
        assert_eq!(sandbox.sh("cat /left /dev/shm/left").await, format!("{name}\n{name}"));
    }
    assert_eq!(metric(&server, POOLED_STARTS).await, 2.0);
}

#[tokio::test]
async fn a_pool_follows_demand_and_goes_with_its_template() {
    let server = Server::start().await;
    eventually("a start is pooled", async || {
        server.sandbox().await.kill().await.unwrap();
        metric(&server, POOLED_STARTS).await > 0.0
    })
    .await;

    server.delete_template("tiny").await.unwrap();

    eventually("no VMM is left", async || server.vmms().is_empty()).await;
}

#[tokio::test]
async fn a_resume_takes_a_vmm_that_was_spawned_ahead() {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    sandbox.sh("echo disk > /file; sync; echo memory > /dev/shm/file").await;
    sandbox.pause().await.unwrap();
    eventually("a VMM waits", async || metric(&server, "aenv_pooled_vmms ").await > 0.0).await;
    let waiting = server.vmms();

    sandbox.resume().await.unwrap();

    assert!(waiting.contains(&vmm(&server, &sandbox).await.pid));
    let read =
        "echo more >> /file; sync; echo 3 > /proc/sys/vm/drop_caches; cat /file /dev/shm/file";
    assert_eq!(sandbox.sh(read).await, "disk\nmore\nmemory");
}

#[tokio::test]
async fn a_pooled_guest_that_has_died_is_not_handed_out() {
    let server = Server::start().await;
    fill(&server, 1, false).await;
    for pid in server.vmms() {
        let pid = rustix::process::Pid::from_raw(pid.cast_signed()).unwrap();
        rustix::process::kill_process(pid, rustix::process::Signal::KILL).unwrap();
    }
    assert_eq!(server.sandbox().await.sh("echo alive").await, "alive");
}

#[tokio::test]
async fn pools_stay_within_their_memory_and_never_run_a_snapshot() {
    let server = Server::with(Seed::Tiny, &["--pool-memory", "100"]).await;
    let size = |size| PoolSize { size: Some(size), restricted: false };
    let error = server.set_pool("tiny", size(1000)).await.unwrap_err();
    assert!(error.message().contains("do not fit in the pools' 100 MiB"), "{error:?}");

    server.set_pool("tiny", size(20)).await.unwrap();
    let sandbox = server.sandbox().await;
    sandbox.snapshot(Some("mine")).await.unwrap();
    assert_eq!(
        server.set_pool("mine", size(1)).await.unwrap_err().status(),
        Some(StatusCode::BAD_REQUEST)
    );
    for _ in 0..3 {
        server.create("mine", json!({})).await.unwrap().sh("true").await;
    }

    eventually("the pool has a guest", async || metric(&server, "aenv_pooled_guests ").await > 0.0)
        .await;
    let status = server.node_status().await.unwrap();
    assert_eq!(status.pools.iter().filter(|pool| pool.snapshot.is_some()).count(), 1);
    let private = |pid: &u32| {
        let text = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        text.split("RssAnon:").nth(1)?.split_whitespace().next()?.parse::<u64>().ok()
    };
    let pooled =
        server.vmms().into_iter().filter(|pid| status.guests.iter().all(|guest| guest.pid != *pid));
    let kib: u64 = pooled.filter_map(|pid| private(&pid)).sum();
    assert!(kib < 110 * 1024, "the pools hold {kib} KiB");
}
