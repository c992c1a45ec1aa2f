//! Stores that are absent, slow or damaged.

use aenv_harness::eventually;
use aenv_types::storage::Level;
use serde_json::json;

use super::*;

#[tokio::test]
async fn minio_a_store_that_is_slow_or_absent_gives_a_typed_error_and_loses_nothing() {
    let mut store = SharedStore::minio().await;
    let mut server = server_with(&store, &["--store-timeout", "3s"]).await;
    let (sandbox, doomed) = (server.sandbox().await, server.sandbox().await);
    let files = Files::write(&sandbox).await;
    let before = server.blobs();

    store.freeze(true);
    doomed.pause().await.unwrap();
    doomed.wait_for(Level::Synced).await.unwrap();
    let error = doomed.wait_for(Level::Stored).await.unwrap_err();
    assert_eq!(error.error_code(), Some("store_unavailable"), "{error:?}");
    doomed.kill().await.unwrap();
    eventually("its blobs have gone from here", async || {
        server.blobs().keys().all(|blob| before.contains_key(blob))
    })
    .await;

    store.stop();
    assert_says(
        &refusal(&server, &["pause", sandbox.id(), "--wait", "stored"]),
        "is paused, but not stored",
    );
    eventually("df says why", async || server.usage().await.unwrap().upload_problem.is_some())
        .await;
    server.stop();
    store.start().await;
    server.restart().await;
    let sandbox = server.sandbox_named(sandbox.id()).await;
    eventually("the upload has been taken up again", async || {
        sandbox.level().await.unwrap().level == Level::Stored
    })
    .await;

    lose_local_blobs(&mut server);
    server.restart().await;
    store.stop();
    let error = server.connect(sandbox.id(), None).await.unwrap_err();
    assert_eq!(error.error_code(), Some("store_unavailable"), "{error:?}");
    store.start().await;
    files.check(&server.connect(sandbox.id(), Some(3600)).await.unwrap()).await;
}

#[tokio::test]
async fn damage_in_the_store_is_named_and_never_read_as_data() {
    aenv_harness::needs_vm("its captures have no layer of the disk");
    let store = SharedStore::directory();
    let mut server = server_with(&store, &[]).await;
    server.wait_for("tiny", Level::Stored).await.unwrap();
    let before = store.blobs();
    let sandbox = server.sandbox().await;
    let files = Files::write(&sandbox).await;
    let id = sandbox.id();
    aenv(&server, &["pause", id, "--wait", "stored"]);
    let snapshot = aenv(&server, &["snapshot", "create", id, "--name", "saved"]);
    let own: Vec<_> = store.blobs().into_iter().filter(|blob| !before.contains(blob)).collect();
    let sound: Vec<_> = own.iter().map(|blob| fs::read(blob).unwrap()).collect();
    assert_eq!(own.len(), 3, "its disk, its memory and its devices");
    let name = |at: usize| own[at].file_name().unwrap().to_str().unwrap();

    let mut changed = sound[0].clone();
    changed[sound[0].len() / 2] ^= 1;
    fs::write(&own[0], changed).unwrap();
    fs::write(&own[1], &sound[1][..sound[1].len() / 2]).unwrap();
    fs::remove_file(&own[2]).unwrap();
    let said = refusal(&server, &["verify", "--output", "table"]);
    for at in 0..3 {
        let line = said.lines().find(|line| line.starts_with(name(at)));
        assert_says(line.expect(&said), &format!("sandbox {id}, snapshot saved:default"));
    }
    assert_says(&said, "error: 3 of");
    aenv(&server, &["verify", "tiny"]);

    lose_local_blobs(&mut server);
    server.restart().await;
    let error = server.create(&snapshot, json!({})).await.unwrap_err();
    assert!((0..3).any(|at| error.message().contains(name(at))), "{error:?}");
    own.iter().zip(&sound).for_each(|(blob, bytes)| fs::write(blob, bytes).unwrap());
    files.check(&server.connect(id, Some(3600)).await.unwrap()).await;
}

#[tokio::test]
async fn minio_a_restart_gives_new_keys_to_the_disk_daemon_that_it_keeps() {
    let store = SharedStore::minio().await;
    let mut server = Server::with(Seed::Tiny, &["--store", store.location()]).await;
    server.stop();
    let mut serve = server.cli();
    let revoked =
        aenv_harness::Background::spawn(serve.arg("serve").env("AWS_SECRET_ACCESS_KEY", "revoked"));
    eventually("it answers", async || server.info().await.is_ok()).await;
    drop(revoked);

    server.restart().await;

    let sandbox = server.sandbox().await;
    sandbox.pause().await.unwrap();
    sandbox.wait_for(Level::Stored).await.unwrap();
    assert!(!std::fs::read_to_string(server.dir().join("log")).unwrap().contains("have changed"));
}
