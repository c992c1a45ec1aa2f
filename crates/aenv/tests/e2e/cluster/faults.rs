//! Gateways, nodes and databases that die, and nodes that are cut off.

use std::time::{Duration, Instant};

use aenv_client::{Error, Method, StatusCode};
use aenv_harness::{Shell, eventually, output_of, runs};
use aenv_types::fleet::NodeState;
use serde_json::json;

use super::*;
use crate::recovery::{assert_lost, started};
use crate::replies::AsJson;
use crate::storage::Files;

const LEASE: Duration = Duration::from_secs(4);
const SHORT_LEASE: [&str; 1] = ["--lease=4s"];

#[track_caller]
fn assert_down<T: std::fmt::Debug>(result: Result<T, Error>, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.status(), Some(StatusCode::SERVICE_UNAVAILABLE), "{error:?}");
    assert!(error.message().contains(words), "{error:?}");
}

/// One that has asked to be restored, with files in its last stored capture and one written since.
async fn hardy(cluster: &Cluster, node: usize) -> (Sandbox, Files) {
    let sandbox = cluster.sandbox_on(node, json!({"onFault": "restore"})).await;
    let files = Files::write(&sandbox).await;
    sandbox.snapshot(None).await.unwrap();
    store(cluster, &sandbox).await;
    sandbox.sh("touch /later").await;
    (sandbox, files)
}

#[tokio::test]
async fn sandboxes_outlive_a_gateway_and_an_outage_of_the_database() {
    let mut cluster = cluster(2, &SHORT_LEASE).await;
    let (sandbox, files) = hardy(&cluster, 0).await;
    let through =
        async |cluster: &Cluster, gateway| cluster.through(gateway).sandbox(sandbox.id()).await;
    let second = through(&cluster, 1).await.unwrap();
    let stream = started(&second, "echo; sleep 1000").await;
    cluster.gateways[1].switch_off();
    stream.wait().await.unwrap_err();
    sandbox.sh("test -e /later").await;
    // It now knows of no sandbox.
    cluster.gateways[1].start("/health").await;

    cluster.postgres.kill();
    let began = Instant::now();
    while began.elapsed() < 3 * LEASE {
        second.sh("test -e /later").await;
        assert_down(cluster.create("tiny", json!({})).await, "database");
        tokio::time::sleep(LEASE / 8).await;
    }
    assert_down(sandbox.pause().await, "database");
    cluster.postgres.restart().await;

    eventually("starts work again", async || cluster.create("tiny", json!({})).await.is_ok()).await;
    sandbox.pause().await.unwrap();
    second.resume().await.unwrap();
    files.check(&sandbox).await;
    sandbox.sh("test -e /later").await;
    assert_eq!(sandbox.info().await.json().unwrap()["rollbacks"], 0);
    assert!(cluster.nodes.iter().all(|node| !node.log().contains("for dead")));
}

#[tokio::test]
async fn a_dead_nodes_sandboxes_end_or_go_on_elsewhere_and_nothing_stored_is_lost() {
    let mut cluster = cluster(2, &SHORT_LEASE).await;
    let (restored, restored_files) = hardy(&cluster, 0).await;
    let start = || cluster.sandbox_on(0, json!({}));
    let (plain, paused, unstored, unwanted) =
        (start().await, start().await, start().await, start().await);
    let (paused_files, unstored_files) =
        (Files::write(&paused).await, Files::write(&unstored).await);
    paused.pause().await.unwrap();
    store(&cluster, &paused).await;
    let stream = started(&plain, "echo; sleep 1000").await;
    // Uploads fail while the store is away.
    let (bucket, away) = (cluster.store.location(), format!("{}-away", cluster.store.location()));
    std::fs::rename(bucket, &away).unwrap();
    unstored.pause().await.unwrap();
    unwanted.pause().await.unwrap();
    cluster.nodes[0].switch_off();
    std::fs::rename(&away, cluster.store.location()).unwrap();

    let said = stream.wait().await.unwrap_err().message();
    assert!(said.contains("fault of the platform"), "{said}");
    // This request waits until the sandbox is on the other node.
    restored.sh("test ! -e /later").await;
    restored_files.check(&restored).await;
    assert_eq!(restored.info().await.json().unwrap()["rollbacks"], 1);
    assert_lost(&cluster, &plain, "its node, node-0, died").await;
    paused.resume().await.unwrap();
    paused_files.check(&paused).await;

    assert_down(unstored.resume().await, "the only copy");
    let description = cluster.request(Method::GET, "/openapi.json", None).await.unwrap().1;
    let routes = description["paths"].as_object().unwrap().keys();
    for route in routes.filter(|route| route.contains("/sandboxes/{id}")) {
        let path = route.replace("{id}", unstored.id()).replace("{port}", "80");
        for method in [Method::GET, Method::HEAD, Method::OPTIONS] {
            // Most are refused. What matters is that the sandbox is still there below.
            let _ = cluster.request(method, &path, None).await;
        }
    }
    assert_eq!(unstored.info().await.json().unwrap()["state"], "paused");
    unwanted.kill().await.unwrap();
    cluster.start_node(0).await;
    unstored.resume().await.unwrap();
    unstored_files.check(&unstored).await;

    let refused = cluster.give_up_node("node-0").await.unwrap_err();
    assert_eq!(refused.status(), Some(StatusCode::CONFLICT));
    cluster.nodes[0].switch_off();
    cluster.until_node(0, NodeState::Dead).await;
    output_of(cluster.cli().args(["node", "remove", "node-0"]));
    eventually("it is forgotten", async || cluster.nodes().await.unwrap().len() == 1).await;
}

#[tokio::test]
async fn a_node_that_is_cut_off_stops_serving_before_another_begins_and_joins_again() {
    let cluster = cluster(3, &SHORT_LEASE).await;
    let ((sandbox, files), plain) =
        (hardy(&cluster, 0).await, cluster.sandbox_on(0, json!({})).await);
    let guests = cluster.on(0).node_status().await.unwrap().guests;
    let vmm = |of: &Sandbox| guests.iter().find(|it| it.sandbox.as_str() == of.id()).unwrap().pid;
    let stream = started(&plain, "echo; sleep 1000").await;

    cluster.nodes[0].cut_off(true);
    eventually("it runs on another node", async || {
        let elsewhere = !cluster.hosts_of(&sandbox, &[1, 2]).await.is_empty();
        assert!(!(elsewhere && runs(vmm(&sandbox))), "it runs on two nodes");
        elsewhere
    })
    .await;
    let said = stream.wait().await.unwrap_err().message();
    assert!(said.contains("its node, node-0, died"), "{said}");
    sandbox.sh("test ! -e /later; touch /elsewhere").await;
    assert_lost(&cluster, &plain, "died").await;

    cluster.nodes[0].cut_off(false);
    cluster.until_node(0, NodeState::Ready).await;
    assert!(!runs(vmm(&plain)));
    assert_eq!(cluster.hosts_of(&sandbox, &ALL).await.len(), 1);
    for gateway in [0, 1] {
        cluster
            .through(gateway)
            .sandbox(sandbox.id())
            .await
            .unwrap()
            .sh("test -e /elsewhere")
            .await;
    }
    files.check(&sandbox).await;
    assert_eq!(cluster.sandbox_on(0, json!({})).await.sh("echo back").await, "back");
}
