//! The dashboard, in Chromium. `AENV_SCREENSHOTS` names a directory for pictures of its pages.

use std::process::Command;
use std::time::Duration;

use aenv_harness::{CRASH, Seed, Server, Shell};
use aenv_types::checkpoint::NewCheckpoint;
use serde_json::json;
use sqlx::{Connection, SqliteConnection};

use crate::sdk::Sdks;

const MARKUP: &str = "<img src=x onerror=alert(1)><script>alert(2)</script>";

/// Copies of a paused sandbox's record. Making as many through the API would take an hour.
const CROWD: &str = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 10000)
    INSERT INTO sandboxes (id, tree, team, state, node, snapshot, template, started_at, counts_until, cpus, memory_mib, record)
    SELECT printf('%020d', i), printf('%020d', i), team, state, node, snapshot, template, started_at - i, 0, cpus, memory_mib,
        replace(record, id, printf('%020d', i)) FROM n, sandboxes WHERE state = 'paused'";

#[tokio::test]
async fn the_pages_find_explain_and_act_on_sandboxes_among_ten_thousand() {
    let server = Server::start().await;
    let marked = server.sandbox_with(json!({"metadata": {MARKUP: MARKUP, "kind": "marked"}})).await;
    marked.sh(&format!("echo '{MARKUP}' > /page.html")).await;
    let labels = [(MARKUP.to_owned(), MARKUP.to_owned())].into();
    marked.checkpoint(&NewCheckpoint { name: Some(MARKUP.into()), labels }).await.unwrap();
    marked.pause().await.unwrap();
    let catalog = format!("sqlite:{}", server.dir().join("private/catalog.db").display());
    sqlx::query(CROWD)
        .execute(&mut SqliteConnection::connect(&catalog).await.unwrap())
        .await
        .unwrap();
    marked.resume().await.unwrap();

    let of_run = || json!({"metadata": {"run": "search-7", "task": "parser"}});
    let crashed = server.sandbox_with(of_run()).await;
    let tests = r"echo 2 passed, 1 failed; printf '\033[31mAssertionError\033[0m\n' >&2; exit 3";
    crashed.run(tests).await.unwrap();
    let _ = crashed.run(&format!("{CRASH}; sleep 60")).await;
    server.sandbox().await.kill().await.unwrap();

    let mut best = server.sandbox_with(of_run()).await;
    for step in 0..12 {
        best.sh(&format!("echo step {step} >> /notes")).await;
        let labels = [("step".into(), step.to_string())].into();
        let at = best.checkpoint(&NewCheckpoint { name: None, labels }).await.unwrap();
        if step % 3 == 2 {
            let options = serde_json::from_value(json!({"timeout": 3600})).unwrap();
            best =
                server.fork_checkpoint(at.id.as_str(), &options).await.unwrap().remove(0).unwrap();
        }
    }

    let given = [
        ("MARKUP", MARKUP),
        ("MARKED", marked.id()),
        ("BEST", best.id()),
        ("CRASHED", crashed.id()),
    ];
    browser(server.cli(), &given).node(&["dashboard/pages.test.ts"]);
}

fn browser(cli: Command, given: &[(&str, &str)]) -> Sdks {
    let mut sdks = Sdks::plain(cli);
    sdks.variables.extend(given.iter().map(|&(name, value)| (name.into(), value.into())));
    sdks.variables.extend(std::env::vars().filter(|(name, _)| name == "AENV_SCREENSHOTS"));
    sdks
}

#[tokio::test]
async fn the_terminal_loses_no_input_and_the_page_outlasts_a_hang_and_a_restart() {
    let mut server = Server::with(Seed::Base, &[]).await;
    let (pid, restart) = (server.pid().to_string(), server.dir().join("restart"));
    let given = [("SERVER_PID", &*pid), ("RESTART_FILE", restart.to_str().unwrap())];
    let sdks = browser(server.cli(), &given);
    let suite = tokio::task::spawn_blocking(move || sdks.node(&["dashboard/terminal.test.ts"]));
    while !restart.exists() && !suite.is_finished() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    server.crash();
    server.restart().await;
    suite.await.unwrap();
}

#[tokio::test]
async fn a_clusters_nodes_are_shown_with_a_real_shortage_of_memory() {
    let cluster = crate::cluster::cluster(2, &["--memory-limit=256", "--admission-wait=40"]).await;
    browser(cluster.cli(), &[]).node(&["dashboard/nodes.test.ts"]);
}
