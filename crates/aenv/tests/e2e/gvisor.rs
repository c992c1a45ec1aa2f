//! What only gVisor does, and what a server does that has it beside a VMM.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use aenv_catalog::Catalog;
use aenv_client::{Event, Method, Sandbox};
use aenv_disks::Disks;
use aenv_harness::{Image, Layer, Seed, Server, Shell, needs_gvisor, output_of};
use aenv_types::RuntimeKind;
use aenv_types::build::BuildRequest;
use serde_json::json;

use crate::builds::{build, request};
use crate::recovery::started;

async fn runtime(sandbox: &Sandbox) -> RuntimeKind {
    sandbox.info().await.unwrap().runtime.unwrap()
}

async fn pause_disk(sandbox: &Sandbox) {
    sandbox.request(Method::POST, "/pause", Some(&json!({"memory": false}))).await.unwrap();
}

/// Has `e2fsck` check all of the disk of a sandbox's last capture.
async fn check_disk(server: &Server, sandbox: &Sandbox) {
    let (private, file) = (server.dir().join("private"), server.dir().join("flat"));
    let catalog = Catalog::open(&private.join("catalog.db")).await.unwrap();
    let record = catalog.sandboxes.get(&sandbox.id().parse().unwrap()).await.unwrap().unwrap();
    let manifest = catalog.snapshots.get(&record.snapshot).await.unwrap().unwrap().manifest;
    let disks = Disks::connect(&private.join("run")).await.unwrap();
    disks.flatten(&manifest.disk, manifest.machine.disk_bytes(), &file).await.unwrap();
    output_of(Command::new("e2fsck").arg("-fn").arg(&file));
    fs::remove_file(file).unwrap();
}

/// Everything about the files in `/t` that both kernels show alike.
const DESCRIBE: &str = r"cd /t; find . ! -type c | sort | xargs stat -c '%N %f %u %g %y'
    find . ! -type c ! -type d | sort | xargs stat -c '%s %h'; find . -type f | sort | xargs md5sum";

#[tokio::test]
async fn a_disk_has_the_same_files_under_either_kernel_whichever_wrote_it() {
    needs_gvisor();
    let server = Server::start().await;
    let first = r#"mkdir -p /t/gone/deep /t/emptied/old /t/many /t/moved/in /t/to-file; cd /t
        for n in $(seq 400); do echo $n > many/a-name-that-takes-some-room-$n; done
        echo one > gone/deep/f; echo two > twin; ln twin other; echo three > moved/in/f; : > to-dir"#;
    let second = r#"cd /t; rm -r gone emptied to-file to-dir many/*-1?; mkdir emptied to-dir; : > to-file
        for n in $(seq 400 600); do echo $n > many/another-name-that-takes-room-$n; done
        mv moved here; rm other; head -c 3000001 /dev/urandom > large; ln large same; mkfifo pipe
        dd if=/dev/urandom of=holes bs=1000 count=1 seek=50000 2>&1; truncate -s 70M holes
        ln -s .//a/./b/ odd; ln -s $(printf %0200d 1) long; mknod null c 1 3; echo > $(printf %0200d 2)
        chown 70000:70001 large; chmod 4751 large; chmod 2770 emptied; touch -d '2100-01-02 03:04:05' twin"#;
    let in_vm = json!({"volumeMounts": [{"name": "v", "path": "/v"}], "diskSizeMB": 70_000});
    server.request(Method::POST, "/volumes", Some(&json!({"name": "v"}))).await.unwrap();
    let disk_alone = async |sandbox: &Sandbox, name| {
        let options = json!({"name": name, "memory": false});
        sandbox.request(Method::POST, "/snapshots", Some(&options)).await.unwrap();
    };

    // This leaves a journal that needs recovery, and directories with an index.
    let vm = server.sandbox_with(in_vm.clone()).await;
    assert!(runtime(&vm).await.is_vm());
    let written = vm.sh(&format!("{first}; {DESCRIBE}")).await;
    disk_alone(&vm, "first").await;

    let own = server.create("first", json!({"diskSizeMB": 80_000, "timeout": 600})).await.unwrap();
    assert_eq!((runtime(&own).await, own.sh(DESCRIBE).await), (RuntimeKind::Gvisor, written));
    own.sh(second).await;
    let changed = own.sh(DESCRIBE).await;
    pause_disk(&own).await;
    check_disk(&server, &own).await;
    own.resume().await.unwrap();
    assert_eq!(own.sh(DESCRIBE).await, changed);

    disk_alone(&own, "second").await;
    let vm = server.create("second", json!({"volumeMounts": in_vm["volumeMounts"]})).await.unwrap();
    assert!(runtime(&vm).await.is_vm());
    assert_eq!(vm.sh(DESCRIBE).await, changed);
    assert_eq!(vm.sh("stat -c '%f %t %T' /t/null").await, "21a4 1 3");
    assert!(vm.sh("du -k /t/holes").await.starts_with("4\t"));
}

