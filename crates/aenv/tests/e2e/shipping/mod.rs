//! What a release has: packages, the installer, the image, the Compose file and the chart.
//!
//! The tests named `release_` take minutes, and `scripts/test --release` runs them.

mod chart;
mod compose;
mod image;
mod packages;
mod programs;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_harness::cluster::KEY;
use aenv_harness::{Image, Registry, binary, cache, copy_kernel_to, output_of};

use self::programs::Aenv;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const URL: &str = "http://127.0.0.1:8000";

fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path).canonicalize().unwrap()
}

/// One of those from `scripts/conda`.
fn tool(name: &str) -> Command {
    let program = cache().join(name).join("bin").join(name);
    assert!(program.exists(), "there is no {name}; scripts/conda installs it");
    Command::new(program)
}

/// Packs the binary under test with the tests' kernel, and gives the release's directory.
fn package(scratch: &Path, base: &Path) -> PathBuf {
    copy_kernel_to(&scratch.join("seed"));
    let mut command = Command::new(checkout("scripts/package"));
    command.args(["--fast", "--firecracker", "none", "--out", "dist"]).current_dir(scratch);
    command.args(["--kernel", "seed/private/kernel", "--binary"]).arg(binary());
    command.env("AENV_WHEEL_PYTHON", aenv_harness::cache().join("sdk/python/bin/python"));
    output_of(command.arg("--base").arg(base));
    let wheel =
        fs::read(scratch.join(format!("dist/aenv_sandbox-{VERSION}-py3-none-any.whl"))).unwrap();
    assert!(String::from_utf8_lossy(&wheel).contains("aenv/py.typed"));
    scratch.join("dist")
}

/// Gives the id of a fork that has `kept` in its memory, in `/dev/shm/note`.
fn forks(aenv: &Aenv, template: &str) -> String {
    let parent = aenv.ok(&["start", template, "--detach"]);
    aenv.ok(&["exec", &parent, "sh", "-c", "echo kept >/dev/shm/note"]);
    let child = aenv.ok(&["fork", &parent]);
    assert_ne!(child, parent);
    aenv.ok(&["delete", &parent]);
    assert_has_note(aenv, &child);
    child
}

async fn pulls_and_forks(aenv: &Aenv) -> String {
    let (registry, layout) = (Registry::start().await, tempfile::tempdir().unwrap());
    let image = registry.push(&Image::tiny().write(layout.path()), "tiny:1");
    aenv.ok(&["pull", &image, "--name=pulled", "--memory=256"]);
    forks(aenv, "pulled")
}

fn assert_has_note(aenv: &Aenv, sandbox: &str) {
    assert_eq!(aenv.ok(&["exec", sandbox, "cat", "/dev/shm/note"]), "kept");
}

#[test]
fn the_chart_the_wheel_and_the_compose_file_are_of_this_version() {
    for (file, words) in [
        ("deploy/helm/aenv/Chart.yaml", format!("\nversion: {VERSION}\nappVersion: {VERSION}\n")),
        ("python/pyproject.toml", format!("\nversion = \"{VERSION}\"\n")),
        ("deploy/compose/compose.yaml", format!(":-aenv:{VERSION}}}")),
    ] {
        assert!(fs::read_to_string(checkout(file)).unwrap().contains(&words), "{file}");
    }
}
