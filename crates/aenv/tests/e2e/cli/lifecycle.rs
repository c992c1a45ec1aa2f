//! Sandboxes and snapshots, from a script.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use aenv_harness::{Background, Server, eventually};
use serde_json::json;

use super::Cli;
use super::mock::Mock;
use super::terminal::Terminal;

#[tokio::test]
async fn a_script_starts_pauses_forks_snapshots_and_deletes() {
    let server = Server::start().await;
    let id = server.ok(&["start", "tiny", "-d", "-e", "WHO=me", "--metadata", "job=a&b =%20"]);
    let short = &id[..8];
    server.ok(&["exec", short, "sh", "-c", "echo $WHO > /dev/shm/note"]);

    server.ok(&["pause", short]);
    assert_eq!(server.ok(&["ls", "-q", "--state", "paused"]), id);
    server.fails(&["exec", short, "true"], 125, "hint: `aenv resume`");
    server.ok(&["resume", short, "--timeout", "3600"]);
    let info = server.json(&["inspect", short]);
    assert_eq!(
        (&info["state"], &info["metadata"]),
        (&json!("running"), &json!({"job": "a&b =%20"}))
    );

    let forks = server.ok(&["fork", short, "--count", "2"]);
    let forks: Vec<_> = forks.lines().collect();
    assert_eq!(server.ok(&["exec", forks[1], "cat", "/dev/shm/note"]), "me");
    assert_eq!(server.json(&["list", "--metadata", "job=a&b =%20"]).as_array().unwrap().len(), 3);
    assert_eq!(server.json(&["list", "--metadata", "job=a"]), json!([]));
    server.fails(&["rm", forks[0], "nosuch", forks[1]], 1, "there is no sandbox `nosuch`");
    assert_eq!(server.ok(&["ls", "-q"]), id);

    let snapshot = server.ok(&["snapshot", "create", short, "--name", "saved"]);
    assert_eq!(server.json(&["snapshot", "ls", "--sandbox", short])[0]["snapshotID"], snapshot);
    server.ok(&["timeout", short, "0"]);
    eventually("it has timed out", async || server.ok(&["ls", "-q"]).is_empty()).await;
    let copy = server.ok(&["start", &snapshot, "--detach"]);
    server.fails(&["snapshot", "delete", "tiny"], 1, "there is no snapshot `tiny`");
    server.ok(&["snapshot", "delete", "saved"]);
    assert_eq!(server.json(&["snapshot", "list"]), json!([]));
    assert_eq!(server.ok(&["exec", &copy, "cat", "/dev/shm/note"]), "me");
}

#[tokio::test]
async fn tables_and_logs_show_hostile_text_as_text() {
    let server = Server::start().await;
    let sandbox = server.sandbox_with(json!({"metadata": {"label": "\x1b[2Jgone"}})).await;
    let id = sandbox.id();

    let mut terminal = Terminal::with(server.aenv(&["list"]));
    assert!(terminal.shows(id).await.starts_with("ID  "));
    assert!(terminal.shows(r"label=\u{1b}[2Jgone").await.contains("tiny"));
    let described = server.ok(&["inspect", id, "--output", "table"]);
    assert!(described.contains(r"\u{1b}[2Jgone") && !described.contains(sandbox.token()));

    let mut follower = Background::spawn(server.aenv(&["logs", "-f", id]).stdout(Stdio::piped()));
    let mut lines = BufReader::new(follower.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut followed = vec![lines.next().unwrap()];
    server.ok(&["exec", id, "true", "one\n\x1b]0;two"]);
    while !followed.last().unwrap().ends_with(r"command: true one\n\u{1b}]0;two") {
        followed.push(lines.next().unwrap());
    }
    assert_eq!(server.ok(&["logs", id]), followed.join("\n"));
    sandbox.kill().await.unwrap();
    assert!(follower.0.wait().unwrap().success());

    for args in [&["list"][..], &["env"], &["completions", "bash"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = server.aenv(args).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]), "{args:?}");
    }
    assert!(server.ok(&["completions", "zsh"]).contains("port-forward"));
}

#[tokio::test]
async fn a_mistake_is_named_and_starts_nothing() {
    let server = Server::start().await;
    server.fails(&["start", "tinny", "-d"], 1, "hint: did you mean `tiny`?");
    server.fails(&["start", "tinny"], 125, "the template does not exist");
    server.fails(&["start", "tiny", "-d", "--memory", "99999999"], 1, "memory");
    server.fails(&["start", "tiny", "--metadata", "label"], 2, "KEY=VALUE");
    server.fails(&["pause", &"a".repeat(20)], 1, "hint: `aenv list`");
    server.fails(&["template", "delete", "../sandboxes"], 1, "the template does not exist");
    assert_eq!(server.json(&["list"]), json!([]));

    let sandbox = server.sandbox().await;
    server.fails(&["delete", ""], 1, "there is no sandbox");
    server.fails(&["fork", sandbox.id(), "--count", "0"], 1, "from 1 to");
    assert_eq!(server.ok(&["ls", "-q"]), sandbox.id());
}

#[tokio::test]
async fn a_prefix_that_two_ids_share_deletes_neither() {
    let server = Server::start().await;
    server.sandbox().await;
    let listed = server.json(&["list"])[0].take();
    let ids = ["abc", "abd"].map(|start| {
        let mut row = listed.clone();
        row["sandboxID"] = json!(format!("{start:x<20}"));
        row
    });
    let mock = Mock::start(move |_| json!(ids));

    mock.fails(&["delete", "ab"], 1, "the ids of 2 sandboxes start with `ab`\n  hint: give more");

    assert!(mock.requests().iter().all(|request| request.starts_with("GET ")));
}
