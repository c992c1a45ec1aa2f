//! Sandboxes that change their node, and forks that spread.

use std::cell::Cell;
use std::collections::BTreeSet;

use aenv_harness::{Shell, output_of};
use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::json;

use super::*;
use crate::replies::AsJson;
use crate::storage::Files;

#[tokio::test]
async fn a_node_is_drained_under_load_and_no_command_fails_or_runs_twice() {
    let mut cluster = cluster(3, &[]).await;
    let mut sandboxes = Vec::new();
    for gateway in [0, 1, 1] {
        let made = cluster.sandbox_on(0, json!({})).await;
        let sandbox = cluster.through(gateway).sandbox(made.id()).await.unwrap();
        sandboxes.push((Files::write(&sandbox).await, sandbox));
    }
    let (paused_files, paused) = sandboxes.pop().unwrap();
    paused.pause().await.unwrap();

    // An upgrade moves nothing.
    assert!(cluster.nodes[0].end(Signal::USR2).await.success());
    cluster.start_node(0).await;
    assert_eq!(cluster.hosts_of(&sandboxes[0].1, &ALL).await, [0]);

    let is_over = Cell::new(false);
    let load = sandboxes.iter().map(async |(_, sandbox)| {
        for count in (1..).take_while(|_| !is_over.get()) {
            let lines = sandbox.sh("echo >> /dev/shm/count; wc -l < /dev/shm/count").await;
            assert_eq!(lines, count.to_string());
        }
    });
    let moves = async {
        let drained = cluster.drain("node-0").await.unwrap();
        assert_eq!((drained.moved, drained.stayed), (3, vec![]));
        assert!(cluster.on(0).node_status().await.unwrap().guests.is_empty());
        cluster.on(0).create("tiny", json!({})).await.unwrap_err();

        // A stop moves everything too.
        sandboxes[0].1.sh("true").await;
        let host = cluster.hosts_of(&sandboxes[0].1, &ALL).await[0];
        output_of(cluster.cli().args(["node", "undrain", "node-0"]));
        assert!(cluster.nodes[host].end(Signal::TERM).await.success());
        assert_eq!(cluster.nodes[host].leftovers(), [""; 0]);
        is_over.set(true);
    };
    let (_, ()) = tokio::join!(join_all(load), moves);

    assert_eq!(paused.info().await.json().unwrap()["state"], "paused");
    paused.resume().await.unwrap();
    for (files, sandbox) in sandboxes.iter().chain([&(paused_files, paused)]) {
        files.check(sandbox).await;
        assert_eq!(sandbox.info().await.json().unwrap()["rollbacks"], 0);
    }
    let listed = output_of(cluster.cli().args(["node", "list", "--output=table"]));
    assert_eq!((listed.matches(" ready ").count(), listed.matches(" stopped ").count()), (2, 1));
}

#[tokio::test]
async fn a_large_fork_spreads_and_a_sandbox_resumes_only_where_its_memory_loads() {
    aenv_harness::needs_vm("it cannot show a guest another processor");
    let mut cluster = cluster(2, &[]).await;
    cluster.node_flags.push("--cpu-template=Nehalem".into());
    cluster.add_node().await;
    let parent = cluster.sandbox_on(0, json!({})).await;
    let files = Files::write(&parent).await;

    let (mut children, mut hosts) = (Vec::new(), BTreeSet::new());
    for child in parent.fork(10).await.unwrap() {
        children.push(child.unwrap());
        hosts.extend(cluster.hosts_of(children.last().unwrap(), &ALL).await);
    }
    assert_eq!(hosts, [0, 1].into());
    files.check(&children[9]).await;
    join_all(children.iter().map(async |child| child.kill().await.unwrap())).await;

    // Its own node comes back with another processor.
    parent.pause().await.unwrap();
    assert!(cluster.nodes[0].end(Signal::USR2).await.success());
    cluster.nodes[0].flags.push("--cpu-template=Nehalem".into());
    cluster.start_node(0).await;
    parent.resume().await.unwrap();
    assert_eq!(cluster.hosts_of(&parent, &ALL).await, [1]);
    files.check(&parent).await;

    let drained = cluster.drain("node-1").await.unwrap();
    assert_eq!(drained.stayed[0].1, "no other node can run it");
    files.check(&parent).await;
}
