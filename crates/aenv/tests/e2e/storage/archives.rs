//! Snapshots as files.

use aenv_harness::eventually;
use aenv_types::storage::Level;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::*;

/// A file whose checksums are right, whatever is in it.
fn forge(sections: &[&[u8]]) -> Vec<u8> {
    let mut file = b"aenvsnap\x01\0\0\0".to_vec();
    for section in sections {
        file.extend((section.len() as u64).to_le_bytes());
        file.extend(*section);
        file.extend(Sha256::digest(&file));
    }
    file
}

#[tokio::test]
async fn an_exported_snapshot_imports_twice_and_a_damaged_one_never() {
    let store = SharedStore::directory();
    let mut server = server_with(&store, &[]).await;
    let sandbox = server.sandbox().await;
    let files = Files::write(&sandbox).await;
    aenv(&server, &["snapshot", "create", sandbox.id(), "--name", "original", "--wait", "stored"]);
    sandbox.kill().await.unwrap();
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("snapshot");
    let file = path.to_str().unwrap();
    aenv(&server, &["snapshot", "export", "original", file]);

    let beside = aenv(&server, &["snapshot", "import", file, "--name", "copy"]);
    assert_eq!(beside, "default/copy:default");
    server.delete_template("original").await.unwrap();
    server.collect().await.unwrap();
    server.wait_for("copy", Level::Stored).await.unwrap();
    files.check(&server.create(&beside, json!({})).await.unwrap()).await;
    assert_empties(&server, &store).await;
    server.stop();

    let other = Server::start().await;
    let (sound, before) = (fs::read(&path).unwrap(), other.blobs());
    let length = usize::from_le_bytes(sound[12..20].try_into().unwrap());
    let mut changed = sound.clone();
    changed[sound.len() / 2] ^= 1;
    for (bytes, words) in [
        (&changed[..], "a checksum is wrong"),
        (&sound[..sound.len() - 1], "it is cut short"),
        (b"some other file", "not one that `aenv snapshot export` wrote"),
        (&forge(&[b"{}"]), "missing field"),
        (&forge(&[&sound[20..20 + length], &[7; 10_000]]), "the file is damaged"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_says(&refusal(&other, &["snapshot", "import", file]), words);
    }
    eventually("nothing of them is left", async || other.blobs() == before).await;

    fs::write(&path, sound).unwrap();
    let imported = output_of(
        other.cli().args(["snapshot", "import", "-"]).stdin(fs::File::open(&path).unwrap()),
    );
    files.check(&other.create(imported.trim(), json!({})).await.unwrap()).await;
}
