//! Requests that schemathesis generates from the OpenAPI document. `scripts/sdk-env` installs it.

use std::path::Path;
use std::process::Command;

use aenv_harness::{Registry, cache};
use aenv_types::access::Role;
use serde_json::json;

use super::{key, server, set_team};

async fn no_request_gets_500(seed: &str, phases: &str, examples: &str) {
    let (server, _registry) =
        (server(&["--allow-registry", "127.0.0.1:5000"]).await, Registry::start().await);
    let key = key(&server, "fuzz", Role::Admin).await.key;
    let quota = json!({"sandboxes": 3, "cpus": 3, "memory_mib": 768, "builds": 8});
    set_team(&server, "fuzz", json!({"quota": quota})).await;
    let hooks = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/sdk/schemathesis/hooks.py");
    let (program, scratch) =
        (cache().join("sdk/schemathesis/bin/st"), tempfile::tempdir().unwrap());
    assert!(program.exists(), "run scripts/sdk-env first");

    let mut command = Command::new(program);
    command.current_dir(&scratch).env_clear().env("PYTHONDONTWRITEBYTECODE", "1");
    command.env("SCHEMATHESIS_HOOKS", hooks).env("SEED", seed).env("STATUSES", "statuses");
    command.env("AENV_URL", server.url()).env("AENV_API_KEY", &key);
    command.arg("run").arg(format!("{}/openapi.json", server.url()));
    command.args(["--header", &format!("X-API-Key: {key}"), "--checks", "not_a_server_error"]);
    command.args(["--seed", seed, "--phases", phases, "--max-examples", examples, "--no-shrink"]);
    command.args([
        "--suppress-health-check",
        "all",
        "--warnings",
        "off",
        "--request-timeout",
        "120",
    ]);
    // Its reply never ends.
    command.args(["--exclude-path", "/aenv/v1/forwards"]);
    let output = command.output().unwrap();
    print!("{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    let statuses = std::fs::read_to_string(scratch.path().join("statuses")).unwrap();
    print!("replies by status: {statuses}");
    assert!(output.status.success());
    assert!(["200:", "201:", "204:", "400:", "404:"].iter().all(|seen| statuses.contains(seen)));
    let log = std::fs::read_to_string(server.dir().join("log")).unwrap();
    assert!(!log.contains("panicked"));
}

#[tokio::test]
async fn schemathesis_finds_no_500() {
    no_request_gets_500("1", "fuzzing", "6").await;
}

#[tokio::test]
#[ignore = "takes many minutes"]
async fn schemathesis_finds_no_500_in_a_long_run() {
    no_request_gets_500("2", "coverage,fuzzing", "100").await;
}
