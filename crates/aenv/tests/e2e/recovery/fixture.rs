//! What earlier releases stored, which every later one must open.
//!
//! `scripts/test --upgrade` has a release's own binary make the fixtures. Those in
//! `tests/fixtures` have no saved memory, which is large and holds a kernel, so that command also
//! makes and opens a pair that has it. A fixture of a release is never made again.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, slice};

use aenv_client::{Client, Method, SandboxFilter};
use aenv_harness::cluster::Cluster;
use aenv_harness::storage::{SharedStore, scratch};
use aenv_harness::{Image, Layer, Postgres, Registry, Server, copy_kernel_to, output_of};
use aenv_types::access::{NewKey, Role};
use aenv_types::build::BuildRequest;
use aenv_types::checkpoint::NewCheckpoint;
use aenv_types::storage::{Expiry, Level};
use futures_util::stream;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::replies::{AsJson, AsRows};

const KEPT: [&str; 6] =
    ["catalog.db", "storage.json", "store/version", "store/blobs", "store/sums", "volumes"];
/// The records of ends must not expire, however old a fixture grows.
const KEEP_ALL: [&str; 2] = ["--keep-ends=40000d", "--keep-history=40000d"];
const WEBHOOK: &str = "http://127.0.0.1:9/events";

fn image() -> Image {
    Image::of([Layer::default().file("from-the-image", 0o644, "image")])
}

fn with_memory() -> bool {
    env::var_os("AENV_FIXTURE_MEMORY").is_some()
}

fn fixtures() -> PathBuf {
    let committed = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    env::var_os("AENV_FIXTURES").map_or(committed, PathBuf::from)
}

fn archives(kind: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(fixtures().join(kind)).unwrap().flatten();
    let all = Vec::from_iter(all.map(|entry| entry.path()));
    assert!(!all.is_empty());
    all
}

/// Packs `parts` of `dir`, but for the layer of the kernel's modules. That is the only large blob of
/// a fixture without memory, and a server makes it when it lacks it.
fn pack(kind: &str, dir: &Path, parts: &[&str], blobs: Vec<PathBuf>) {
    let release = env::var("AENV_FIXTURE_NAME").expect("scripts/test --upgrade sets it");
    let archive = fixtures().join(kind).join(format!("{release}.tar.gz"));
    fs::create_dir_all(archive.parent().unwrap()).unwrap();
    let mut tar = Command::new("tar");
    tar.args(["--sparse", "--numeric-owner", "--sort=name", "-I", "gzip -n"]);
    for blob in blobs.iter().filter(|it| !with_memory() && it.metadata().unwrap().len() > 4 << 20) {
        tar.arg("--exclude").arg(blob.file_name().unwrap());
    }
    output_of(tar.arg("-cf").arg(&archive).arg("-C").arg(dir).args(parts));
    assert!(with_memory() || fs::metadata(archive).unwrap().len() < 512 << 10);
}

fn copy_contents(from: &Path, to: &Path) {
    output_of(Command::new("cp").arg("-a").arg(from.join(".")).arg(to));
}

fn unpack(archive: &Path, dir: &Path) {
    output_of(Command::new("tar").arg("-xpf").arg(archive).arg("-C").arg(dir));
}

async fn call(client: &Client, method: Method, path: &str, body: Value) -> Value {
    client.request(method, path, Some(&body).filter(|body| !body.is_null())).await.unwrap().1
}

async fn get(client: &Client, path: &str) -> Value {
    call(client, Method::GET, path, Value::Null).await
}

async fn labelled(client: &Client, label: &str) -> Value {
    let metadata = vec![("is".into(), label.into())];
    let found = client.sandboxes(&SandboxFilter { metadata, ..Default::default() }).await.rows();
    let [only] = found.unwrap().try_into().unwrap();
    only
}

