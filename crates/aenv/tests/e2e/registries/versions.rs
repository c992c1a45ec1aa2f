//! The other ways to an overlaybd image: as a referrer, and in a layout.

use std::process::Command;

use aenv_harness::{Image, Layer, Registry, Server, Shell, output_of};
use serde_json::json;

use super::{fails, ok};

#[tokio::test]
async fn a_referrer_stands_in_for_its_image_and_only_for_that_one() {
    let (server, registry) = (Server::start().await, Registry::start().await);
    let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let image = registry.push(&Image::tiny().write(dirs[0].path()), "tiny:1");
    let other = Image::of([Layer::default().file("a", 0o644, "")]).write(dirs[1].path());
    let other = registry.push(&other, "tiny:2");

    fails(&server, &["push", "tiny", &other, "--referrer"], "was not converted from the image");
    fails(&server, &["push", "tiny", "oci:here"], "pushed to a registry");
    fails(&server, &["push", "tinny", &image], "did you mean `tiny`");
    assert!(ok(&server, &["push", "tiny", &image, "--referrer"]).result.contains("/tiny@sha256:"));

    let pulled = ok(&server, &["pull", &image, "--name", "lazy", "--memory", "192"]);
    assert_eq!(pulled.said.matches("linked").count(), 2, "{}", pulled.said);
    let sum = "md5sum /bin/workload";
    let lazy = server.create("lazy", json!({})).await.unwrap();
    assert_eq!(lazy.sh(sum).await, server.sandbox().await.sh(sum).await);
}

#[tokio::test]
async fn a_snapshot_is_pushed_with_its_unwritten_files_and_a_layout_of_it_is_copied_in() {
    let (server, registry) = (Server::start().await, Registry::start().await);
    let sandbox = server.sandbox().await;
    sandbox.sh("echo only in memory > /note").await;
    let snapshot = sandbox.snapshot(None).await.unwrap();
    let image = format!("{}/noted", aenv_harness::registry::ADDRESS);
    ok(&server, &["push", &snapshot, &image]);

    let dir = tempfile::tempdir().unwrap();
    let layout = format!("oci:{}:latest", dir.path().display());
    let copy = ["copy", "--insecure-policy", "--src-tls-verify=false", "--preserve-digests"];
    output_of(Command::new("skopeo").args(copy).arg(format!("docker://{image}")).arg(&layout));
    drop(registry);
    assert!(
        ok(&server, &["pull", &layout, "--name", "noted", "--memory", "192"])
            .said
            .contains("copied")
    );
    drop(dir);
    let sandbox = server.create("noted", json!({})).await.unwrap();
    assert_eq!(sandbox.sh("cat /note").await, "only in memory");
}
