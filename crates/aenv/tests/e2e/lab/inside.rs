//! Tests that run only inside the lab.

use std::fs;
use std::path::Path;
use std::process::Command;

use aenv_harness::{Image, Layer, Registry, Server, Shell, binary, output_of};
use futures_util::future::join_all;
use serde_json::json;

use crate::copies;

/// Where the lab has the OCI layout of [`task_image`].
pub const TASK_IMAGE: &str = "/task-image";

/// The host's Python, and the simplejson project in `/project` with one line of it broken.
pub fn task_image() -> Image {
    let (python, project) =
        ("/usr/bin/python3", Path::new("/usr/lib/python3/dist-packages/simplejson"));
    let ask = "import sysconfig; print(sysconfig.get_path('stdlib'))";
    let library = output_of(Command::new(python).args(["-c", ask]));
    let mut layer = Layer::busybox().program(python, python).tree("/project/simplejson", project);
    for entry in fs::read_dir(library.trim()).unwrap().map(|entry| entry.unwrap().path()) {
        let path = entry.to_str().unwrap();
        // `config-*` has static libraries, which are most of the size.
        if entry.is_dir() && !path.contains("/config-") {
            layer = layer.tree(path, &entry);
        } else if entry.is_file() {
            layer = layer.copy(path, &entry);
        }
    }
    let encoder = fs::read_to_string(project.join("encoder.py")).unwrap();
    assert!(encoder.contains("item_separator = ', '"));
    let broken = encoder.replace("item_separator = ', '", "item_separator = '; '");
    Image::of([layer, Layer::default().file("project/simplejson/encoder.py", 0o644, broken)])
        .config(json!({"WorkingDir": "/project"}))
}

#[tokio::test]
#[ignore = "it runs inside the lab: scripts/test --lab"]
async fn a_task_is_started_by_image_name_checkpointed_forked_and_graded_in_a_clean_sandbox() {
    const PASSES: &str = "python3 -m unittest simplejson.tests.test_dump > /tmp/log 2>&1 \
                          && echo 1 || echo 0";
    let (registry, server) = (Registry::start().await, Server::start().await);
    let image = registry.push(&format!("oci:{TASK_IMAGE}:latest"), "swe/task-17:v2");
    let start = async || server.create(&image, json!({"timeout": 3600})).await.unwrap();
    let agent = start().await;
    assert_eq!(agent.sh(PASSES).await, "0");
    agent.sh("grep -q '^FAIL: ' /tmp/log").await;

    let checkpoint = String::from(agent.checkpoint(&Default::default()).await.unwrap().id);
    let options = json!({"count": 2, "timeout": 3600});
    let options = serde_json::from_value(options).unwrap();
    let forks = server.fork_checkpoint(&checkpoint, &options).await.unwrap();
    let mend = r#"sed -i "s/item_separator = '; '/item_separator = ', '/" simplejson/encoder.py"#;
    let cheat = "printf 'import unittest\\nclass T(unittest.TestCase):\\n def test(s): pass\\n' \
                 > simplejson/tests/test_dump.py";
    let graded = forks.into_iter().zip([mend, cheat]).map(async |(fork, action)| {
        let fork = fork.unwrap();
        assert_eq!(fork.sh(&format!("{action}; {PASSES}")).await, "1");
        let (grader, paths) = (start().await, json!([{"path": "/project/simplejson/encoder.py"}]));
        grader.copy(&copies::request(json!({"sandbox": fork.id()}), paths)).await.unwrap();
        grader.sh(PASSES).await
    });
    assert_eq!(join_all(graded).await, ["1", "0"]);
}

#[tokio::test]
#[ignore = "it runs inside the lab: scripts/test --lab"]
async fn a_host_whose_kvm_boots_no_guest_fails_with_the_cause_and_takes_no_other_runtime() {
    let mut server = Server::start().await;
    server.stop();
    let private = server.dir().join("private");
    fs::remove_file(private.join("kvm-confirmed")).unwrap();
    // KVM itself passes inspection, and then no guest can get its tap.
    let mut serve = Command::new("unshare");
    let script = "mount --bind /dev/null /dev/net/tun && exec \"$@\"";
    serve.args(["-m", "sh", "-c", script, "sh"]).arg(binary()).args([
        "serve",
        "--runtime=auto",
        "--data-dir",
    ]);

    let refused = serve.arg(server.dir()).output().unwrap();

    let said = String::from_utf8_lossy(&refused.stderr);
    assert!(!refused.status.success() && said.contains("KVM did not boot a guest: "), "{said}");
}
