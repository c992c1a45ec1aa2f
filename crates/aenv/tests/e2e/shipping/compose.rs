//! The Compose file.

use std::process::Command;

use aenv_harness::output_of;
use serde_json::Value;

use super::{KEY, checkout, tool};

fn config(more_files: &[&str]) -> Command {
    let mut command = tool("docker-compose");
    command.env_clear().args(["--env-file", "/dev/null"]);
    for file in ["compose.yaml"].iter().chain(more_files) {
        command.arg("--file").arg(checkout("deploy/compose").join(file));
    }
    command.args(["config", "--format=json"]);
    command.envs([("POSTGRES_PASSWORD", "one"), ("MINIO_PASSWORD", "another")]);
    command
}

pub fn services() -> Value {
    let config = output_of(config(&[]).env("AENV_ADMIN_KEY", KEY));
    serde_json::from_str::<Value>(&config).unwrap()["services"].take()
}

#[test]
fn compose_accepts_the_file_which_has_no_default_secret_and_is_open_to_loopback_alone() {
    let services = services();
    let services = services.as_object().unwrap();
    let names = ["gateway", "minio", "node-1", "node-2", "postgres", "templates"];
    assert_eq!(services.keys().collect::<Vec<_>>(), names);
    let ports = services.values().filter_map(|service| service["ports"].as_array()).flatten();
    assert_eq!(ports.map(|port| &port["host_ip"]).collect::<Vec<_>>(), ["127.0.0.1"]);
    assert_ne!(services["node-1"]["volumes"], services["node-2"]["volumes"]);

    let keyless = config(&[]).output().unwrap();
    let said = String::from_utf8_lossy(&keyless.stderr);
    assert!(!keyless.status.success() && said.contains("AENV_ADMIN_KEY"), "{said}");
}

#[test]
fn compose_accepts_the_cache_and_points_both_nodes_at_it() {
    let mut command = config(&["cache.yaml"]);
    let upstreams = ["APT_HOSTS", "PYTHON_UPSTREAM", "PYTHON_FILES_UPSTREAM", "NPM_UPSTREAM"];
    command.env("AENV_ADMIN_KEY", KEY).envs(upstreams.map(|name| (name, "given")));
    let services = output_of(&mut command).parse::<Value>().unwrap()["services"].take();
    for node in ["node-1", "node-2"].map(|name| &services[name]["environment"]) {
        assert!(node["AENV_APT_PROXY"] == "http://cache:3142" && node["AENV_DATABASE"].is_string());
    }
    let template =
        std::fs::read_to_string(services["cache"]["volumes"][0]["source"].as_str().unwrap());
    for name in template.unwrap().split("${").skip(1).filter_map(|rest| rest.split('}').next()) {
        assert!(
            name.starts_with("NGINX_") || services["cache"]["environment"][name].is_string(),
            "{name}"
        );
    }
}
