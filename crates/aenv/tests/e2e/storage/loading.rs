//! `aenv bench loading`, and what it shows.

use std::path::Path;
use std::process::Command;

use aenv_harness::registry::ADDRESS;
use aenv_harness::{Image, Registry, cache};

use super::*;

fn bench(server: &Server, args: &[&str]) -> Value {
    let report = aenv_json(server, &[&["bench", "loading", "--output", "json"], args].concat());
    println!("{report:#}");
    report
}

#[tokio::test]
async fn minio_prefetch_saves_two_thirds_of_a_vms_requests() {
    aenv_harness::needs_vm("gVisor has a test of its own");
    assert_prefetch_divides_requests_by(3).await;
}

/// gVisor reads all its memory in order, so only its files gain.
#[tokio::test]
async fn minio_prefetch_saves_half_of_gvisors_requests() {
    aenv_harness::needs_gvisor();
    assert_prefetch_divides_requests_by(2).await;
}

async fn assert_prefetch_divides_requests_by(factor: u64) {
    let store = SharedStore::minio().await;
    let mut server = Server::start().await;
    server.stop();
    let layout = tempfile::tempdir().unwrap();
    let image = Image::tiny().write(layout.path());
    let report = bench(
        &server,
        &["--store", store.location(), "--image", &image, "--samples", "1", "--command", "ls /"],
    );

    let requests = |mode: &str| report[mode]["first_result"]["requests"].as_u64().unwrap();
    assert!(factor * requests("with_prefetch") <= requests("without_prefetch"));
    assert_eq!(store.blobs().len(), 0);
}

/// Pushes the template as an overlaybd image, and measures loading that.
async fn bench_from_registry(mut server: Server, template: &str, args: &[&str]) -> Value {
    let _registry = Registry::start().await;
    let image = format!("{ADDRESS}/measured:overlaybd");
    aenv(&server, &["push", template, &image]);
    server.stop();
    bench(&server, &[&["--image", &image], args].concat())
}

#[tokio::test]
async fn the_benchmark_also_loads_from_a_registry() {
    let args = ["--samples", "1", "--command", "md5sum /bin/workload"];
    let report = bench_from_registry(Server::start().await, "tiny", &args).await;
    let fetched = |until: &str| report["without_prefetch"][until]["fetched_bytes"].as_u64();
    assert!(fetched("first_result") < fetched("command"));
}

/// `base`, filled up to 2 GiB with this machine's own programs and libraries.
fn large_image(dir: &Path) -> String {
    let script = r#"
        set -e
        cp -rL "$1" layout
        base=$(gzip -dc "$(ls -S layout/blobs/sha256/* | head -1)" | wc -c)
        find /usr/bin /usr/include /usr/share /usr/lib -type f -size -64M -printf '%s %p\n' |
            awk -v total="$base" '(total += $1) <= 2^31 { sub(/^[0-9]+ \//, ""); print }' |
            tar -C / --transform 's,^,opt/host/,' -cf files.tar --verbatim-files-from -T -
        umoci raw add-layer --image "layout:$(umoci list --layout layout)" --tag large files.tar
        rm files.tar"#;
    output_of(
        Command::new("sh")
            .args(["-c", script, "sh"])
            .arg(cache().join("images/base"))
            .current_dir(dir),
    );
    format!("oci:{}/layout:large", dir.display())
}

#[track_caller]
fn assert_fetches_little(report: &Value) {
    assert!(report["file_bytes"].as_u64().unwrap() >= 2 << 30);
    assert!(report["fetched_percent_of_remote"].as_f64().unwrap() < 5.0);
}

#[tokio::test]
#[ignore = "long: it converts and uploads 2 GiB"]
async fn minio_python_runs_from_a_2_gib_image_in_s3_after_fetching_under_5_percent() {
    let store = SharedStore::minio().await;
    let mut server = Server::with(Seed::Base, &[]).await;
    server.stop();
    let dir = tempfile::tempdir().unwrap();
    assert_fetches_little(&bench(
        &server,
        &["--store", store.location(), "--image", &large_image(dir.path())],
    ));
}

#[tokio::test]
#[ignore = "long: it converts and pushes 2 GiB"]
async fn python_runs_from_a_2_gib_image_in_a_registry_after_fetching_under_5_percent() {
    let server = Server::with(Seed::Base, &[]).await;
    let dir = tempfile::tempdir().unwrap();
    aenv(&server, &["pull", &large_image(dir.path()), "--name", "large"]);
    assert_fetches_little(&bench_from_registry(server, "large", &[]).await);
}
