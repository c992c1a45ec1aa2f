//! Training stacks that speak only to Docker, as they are published. Their scripts are in `tests/sdk`.

use aenv_harness::{Seed, Server, cache};

use super::Engine;
use crate::sdk::Sdks;

async fn run(script: &str) {
    let server = Server::with(Seed::Base, &[]).await;
    let (engine, mut sdks) = (Engine::of(server.cli(), &[]), Sdks::plain(server.cli()));
    sdks.variables.extend(engine.variables());
    sdks.variables.insert("DOCKER_BIN".into(), cache().join("docker/bin").display().to_string());
    sdks.run("swe", &["python", script]);
}

#[tokio::test]
#[ignore = "long: its packages are slow to install"]
async fn swe_bench_grades_a_gold_patch_as_resolved_and_a_wrong_one_as_not() {
    run("run_swe_bench.py").await;
}

#[tokio::test]
#[ignore = "long: its packages are slow to install"]
async fn mini_swe_agent_and_swe_rex_each_finish_an_episode() {
    run("run_episodes.py").await;
}
