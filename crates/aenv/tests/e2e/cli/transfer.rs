//! `upload` and `download`.

use std::fs;
use std::path::Path;
use std::process::Command;

use aenv_harness::{Server, Shell, output_of};
use serde_json::json;

use super::mock::Mock;
use super::{Cli, fails, noise};

fn sh(dir: &Path, script: &str) -> String {
    output_of(Command::new("sh").args(["-ec", script]).current_dir(dir))
}

/// Every name under `dir`, with its type, mode, link text and checksum.
fn contents(dir: &Path) -> String {
    sh(dir, "(find . -printf '%p %y %m %l\\n'; find . -type f -exec cksum {} +) | sort")
}

#[tokio::test]
async fn a_directory_goes_in_and_comes_back_as_it_was() {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    let (id, here) = (sandbox.id(), tempfile::tempdir().unwrap());
    let here = here.path();
    let aenv = |args: &[&str]| {
        let mut command = server.aenv(args);
        command.current_dir(here);
        command
    };
    let ok = |args: &[&str]| output_of(&mut aenv(args));
    sh(
        here,
        r#"mkdir -p app/empty app/private back; cd app
        echo 'echo ran' > run; echo key > private/key; echo odd > '-a &b%20$(c)é'; : > nothing
        chmod 755 run; chmod 600 private/key; chmod 700 private
        ln -s run first; ln -s first second; ln -s /etc/hosts absolute; ln -s nowhere dangling
        ln -s .. private/up"#,
    );
    fs::write(here.join("app/big"), noise(3_000_000)).unwrap();

    ok(&["upload", id, "app", "/tmp"]);
    assert_eq!(sandbox.sh("/tmp/app/second").await, "ran");
    ok(&["download", id, "/tmp/app", "back"]);
    assert_eq!(contents(&here.join("back/app")), contents(&here.join("app")));

    ok(&["upload", id, "app/private/.", "/tmp", "--user", "1234"]);
    let owners = sandbox.sh("stat -c '%u %a' /tmp /tmp/key /tmp/up | xargs").await;
    assert_eq!(owners, "0 1777 1234 600 1234 777");
    ok(&["upload", id, "app/run", "bin/renamed"]);
    ok(&["upload", id, "app/second"]);
    assert_eq!(sandbox.sh("~/bin/renamed; ./second").await, "ran\nran");
    assert_eq!(ok(&["download", id, "/tmp/key", "-"]), "key\n");
    ok(&["download", id, "/tmp/key", "copy"]);
    assert_eq!(sh(here, "stat -c %a copy; cat copy"), "600\nkey\n");

    fails(&mut aenv(&["upload", id, "absent"]), 1, "cannot read absent");
    fails(&mut aenv(&["upload", id, "app", "/tmp/key"]), 1, "is not a directory");
    fails(&mut aenv(&["download", id, "/absent"]), 1, "has no /absent");
    fails(&mut aenv(&["download", id, "/tmp/key", "app/first"]), 1, "neither a file nor");

    sandbox.sh("rm /bin/sh").await;
    ok(&["download", id, "/tmp/app", "bare"]);
    assert_eq!(sh(here, "readlink bare/second bare/absolute"), "run\n/etc/hosts\n");
    fails(&mut aenv(&["upload", id, "app/private", "/bare"]), 0, "warning: modes are not kept");
    assert_eq!(sandbox.read_file("/bare/key").await.unwrap(), b"key\n");
}

#[test]
fn a_hostile_listing_writes_nothing_outside_the_destination() {
    const ID: &str = "abcdefghij0123456789";
    let outside = tempfile::tempdir().unwrap();
    let absolute = outside.path().join("absolute");
    for (name, kind, refusal) in [
        ("../escaped", "FILE", "is not a file's name"),
        (absolute.to_str().unwrap(), "FILE", "is not a file's name"),
        ("..", "DIRECTORY", "is not a file's name"),
        ("link", "DIRECTORY", "cannot write destination/link"),
        ("endless", "DIRECTORY", "directories deep"),
    ] {
        let entry = |name: &str, kind| json!({"name": name, "path": "/../..", "type": format!("FILE_TYPE_{kind}"), "mode": 0o755});
        let (root, listed) =
            (entry("../root", "DIRECTORY"), [entry(name, kind), entry("file", "FILE")]);
        let reply = json!({"sandboxID": ID, "entry": root, "entries": listed});
        let mock = Mock::start(move |_| reply.clone());
        // An earlier download could have left the link.
        sh(outside.path(), "mkdir -p destination; ln -sfn .. destination/link");

        let mut download = mock.aenv(&["download", ID, "/out/.", "destination"]);
        fails(download.current_dir(&outside), 1, refusal);

        assert_eq!(sh(outside.path(), "ls -A"), "destination\n", "{name}");
    }
}
