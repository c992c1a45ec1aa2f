//! Long chains of snapshots.

use aenv_catalog::Catalog;
use aenv_harness::eventually;
use aenv_types::storage::Level;
use serde_json::json;

use super::*;

const LENGTH: usize = 200;
/// Each step adds a line to a file in memory and to one on the disk, and overwrites a third.
const STATE: &str = "echo 3 > /proc/sys/vm/drop_caches; cat /dev/shm/steps /steps /last";

fn state_after(step: usize) -> String {
    let steps: String = (1..=step).map(|step| format!("{step}\n")).collect();
    format!("{steps}{steps}{step}")
}

async fn a_chain_restores(checked: impl IntoIterator<Item = usize>) {
    let store = SharedStore::directory();
    let mut server = server_with(&store, &[]).await;
    let sandbox = server.sandbox().await;
    for step in 1..=LENGTH {
        let write =
            format!("echo {step} >> /dev/shm/steps; echo {step} >> /steps; echo {step} > /last");
        // Each capture has the earlier steps on the disk, and this one in the page cache alone.
        sandbox.sh(&format!("sync; {write}")).await;
        sandbox.snapshot(Some(&format!("step-{step}"))).await.unwrap();
        if step == LENGTH / 4 {
            sandbox.pause().await.unwrap();
            server.connect(sandbox.id(), Some(3600)).await.unwrap();
        }
        if step % 50 == 25 {
            server.collect().await.unwrap();
        }
    }

    let catalog = Catalog::open(&server.dir().join("private/catalog.db")).await.unwrap();
    let manifest = async |name| {
        let id = server.level(name).await.unwrap().snapshot;
        catalog.snapshots.get(&id).await.unwrap().unwrap().manifest
    };
    eventually("a capture lists few layers", async || {
        sandbox.snapshot(Some("short")).await.unwrap();
        manifest("short").await.stacks_mut().all(|stack| stack.len() < 40)
    })
    .await;
    assert!(manifest("short").await.disk.starts_with(&manifest("tiny").await.disk));
    catalog.close().await;

    // The guest still reads layers that only these held.
    let checked: Vec<_> = checked.into_iter().collect();
    for step in (1..=LENGTH).filter(|step| !checked.contains(step)) {
        server.delete_template(&format!("step-{step}")).await.unwrap();
    }
    server.collect().await.unwrap();
    assert_eq!(sandbox.sh(STATE).await, state_after(LENGTH));
    sandbox.kill().await.unwrap();

    let names = checked.into_iter().map(|step| (format!("step-{step}"), step));
    let names: Vec<_> = names.chain([("short".into(), LENGTH)]).collect();
    for (name, _) in &names {
        server.wait_for(name, Level::Stored).await.unwrap();
    }
    lose_local_blobs(&mut server);
    server.restart().await;
    for (name, step) in names {
        let restored = server.create(&name, json!({})).await.unwrap();
        assert_eq!(restored.sh(STATE).await, state_after(step), "{name}");
        restored.kill().await.unwrap();
    }
    assert_empties(&server, &store).await;
}

#[tokio::test]
async fn a_chain_of_200_snapshots_is_merged_restores_and_leaves_nothing() {
    a_chain_restores([1, 17, 51, 130, LENGTH]).await;
}

#[tokio::test]
#[ignore = "long: it restores 200 snapshots"]
async fn every_one_of_200_snapshots_in_a_chain_restores() {
    a_chain_restores(1..=LENGTH).await;
}
