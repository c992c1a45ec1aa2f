//! Many nodes on one store.

use aenv_harness::{Shell, output_of};
use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::json;

use super::*;

/// Starts a sandbox on each of `nodes` at once, and gives what they read from the store together.
async fn bytes_from_store(cluster: &Cluster, nodes: &[usize]) -> u64 {
    let start =
        async |&node| cluster.sandbox_on(node, json!({})).await.sh("md5sum /bin/busybox").await;
    let sums = join_all(nodes.iter().map(start)).await;
    assert!(sums.iter().all(|sum| *sum == sums[0]));
    let usage = cluster.usage().await.unwrap().nodes.into_values();
    usage.map(|usage| usage.unwrap().cache.fetched_bytes).sum()
}

#[tokio::test]
async fn three_cold_nodes_read_one_image_from_the_store_about_once_and_collection_empties_it() {
    let mut cluster = cluster(1, &[]).await;
    assert!(cluster.nodes[0].end(Signal::TERM).await.success());
    cluster.add_node().await;
    let alone = bytes_from_store(&cluster, &[1]).await;
    assert!(cluster.nodes[1].end(Signal::TERM).await.success());
    for id in output_of(cluster.cli().args(["list", "--quiet"])).lines() {
        let path = format!("/sandboxes/{id}");
        cluster.request(aenv_client::Method::DELETE, &path, None).await.unwrap();
    }
    for _ in 0..3 {
        cluster.add_node().await;
    }

    let together = bytes_from_store(&cluster, &[2, 3, 4]).await;

    let copies = together as f64 / alone as f64;
    eprintln!("one node read {alone} bytes, and three {together}: {copies:.2} copies");
    assert!((0.9..=1.5).contains(&copies));

    for id in output_of(cluster.cli().args(["list", "--quiet"])).lines() {
        cluster.sandbox(id).await.unwrap().kill().await.unwrap();
    }
    cluster.delete_template("tiny").await.unwrap();
    output_of(cluster.cli().arg("gc"));
    assert_eq!(cluster.store.blobs().len(), 1, "only the kernel's modules are left");
}
