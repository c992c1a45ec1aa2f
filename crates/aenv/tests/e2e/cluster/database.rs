//! A database whose replies are lost, and one that is restored from a backup.

use aenv_harness::{Loss, LossyProxy};
use aenv_types::checkpoint::NewCheckpoint;
use rustix::process::Signal;

use super::*;
use crate::storage::Files;

/// One gateway, and nodes that have `tiny` and reach the database through the proxy.
pub async fn behind_a_lossy_proxy(nodes: usize, flags: &[&str]) -> (Cluster, LossyProxy) {
    let mut cluster = Cluster::start(SharedStore::directory(), &[&[]], 0, flags).await;
    let proxy = LossyProxy::start();
    cluster.database = proxy.url_at(HUB);
    for _ in 0..nodes {
        cluster.add_node().await;
    }
    cluster.pull(Seed::Tiny).await;
    until_stored(&cluster, "templates/tiny").await;
    (cluster, proxy)
}

#[tokio::test]
async fn a_commit_whose_reply_is_lost_is_read_back_whether_or_not_it_was_made() {
    let (cluster, proxy) = behind_a_lossy_proxy(1, &["--pool-memory=0"]).await;
    proxy.lose(Loss::Replies);
    let sandbox = cluster.sandbox_on(0, json!({})).await;
    let files = Files::write(&sandbox).await;
    let checkpoint = sandbox.checkpoint(&NewCheckpoint::default()).await.unwrap().id;
    sandbox.pause().await.unwrap();
    store(&cluster, &sandbox).await;
    cluster.connect(sandbox.id(), Some(3600)).await.unwrap();
    sandbox.sh("touch /later").await;
    assert!(proxy.lost() > 5);

    proxy.lose(Loss::Commits);
    sandbox.roll_back(checkpoint.as_str()).await.unwrap_err();
    sandbox.pause().await.unwrap_err();
    sandbox.kill().await.unwrap_err();
    proxy.lose(Loss::Replies);
    cluster.collect().await.unwrap();
    files.check(&sandbox).await;
    sandbox.sh("test -e /later").await;

    sandbox.roll_back(checkpoint.as_str()).await.unwrap();
    cluster.collect().await.unwrap();
    files.check(&sandbox).await;
    sandbox.sh("test ! -e /later").await;
}

#[tokio::test]
async fn a_database_that_is_restored_from_a_dump_deletes_nothing_that_a_newer_one_needs() {
    let mut cluster = cluster(1, &[]).await;
    let old = cluster.postgres.dump();
    let sandbox = cluster.sandbox_on(0, json!({})).await;
    let files = Files::write(&sandbox).await;
    sandbox.pause().await.unwrap();
    store(&cluster, &sandbox).await;
    cluster.nodes[0].end(Signal::TERM).await;
    let new = cluster.postgres.dump();

    for dump in [old, new] {
        cluster.nodes[0].switch_off();
        cluster.gateways.iter_mut().for_each(aenv_harness::cluster::Machine::switch_off);
        cluster.postgres.restore(dump.path());
        cluster.gateways[0].start("/health").await;
        cluster.start_node(0).await;
        cluster.collect().await.unwrap();
        cluster.sandbox_on(0, json!({})).await.kill().await.unwrap();
    }

    files.check(&cluster.connect(sandbox.id(), Some(3600)).await.unwrap()).await;
}
