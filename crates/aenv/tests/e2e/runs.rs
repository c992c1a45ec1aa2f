//! Runs and their leases.

use std::time::Duration;

use aenv_harness::{Server, eventually, output_of};
use serde_json::json;

use crate::replies::AsJson;

#[tokio::test]
async fn a_run_is_paused_and_deleted_as_one_and_ends_when_its_lease_is_not_renewed() {
    let mut server = Server::start().await;
    let of = async |run: &str| server.sandbox_with(json!({"metadata": {"run": run}})).await;
    let (first, other) = (of("a/1").await, of("b").await);
    first.fork(1).await.unwrap().remove(0).unwrap();
    let aenv = |server: &Server, words: &str| output_of(server.cli().args(words.split(' ')));
    assert_eq!(aenv(&server, "run pause a/1").trim(), "paused 2 sandboxes");
    assert_eq!(aenv(&server, "run list a/1 --output table").matches(" paused ").count(), 2);

    // Time in which nobody could have renewed it does not count.
    aenv(&server, "run lease a/1 4s");
    server.crash();
    tokio::time::sleep(Duration::from_secs(5)).await;
    server.restart().await;
    for _ in 0..6 {
        first.info().await.json().unwrap();
        server.lease_run("a/1", Some(4)).await.unwrap();
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    let left = async || server.sandboxes(&Default::default()).await.unwrap().len();
    eventually("the run has ended", async || left().await == 1).await;
    let end = server.end_of(first.id()).await.json().unwrap();
    assert_eq!(
        (&end["cause"], &end["detail"]),
        (&json!("timed_out"), &json!("the lease of its run was not renewed"))
    );

    assert_eq!(other.info().await.json().unwrap()["state"], "running");
    assert_eq!(aenv(&server, "run delete b").trim(), "deleted 1 sandboxes");
    assert_eq!(left().await, 0);
}
