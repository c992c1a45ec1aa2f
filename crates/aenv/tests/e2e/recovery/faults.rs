//! Sandboxes whose VMM or disk daemon dies.

use std::time::{Duration, Instant};

use aenv_client::StatusCode;
use aenv_harness::{Server, Shell, kill, output_of};
use serde_json::json;

use super::*;
use crate::replies::AsJson;

const READ: &str = "echo 3 > /proc/sys/vm/drop_caches; cat /dev/shm/state /state";

async fn write(sandbox: &Sandbox, text: &str) {
    sandbox.sh(&format!("echo {text} | tee /dev/shm/state > /state; sync")).await;
}

async fn assert_restored(sandbox: &Sandbox, times: u32) {
    aenv_harness::eventually("it has been rolled back", async || {
        sandbox.info().await.json().unwrap()["rollbacks"] == times
    })
    .await;
    assert_eq!(sandbox.sh(READ).await, "captured\ncaptured");
    write(sandbox, "later").await;
}

#[tokio::test]
async fn sandboxes_that_are_hit_end_with_the_cause_or_return_to_their_last_capture() {
    let mut server = Server::start().await;
    let refused = server.create("tiny", json!({"onFault": "retry"})).await.unwrap_err();
    assert_eq!(refused.status(), Some(StatusCode::BAD_REQUEST));
    let start = ["start", "tiny", "-d", "--on-fault", "restore", "--output", "table"];
    let hardy = server.sandbox_named(output_of(server.cli().args(start)).trim()).await;
    let (plain, paused) = (server.sandbox().await, server.sandbox().await);
    for sandbox in [&hardy, &paused] {
        write(sandbox, "captured").await;
    }
    hardy.snapshot(None).await.unwrap();
    paused.pause().await.unwrap();
    write(&hardy, "later").await;
    let deadline = hardy.info().await.json().unwrap()["endAt"].clone();

    let stream = started(&hardy, "echo; sleep 1000").await;
    kill(crate::vmm(&server, &hardy).await.pid);
    let said = stream.wait().await.unwrap_err().message();
    assert!(said.contains("its VMM died") && said.contains("it returns to snapshot"), "{said}");
    assert_restored(&hardy, 1).await;

    crate::pools::fill(&server, 1, false).await;
    let (stream, killed) = (started(&plain, "echo; sleep 1000").await, Instant::now());
    kill(server.daemon().unwrap());
    let said = stream.wait().await.unwrap_err().message();
    assert!(killed.elapsed() < Duration::from_secs(2), "it took {:?}", killed.elapsed());
    assert!(said.contains("fault of the platform: the disk daemon died"), "{said}");
    let newer = server.sandbox().await;
    write(&newer, "newer").await;
    assert_lost(&server, &plain, "the disk daemon died").await;
    assert_restored(&hardy, 2).await;

    // The same, with no server there to see it.
    let vmms = [crate::vmm(&server, &hardy).await.pid, crate::vmm(&server, &newer).await.pid];
    server.crash();
    vmms.into_iter().for_each(kill);
    server.restart().await;
    assert_lost(&server, &newer, "its VMM died").await;
    assert_restored(&hardy, 3).await;
    server.crash();
    kill(server.daemon().unwrap());
    server.restart().await;
    assert_restored(&hardy, 4).await;

    assert_eq!(hardy.info().await.json().unwrap()["endAt"], deadline);
    paused.resume().await.unwrap();
    assert_eq!(paused.sh(READ).await, "captured\ncaptured");
    assert_stops_clean(&mut server);
}

#[tokio::test]
async fn a_test_that_kills_its_server_leaves_nothing_running() {
    let mut server = Server::start().await;
    server.sandbox().await;
    let (dir, mut processes) = (server.dir().to_owned(), server.vmms());
    processes.extend(server.daemon());
    server.crash();
    let remains = server.leftovers();

    drop(server);

    assert!(!processes.into_iter().any(aenv_harness::runs) && !dir.exists());
    assert!(!remains.iter().any(|path| std::path::Path::new(path).exists()), "{remains:?}");
}
