//! The `.deb`, the tarball with `install.sh`, and `cargo install`.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_harness::storage::scratch;
use aenv_harness::{Image, output_of};
use rustix::process::{Pid, Signal, kill_process};

use super::programs::{Aenv, Service, children};
use super::{URL, VERSION, assert_has_note, forks, package, pulls_and_forks};

#[tokio::test]
async fn the_deb_and_the_installer_give_a_server_whose_sandboxes_outlast_a_restart() {
    let dir = scratch("release-");
    let dir = dir.path();
    Image::tiny().write(&dir.join("base"));
    let release = package(dir, &dir.join("base"));

    let from_deb = install_deb(&release, &dir.join("root"));
    as_a_containers_first_process(&from_deb).await;

    a_bad_release_installs_nothing(&release, &dir.join("refused"));
    as_a_unit_that_is_upgraded(&release, &dir.join("prefix")).await;
}

fn install_deb(release: &Path, root: &Path) -> Aenv {
    let deb = release.join(format!("aenv_{VERSION}_amd64.deb"));
    // The empty root has none of its dependencies, so this machine's apt judges those.
    output_of(Command::new("apt-get").args(["install", "--simulate"]).arg(&deb));
    fs::create_dir_all(root.join("var/lib/dpkg/updates")).unwrap();
    let dpkg = || {
        let mut command = Command::new("dpkg");
        command.arg("--root").arg(root).arg("--log=/dev/null");
        command
    };
    output_of(dpkg().args(["--force-depends", "--force-script-chrootless", "--install"]).arg(deb));

    for (file, words) in [
        ("kernel/copyright", "GPL-2"),
        ("kernel/GPL-2", "GNU GENERAL PUBLIC LICENSE"),
        ("kernel/SOURCE", "apt-get source linux"),
        ("THIRD-PARTY", "Copyright (c) Tokio Contributors"),
    ] {
        let path = root.join("usr/share/doc/aenv").join(file);
        assert!(fs::read_to_string(path).unwrap().contains(words), "{file}");
    }
    Aenv::in_prefix(&root.join("usr"), root.join("var/lib/aenv"))
}

/// With no `aenv setup` before it, and no network.
async fn as_a_containers_first_process(aenv: &Aenv) {
    let contained = |flags: &[&str]| {
        let mut command = aenv.through("unshare");
        command.args(["--pid", "--kill-child", "--mount-proc"]).arg(&aenv.program);
        command.arg("serve").args(flags);
        command
    };
    let refused = contained(&["--upstream-ca=/absent"]).output().unwrap();
    assert!(
        !refused.status.success() && str::from_utf8(&refused.stderr).unwrap().contains("/absent")
    );

    let (mut container, health) = (Service::spawn(&mut contained(&[])), format!("{URL}/health"));
    container.answers(&health).await;
    let first = children(container.pid)[0];
    container.pid = first;
    let sandbox = pulls_and_forks(aenv).await;

    let command_line = |pid: Pid| fs::read(format!("/proc/{}/cmdline", pid.as_raw_nonzero())).ok();
    let server =
        || children(first).into_iter().find(|&pid| command_line(pid) == command_line(first));
    for crash in [true, false] {
        let old = server().unwrap();
        if crash { kill_process(old, Signal::KILL) } else { kill_process(first, Signal::USR2) }
            .unwrap();
        container
            .until("another server runs", async || server().is_some_and(|new| new != old))
            .await;
        container.answers(&health).await;
        assert_has_note(aenv, &sandbox);
    }

    // Its VMM has become the first process's child.
    let before = children(first);
    aenv.ok(&["delete", &sandbox]);
    let is_reaped = async || {
        let now = children(first);
        now.len() < before.len() && now.iter().all(|&pid| command_line(pid) != Some(Vec::new()))
    };
    container.until("the VMM is reaped", is_reaped).await;
    assert!(container.end(Signal::TERM).success());
}

/// `--no-service` leaves this machine's systemd alone, if it has one.
fn installer(release: &Path, prefix: &Path) -> Command {
    let mut command = Command::new("/bin/sh");
    command.arg(release.join("install.sh")).args(["--no-service", "--prefix"]).arg(prefix);
    command.env("AENV_CONFIG", "/dev/null");
    command
}

