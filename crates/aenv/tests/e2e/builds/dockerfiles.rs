//! The tasks in `tests/dockerfiles`. Each has its context in `environment`, a `check.sh` that must
//! succeed in its sandbox, and perhaps a `prepare.sh` that makes what git should not keep.

use std::fs;
use std::path::Path;
use std::process::Command;

use aenv_harness::{Seed, Shell, output_of};
use futures_util::{StreamExt, stream};
use serde_json::Value;

use super::{outcome, sandbox, server_with_hub};

async fn build_and_check(set: &str, seed: Seed, count: usize) {
    let (server, _hub) = server_with_hub(seed).await;
    let tasks = tempfile::tempdir().unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/dockerfiles").join(set);
    output_of(Command::new("cp").arg("-RT").arg(source).arg(tasks.path()));
    for task in fs::read_dir(&tasks).unwrap().map(|entry| entry.unwrap().path()) {
        if task.join("prepare.sh").exists() {
            output_of(
                Command::new("sh").arg("../prepare.sh").current_dir(task.join("environment")),
            );
        }
    }

    let mut command = server.cli();
    command.arg("build").arg(tasks.path()).args(["--lazy", "--memory=256", "--output=json"]);
    command.args(["--build-arg", "REVISION=4f2a", "--secret", "id=token,env=TOKEN"]);
    let (succeeded, printed, notes) = outcome(command.env("TOKEN", "open-sesame"));
    assert!(succeeded, "{notes}");
    let built: Vec<Value> = serde_json::from_str(&printed).unwrap();
    assert_eq!(built.len(), count);

    let check = async |task: &Value| {
        let name = task["name"].as_str().unwrap();
        let script = fs::read_to_string(tasks.path().join(name).join("check.sh")).unwrap();
        let sandbox = sandbox(&server, name).await;
        sandbox.sh(&script).await;
        sandbox.kill().await.unwrap();
    };
    stream::iter(&built).for_each_concurrent(2, check).await;
}

#[tokio::test]
#[ignore = "long: it takes minutes under emulation"]
async fn tasks_in_the_manner_of_terminal_bench_build_and_run() {
    build_and_check("terminal", Seed::Tiny, 12).await;
}

#[tokio::test]
async fn tasks_in_the_manner_of_swe_bench_build_and_run() {
    build_and_check("swe", Seed::Base, 3).await;
}
