//! Catalogs that are mislaid, swapped, backed up and restored.

use std::path::Path;

use aenv_types::storage::Level;
use serde_json::json;

use super::*;

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

#[tokio::test]
async fn a_store_refuses_a_catalog_that_is_missing_empty_or_another_servers() {
    let mut server = Server::start().await;
    let sandbox = server.sandbox().await;
    let files = Files::write(&sandbox).await;
    server.stop();
    let (blobs, private) = (server.blobs(), server.dir().join("private"));
    let (catalog, mislaid) = (private.join("catalog.db"), private.join("mislaid.db"));
    let stranger = aenv_harness::storage::scratch("stranger-");
    aenv_harness::copy_kernel_to(stranger.path());
    Server::on_existing(stranger.path(), &[]).await.stop();

    fs::rename(&catalog, &mislaid).unwrap();
    fs::remove_file(private.join("storage.json")).unwrap();
    let said = refusal(&server, &["serve"]);
    assert_says(&said, "catalog.db is missing");
    assert_says(&said, "aenv catalog restore");
    fs::write(&catalog, "").unwrap();
    assert_says(&refusal(&server, &["serve"]), "catalog.db is empty");
    fs::copy(stranger.path().join("private/catalog.db"), &catalog).unwrap();
    assert_says(&refusal(&server, &["serve"]), "is another server's");
    // The store of release 0.1.0 has no mark.
    fs::remove_file(private.join("store/owner.json")).unwrap();
    fs::remove_file(&catalog).unwrap();
    assert_says(&refusal(&server, &["serve"]), "catalog.db is missing");

    assert_eq!(server.blobs(), blobs);
    fs::rename(mislaid, catalog).unwrap();
    server.restart().await;
    files.check(&sandbox).await;
}

async fn a_restore_can_be_undone_until_it_is_made_final(mut server: Server, level: Level) {
    let dir = tempfile::tempdir().unwrap();
    let (old, new) = (dir.path().join("old.db"), dir.path().join("new.db"));
    let sandbox = server.sandbox().await;
    let early_files = Files::write(&sandbox).await;
    sandbox.snapshot(Some("early")).await.unwrap();
    sandbox.sh("echo between > /between; sync").await;
    // Only the sandbox holds this capture, and the old catalog will take that for lost.
    sandbox.pause().await.unwrap();
    sandbox.wait_for(level).await.unwrap();
    server.wait_for("early", level).await.unwrap();
    sandbox.resume().await.unwrap();
    aenv(&server, &["catalog", "backup", text(&old)]);
    let late_files = Files::write(&sandbox).await;
    sandbox.pause().await.unwrap();
    sandbox.wait_for(level).await.unwrap();
    aenv(&server, &["catalog", "backup", text(&new)]);
    assert_says(&refusal(&server, &["catalog", "restore", text(&old)]), "another server is using");
    let restore = async |server: &mut Server, backup: &Path| {
        server.stop();
        aenv(server, &["catalog", "restore", text(backup)]);
        server.restart().await;
    };

    restore(&mut server, &old).await;
    assert_says(&aenv(&server, &["gc", "--output=table"]), "a newer catalog may need");
    let early = server.create("early", json!({})).await.unwrap();
    early_files.check(&early).await;
    early.kill().await.unwrap();

    restore(&mut server, &new).await;
    let sandbox = server.connect(sandbox.id(), Some(3600)).await.unwrap();
    late_files.check(&sandbox).await;
    assert_eq!(sandbox.sh("cat /between").await, "between");
    sandbox.kill().await.unwrap();

    aenv(&server, &["gc", "--unknown"]);
    assert_eq!(server.collect().await.unwrap().unknown, 0);
    aenv(&server, &["verify"]);
    server.stop();
    fs::write(&old, "not a catalog").unwrap();
    assert_says(&refusal(&server, &["catalog", "restore", text(&old)]), "not a database");
}

#[tokio::test]
async fn an_older_catalog_deletes_nothing_that_a_newer_one_needs() {
    a_restore_can_be_undone_until_it_is_made_final(Server::start().await, Level::Synced).await;
}

#[tokio::test]
async fn an_older_catalog_deletes_nothing_from_a_shared_store() {
    let store = SharedStore::directory();
    let server = server_with(&store, &[]).await;
    a_restore_can_be_undone_until_it_is_made_final(server, Level::Stored).await;
}

#[tokio::test]
async fn a_backup_and_the_shared_store_are_enough_after_the_loss_of_the_whole_directory() {
    let (store, backup) = (SharedStore::directory(), tempfile::NamedTempFile::new().unwrap());
    let mut server = server_with(&store, &[]).await;
    let sandbox = server.sandbox().await;
    let files = Files::write(&sandbox).await;
    aenv(&server, &["pause", sandbox.id(), "--wait", "stored"]);
    aenv(&server, &["catalog", "backup", text(backup.path())]);
    let later = server.sandbox().await;
    aenv(&server, &["pause", later.id(), "--wait", "stored"]);
    server.stop();
    let blobs = store.blobs();

    fs::remove_dir_all(server.dir().join("private")).unwrap();
    aenv_harness::copy_kernel_to(server.dir());
    aenv(&server, &["catalog", "restore", text(backup.path())]);
    server.restart().await;

    assert!(server.collect().await.unwrap().unknown > 0);
    assert_eq!(store.blobs(), blobs);
    files.check(&server.connect(sandbox.id(), Some(3600)).await.unwrap()).await;
    assert!(server.collect_unknown().await.unwrap().shared.blobs > 0);
}