#[tokio::test]
async fn a_template_that_needs_a_real_kernel_gets_a_vm_and_saved_memory_keeps_its_runtime() {
    needs_gvisor();
    let mut server = Server::start().await;
    let dockerfile = "FROM tiny\nRUN test -d /sys/module && touch /built-in-a-vm";
    build(&server, &BuildRequest { vm: true, ..request("real", dockerfile) }).await.0.unwrap();
    build(&server, &request("labelled", &format!("{dockerfile}\nLABEL a=b \"aenv.vm\"=true")))
        .await
        .0
        .unwrap();
    assert!(runtime(&crate::builds::sandbox(&server, "labelled").await).await.is_vm());
    let with_acls = "FROM tiny\nRUN cp /bin/true /bin/setfacl";
    build(&server, &BuildRequest { lazy: true, ..request("acls", with_acls) }).await.0.unwrap();
    assert!(runtime(&crate::builds::sandbox(&server, "acls").await).await.is_vm());
    let (vm, own) = (crate::builds::sandbox(&server, "real").await, server.sandbox().await);
    let kinds = async || [runtime(&vm).await.is_vm(), runtime(&own).await.is_vm()];
    assert_eq!(kinds().await, [true, false]);
    for sandbox in [&vm, &own] {
        sandbox.sh("echo kept > /dev/shm/file").await;
    }

    server.stop();
    server.restart_with(&["--runtime=qemu"]).await;

    for sandbox in [&vm, &own] {
        assert_eq!(sandbox.sh("cat /dev/shm/file").await, "kept");
    }
    assert_eq!(kinds().await, [true, false]);
    server.request(Method::POST, "/volumes", Some(&json!({"name": "v"}))).await.unwrap();
    let (snapshot, mounts) =
        (own.snapshot(None).await.unwrap(), json!([{"name": "v", "path": "/v"}]));
    let refused = server.create(&snapshot, json!({"volumeMounts": mounts})).await.unwrap_err();
    assert!(refused.message().contains("cannot mount volumes"), "{refused:?}");
}

#[tokio::test]
async fn a_runsc_that_cannot_run_a_guest_is_passed_over_for_the_one_that_paused_a_sandbox() {
    needs_gvisor();
    let mut server = Server::start().await;
    let sandbox = server.sandbox().await;
    sandbox.sh("echo kept > /file").await;
    server.stop();
    let programs = server.dir().join("programs");
    fs::create_dir(&programs).unwrap();
    fs::write(programs.join("runsc"), "#!/bin/sh\necho runsc version 9999; test $1 = --version")
        .unwrap();
    fs::set_permissions(programs.join("runsc"), PermissionsExt::from_mode(0o755)).unwrap();
    for tool in ["nft", "ip"] {
        symlink(output_of(Command::new("which").arg(tool)).trim(), programs.join(tool)).unwrap();
    }

    let report = server.cli().arg("doctor").env("PATH", &programs).output().unwrap().stdout;

    assert!(String::from_utf8_lossy(&report).contains("gvisor 0."), "{}", report.escape_ascii());
    server.restart().await;
    assert_eq!(sandbox.sh("cat /file").await, "kept");
}