/// Makes every kind of record that users' requests leave.
async fn fill(client: &Client) {
    let layout = scratch("layout-");
    let pull = json!({"image": image().write(layout.path()), "name": "plain", "memory_mib": 256});
    client.pull(&serde_json::from_value(pull).unwrap(), |_| {}).await.unwrap();
    call(client, Method::POST, "/volumes", json!({"name": "shared"})).await;
    call(client, Method::POST, "/secrets", json!({"name": "token", "value": "kept"})).await;
    let key = NewKey { team: "others".parse().unwrap(), role: Role::User, name: String::new() };
    client.create_key(&key).await.unwrap();
    let team = json!({
        "quota": {"volumes": 7},
        "last_states": {"seconds": 30 * 86_400, "mib": 1024},
        "webhook": {"url": WEBHOOK, "secret": "token"},
    });
    call(client, Method::PUT, "/aenv/v1/teams/default", team).await;

    let headers = json!({"Authorization": "${e2b.secrets.token}"});
    let options = json!({
        "metadata": {"is": "paused", "run": "leased"},
        "envVars": {"KEPT": "yes"},
        "onFault": "restore",
        "network": {"denyOut": ["192.0.2.0/24"]},
        "volumeMounts": [{"name": "shared", "path": "/shared"}],
    });
    let paused = client.create("plain", options).await.unwrap();
    paused.write_file("/shared/file", "volume").await.unwrap();
    paused.write_file("/file", "first").await.unwrap();
    let disk_alone = json!({"name": "saved", "memory": false});
    paused.request(Method::POST, "/snapshots", Some(&disk_alone)).await.unwrap();
    paused.write_file("/file", "second").await.unwrap();
    paused.request(Method::POST, "/pause", Some(&json!({"memory": false}))).await.unwrap();
    let named = NewCheckpoint { name: Some("kept".into()), ..NewCheckpoint::default() };
    paused.checkpoint(&named).await.unwrap();
    paused.checkpoint(&NewCheckpoint::default()).await.unwrap();
    let rules = json!({"rules": {"api.example.test": [{"transform": {"headers": headers}}]}});
    paused.request(Method::PUT, "/network", Some(&rules)).await.unwrap();
    client.lease_run("leased", Some(86_400)).await.unwrap();
    client.set_expiry("saved", Expiry::Never).await.unwrap();

    let ended = client.create("plain", json!({"metadata": {"is": "ended"}})).await.unwrap();
    ended.write_file("/file", "last").await.unwrap();
    // The image has no shell, but a command that cannot start is recorded too.
    assert!(ended.run("echo recorded").await.is_err());

    ended.request(Method::POST, "/pause", Some(&json!({"memory": false}))).await.unwrap();
    ended.kill().await.unwrap();

    let mut context = tar::Builder::new(Vec::new());
    fs::write(layout.path().join("note"), "built").unwrap();
    context.append_path_with_name(layout.path().join("note"), "note").unwrap();
    let context = stream::iter([Ok(context.into_inner().unwrap().into())]);
    client.send_context("digest", context).await.unwrap();
    let request = BuildRequest {
        name: "built".into(),
        dockerfile: "FROM saved\nCOPY note /note".into(),
        context: Some("digest".into()),
        lazy: true,
        ..BuildRequest::default()
    };
    let build = client.start_build(&request).await.unwrap().build;
    client.follow_build(&build, |_| {}).await.unwrap().unwrap();

    if with_memory() {
        let whole = client.create("plain", json!({"metadata": {"is": "whole"}})).await.unwrap();
        whole.write_file("/dev/shm/file", "memory").await.unwrap();
        whole.pause().await.unwrap();
    }
    client.delete_template("plain").await.unwrap();
}

