//! From written to stored, and back into a guest.

use aenv_client::{Command, Event, StatusCode};
use aenv_harness::eventually;
use aenv_types::storage::Level;

use super::*;
use crate::replies::AsJson;

async fn a_stored_sandbox_resumes_whole(store: SharedStore) {
    let mut server = server_with(&store, &[]).await;
    let sandbox = server.sandbox().await;
    let mut writer = sandbox.start(&Command::shell("workload run")).await.unwrap();
    assert!(matches!(writer.next().await.unwrap(), Event::Stdout(_)));
    let files = Files::write(&sandbox).await;

    aenv(&server, &["pause", sandbox.id(), "--wait", "stored"]);
    assert_eq!(aenv_json(&server, &["list"])[0]["level"], "stored");
    assert_eq!(aenv_json(&server, &["inspect", sandbox.id()])["latestCapture"]["level"], "stored");
    lose_local_blobs(&mut server);
    // The data directory remembers its store.
    server.restart_with(&[]).await;

    let sandbox = server.connect(sandbox.id(), Some(3600)).await.unwrap();
    assert_eq!(sandbox.sh("workload hold > /dev/null; workload check").await, "agree");
    files.check(&sandbox).await;
    assert_ne!(server.usage().await.unwrap().cache.fetched_bytes, 0);
    assert_eq!(aenv_json(&server, &["verify"])["bad"], serde_json::json!([]));
    assert_empties(&server, &store).await;
}

#[tokio::test]
async fn a_sandbox_stored_in_a_directory_resumes_whole_without_local_blobs() {
    a_stored_sandbox_resumes_whole(SharedStore::directory()).await;
}

#[tokio::test]
async fn minio_a_sandbox_stored_in_s3_resumes_whole_without_local_blobs() {
    a_stored_sandbox_resumes_whole(SharedStore::minio().await).await;
}

#[tokio::test]
async fn a_store_that_is_added_later_gets_what_is_there_and_cannot_be_swapped() {
    let mut server = Server::start().await;
    let sandbox = server.sandbox().await;
    let said = refusal(&server, &["pause", sandbox.id(), "--wait", "stored"]);
    assert_says(&said, "hint: give `aenv serve` a --store");
    assert_eq!(sandbox.info().await.json().unwrap()["state"], "running");
    let refused = sandbox.wait_for(Level::Stored).await.unwrap_err();
    assert_eq!(refused.status(), Some(StatusCode::BAD_REQUEST));
    let snapshot = aenv(&server, &["snapshot", "create", sandbox.id(), "--wait", "synced"]);
    assert_eq!(server.level(&snapshot).await.unwrap().level, Level::Synced);
    sandbox.kill().await.unwrap();
    server.stop();

    let (store, other) = (SharedStore::directory(), SharedStore::directory());
    server.restart_with(&["--store", store.location()]).await;
    for name in ["tiny", &snapshot] {
        eventually("it is stored unasked", async || {
            server.level(name).await.unwrap().level == Level::Stored
        })
        .await;
    }
    let usage = server.usage().await.unwrap();
    assert_eq!((usage.pending.blobs, usage.local.blobs), (0, 1));
    assert_eq!(usage.stored.blobs, store.blobs().len() as u64);

    server.stop();
    let said = refusal(&server, &["serve", "--store", other.location()]);
    assert_says(&said, &format!("are in {}", store.location()));
    assert_says(&said, "hint: leave out --store");
}

#[tokio::test]
async fn a_template_expires_only_when_it_is_unused() {
    let server = Server::with(Seed::Tiny, &["--expire-unused", "1s"]).await;
    let sandbox = server.sandbox().await;
    for name in ["brief", "kept"] {
        sandbox.snapshot(Some(name)).await.unwrap();
    }
    aenv(&server, &["template", "expire", "brief", "--after", "1s"]);
    assert_says(&refusal(&server, &["template", "expire", "brieff", "--after", "1s"]), "`brief`?");
    let next_to_expire = async || {
        let mut expired = Vec::new();
        eventually("one has expired", async || {
            expired = server.collect().await.unwrap().expired;
            !expired.is_empty()
        })
        .await;
        expired
    };
    assert_eq!(next_to_expire().await, ["brief"], "`tiny` has a running sandbox");

    sandbox.pause().await.unwrap();
    assert_eq!(next_to_expire().await, ["tiny"]);
    assert_eq!(server.snapshots(None).await.unwrap().len(), 1);
    sandbox.resume().await.unwrap();
    assert_eq!(sandbox.sh("echo alive").await, "alive");
}
