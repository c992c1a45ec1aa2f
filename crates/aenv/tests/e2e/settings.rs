//! Settings from a file, variables and flags, and the log.

use std::fs;

use aenv_harness::{Seed, Server, Shell};
use aenv_types::MIB;
use serde_json::{Value, json};

#[tokio::test]
async fn a_file_sets_the_server_up_and_its_log_joins_requests_to_sandboxes() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("aenv.toml");
    fs::write(&file, "log-format = 'json'\nmemory-limit = 900\npool-memory = 0\n").unwrap();
    let config = file.to_str().unwrap();
    let server = Server::with(Seed::Tiny, &["--config", config, "--memory-limit", "800"]).await;
    assert_eq!(server.node_status().await.unwrap().memory_total, 800 * MIB);

    let create = crate::http().post(format!("{}/sandboxes", server.url()));
    let create = create.header("x-api-key", server.key()).header("x-request-id", "rollout-7");
    let reply = create.json(&json!({"templateID": "tiny", "timeout": 600})).send().await.unwrap();
    assert_eq!(reply.headers()["x-request-id"], "rollout-7");
    let id = reply.json::<Value>().await.unwrap()["sandboxID"].clone();
    assert_eq!(server.sandbox_named(id.as_str().unwrap()).await.sh("echo up").await, "up");

    let log = fs::read_to_string(server.dir().join("log")).unwrap();
    let lines = log.lines().skip_while(|line| !line.starts_with('{'));
    let lines: Vec<Value> = lines.map(|line| serde_json::from_str(line).expect(line)).collect();
    let of_request: Vec<_> =
        lines.iter().filter(|line| line["spans"][0]["request"] == "rollout-7").collect();
    assert!(of_request.iter().any(|line| line["spans"][1]["sandbox"] == id), "{log}");
    assert!(of_request.iter().any(|line| line["status"] == 201), "{log}");
    let daemon = fs::read_to_string(format!("/proc/{}/cmdline", server.daemon().unwrap())).unwrap();
    assert!(daemon.contains("--log-format=json"), "{daemon}");

    // Every command finds the server by the file's data directory, unless a variable names one.
    fs::write(&file, format!("data-dir = {:?}", server.dir())).unwrap();
    let mut list = server.cli();
    list.args(["list", "--quiet"]).env("AENV_CONFIG", &file);
    assert!(!list.env("AENV_DATA_DIR", dir.path()).output().unwrap().status.success());
    let listed = aenv_harness::output_of(list.env_remove("AENV_DATA_DIR"));
    assert_eq!(listed.trim(), id);

    fs::write(&file, "\ncache_size = '1G'").unwrap();
    let refused = server.cli().args(["serve", "--config", config]).output().unwrap();
    assert_eq!(
        String::from_utf8_lossy(&refused.stderr),
        format!(
            "error: {config}, line 2: `cache_size` is not a setting\n  hint: did you mean `cache-size`?\n"
        )
    );
}