/// Checks what every fixture has.
async fn check(client: &Client) {
    let listed = labelled(client, "paused").await;
    assert_eq!((&listed["state"], &listed["onFault"]), (&json!("paused"), &json!("restore")));
    let paused = client.connect(listed["sandboxID"].as_str().unwrap(), None).await.unwrap();
    for (path, text) in
        [("/from-the-image", "image"), ("/file", "second"), ("/shared/file", "volume")]
    {
        assert_eq!(paused.read_file(path).await.unwrap(), text.as_bytes());
    }
    assert!(
        paused.info().await.json().unwrap()["network"].to_string().contains("api.example.test")
    );
    assert_eq!(get(client, "/secrets/token").await["name"], "token");
    assert!(client.keys(None).await.unwrap().iter().any(|key| key.team.as_str() == "others"));
    let ends = get(client, "/aenv/v1/ends").await.to_string();
    assert!(ends.contains(r#""is":"ended""#) && ends.contains("killed"), "{ends}");
    let [checkpoint] = client.checkpoints(Some("kept")).await.unwrap().try_into().unwrap();
    paused.write_file("/file", "third").await.unwrap();
    paused.roll_back(checkpoint.id.as_str()).await.unwrap();
    assert_eq!(paused.read_file("/file").await.unwrap(), b"second");
    let saved = client.create("saved", json!({})).await.unwrap();
    assert_eq!(saved.read_file("/file").await.unwrap(), b"first");
}

/// Checks what the oldest fixture lacks.
async fn check_the_rest(client: &Client) {
    let settings = client.team(&Default::default()).await.unwrap().settings;
    assert_eq!((settings.quota.volumes, &*settings.webhook.unwrap().url), (Some(7), WEBHOOK));
    assert_eq!(get(client, "/aenv/v1/runs/leased").await["leaseSeconds"], 86_400);
    assert_eq!(client.checkpoints(None).await.unwrap().len(), 2);
    let audit = client.audit(&Default::default(), 1000).await.unwrap();
    assert!(audit.iter().any(|entry| entry.path == "/volumes"));
    let [ended] = client.ends(&Default::default()).await.unwrap().try_into().unwrap();
    let commands = client.history(&ended.sandbox).await.unwrap().history.commands;
    assert!(commands[0].command.as_ref().unwrap().contains("echo recorded"));

    let build = get(client, "/templates/built/builds").await[0]["buildID"].clone();
    let (build, mut log) = (build.as_str().unwrap().parse().unwrap(), String::new());
    client.follow_build(&build, |line| log += &line.text).await.unwrap().unwrap();
    assert!(log.contains("COPY note"), "{log}");
    let built = client.create("built", json!({})).await.unwrap();
    assert_eq!(built.read_file("/note").await.unwrap(), b"built");
    assert!(client.verify(slice::from_ref(&"saved".into())).await.unwrap().bad.is_empty());

    if with_memory() {
        let id = labelled(client, "whole").await["sandboxID"].clone();
        let whole = client.connect(id.as_str().unwrap(), None).await.unwrap();
        assert_eq!(whole.read_file("/dev/shm/file").await.unwrap(), b"memory");
        // A last state is kept for a month at most, so only a new fixture still has it.
        let last = client.start_last_state(&ended.sandbox, 300).await.unwrap();
        assert_eq!(last.read_file("/file").await.unwrap(), b"last");
    }
}

#[tokio::test]
#[ignore = "scripts/test --upgrade runs it"]
async fn make_a_fixture_of_a_single_server() {
    let dir = scratch("fixture-");
    copy_kernel_to(dir.path());
    let mut server = Server::on_existing(dir.path(), &[]).await;
    fill(&server).await;
    server.collect().await.unwrap();
    server.stop();
    let blobs = server.blobs().into_keys().map(|name| server.blob_dir().join(name)).collect();
    pack("sqlite", &dir.path().join("private"), &KEPT, blobs);
}

#[tokio::test]
#[ignore = "scripts/test --upgrade runs it"]
async fn make_a_fixture_of_a_cluster() {
    let mut cluster = Cluster::start(SharedStore::directory(), &[&[]], 1, &[]).await;
    fill(&cluster).await;
    for name in ["saved", "built"] {
        cluster.wait_for(name, Level::Stored).await.unwrap();
    }
    cluster.collect().await.unwrap();
    for machine in cluster.nodes.iter_mut().chain(&mut cluster.gateways) {
        assert!(machine.end(Signal::TERM).await.success());
    }
    let dir = scratch("fixture-");
    fs::copy(cluster.postgres.dump(), dir.path().join("catalog.dump")).unwrap();
    copy_contents(cluster.store.location().as_ref(), &dir.path().join("store"));
    copy_contents(cluster.volumes.path(), &dir.path().join("volumes"));
    pack("postgres", dir.path(), &["catalog.dump", "store", "volumes"], cluster.store.blobs());
}

#[tokio::test]
async fn the_data_directory_of_every_earlier_version_opens_with_all_that_it_had() {
    let (registry, layout) = (Registry::start().await, tempfile::tempdir().unwrap());
    let original = registry.push(&image().write(layout.path()), "plain");
    for archive in archives("sqlite") {
        let dir = scratch("fixture-");
        copy_kernel_to(dir.path());
        unpack(&archive, &dir.path().join("private"));
        let server = Server::on_existing(dir.path(), &KEEP_ALL).await;
        check(&server).await;
        if !archive.ends_with("0.1.0.tar.gz") {
            check_the_rest(&server).await;
        }
        output_of(server.cli().arg("verify"));
        // This succeeds only if the server still knows which image its layers were converted from.
        output_of(server.cli().args(["push", "saved", &original, "--referrer"]));
    }
}

#[tokio::test]
async fn the_database_and_store_of_every_earlier_cluster_open_with_all_that_they_had() {
    let [archive] = archives("postgres").try_into().expect("one test can start only one cluster");
    let (dir, postgres) = (scratch("fixture-"), Postgres::start().await);
    unpack(&archive, dir.path());
    postgres.restore(&dir.path().join("catalog.dump"));
    if !with_memory() {
        // The fixture lacks the layer that this row names, so the node must upload its own.
        postgres.execute("DELETE FROM agreements WHERE name LIKE 'modules %'");
    }
    let mut cluster =
        Cluster::on_database(postgres, SharedStore::directory(), &[&[]], 0, &KEEP_ALL).await;
    copy_contents(&dir.path().join("store"), cluster.store.location().as_ref());
    copy_contents(&dir.path().join("volumes"), cluster.volumes.path());
    cluster.add_node().await;
    check(&cluster).await;
    check_the_rest(&cluster).await;
}
