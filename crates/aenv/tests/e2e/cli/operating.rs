//! The commands that say what is using the machine.

use aenv_harness::{Server, Shell, eventually};
use aenv_types::MIB;
use serde_json::{Value, json};

use super::Cli;
use super::terminal::Terminal;

#[tokio::test]
async fn top_puts_the_sandbox_that_uses_most_memory_first() {
    let server = Server::start().await;
    let (idle, busy) = (server.sandbox().await, server.sandbox().await);
    server.sandbox().await.pause().await.unwrap();
    busy.sh("head -c 41943040 /dev/urandom > /file; sync").await;
    busy.sh(
        "(held=$(head -c 30000000 /dev/zero | tr '\\0' x); while :; do :; done) >/dev/null 2>&1 &",
    )
    .await;

    let (mut rows, number) =
        (json!([]), |row: &Value, name: &str| row["usage"][name].as_f64().unwrap());
    eventually("the load shows", async || {
        rows = server.json(&["top"]);
        let more = |name| number(&rows[0], name) - number(&rows[1], name);
        more("cpuUsedPct") > 10.0 && more("memUsed") > 20e6 && more("diskUsed") > 30e6
    })
    .await;

    let ids = Vec::from_iter(rows.as_array().unwrap().iter().map(|row| &row["sandboxID"]));
    assert_eq!(ids, [busy.id(), idle.id()]);
    let screen = Terminal::with(server.aenv(&["top"])).shows(idle.id()).await;
    assert!(screen.contains("2 running") && screen.contains("of 256 MiB"), "{screen}");
}

#[tokio::test]
async fn df_foretells_what_deleting_a_run_with_its_checkpoints_frees() {
    let server = Server::start().await;
    let sandbox = server.sandbox_with(json!({"metadata": {"run": "big"}})).await;
    let mut checkpoints = Vec::new();
    for name in ["shared", "own"] {
        sandbox.sh(&format!("head -c 16777216 /dev/urandom > /{name}; sync")).await;
        checkpoints.push(sandbox.checkpoint(&Default::default()).await.unwrap().id);
    }
    let options = serde_json::from_value(json!({"metadata": {"run": "other"}})).unwrap();
    let fork =
        server.fork_checkpoint(checkpoints[0].as_str(), &options).await.unwrap().remove(0).unwrap();
    for sandbox in [&sandbox, &fork] {
        sandbox.pause().await.unwrap();
        sandbox.wait_for("synced".parse().unwrap()).await.unwrap();
    }
    server.ok(&["run", "lease", "unstarted", "1h"]);
    let runs = server.ok(&["run", "list", "--output", "table"]);
    let words = "RUN RUNNING PAUSED LEASE big 0 1 - other 0 1 - unstarted 0 0 60m";
    assert_eq!(Vec::from_iter(runs.split_whitespace()).join(" "), words);

    let holdings = server.json(&["df", "--verbose"]);
    let of = |kind: &str, name: &str| {
        let row =
            holdings.as_array().unwrap().iter().find(|it| it["kind"] == kind && it["name"] == name);
        ["bytes", "own_bytes"].map(|field| row.unwrap()[field].as_u64().unwrap())
    };
    let ([template, _], [all, own]) = (of("template", "tiny"), of("run", "big"));
    assert!(template > 0 && own >= 16 * MIB && all >= own + 16 * MIB, "{holdings}");
    assert!(of("tree", sandbox.id())[1] >= own + 16 * MIB, "{holdings}");

    let stored = || server.blobs().values().sum::<u64>();
    let before = stored();
    assert_eq!(
        server.ok(&["run", "delete", "big", "--checkpoints"]),
        "deleted 1 sandboxes and 2 checkpoints"
    );
    eventually("that much is freed", async || stored().abs_diff(before - own) < own / 20).await;
    fork.resume().await.unwrap();
    assert_eq!(fork.sh("wc -c < /shared; ls /own 2>/dev/null | wc -l").await, "16777216\n0");
}

#[tokio::test]
async fn a_command_that_is_the_wrong_one_names_the_right_one() {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    sandbox.kill().await.unwrap();
    server.fails(&["logs", sandbox.id()], 1, &format!("`aenv history {}`", sandbox.id()));
    for image in ["python:3.12", "ubuntu"] {
        server.fails(&["start", "-d", image], 1, &format!("`aenv start --image {image}`"));
    }
}
