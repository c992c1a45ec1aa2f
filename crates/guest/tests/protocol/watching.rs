use std::fs;

use serde_json::{Value, json};

use crate::client::{Guest, assert_fault};
use crate::files::{RAW, upload};

fn brief(event: &Value) -> String {
    let change = event["type"].as_str().unwrap().trim_start_matches("EVENT_TYPE_");
    format!("{change} {}", event["name"].as_str().unwrap())
}

async fn events(guest: &Guest, watcher: &Value) -> Vec<String> {
    let reply = guest.filesystem("GetWatcherEvents", watcher.clone()).await;
    reply["events"].as_array().unwrap().iter().map(brief).collect()
}

#[tokio::test]
async fn a_polled_watcher_has_every_change_so_far_until_it_is_removed() {
    let guest = Guest::new().await;
    fs::create_dir(guest.home("sub")).unwrap();
    let watcher = guest.filesystem("CreateWatcher", json!({"path": "~"})).await;
    upload(&guest, "path=f", &[RAW], b"x").await;
    assert_eq!(events(&guest, &watcher).await, ["CREATE f", "CHMOD f", "WRITE f"]);
    guest.run("touch sub/unseen; mv f g; rm g").await;
    assert_eq!(events(&guest, &watcher).await, ["RENAME f", "CREATE g", "REMOVE g"]);
    assert_eq!(guest.filesystem("RemoveWatcher", watcher.clone()).await, json!({}));
    assert_fault(&guest.filesystem("GetWatcherEvents", watcher).await, "not_found", "watcher");
}

#[tokio::test]
async fn a_recursive_watcher_follows_directories_as_they_come_move_and_go() {
    let guest = Guest::new().await;
    let watcher = guest.filesystem("CreateWatcher", json!({"path": "~", "recursive": true})).await;
    fs::create_dir_all(guest.home("a/b")).unwrap();
    fs::write(guest.home("a/b/f"), "x").unwrap();
    let seen = events(&guest, &watcher).await;
    for event in ["CREATE a", "CREATE a/b", "CREATE a/b/f", "WRITE a/b/f"] {
        assert!(seen.iter().any(|seen| seen == event), "{event} is not in {seen:?}");
    }
    fs::rename(guest.home("a"), guest.home("c")).unwrap();
    assert_eq!(events(&guest, &watcher).await, ["RENAME a", "CREATE c"]);
    fs::remove_file(guest.home("c/b/f")).unwrap();
    fs::rename(guest.home("c"), guest.path("outside")).unwrap();
    fs::write(guest.path("outside/b/unseen"), "x").unwrap();
    assert_eq!(events(&guest, &watcher).await, ["REMOVE c/b/f", "RENAME c"]);
}

#[tokio::test]
async fn a_stream_of_changes_carries_entries_for_what_still_exists() {
    let guest = Guest::new().await;
    let request = json!({"path": "~", "includeEntry": true});
    let mut stream = guest.stream("/filesystem.Filesystem/WatchDir", &[], &[request]).await;
    assert_eq!(stream.next().await, Ok(json!({"start": {}})));
    fs::create_dir(guest.home("d")).unwrap();
    let event = &stream.next().await.unwrap()["filesystem"];
    assert_eq!((&*brief(event), &event["entry"]["path"]), ("CREATE d", &json!(guest.home("d"))));
    fs::remove_dir(guest.home("d")).unwrap();
    let removed = json!({"filesystem": {"name": "d", "type": "EVENT_TYPE_REMOVE"}});
    assert_eq!(stream.next().await, Ok(removed));
}

#[tokio::test]
async fn a_watcher_that_is_not_read_stays_bounded_and_says_that_it_lost_events() {
    let guest = Guest::new().await;
    let files = ["a", "b"].map(|name| fs::File::create(guest.home(name)).unwrap());
    let watcher = guest.filesystem("CreateWatcher", json!({"path": "~"})).await;
    files.iter().cycle().take(17000).for_each(|file| file.set_len(0).unwrap());
    assert_eq!(events(&guest, &watcher).await.len(), 16384);
    let gap = guest.filesystem("GetWatcherEvents", watcher).await;
    assert_fault(&gap, "resource_exhausted", "lost events");
}

#[tokio::test]
async fn only_a_directory_can_be_watched() {
    let guest = Guest::new().await;
    let watch = async |path| guest.filesystem("CreateWatcher", json!({"path": path})).await;
    assert_fault(&watch("absent").await, "not_found", "absent");
    assert_fault(&watch("../etc/passwd").await, "invalid_argument", "not a directory");
}
