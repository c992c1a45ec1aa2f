//! The lifecycle tests on KVM, for a machine that has none.
//!
//! The lab is a sandbox whose emulated processor has AMD's virtualisation, so that KVM loads in
//! it. It holds `aenv`, a VMM and this very test program. It proves behaviour, not speed.

use std::io::Write;
use std::path::{Path, PathBuf};

use aenv_client::{Command, Event};
use aenv_harness::{Image, Layer, Seed, Server, Shell, binary, output_of};
use serde_json::json;

fn which(program: &str) -> PathBuf {
    output_of(std::process::Command::new("sh").args(["-c", r#"command -v "$0""#, program]))
        .trim()
        .into()
}

async fn run_in_lab(runtime: &str, vmm: Layer) {
    let flags = ["--runtime", "emulated", "--qemu-cpu", "EPYC,+svm,+npt"];
    let server = Server::with(Seed::Tiny, &flags).await;
    let tools = Layer::default()
        .program("/usr/bin/aenv", binary())
        .program("/usr/bin/tests", std::env::current_exe().unwrap())
        .program("/usr/bin/mkfs.ext4", which("mkfs.ext4"))
        .program("/usr/bin/mke2fs", which("mke2fs"))
        .file("/usr/bin/ldd", 0o755, "#!/bin/sh\n")
        .tree("/cache/kernel-only/private/kernel", &server.dir().join("private/kernel"));
    server.pull_sized(&Image::of([Layer::busybox(), tools, vmm]), "lab", 2, 4096).await.unwrap();
    let variables = json!({"AENV_TEST_CACHE": "/cache", "AENV_TEST_BINARY": "/usr/bin/aenv", "AENV_RUNTIME": runtime});
    let lab = server.create("lab", json!({"timeout": 3600, "envVars": variables})).await.unwrap();
    lab.sh(r#""$(cat /proc/sys/kernel/modprobe)" -q -- kvm_amd; test -e /dev/kvm"#).await;

    let filter = std::env::var("AENV_LAB_TESTS").unwrap_or("lifecycle::".into());
    let arguments =
        ["--test-threads=1", "--include-ignored", "--skip=cli::", "--skip=lab::", &filter];
    let mut tests = lab.start(&Command::new("/usr/bin/tests", arguments)).await.unwrap();
    let mut printed = Vec::new();
    let end = loop {
        match tests.next().await.unwrap() {
            Event::Stdout(bytes) | Event::Stderr(bytes) | Event::Pty(bytes) => {
                std::io::stderr().write_all(&bytes).unwrap();
                printed.extend(bytes);
            }
            Event::End(end) => break end,
        }
    };
    assert_eq!(end.code, 0);
    assert!(!String::from_utf8_lossy(&printed).contains("running 0 tests"));
}

#[tokio::test]
#[ignore = "needs the Firecracker binary and takes long: scripts/test --lab"]
async fn the_lifecycle_tests_pass_on_firecracker() {
    let firecracker = PathBuf::from(
        std::env::var_os("AENV_FIRECRACKER").expect("AENV_FIRECRACKER names the binary"),
    );
    let jailer = firecracker.with_file_name("jailer");
    let vmm = Layer::default()
        .program("/usr/bin/firecracker", firecracker)
        .program("/usr/bin/jailer", jailer);
    run_in_lab("firecracker", vmm).await;
}

#[tokio::test]
#[ignore = "takes long: scripts/test --lab"]
async fn the_lifecycle_tests_pass_on_qemu_with_kvm() {
    let mut vmm =
        Layer::default().program("/usr/bin/qemu-system-x86_64", which("qemu-system-x86_64"));
    for firmware in ["/usr/share/qemu", "/usr/share/seabios"] {
        vmm = vmm.tree(firmware, Path::new(firmware));
    }
    run_in_lab("qemu", vmm).await;
}
