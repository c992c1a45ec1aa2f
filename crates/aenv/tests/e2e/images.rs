//! From images to templates.

use aenv_client::{Command, Method};
use aenv_harness::{Image, Layer, Server, Shell};
use aenv_types::pull::{LayerStage, PullEvent, PullRequest};
use serde_json::json;

use crate::replies::AsJson;

#[tokio::test]
async fn an_images_settings_apply_and_its_base_is_not_converted_again() {
    let server = Server::start().await;
    let accounts = Layer::default().file(
        "etc/passwd",
        0o644,
        "root:x:0:0::/root:/bin/sh\napp:x:77:88::/srv:/bin/sh\n",
    );
    let config = json!({"User": "app", "WorkingDir": "/work/here", "Env": ["PATH=/opt/bin:/bin", "GREETING=a b"]});
    let layout = tempfile::tempdir().unwrap();
    let image = Image::tiny()
        .and(accounts.file("bin/.wh.workload", 0o644, ""))
        .config(config)
        .write(layout.path());

    let mut stages = Vec::new();
    let request = PullRequest { image, name: "app".into(), ..PullRequest::default() };
    let note = |event: &PullEvent| {
        if let PullEvent::Layer {
            stage: stage @ (LayerStage::Reused | LayerStage::Converted),
            ..
        } = event
        {
            stages.push(*stage);
        }
    };
    server.pull(&request, note).await.unwrap();
    assert_eq!(stages, [LayerStage::Reused, LayerStage::Converted]);

    let sandbox = server.create("app", json!({"envVars": {"MINE": "too"}})).await.unwrap();
    assert_eq!(
        sandbox.sh(r#"echo "$(id -u):$(id -g) $PWD $PATH $GREETING $MINE""#).await,
        "77:88 /work/here /opt/bin:/bin a b too"
    );
    sandbox
        .sh("! test -e /bin/workload && test -c /dev/null -a -d /dev/shm -a -f /etc/resolv.conf")
        .await;
    let info = sandbox.info().await.json().unwrap();
    assert_eq!([&info["cpuCount"], &info["memoryMB"], &info["diskSizeMB"]], [1, 512, 65536]);
}

#[tokio::test]
async fn an_image_with_no_shell_runs_programs_and_says_what_it_lacks() {
    let server = Server::start().await;
    server
        .pull_image(&Image::of([Layer::default().program("/echo", "/bin/busybox")]), "bare")
        .await
        .unwrap();
    let sandbox = server.create("bare", json!({})).await.unwrap();

    let echo = sandbox.start(&Command::new("/echo", ["hello"])).await.unwrap();
    assert_eq!(echo.wait().await.unwrap().stdout, b"hello\n");
    assert!(sandbox.run("true").await.unwrap_err().message().contains("shell"));
}

#[tokio::test]
async fn a_name_moves_to_a_new_pull_and_old_sandboxes_keep_their_image() {
    let server = Server::start().await;
    let (running, paused) = (server.sandbox().await, server.sandbox().await);
    paused.pause().await.unwrap();

    server
        .pull_image(&Image::of([Layer::busybox().file("version", 0o644, "2")]), "tiny")
        .await
        .unwrap();

    assert_eq!(server.sandbox().await.sh("cat /version").await, "2");
    paused.resume().await.unwrap();
    for old in [running, paused] {
        old.sh("echo 3 > /proc/sys/vm/drop_caches; ! test -e /version && md5sum /bin/workload")
            .await;
    }
}

#[tokio::test]
async fn a_template_boots_once_for_each_other_size() {
    let server = Server::start().await;
    let (first, second) = tokio::join!(
        server.sandbox_with(json!({"memoryMB": 384})),
        server.sandbox_with(json!({"memoryMB": 384}))
    );
    let usual = server.sandbox().await;

    let boot = aenv_harness::BOOT;
    assert_eq!(first.sh(boot).await, second.sh(boot).await);
    let memory = "awk '/MemTotal/ {print int(($2 - 1) / 131072) + 1}' /proc/meminfo";
    assert_eq!([usual.sh(memory).await, first.sh(memory).await], ["2", "3"]);

    // A user's snapshot is never rebooted to fit.
    let snapshot = usual.snapshot(None).await.unwrap();
    let error = server.create(&snapshot, json!({"memoryMB": 384})).await.unwrap_err();
    assert!(error.message().contains("only in its own size"), "{error:?}");
}

#[tokio::test]
async fn memory_from_another_processor_is_not_silently_rebooted() {
    let mut server = Server::with(aenv_harness::Seed::Tiny, &["--runtime", "emulated"]).await;
    let sandbox = server.sandbox().await;
    sandbox.sh("echo kept > /file; sync").await;
    sandbox.pause().await.unwrap();
    server.stop();
    server.restart_with(&["--runtime", "emulated", "--qemu-cpu", "Nehalem"]).await;

    let error = server.connect(sandbox.id(), None).await.unwrap_err();
    assert!(error.message().contains("cannot load"), "{error:?}");
    let path = format!("/v2/sandboxes/{}/connect", sandbox.id());
    server.request(Method::POST, &path, Some(&json!({"memory": false}))).await.unwrap();
    assert_eq!(server.sandbox_named(sandbox.id()).await.sh("cat /file").await, "kept");
}