fn a_bad_release_installs_nothing(release: &Path, prefix: &Path) {
    let refuses = |command: &mut Command, words: &str| {
        let output = command.output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(words), "{said}");
        assert_eq!(fs::read_dir(prefix.join("lib")).into_iter().flatten().count(), 0);
        assert!(!prefix.join("bin").exists());
    };
    let damaged = tempfile::tempdir().unwrap();
    fs::copy(release.join("SHA256SUMS"), damaged.path().join("SHA256SUMS")).unwrap();
    refuses(installer(release, prefix).arg(damaged.path()), "cannot get");
    fs::write(damaged.path().join(format!("aenv-{VERSION}-x86_64-linux.tar.gz")), "cut").unwrap();
    refuses(installer(release, prefix).arg(damaged.path()), "does not have the checksum");
    refuses(installer(release, prefix).arg("http://127.0.0.1/release"), "not an https:// URL");
    let old = damaged.path().join("mke2fs");
    fs::write(&old, "#!/bin/sh\necho 'mke2fs 1.46.5 (30-Dec-2021)' >&2\n").unwrap();
    fs::set_permissions(old, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let path = format!("{}:/usr/bin:/bin", damaged.path().display());
    refuses(installer(release, prefix).env("PATH", path), "needs e2fsprogs 1.47");
    let unfit = [("AENV_RUNTIME", "firecracker"), ("AENV_FIRECRACKER", "/absent")];
    refuses(installer(release, prefix).envs(unfit), "cannot run sandboxes yet");
}

/// The test plays systemd's part, by what the installed unit says.
async fn as_a_unit_that_is_upgraded(release: &Path, prefix: &Path) {
    output_of(&mut installer(release, prefix));
    let path = prefix.join("lib/systemd/system/aenv.service");
    let verified = Command::new("systemd-analyze").arg("verify").arg(&path).output().unwrap();
    let said = String::from_utf8_lossy(&verified.stderr);
    assert!(verified.status.success() && !said.contains("aenv"), "{said}");
    let aenv = Aenv::in_prefix(prefix, prefix.join("data"));
    let (unit, start) = (fs::read_to_string(path).unwrap(), aenv.program.display());
    for line in [
        &format!("ExecStart={start} serve"),
        "Type=notify",
        "KillMode=process",
        "RestartKillSignal=SIGUSR2",
    ] {
        assert!(unit.lines().any(|had| had == line), "{line}");
    }

    let sockets = tempfile::tempdir().unwrap();
    let address = sockets.path().join("notify");
    let socket = UnixDatagram::bind(&address).unwrap();
    socket.set_nonblocking(true).unwrap();
    let start = async || {
        let mut service = Service::spawn(aenv.command(&["serve"]).env("NOTIFY_SOCKET", &address));
        let mut message = [0; 7];
        service.until("it notifies", async || socket.recv(&mut message).is_ok()).await;
        assert_eq!(&message, b"READY=1");
        service
    };
    let mut old = start().await;
    output_of(&mut aenv.command(&["setup"]));
    let sandbox = forks(&aenv, "base");

    output_of(&mut installer(release, prefix));
    assert!(old.end(Signal::USR2).success());
    let mut new = start().await;
    assert_has_note(&aenv, &sandbox);
    assert!(new.end(Signal::TERM).success());
}

#[tokio::test]
#[ignore = "scripts/test --release builds what it needs"]
async fn release_from_a_git_url_is_a_whole_product_and_its_client_alone_works_too() {
    let roots = PathBuf::from(std::env::var_os("AENV_TEST_INSTALLED").expect("it names the roots"));
    let dir = scratch("installed-");
    let [whole, client] =
        ["whole", "client"].map(|root| Aenv::in_prefix(&roots.join(root), dir.path().into()));
    // It fetches the kernel, so it comes before the test leaves this network, and with its proxies.
    output_of(
        Command::new(&whole.program).args(["setup", "--no-base", "--data-dir"]).arg(dir.path()),
    );

    let mut server = Service::spawn(&mut whole.command(&["serve"]));
    server.answers(&format!("{URL}/health")).await;
    let sandbox = pulls_and_forks(&whole).await;

    assert_has_note(&client, &sandbox);
    forks(&client, "pulled");
    let refused = client.command(&["serve"]).output().unwrap();
    assert!(str::from_utf8(&refused.stderr).unwrap().contains("only the client commands"));
}
