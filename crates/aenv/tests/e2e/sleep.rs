//! Idle pause, which a sandbox's owner should not notice.

use aenv_client::{Command, Event, Method, Sandbox, SandboxFilter, StatusCode};
use aenv_harness::{Seed, Server, Shell, eventually};
use futures_util::future::join_all;
use serde_json::json;

use crate::replies::AsJson;

pub async fn is_asleep(sandbox: &Sandbox) -> bool {
    sandbox.info().await.json().unwrap()["asleep"] == true
}

async fn asleep(sandbox: &Sandbox) {
    eventually("it sleeps", async || is_asleep(sandbox).await).await;
}

#[tokio::test]
async fn an_idle_sandbox_holds_no_vmm_looks_the_same_and_wakes_for_any_request() {
    let server = Server::start().await;
    let (sandbox, awake) =
        (server.sandbox_with(json!({"idlePauseSeconds": 1})).await, server.sandbox().await);
    sandbox.sh("echo kept > /dev/shm/file").await;
    let mut before = sandbox.info().await.json().unwrap();

    asleep(&sandbox).await;

    let guests = server.node_status().await.unwrap().guests;
    assert_eq!(Vec::from_iter(guests.iter().map(|guest| guest.sandbox.as_str())), [awake.id()]);
    before["asleep"] = true.into();
    assert_eq!(sandbox.info().await.json().unwrap(), before);
    let running = SandboxFilter { state: Some("running".into()), ..SandboxFilter::default() };
    assert_eq!(server.sandboxes(&running).await.unwrap().len(), 2);
    assert_eq!(join_all([(); 4].map(|()| sandbox.sh("cat /dev/shm/file"))).await, ["kept"; 4]);
    assert_eq!(sandbox.info().await.json().unwrap()["endAt"], before["endAt"]);

    asleep(&sandbox).await;
    let child = sandbox.fork(1).await.unwrap().remove(0).unwrap();
    assert_eq!(child.sh("cat /dev/shm/file").await, "kept");
    sandbox.pause().await.unwrap();
    assert_eq!(sandbox.info().await.json().unwrap()["state"], "paused");
    assert!(
        sandbox.run("true").await.is_err(),
        "traffic does not resume what its owner has paused"
    );
    sandbox.resume().await.unwrap();

    sandbox.sh("echo unsynced > /file").await;
    asleep(&sandbox).await;
    sandbox.request(Method::POST, "/pause", Some(&json!({"memory": false}))).await.unwrap();
    sandbox.resume().await.unwrap();
    assert_eq!(sandbox.sh("cat /file").await, "unsynced");
}

#[tokio::test]
async fn an_open_stream_and_work_in_the_background_keep_a_sandbox_awake() {
    let server = Server::with(Seed::Tiny, &["--idle-pause", "1"]).await;
    let (streaming, working) = (server.sandbox().await, server.sandbox().await);
    let mut stream = streaming
        .start(&Command::shell("echo; until test -e /go; do sleep 3; done; echo went"))
        .await
        .unwrap();
    assert!(matches!(stream.next().await.unwrap(), Event::Stdout(_)));
    working.sh("(while :; do :; done) > /dev/null 2>&1 &").await;
    let sleeps =
        async || crate::metric(&server, r#"aenv_operation_seconds_count{operation="sleep"}"#).await;
    let before = sleeps().await;

    let idle = server.sandbox().await;
    for _ in 0..2 {
        idle.sh("true").await;
        asleep(&idle).await;
    }

    assert!(sleeps().await > before);
    assert!(!is_asleep(&streaming).await && !is_asleep(&working).await);
    streaming.sh("touch /go").await;
    assert!(
        matches!(stream.next().await.unwrap(), Event::Stdout(text) if text.starts_with(b"went"))
    );
}

#[tokio::test]
async fn a_sleeping_sandbox_times_out_and_outlives_a_stop_and_a_crash() {
    let mut server = Server::with(Seed::Tiny, &["--idle-pause", "1"]).await;
    let (killed, kept) = (server.sandbox().await, server.sandbox().await);
    let paused = server.sandbox_with(json!({"autoPause": true})).await;
    kept.sh("echo kept > /dev/shm/file").await;
    for sandbox in [&killed, &paused] {
        asleep(sandbox).await;
        sandbox.set_timeout(1).await.unwrap();
    }
    eventually("one is gone", async || {
        killed.info().await.is_err_and(|error| error.status() == Some(StatusCode::NOT_FOUND))
    })
    .await;
    eventually("one is paused", async || paused.info().await.json().unwrap()["state"] == "paused")
        .await;

    for end in [Server::stop, Server::crash] {
        asleep(&server.sandbox_named(kept.id()).await).await;
        end(&mut server);
        server.restart().await;
        assert_eq!(server.sandbox_named(kept.id()).await.sh("cat /dev/shm/file").await, "kept");
    }
}

#[tokio::test]
async fn a_restart_wakes_no_sleeping_sandbox_and_tries_a_failed_resume_again() {
    let mut server = Server::start().await;
    let sleeping = server.sandbox_with(json!({"idlePauseSeconds": 1})).await;
    asleep(&sleeping).await;
    let (running, before) = (server.sandbox().await, server.blobs());
    running.sh("echo kept > /dev/shm/file").await;
    server.stop();
    let own = server.blobs().into_keys().find(|blob| !before.contains_key(blob)).unwrap();
    let (blob, away) = (server.blob_dir().join(own), server.dir().join("away"));
    std::fs::rename(&blob, &away).unwrap();

    server.restart().await;
    let [sleeping, running] =
        [server.sandbox_named(sleeping.id()), server.sandbox_named(running.id())];
    let (sleeping, running) = (sleeping.await, running.await);
    asleep(&sleeping).await;
    running.run("true").await.unwrap_err();
    let resumes = r#"aenv_operation_seconds_count{operation="resume"}"#;
    assert_eq!(crate::metric(&server, resumes).await, 0.0);

    std::fs::rename(away, blob).unwrap();
    assert_eq!(running.sh("cat /dev/shm/file").await, "kept");
    assert_eq!(sleeping.sh("echo awake").await, "awake");
}

#[tokio::test]
async fn a_sleeping_sandbox_stays_paused_if_the_next_server_cannot_load_its_memory() {
    aenv_harness::needs_vm("every server keeps the version that saved its memory");
    let mut server = Server::start().await;
    let sandbox = server.sandbox_with(json!({"idlePauseSeconds": 1})).await;
    sandbox.sh("echo kept > /file; sync").await;
    asleep(&sandbox).await;
    server.stop();
    server.restart_with(&["--runtime=emulated", "--qemu-cpu=EPYC"]).await;

    let sandbox = server.sandbox_named(sandbox.id()).await;
    sandbox.run("true").await.unwrap_err();
    assert_eq!(sandbox.info().await.json().unwrap()["state"], "paused");
    sandbox.request(Method::POST, "/connect", Some(&json!({"memory": false}))).await.unwrap();
    assert_eq!(sandbox.sh("cat /file").await, "kept");
}
