//! The dashboard, in Chromium. `AENV_SCREENSHOTS` names a directory for pictures of its pages.

use aenv_harness::{Server, Shell};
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
async fn the_dashboard_shows_guests_words_as_text_and_stays_quick_with_ten_thousand() {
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

    let mut best =
        server.sandbox_with(json!({"metadata": {"run": "search-7", "task": "parser"}})).await;
    for step in 0..4 {
        best.sh(&format!("echo step {step} >> /notes")).await;
        let labels = [("step".into(), step.to_string())].into();
        let at = best.checkpoint(&NewCheckpoint { name: None, labels }).await.unwrap();
        best = server
            .fork_checkpoint(at.id.as_str(), &Default::default())
            .await
            .unwrap()
            .remove(0)
            .unwrap();
    }

    let mut sdks = Sdks::plain(server.cli());
    let given = [("MARKUP", MARKUP), ("MARKED", marked.id()), ("BEST", best.id())];
    sdks.variables.extend(given.map(|(name, value)| (name.into(), value.into())));
    sdks.variables.extend(std::env::vars().filter(|(name, _)| name == "AENV_SCREENSHOTS"));
    sdks.node(&["dashboard.test.ts"]);
}
