//! Data directories that earlier versions wrote, which every later one must open.
//!
//! To keep this version's: `AENV_NEW_FIXTURE=$PWD/crates/aenv/tests/fixtures/VERSION.tar.gz
//! scripts/test --run-ignored only make_a_fixture`. One of a released version is never made again.
//!
//! A fixture has no saved memory, which is large, holds a kernel, and loads only on its own host.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use aenv_client::{Method, SandboxFilter};
use aenv_harness::{Image, Layer, Registry, Server, copy_kernel_to, output_of};
use aenv_types::checkpoint::NewCheckpoint;
use serde_json::{Value, json};

const KEPT: [&str; 5] =
    ["catalog.db", "storage.json", "store/version", "store/blobs", "store/sums"];

fn image() -> Image {
    Image::of([Layer::default().file("from-the-image", 0o644, "image")])
}

async fn call(server: &Server, method: Method, path: &str, body: Value) -> Value {
    server.request(method, path, Some(&body).filter(|body| !body.is_null())).await.unwrap().1
}

async fn labelled(server: &Server, label: &str) -> Vec<Value> {
    let metadata = vec![("is".into(), label.into())];
    server.sandboxes(&SandboxFilter { metadata, ..Default::default() }).await.unwrap()
}

#[tokio::test]
#[ignore = "writes the file that AENV_NEW_FIXTURE names"]
async fn make_a_fixture() {
    let archive = env::var_os("AENV_NEW_FIXTURE").expect("AENV_NEW_FIXTURE names the file");
    let mut server = Server::start().await;
    server.delete_template("tiny").await.unwrap();
    server.pull_image(&image(), "plain").await.unwrap();
    call(&server, Method::POST, "/volumes", json!({"name": "shared"})).await;
    call(&server, Method::POST, "/secrets", json!({"name": "token", "value": "kept"})).await;
    output_of(server.cli().args(["key", "create", "--team", "others"]));

    let headers = json!({"Authorization": "${e2b.secrets.token}"});
    let options = json!({
        "metadata": {"is": "paused"},
        "envVars": {"KEPT": "yes"},
        "onFault": "restore",
        "network": {"denyOut": ["192.0.2.0/24"]},
        "volumeMounts": [{"name": "shared", "path": "/shared"}],
    });
    let paused = server.create("plain", options).await.unwrap();
    paused.write_file("/shared/file", "volume").await.unwrap();
    paused.write_file("/file", "first").await.unwrap();
    let disk_alone = json!({"name": "saved", "memory": false});
    paused.request(Method::POST, "/snapshots", Some(&disk_alone)).await.unwrap();
    paused.write_file("/file", "second").await.unwrap();
    paused.request(Method::POST, "/pause", Some(&json!({"memory": false}))).await.unwrap();
    let named = NewCheckpoint { name: Some("kept".into()), ..NewCheckpoint::default() };
    paused.checkpoint(&named).await.unwrap();
    let rules = json!({"rules": {"api.example.test": [{"transform": {"headers": headers}}]}});
    paused.request(Method::PUT, "/network", Some(&rules)).await.unwrap();
    let ended = server.create("plain", json!({"metadata": {"is": "ended"}})).await.unwrap();
    ended.kill().await.unwrap();
    server.delete_template("plain").await.unwrap();
    server.collect().await.unwrap();
    server.stop();

    // The largest is the layer of the kernel's modules, which a server makes when it lacks it.
    let (modules, _) = server.blobs().into_iter().max_by_key(|(_, size)| *size).unwrap();
    fs::create_dir_all(Path::new(&archive).parent().unwrap()).unwrap();
    let mut tar = Command::new("tar");
    tar.args([
        "--sparse",
        "--numeric-owner",
        "--sort=name",
        "--exclude",
        &modules,
        "-I",
        "gzip -9n",
        "-cf",
    ]);
    output_of(
        tar.arg(&archive).arg("-C").arg(server.dir().join("private")).args(KEPT).arg("volumes"),
    );
    assert!(fs::metadata(archive).unwrap().len() < 256 << 10);
}

#[tokio::test]
async fn the_data_directory_of_every_earlier_version_opens_with_all_that_it_had() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    let fixtures = env::var_os("AENV_FIXTURES").map_or(fixtures, PathBuf::from);
    let archives: Vec<_> = fs::read_dir(fixtures).unwrap().flatten().map(|it| it.path()).collect();
    assert!(!archives.is_empty());
    let (registry, layout) = (Registry::start().await, tempfile::tempdir().unwrap());
    let original = registry.push(&image().write(layout.path()), "plain");
    for archive in archives {
        let dir = aenv_harness::storage::scratch("fixture-");
        copy_kernel_to(dir.path());
        output_of(
            Command::new("tar").arg("-xpf").arg(&archive).arg("-C").arg(dir.path().join("private")),
        );
        let server = Server::on_existing(dir.path()).await;

        let [listed] = labelled(&server, "paused").await.try_into().unwrap();
        assert_eq!((&listed["state"], &listed["onFault"]), (&json!("paused"), &json!("restore")));
        let paused = server.connect(listed["sandboxID"].as_str().unwrap(), None).await.unwrap();
        for (path, text) in
            [("/from-the-image", "image"), ("/file", "second"), ("/shared/file", "volume")]
        {
            assert_eq!(paused.read_file(path).await.unwrap(), text.as_bytes());
        }
        assert!(paused.info().await.unwrap()["network"].to_string().contains("api.example.test"));
        assert_eq!(
            call(&server, Method::GET, "/secrets/token", Value::Null).await["name"],
            "token"
        );
        assert!(output_of(server.cli().args(["key", "list"])).contains("others"));
        let ends = call(&server, Method::GET, "/aenv/v1/ends", Value::Null).await.to_string();
        assert!(ends.contains(r#""is":"ended""#) && ends.contains("killed"), "{ends}");
        let [checkpoint] = server.tree(paused.id()).await.unwrap().checkpoints.try_into().unwrap();
        paused.write_file("/file", "third").await.unwrap();
        paused.roll_back(checkpoint.id.as_str()).await.unwrap();
        assert_eq!(paused.read_file("/file").await.unwrap(), b"second");
        let saved = server.create("saved", json!({})).await.unwrap();
        assert_eq!(saved.read_file("/file").await.unwrap(), b"first");
        output_of(server.cli().arg("verify"));
        // This succeeds only if the server still knows which image its layers were converted from.
        output_of(server.cli().args(["push", "saved", &original, "--referrer"]));
    }
}
