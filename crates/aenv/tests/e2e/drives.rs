//! Extra drives, and the size of the root disk.

use aenv_client::{Method, StatusCode};
use aenv_harness::{Image, Layer, Server, Shell, output_of};
use serde_json::json;

#[tokio::test]
async fn drives_are_read_only_or_a_sandboxs_own_and_go_with_its_captures() {
    let server = Server::start().await;
    let data = Image::of([Layer::default().file("/note", 0o644, "from the image")]);
    server.pull_image(&data, "data").await.unwrap();
    let writer = server.sandbox().await;
    writer.sh("echo from the snapshot > /note").await;
    writer
        .request(Method::POST, "/snapshots", Some(&json!({"name": "saved", "memory": false})))
        .await
        .unwrap();
    let drives = json!([{"template": "saved", "path": "/mnt/fixed"}, {"template": "data", "path": "/work", "writable": true}]);
    let sandbox = server.sandbox_with(json!({"drives": drives})).await;

    assert_eq!(
        sandbox.sh("cat /mnt/fixed/note /work/note").await,
        "from the snapshot\nfrom the image"
    );
    assert_ne!(sandbox.run("touch /mnt/fixed/new").await.unwrap().code, 0);
    sandbox.sh("echo mine > /work/note").await;

    let start = ["start", "tiny", "--detach", "--drive", "data=/a:rw", "--drive", "saved=/b"];
    let other = server.sandbox_named(output_of(server.cli().args(start)).trim()).await;
    assert_eq!(
        other.sh("touch /a/new; cat /b/note /a/note").await,
        "from the snapshot\nfrom the image"
    );
    for template in ["data", "saved"] {
        server.delete_template(template).await.unwrap();
    }
    let read = "sync; echo 3 > /proc/sys/vm/drop_caches; cat /work/note /mnt/fixed/note";
    let child = sandbox.fork(1).await.unwrap().remove(0).unwrap();
    assert_eq!(child.sh(read).await, "mine\nfrom the snapshot");
    child.sh("echo the child > /work/note; sync").await;
    sandbox.request(Method::POST, "/pause", Some(&json!({"memory": false}))).await.unwrap();
    sandbox.resume().await.unwrap();
    assert_eq!(sandbox.sh(read).await, "mine\nfrom the snapshot");
}

#[tokio::test]
async fn the_root_disk_grows_and_what_cannot_be_attached_is_refused() {
    let server = Server::start().await;
    let sandbox = server.sandbox_with(json!({"diskSizeMB": 200 * 1024})).await;
    let gib: u64 = sandbox.sh("echo $(( $(stat -f -c '%b * %S' /) >> 30 ))").await.parse().unwrap();
    assert!((190..=200).contains(&gib), "it has {gib} GiB");
    sandbox.snapshot(Some("live")).await.unwrap();

    let drive =
        |template: &str, path: &str| json!({"drives": [{"template": template, "path": path}]});
    for (template, options, cause) in [
        ("tiny", json!({"diskSizeMB": 1024}), "can only grow"),
        ("tiny", json!({"diskSizeMB": u32::MAX}), "8 TiB"),
        ("tiny", drive("tiny", "/proc/x"), "overlaps /proc"),
        ("live", drive("tiny", "/x"), "only with the drives that it had"),
    ] {
        let error = server.create(template, options).await.unwrap_err();
        assert_eq!(error.status(), Some(StatusCode::BAD_REQUEST), "{error:?}");
        assert!(error.message().contains(cause), "{error:?}");
    }
    let error = server.create("tiny", drive("absent", "/x")).await.unwrap_err();
    assert!(
        error.message().contains("cannot attach `absent`: the template does not exist"),
        "{error:?}"
    );
}
