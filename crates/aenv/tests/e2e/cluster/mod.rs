//! Gateways and nodes, with real guests, a real PostgreSQL and a network between them.

pub mod database;
mod faults;
mod moves;
mod roles;
mod sharing;

use aenv_client::Sandbox;
use aenv_harness::cluster::{Cluster, HUB, KEY};
use aenv_harness::storage::SharedStore;
use aenv_harness::{Seed, Shell, eventually, output_of};
use serde_json::json;

use crate::builds::Hub;
use crate::sdk::{DOMAIN, JAVASCRIPT_ON_BASE, PYTHON_ON_BASE, Sdks};
use crate::webhooks::Receiver;

const ALL: [usize; 3] = [0, 1, 2];

/// Two gateways, and nodes that have `tiny`.
pub async fn cluster(nodes: usize, flags: &[&str]) -> Cluster {
    let flags = [&["--pool-memory=0"], flags].concat();
    let cluster = Cluster::start(SharedStore::directory(), &[&[], &[]], nodes, &flags).await;
    cluster.pull(Seed::Tiny).await;
    until_stored(&cluster, "templates/tiny").await;
    cluster
}

/// `subject` is `sandboxes/ID` or `templates/NAME`.
async fn until_stored(cluster: &Cluster, subject: &str) {
    let path = format!("/aenv/v1/{subject}/level?wait=stored");
    let (_, reached) = cluster.request(aenv_client::Method::GET, &path, None).await.unwrap();
    assert_eq!(reached["level"], "stored");
}

async fn store(cluster: &Cluster, sandbox: &Sandbox) {
    until_stored(cluster, &format!("sandboxes/{}", sandbox.id())).await;
}

#[tokio::test]
async fn our_package_works_through_a_gateway() {
    let cluster = cluster(2, &[]).await;
    Sdks::plain(cluster.cli())
        .package("tiny", &["-k", "moves_about or trainer_dies or after_a_pause"]);
}

/// Two plain gateways and one with TLS, and three nodes that all have `base` cached.
async fn on_minio() -> Cluster {
    let (mirror, domain) =
        (format!("--registry-mirror=http://{HUB}:5000"), format!("--domain={DOMAIN}"));
    let store = SharedStore::minio().await;
    let cluster = Cluster::start(store, &[&[], &[], &[&domain]], 3, &[&mirror]).await;
    cluster.pull(Seed::Base).await;
    for node in ALL {
        cluster.on(node).create("base", json!({})).await.unwrap().kill().await.unwrap();
    }
    cluster
}

/// One gateway has the control plane, and another the sandboxes' own traffic.
fn through_both(cluster: &Cluster) -> Sdks {
    let mut sdks = Sdks::plain(cluster.cli());
    sdks.variables.insert("E2B_SANDBOX_URL".into(), cluster.gateways[1].url());
    sdks
}

#[tokio::test]
async fn the_javascript_sdk_works_on_minio_through_any_gateway_of_three_nodes() {
    through_both(&on_minio().await).node(&JAVASCRIPT_ON_BASE);
}

#[tokio::test]
#[ignore = "long: it runs most of the Python SDK's tests"]
async fn the_python_sdk_works_on_minio_through_any_gateway_of_three_nodes() {
    let (cluster, _hub) = (on_minio().await, Hub::start().await);
    through_both(&cluster).python(&["test_templates.py"]);
    let secure = &cluster.gateways[2];
    Sdks::over_tls(KEY, secure.dir(), &secure.address()).python(&PYTHON_ON_BASE);
}

#[tokio::test]
async fn copies_histories_last_states_and_events_span_nodes() {
    let cluster = cluster(2, &[]).await;
    let receiver = Receiver::start(HUB);
    receiver.subscribe(&cluster, cluster.cli()).await;
    output_of(cluster.cli().args(["team", "set", "default", "--keep-last-states=1h"]));
    let (source, grader) =
        (cluster.sandbox_on(0, json!({})).await, cluster.sandbox_on(1, json!({})).await);
    source.sh("echo 42 > /answer").await;
    let copy =
        crate::copies::request(json!({"sandbox": source.id()}), json!([{"path": "/answer"}]));
    grader.copy(&copy).await.unwrap();
    assert_eq!(grader.sh("cat /answer").await, "42");

    grader.kill().await.unwrap();
    assert_eq!(cluster.history(grader.id()).await.unwrap().history.commands[0].stdout, "42\n");
    let again = cluster.start_last_state(grader.id(), 600).await.unwrap();
    assert_eq!(again.sh("cat /answer").await, "42");
    let has_end = async || receiver.accepted().iter().any(|event| event["cause"] == "killed");
    eventually("the webhook has the end", has_end).await;
}

#[tokio::test]
async fn a_cluster_works_through_pgbouncer_in_transaction_mode() {
    let postgres = aenv_harness::Postgres::pooled().await;
    let cluster = Cluster::on_database(postgres, SharedStore::directory(), &[&[]], 2, &[]).await;
    cluster.pull(Seed::Tiny).await;
    let sandbox = cluster.sandbox_on(0, json!({})).await;
    sandbox.sh("echo kept > /file").await;
    // A backup through the pooler leaves its settings on a session that the cluster uses.
    cluster.postgres.dump();

    let children = sandbox.fork(3).await.unwrap();
    store(&cluster, &sandbox).await;
    output_of(cluster.cli().args(["node", "drain", "node-0"]));

    for copy in children.into_iter().map(Result::unwrap).chain([sandbox]) {
        copy.resume().await.unwrap();
        assert_eq!(copy.sh("cat /file").await.trim(), "kept");
    }
    assert!(!cluster.postgres.log().contains("prepared statement"));
}
