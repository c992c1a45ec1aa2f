//! `aenv bench builds`, in small.

use aenv_harness::{Image, Registry, Server, output_of};
use serde_json::{Value, json};

#[tokio::test]
#[ignore = "long: it takes minutes under emulation"]
async fn the_benchmark_counts_what_builds_do() {
    let (server, registry) = (Server::start().await, Registry::start().await);
    let layout = tempfile::tempdir().unwrap();
    let image = registry.push(&Image::distribution().write(layout.path()), "small:1");
    let flags = ["--image", &image, "--templates=2", "--pulls=1", "--output=json"];
    let printed = output_of(server.cli().args(["bench", "builds"]).args(flags));

    let report: Value = serde_json::from_str(&printed).unwrap();
    assert_eq!(report["unchanged"]["work"], json!({"steps_run": 0, "steps_cached": 4, "boots": 0}));
    assert_eq!(report["last_step"]["work"], json!({"steps_run": 1, "steps_cached": 3, "boots": 2}));
    assert_eq!(report["sharing"]["copies_of_base"], 1);
    assert_eq!(server.templates().await.unwrap().len(), 1);
}
