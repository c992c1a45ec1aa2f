//! The cache's bound, and what it keeps.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use aenv_harness::storage::bytes_on_disk;
use aenv_harness::{Image, Layer};
use aenv_types::storage::Level;
use futures_util::future::join_all;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::*;

const CACHE_BYTES: u64 = 6 << 20;
const IMAGES: u64 = 3;

/// Bytes that do not compress.
fn noise(seed: u64, length: u64) -> Vec<u8> {
    (0..length / 32).flat_map(|at| Sha256::digest((seed << 32 | at).to_le_bytes())).collect()
}

/// Keeps the most that the directory has taken on the disk, for as long as anybody has the answer.
fn watch(dir: std::path::PathBuf, most: Weak<AtomicU64>) {
    while let Some(most) = most.upgrade() {
        most.fetch_max(bytes_on_disk(&dir), Ordering::Relaxed);
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[tokio::test]
async fn images_of_ten_times_the_cache_read_right_and_it_keeps_its_bound() {
    let store = SharedStore::directory();
    let server = server_with(&store, &["--cache-size", &CACHE_BYTES.to_string()]).await;
    let most = Arc::new(AtomicU64::new(0));
    let (dir, weak) = (server.dir().join("private/store/cache"), Arc::downgrade(&most));
    std::thread::spawn(move || watch(dir, weak));

    let images = join_all((0..IMAGES).map(async |seed| {
        let (name, data) = (format!("image-{seed}"), noise(seed, 10 * CACHE_BYTES / IMAGES));
        let sum = hex::encode(Sha256::digest(&data));
        let image = Image::tiny().and(Layer::default().file("data", 0o644, data));
        server.pull_image(&image, &name).await.unwrap();
        server.wait_for(&name, Level::Stored).await.unwrap();
        (name, sum)
    }))
    .await;
    let before = server.usage().await.unwrap().cache.fetched_bytes;
    let read = async |(name, sum): &(String, String)| {
        let sandbox = server.create(name, json!({"timeout": 3600})).await.unwrap();
        let data = sandbox.read_file("/data").await.unwrap();
        assert_eq!(hex::encode(Sha256::digest(data)), *sum, "{name}");
        sandbox.kill().await.unwrap();
    };
    for image in &images {
        read(image).await;
    }
    join_all(images.iter().map(read)).await;

    let fetched = server.usage().await.unwrap().cache.fetched_bytes - before;
    // Sandboxes under gVisor share what the host's kernel has cached of their template's files.
    let rounds = if aenv_harness::on_gvisor() { 1 } else { 2 };
    assert!(fetched >= rounds * 9 * CACHE_BYTES, "it fetched {fetched} bytes");
    let most = most.load(Ordering::Relaxed);
    assert!((CACHE_BYTES / 2..=CACHE_BYTES).contains(&most), "the cache took {most} bytes");
    assert_says(&refusal(&server, &["prefetch", "--whole", "image-0"]), "cache");
}

#[tokio::test]
async fn what_was_prefetched_is_still_there_after_a_restart() {
    let store = SharedStore::directory();
    let mut server = server_with(&store, &[]).await;
    server.wait_for("tiny", Level::Stored).await.unwrap();
    lose_local_blobs(&mut server);
    server.restart().await;

    let list = server.dir().join("next-batch");
    fs::write(&list, "# the next batch\n\n tiny \nmissing\n").unwrap();
    let said = refusal(&server, &["prefetch", "--whole", "--file", list.to_str().unwrap()]);
    assert_says(&said, "cannot prefetch `missing`");
    server.stop();
    server.restart().await;

    assert_eq!(
        server.sandbox().await.sh("md5sum /bin/workload > /dev/null; echo warm").await,
        "warm"
    );
    let cache = &aenv_json(&server, &["df"])["cache"];
    assert_eq!((&cache["requests"], &cache["hit_rate"]), (&json!(0), &json!(1.0)), "{cache}");
    assert_says(&aenv(&server, &["df", "--output", "table"]), "100.0% hits");
}
