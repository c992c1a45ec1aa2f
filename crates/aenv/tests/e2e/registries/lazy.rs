//! A template that one server pushes, and another reads from the registry as it runs.

use aenv_client::Sandbox;
use aenv_harness::registry::Front;
use aenv_harness::{Image, Layer, Registry, Server, Shell, eventually};
use aenv_types::MIB;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{docker_login, fails, ok};

const LOGIN: &str = "bWU6b2xk";
const NEW_LOGIN: &str = "bWU6bmV3";
/// Files of 1 MiB, each after one of 7 MiB so that reading ahead does not fetch the next.
const FILES: u8 = 8;

/// Bytes that do not compress.
fn contents(number: u8) -> Vec<u8> {
    let hashes =
        (0..1_u32 << 15).map(|at| Sha256::digest([&at.to_le_bytes()[..], &[number]].concat()));
    hashes.flatten().collect()
}

async fn check_file(sandbox: &Sandbox, number: u8) {
    let sum = sandbox.sh(&format!("sha256sum < /data/{number}")).await;
    assert_eq!(sum, format!("{}  -", hex::encode(Sha256::digest(contents(number)))));
}

/// What a template's boot writes is a layer of its disk in a VM, and a part of its memory under gVisor.
fn layers() -> usize {
    if aenv_harness::on_gvisor() { 3 } else { 4 }
}

/// Gives the image's name, and the bytes that it took to push.
async fn push_from_another_server(front: &Front) -> (String, u64) {
    let filler = contents(FILES).repeat(7);
    let data = (0..FILES).fold(Layer::default(), |layer, number| {
        let layer = layer.file(&format!("data/before-{number}"), 0o644, filler.clone());
        layer.file(&format!("data/{number}"), 0o644, contents(number))
    });
    let (server, layout) = (Server::start().await, tempfile::tempdir().unwrap());
    let config = json!({"Env": ["GREETING=a b"], "WorkingDir": "/data"});
    let source = Image::tiny().and(data).config(config).write(layout.path());
    let start = "echo started >> /starts; exec sleep 86400";
    let startup = ["--start-cmd", start, "--ready-cmd", "test -e /starts"];
    ok(&server, &[&["pull", &source, "--name", "app", "--memory", "192"], &startup[..]].concat());

    let image = format!("{}/team/app:1", front.address);
    fails(&server, &["push", "app", &image], "does not let anonymous users push to team/app");
    docker_login(&server, &front.address, LOGIN);
    let first = ok(&server, &["push", "app", &image]);
    let pushed = front.state().uploaded;
    let second = ok(&server, &["push", "app", &image]);
    assert!(first.result.starts_with(&format!("{image}@sha256:")), "{}", first.result);
    assert_eq!(second.result, first.result);
    assert_eq!(
        [first.said.matches("uploaded").count(), second.said.matches("present").count()],
        [layers(); 2]
    );
    assert!(front.state().uploaded - pushed < 4096);
    (image, pushed)
}

#[tokio::test]
async fn a_pushed_template_runs_elsewhere_on_a_small_share_through_expiry_and_an_outage() {
    let (mut registry, front) = (Registry::start().await, Front::start(LOGIN));
    let (image, pushed) = push_from_another_server(&front).await;
    assert!(pushed > 64 * MIB);

    let server = Server::start().await;
    let pull = ["pull", &image, "--name", "app", "--memory", "192"];
    docker_login(&server, &front.address, LOGIN);
    assert_eq!(ok(&server, &pull).said.matches("linked").count(), layers());
    let sandbox = server.create("app", json!({"timeout": 3600})).await.unwrap();
    assert_eq!(sandbox.sh(r#"echo "$PWD $GREETING""#).await, "/data a b");
    // Once from the start command that came with it, and once from the boot's layer if there is one.
    let starts = (layers() - 2).to_string();
    eventually("it has started", async || sandbox.sh("wc -l < /starts").await == starts).await;
    check_file(&sandbox, 0).await;
    let fetched = front.state().downloaded;
    assert!(fetched < pushed / 5, "{fetched} of {pushed}");

    front.state().tokens.clear();
    check_file(&sandbox, 2).await;
    assert_eq!(front.state().tokens.len(), 1);

    registry.stop();
    let comes_back = async {
        eventually("a read has failed twice", async || front.state().unanswered >= 2).await;
        registry.restart().await;
    };
    tokio::join!(check_file(&sandbox, 4), comes_back);

    // The layers are linked, but that gives a wrong login nothing.
    docker_login(&server, &front.address, NEW_LOGIN);
    fails(&server, &pull, "denies the user `me` access");
    front.state().login = NEW_LOGIN.to_owned();
    front.state().tokens.clear();
    fails(&server, &[&pull[..], &["--disk", "1"]].concat(), "its own size, here 65536 MiB");
    check_file(&sandbox, 6).await;

    let before = front.state().uploaded;
    let copy = ok(&server, &["push", "app", &format!("{}/team/copy", front.address)]);
    assert_eq!(copy.said.matches("present").count(), layers(), "{}", copy.said);
    assert!(front.state().uploaded - before < MIB);
}

#[tokio::test]
#[ignore = "long: it waits out the retries"]
async fn a_read_fails_while_the_registry_stays_away_and_is_right_once_it_is_back() {
    let (mut registry, front) = (Registry::start().await, Front::start(LOGIN));
    let (image, _) = push_from_another_server(&front).await;
    let server = Server::start().await;
    docker_login(&server, &front.address, LOGIN);
    ok(&server, &["pull", &image, "--name", "app", "--memory", "192"]);
    let sandbox = server.create("app", json!({"timeout": 3600})).await.unwrap();
    sandbox.sh("ls -l /data").await;

    registry.stop();
    let read = sandbox.sh("! dd if=/data/5 of=/dev/null bs=4096 count=1 iflag=direct 2>&1").await;
    assert!(read.contains("Input/output error"), "{read}");
    registry.restart().await;
    check_file(&sandbox, 5).await;
}
