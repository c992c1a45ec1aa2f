//! What needs KVM or ublk, on a machine that has neither.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `AENV_LAB_TESTS` | parts of the names of the tests to run there, with spaces between them |
//! | `AENV_LAB_EXPORT` | the `--disk-export` of their servers |
//! | `AENV_LAB_CPUS` | the vCPUs of their machine, the first of which stays idle; 2 unless set |

mod inside;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_harness::{Lab, Layer, Server, Shell, binary, output_of};
use serde_json::{Value, json};

use self::inside::{TASK_IMAGE, task_image};

/// The tests that run in the lab, unless `AENV_LAB_TESTS` names others.
const TESTS: &str = "lifecycle:: pools:: memory:: confinement::jails confinement::ends \
                     confinement::limits::disk storage::stalls lab::inside";
/// The host's programs that those tests need.
const PROGRAMS: [&str; 5] = ["docker-registry", "e2fsck", "mke2fs", "mkfs.ext4", "skopeo"];

async fn run_in_lab(runtime: &str, vmm: Layer) {
    let mut variables = json!({"AENV_TEST_CACHE": "/cache", "AENV_TEST_BINARY": "/usr/bin/aenv", "AENV_RUNTIME": runtime});
    if let Ok(export) = env::var("AENV_LAB_EXPORT") {
        variables["AENV_DISK_EXPORT"] = export.into();
    }
    let cpus = env::var("AENV_LAB_CPUS").map_or(2, |count| count.parse().expect("a number"));
    assert!(cpus >= 2, "AENV_LAB_CPUS must be 2 or more, as the first vCPU stays idle");
    let task = tempfile::tempdir().unwrap();
    task_image().write(task.path());
    let lab = Lab::start(cpus, 4096, variables, |server| {
        vmm.program("/usr/bin/aenv", binary())
            .tree(TASK_IMAGE, task.path())
            .file("/usr/bin/ldd", 0o755, "#!/bin/sh\n")
            .tree("/cache/kernel-only/private/kernel", &server.dir().join("private/kernel"))
    })
    .await
    .with_kvm()
    .await;
    lab.pass(env::var("AENV_LAB_TESTS").as_deref().unwrap_or(TESTS).split_whitespace()).await;
}

#[tokio::test]
#[ignore = "needs the Firecracker binary and takes long: scripts/test --lab"]
async fn the_lifecycle_tests_pass_on_firecracker() {
    let firecracker =
        PathBuf::from(env::var_os("AENV_FIRECRACKER").expect("AENV_FIRECRACKER names the binary"));
    let jailer = firecracker.with_file_name("jailer");
    let vmm = Lab::programs(&PROGRAMS)
        .program("/usr/bin/firecracker", firecracker)
        .program("/usr/bin/jailer", jailer);
    run_in_lab("firecracker", vmm).await;
}

#[tokio::test]
#[ignore = "takes long: scripts/test --lab"]
async fn the_lifecycle_tests_pass_on_qemu_with_kvm() {
    let mut vmm = Lab::programs(&[&PROGRAMS[..], &["qemu-system-x86_64"]].concat());
    for firmware in ["/usr/share/qemu", "/usr/share/seabios"] {
        vmm = vmm.tree(firmware, Path::new(firmware));
    }
    run_in_lab("qemu", vmm).await;
}

#[tokio::test]
#[ignore = "takes long: scripts/test --lab"]
async fn the_benchmark_compares_the_two_exports() {
    let tools = |_: &_| Lab::programs(&["fio"]).program("/usr/bin/aenv", binary());
    let lab = Lab::start(2, 2048, json!({}), tools).await;

    let bench = "aenv bench disk --against ublk --mib 32 --millis 500 --rounds 3 --output json";
    let report: Value = serde_json::from_str(&lab.machine.sh(bench).await).unwrap();

    eprintln!("{report:#}");
    let copies = |subject: &str| report["copies_in_memory"][subject].as_f64().unwrap();
    assert!(copies("fuse") < 1.5 && copies("ublk_direct") < 1.5);
    assert!(copies("ublk_cached") > report["readers"].as_f64().unwrap());
}

#[tokio::test]
async fn the_benchmark_of_disks_fills_every_cell_and_leaves_nothing() {
    let dir = tempfile::tempdir_in("/var/tmp").unwrap();
    let options = "bench disk --mib 8 --millis 20 --rounds 1 --output json --dir".split(' ');

    let report = output_of(Command::new(binary()).args(options).arg(dir.path()));

    let report: Value = serde_json::from_str(&report).unwrap();
    let cells = report["cells"].as_array().unwrap();
    assert_eq!(cells.len(), 8);
    for subject in ["fuse", "fuse_100_layers", "qemu"] {
        assert!(cells.iter().all(|cell| cell["mib_per_second"][subject].as_f64().unwrap() > 0.0));
    }
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn a_server_gives_disks_by_ublk_or_says_why_it_cannot() {
    let flags = ["--disk-export", "ublk", "--pool-memory", "0"];
    let mut server = Server::start().await;
    server.stop();

    if Path::new("/dev/ublk-control").exists() {
        server.restart_with(&flags).await;
        server.sandbox().await.sh("echo kept > /file; sync").await;
        let files = format!("/proc/{}/fd", server.vmms().pop_first().unwrap());
        assert!(output_of(Command::new("ls").arg("-lL").arg(files)).contains("\nb"));
    } else {
        let refused = server.cli().arg("serve").args(flags).output().unwrap();
        let said = String::from_utf8_lossy(&refused.stderr);
        assert!(!refused.status.success());
        assert!(said.contains("/dev/ublk-control") && said.contains("modprobe ublk_drv"), "{said}");
    }
}
