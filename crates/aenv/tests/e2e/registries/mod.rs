//! Pushing to registries, and loading from them on demand.

mod lazy;
mod lists;
mod versions;

use std::fs;
use std::process::Stdio;

use aenv_harness::Server;
use serde_json::json;

struct Ran {
    succeeded: bool,
    result: String,
    said: String,
}

/// Runs `aenv` with these arguments.
fn run(server: &Server, args: &[&str]) -> Ran {
    let output = server.cli().args(args).stdin(Stdio::null()).output().unwrap();
    let [result, said] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    Ran { succeeded: output.status.success(), result: result.trim_end().to_owned(), said }
}

#[track_caller]
fn ok(server: &Server, args: &[&str]) -> Ran {
    let ran = run(server, args);
    assert!(ran.succeeded, "{args:?}: {}", ran.said);
    ran
}

#[track_caller]
fn fails(server: &Server, args: &[&str], words: &str) -> Ran {
    let ran = run(server, args);
    assert!(!ran.succeeded && ran.said.contains(words), "{args:?}: {}", ran.said);
    ran
}

/// `login` is `user:password` in base64.
fn docker_login(server: &Server, registry: &str, login: &str) {
    let config = json!({"auths": {registry: {"auth": login}}});
    fs::create_dir_all(server.dir().join("docker")).unwrap();
    fs::write(server.dir().join("docker/config.json"), config.to_string()).unwrap();
}
