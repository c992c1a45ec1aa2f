//! Creates that share one pull.

use std::collections::BTreeSet;

use aenv_harness::cluster::{Cluster, HUB};
use aenv_harness::eventually;
use aenv_harness::storage::SharedStore;
use futures_util::future::join_all;

use super::*;
use crate::replies::AsRows;

fn pulls_in(log: &str) -> usize {
    log.matches(" for a create").count()
}

#[tokio::test]
async fn sixteen_creates_at_once_of_a_new_image_through_two_gateways_fetch_each_blob_once() {
    let flags = ["--pool-memory=0", "--recheck-tags=1h", "--insecure-registry", HUB];
    let cluster = Cluster::start(SharedStore::directory(), &[&[], &[]], 2, &flags).await;
    let private = Private::start(HUB).await;
    let image = private.push("swe/task-17:v2", "17");
    private.store_login(&cluster, LOGIN).await;

    // The first two are sent to one node each, so that both take part wherever the rest go.
    let clients = (0..16).map(|n| if n < 2 { cluster.on(n) } else { cluster.through(n % 2) });
    let body = json!({"templateID": image, "memoryMB": 128});
    let started = join_all(clients.map(async |client| create(&client, body.clone()).await)).await;
    let sandboxes: Vec<_> = started.into_iter().map(Result::unwrap).collect();

    let requests = private.take_requests();
    let blobs = downloads(&requests);
    assert_eq!((blobs.len(), BTreeSet::from_iter(&blobs).len()), (3, 3), "{requests:#?}");
    assert_eq!(requests.iter().filter(|line| line.ends_with("/manifests/v2")).count(), 1);
    assert_eq!(cluster.nodes.iter().map(|node| pulls_in(&node.log())).sum::<usize>(), 1);
    assert_eq!(image_templates(&cluster).await.len(), 1);
    let script = format!("cat /version; {}", aenv_harness::BOOT);
    let seen = sandboxes.iter().map(|it| it.sh(&script));
    let seen = BTreeSet::from_iter(join_all(seen).await);
    assert!(seen.len() == 1 && seen.iter().all(|text| text.starts_with("1720")), "{seen:?}");
}

#[tokio::test]
async fn a_pull_outlives_its_caller_and_a_retry_joins_it() {
    let (server, private) = (Server::start().await, Private::start("127.0.0.1").await);
    private.store_login(&server, LOGIN).await;
    let give_up_during_pull = async |image: &str| {
        private.front.state().stalled = Some("/blobs/".into());
        let has_begun = async || !downloads(&private.front.state().requests).is_empty();
        tokio::select! {
            early = start(&server, image) => panic!("{early:?}"),
            () = eventually("the pull has begun", has_begun) => {}
        }
    };

    give_up_during_pull(&private.push("app:1", "1")).await;
    private.front.state().stalled = None;
    eventually("the template is made", async || image_templates(&server).await.len() == 1).await;
    assert_eq!(downloads(&private.take_requests()).len(), 3);

    let image = private.push("app:2", "2");
    give_up_during_pull(&image).await;
    let release = async { private.front.state().stalled = None };
    let (retried, ()) = tokio::join!(start(&server, &image), release);
    assert_eq!(retried.unwrap().sh("cat /version").await, "2");

    let requests = private.take_requests();
    assert_eq!(downloads(&requests).len(), 2, "the configuration and the new layer: {requests:#?}");
    assert_eq!(pulls_in(&std::fs::read_to_string(server.dir().join("log")).unwrap()), 2);
    let running = server.sandboxes(&Default::default()).await.rows().unwrap();
    assert_eq!(running.len(), 1, "a caller that has left gets no sandbox");
}
