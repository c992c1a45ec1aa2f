//! Checkpoint trees. `python/tests` has more of them, as trainers use them.

use std::time::Duration;

use aenv_client::{Sandbox, StatusCode};
use aenv_harness::{Seed, Server, Shell, output_of};
use aenv_types::checkpoint::{CheckpointFork, NewCheckpoint};
use serde_json::json;

use crate::replies::AsJson;
use crate::storage::Files;

async fn checkpoint(sandbox: &Sandbox, name: Option<&str>) -> String {
    let new = NewCheckpoint { name: name.map(Into::into), ..NewCheckpoint::default() };
    sandbox.checkpoint(&new).await.unwrap().id.into()
}

#[tokio::test]
async fn a_rollback_gives_every_byte_back_also_when_paused_and_after_a_crash() {
    let mut server = Server::start().await;
    let (sandbox, stranger) = (server.sandbox().await, server.sandbox().await);
    let mut states = Vec::new();
    for _ in 0..3 {
        states.push((Files::write(&sandbox).await, checkpoint(&sandbox, None).await));
    }
    let before = sandbox.info().await.json().unwrap();
    for (files, id) in [&states[0], &states[2], &states[1], &states[1]] {
        sandbox.sh("touch /later /dev/shm/later").await;
        sandbox.roll_back(id).await.unwrap();
        files.check(&sandbox).await;
        sandbox.sh("! ls /later 2>&1 && ! ls /dev/shm/later 2>&1").await;
    }
    assert_eq!(sandbox.info().await.json().unwrap(), before);

    let refused = stranger.roll_back(&states[0].1).await.unwrap_err();
    assert!(refused.to_string().contains("another tree"), "{refused}");
    let absent = sandbox.roll_back(&"a".repeat(20)).await.unwrap_err();
    assert_eq!(absent.status(), Some(StatusCode::NOT_FOUND));

    sandbox.pause().await.unwrap();
    sandbox.roll_back(&states[2].1).await.unwrap();
    assert_eq!(sandbox.info().await.json().unwrap()["state"], "paused");
    server.crash();
    server.restart().await;
    sandbox.resume().await.unwrap();
    // What it runs on outlives the checkpoints.
    assert_eq!(server.delete_checkpoint(&states[0].1, false).await.unwrap().checkpoints, 3);
    server.collect().await.unwrap();
    states[2].0.check(&sandbox).await;
}

#[tokio::test]
async fn the_cli_draws_compares_and_prunes_a_tree() {
    let server = Server::start().await;
    let aenv = |words: &[&str]| output_of(server.cli().args(words)).trim_end().to_owned();
    let sandbox = server.sandbox().await;
    sandbox.sh("mkdir /w; cd /w; echo one > edited; echo same > same; touch gone mode").await;
    let root = aenv(&["checkpoint", "create", sandbox.id(), "--name", "start"]);
    // None of this has reached the disk, and a writer is still at work.
    sandbox.sh("cd /w; echo two > edited; echo same > same; rm gone; chmod 700 mode; mkdir new; touch 'new/a\nb'").await;
    let edited = aenv(&["checkpoint", "create", sandbox.id(), "--label", "score=3"]);
    let diff = aenv(&["diff", &root, &edited]);
    assert_eq!(diff, "M /w/edited\nD /w/gone\nM /w/mode\nA /w/new/\nA /w/new/a\\nb");

    aenv(&["rollback", sandbox.id(), &root]);
    let child = aenv(&["checkpoint", "fork", &edited]);
    let grandchild = aenv(&["fork", &child]);
    let id = sandbox.id();
    let drawn = [
        format!("tree {id}"),
        format!("└─ checkpoint {root}  start"),
        format!("   ├─ checkpoint {edited}  score=3"),
        format!("   │  ├─ sandbox {child}  running"),
        format!("   │  └─ sandbox {grandchild}  running  forked from {child}"),
        format!("   └─ sandbox {id}  running"),
    ];
    assert_eq!(aenv(&["tree", &grandchild]), drawn.join("\n"));
    assert_eq!(
        aenv(&["checkpoint", "delete", &edited, "--sandboxes"]),
        "deleted 1 checkpoints and 2 sandboxes"
    );
    assert_eq!(aenv(&["tree", &root]), [0, 1, 5].map(|line| &*drawn[line]).join("\n"));
}

#[tokio::test]
async fn checkpoints_with_no_name_expire_with_their_tree_and_leave_nothing() {
    let server = Server::with(Seed::Tiny, &["--keep-checkpoints", "1s"]).await;
    let (blobs, sandbox) = (server.blobs(), server.sandbox().await);
    let mut ids = Vec::new();
    for name in [None, Some("first"), None, Some("second"), None] {
        ids.push(checkpoint(&sandbox, name).await);
    }
    sandbox.pause().await.unwrap();
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_eq!(server.tree(sandbox.id()).await.unwrap().checkpoints.len(), 5);

    sandbox.kill().await.unwrap();
    let left = async || server.tree(sandbox.id()).await.unwrap().checkpoints;
    aenv_harness::eventually("only the named ones are left", async || left().await.len() == 2)
        .await;
    let links = Vec::from_iter(
        left().await.into_iter().map(|it| (it.id.to_string(), it.parent.map(String::from))),
    );
    assert_eq!(links, [(ids[1].clone(), None), (ids[3].clone(), Some(ids[1].clone()))]);

    let refused = server.fork_checkpoint(&ids[3], &forks(1001)).await.unwrap_err();
    assert!(refused.to_string().contains("1000"), "{refused}");
    server
        .fork_checkpoint(&ids[3], &Default::default())
        .await
        .unwrap()
        .remove(0)
        .unwrap()
        .sh("true")
        .await;
    assert_eq!(server.delete_checkpoint(&ids[1], true).await.unwrap().sandboxes, 1);
    aenv_harness::eventually("their blobs are gone", async || server.blobs() == blobs).await;
}

#[tokio::test]
async fn a_fork_into_a_thousand_gives_a_result_for_each() {
    let server = Server::start().await;
    let quota = json!({"quota": {"sandboxes": 3}});
    server.request(aenv_client::Method::PUT, "/aenv/v1/teams/default", Some(&quota)).await.unwrap();
    let id = checkpoint(&server.sandbox().await, None).await;
    let children = server.fork_checkpoint(&id, &forks(1000)).await.unwrap();
    let refusals = children.iter().filter_map(|child| child.as_ref().err()?.status());
    assert_eq!(Vec::from_iter(refusals), [StatusCode::TOO_MANY_REQUESTS; 998]);
    assert_eq!(children.iter().flatten().count(), 2);
}

#[tokio::test]
#[ignore = "long: it takes minutes under emulation"]
async fn the_benchmarks_two_searches_find_the_same_path() {
    let server = Server::start().await;
    let flags = "bench search --template tiny --samples 1 --depth 2 --output json";
    let report: serde_json::Value =
        serde_json::from_str(&output_of(server.cli().args(flags.split(' ')))).unwrap();
    assert!(report["measures"]["search_by_fork"]["p50_ms"].as_f64().unwrap() > 2000.0, "{report}");
    assert!(server.checkpoints(None).await.unwrap().is_empty());
}

fn forks(count: u32) -> CheckpointFork {
    CheckpointFork { count: Some(count), ..CheckpointFork::default() }
}
