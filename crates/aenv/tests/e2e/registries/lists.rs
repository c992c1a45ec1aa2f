//! `aenv pull --file`.

use std::fs;

use aenv_harness::{Image, Registry, Seed, Server, Shell, eventually};
use aenv_types::storage::Level;
use serde_json::json;

use super::{fails, ok};
use crate::replies::AsJson;

#[tokio::test]
async fn a_list_is_pulled_through_a_mirror_and_again_only_where_it_failed() {
    let mirror = format!("http://{}", aenv_harness::registry::ADDRESS);
    let server = Server::with(Seed::Tiny, &["--registry-mirror", &mirror]).await;
    let (registry, dir) = (Registry::start().await, tempfile::tempdir().unwrap());
    let layout = Image::tiny().write(dir.path());
    registry.push(&layout, "library/one:1");
    let list = dir.path().join("list");
    let two = format!("{}/two", aenv_harness::registry::ADDRESS);
    let sound =
        format!("\u{feff}# tasks\r\none:1 First\r\n\r\n{two} second # later\r\none:1 first\r\n");
    fs::write(&list, format!("{sound}Not/An/Image\r\nother first\r\n")).unwrap();
    let options = ["--memory", "192", "--disk", "2", "--start-cmd", "exec sleep 86400"];
    let pull = [&["pull", "--file", list.to_str().unwrap()], &options[..]].concat();

    let first = fails(&server, &pull, "3 of 4 images failed: see line 4, 6, 7");
    assert_eq!(first.result, "first");
    for reason in ["has no two:latest", "does not name an image", "line 2 gives the name `first`"] {
        assert!(first.said.contains(reason), "{}", first.said);
    }

    registry.push(&layout, "two");
    fs::write(&list, sound).unwrap();
    fails(&server, &[&pull[..], &["--wait", "stored"]].concat(), "--store");
    let second = ok(&server, &[&pull[..], &["--wait", "synced"]].concat());
    assert_eq!(server.level("second").await.unwrap().level, Level::Synced);
    assert_eq!(second.result, "first\nsecond");
    assert!(
        second.said.contains("one:1 was pulled before")
            && second.said.contains("two:latest is ready")
    );

    let sandbox = server.create("second", json!({})).await.unwrap();
    assert_eq!(sandbox.info().await.json().unwrap()["diskSizeMB"], 2048);
    assert_eq!(sandbox.sh("stat -f -c %b / | awk '{print int($1 / 262144 + 0.5)}'").await, "2");
    eventually("the start command runs", async || sandbox.sh("ps").await.contains("sleep 86400"))
        .await;
}