#[tokio::test]
async fn a_fork_in_the_middle_of_a_pytest_run_gives_parent_and_child_the_same_results() {
    needs_gvisor();
    const TESTS: &str = r#"
import os, time, pytest
@pytest.mark.parametrize("n", range(60))
def test_output_is_captured(n, capfd):
    print("said", n)
    if n == 20:
        open("/tmp/midway", "w").close()
        while not os.path.exists("/tmp/go"): time.sleep(0.01)
    assert capfd.readouterr().out == f"said {n}\n" and n % 25 != 24
"#;
    let server = Server::with(Seed::Base, &[]).await;
    let mut files = Layer::default().file("t/test_it.py", 0o644, TESTS);
    for name in ["pytest", "_pytest", "pluggy", "iniconfig", "packaging", "attr", "py.py"] {
        let source = std::path::Path::new("/usr/lib/python3/dist-packages").join(name);
        files = if source.is_dir() {
            files.tree(&format!("t/{name}"), &source)
        } else {
            files.copy(&format!("t/{name}"), &source)
        };
    }
    server.pull_image(&Image::of([files]), "tests").await.unwrap();
    let parent =
        server.sandbox_with(json!({"drives": [{"template": "tests", "path": "/tests"}]})).await;
    let run = "echo; cd /tests/t; python3 -m pytest -q -p no:cacheprovider test_it.py > /tmp/out; touch /tmp/done";
    let mut running = started(&parent, run).await;
    parent
        .sh("until test -e /tmp/midway; do sleep 0.1; done; ls -l /proc/*/fd | grep -q deleted")
        .await;

    let child = parent.fork_for(1, Some(600)).await.unwrap().remove(0).unwrap();

    let finish = "touch /tmp/go; until test -e /tmp/done; do sleep 0.1; done; sed 's/ in [0-9.]*s//; s/0x[0-9a-f]*//' /tmp/out";
    let results = [parent.sh(finish).await, child.sh(finish).await];
    assert!(results[0].ends_with("2 failed, 58 passed"), "{}", results[0]);
    assert_eq!(results[0], results[1]);
    assert!(matches!(running.next().await.unwrap(), Event::End(_)));
}

#[tokio::test]
async fn sudo_works_for_those_whom_the_image_allows_and_the_agent_answers_no_process_of_the_guest()
{
    needs_gvisor();
    let server = Server::with(Seed::Base, &[]).await;
    let sandbox = server.sandbox().await;
    assert_eq!(
        sandbox.sh("cd /tmp; echo in | sudo sh -c 'echo $(id -u) $SUDO_USER $PWD $(cat)'").await,
        "0 user /tmp in"
    );
    assert_eq!(sandbox.sh("sudo sh -c 'exit 7'; echo $?").await, "7");
    assert_eq!(
        sandbox
            .sh("timeout --foreground -s INT 2 sudo sh -c 'trap \"echo told; exit\" INT; sleep 30' || true")
            .await,
        "told"
    );

    let as_other = "sudo useradd other; sudo -u other sudo id 2>&1; sudo -u other cat /proc/1/fd/0 2>&1 || true";
    let refused = sandbox.sh(as_other).await;
    assert!(
        refused.contains("without a password") && refused.ends_with("Permission denied"),
        "{refused}"
    );
    assert_eq!(
        sandbox.sh("curl -s -m 5 http://127.0.0.1:49983/health -w '%{http_code}' || true").await,
        "000"
    );
}

#[tokio::test]
async fn a_large_input_for_a_slow_reader_arrives_whole_through_captures() {
    needs_gvisor();
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    let bytes = Vec::from_iter((0..12_000_000_u32).flat_map(u32::to_le_bytes));
    let capture = async {
        for _ in 0..4 {
            sandbox.snapshot(None).await.unwrap();
        }
    };

    tokio::join!(sandbox.write_file("/large", &bytes), capture).0.unwrap();

    assert!(sandbox.read_file("/large").await.unwrap() == bytes);
}
