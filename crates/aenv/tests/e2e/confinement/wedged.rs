//! A guest whose agent has stopped answering.

use std::time::Duration;

use aenv_client::{Method, Sandbox};
use aenv_harness::{Internet, Seed, Server, Shell, eventually};
use futures_util::future::join_all;
use serde_json::json;
use tokio::time::timeout;

use crate::teams::user;

/// Far less than any limit on an answer from an agent that these tests run into.
const PROMPTLY: Duration = Duration::from_secs(20);

/// Stops its agent, and then runs `script`.
async fn wedge(sandbox: &Sandbox, script: &str) {
    let script = format!("kill -STOP $PPID; {script}");
    let _ = timeout(Duration::from_secs(3), sandbox.run(&script)).await;
    timeout(Duration::from_secs(3), sandbox.run("true")).await.unwrap_err();
}

/// Drives `stuck`, which must not end, for a while and then until `work` has ended.
async fn beside<T>(stuck: impl Future, work: impl Future<Output = T>) -> T {
    let work = async {
        tokio::time::sleep(Duration::from_secs(2)).await;
        work.await
    };
    tokio::select! {
        _ = stuck => panic!("the wedged guest answered"),
        done = work => done,
    }
}

#[tokio::test]
async fn it_holds_up_neither_the_starts_nor_the_secrets_of_another_team() {
    let server = Server::with(Seed::Tiny, &["--pool-memory=0"]).await;
    server.share_template("tiny", true).await.unwrap();
    let (sandbox, others) = (server.sandbox().await, user(&server, "others").await);
    wedge(&sandbox, "").await;
    let snapshot = sandbox.snapshot(None).await.unwrap();

    let turns = 4 * std::thread::available_parallelism().unwrap().get();
    let starts = join_all((0..turns).map(|_| server.create(&snapshot, json!({}))));
    beside(starts, async {
        let secret = json!({"name": "token", "value": "new"});
        let added = others.request(Method::POST, "/secrets", Some(&secret));
        timeout(PROMPTLY, added).await.expect("the secret waits").unwrap();
        timeout(PROMPTLY, others.create("tiny", json!({})))
            .await
            .expect("the start waits")
            .unwrap();
    })
    .await;
}

#[tokio::test]
async fn it_cannot_keep_the_mirrors_once_they_are_taken_from_it() {
    let _internet = Internet::start();
    let server = Server::with(Seed::Tiny, &["--npm-registry=http://10.99.0.5"]).await;
    let sandbox = server.sandbox_with(json!({"allow_internet_access": false})).await;
    let script = "while wget -qO /dev/null http://10.99.0.5/; do touch /reached; sleep 1; done; kill -CONT $PPID";
    wedge(&sandbox, script).await;

    let sealed = json!({"allow_internet_access": false, "allowMirrors": false});
    sandbox.request(Method::PUT, "/network", Some(&sealed)).await.unwrap();

    sandbox.sh("test -e /reached && ! wget -qO /dev/null http://10.99.0.5/").await;
}

#[tokio::test]
async fn it_does_not_keep_the_host_from_putting_others_to_sleep() {
    // gVisor takes less than a VM beside what its guest uses.
    let limit = if aenv_harness::on_gvisor() { "--memory-limit=300" } else { "--memory-limit=420" };
    let server = Server::with(Seed::Tiny, &[limit, "--pool-memory=0"]).await;
    let mut sandboxes = Vec::new();
    for _ in 0..4 {
        sandboxes.push(server.sandbox().await);
    }
    wedge(&sandboxes[0], "").await;

    // This waits for the guest to write out its disk, and its sandbox's other commands wait behind it.
    let disk_alone = json!({"memory": false});
    beside(sandboxes[0].request(Method::POST, "/snapshots", Some(&disk_alone)), async {
        for sandbox in &sandboxes[1..] {
            sandbox.sh("yes | head -c 100000000 > /dev/shm/big").await;
        }
        let has_room = async || server.node_status().await.unwrap().guests.len() < 4;
        eventually("another sleeps", has_room).await;
    })
    .await;
}
