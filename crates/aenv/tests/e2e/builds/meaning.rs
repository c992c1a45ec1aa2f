//! Instructions that mean here what they mean under Docker.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use aenv_harness::{Image, Internet, Layer, Seed, Server, Shell, output_of};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{outcome, sandbox, write};

/// Builds `dockerfile` in `dir` as the template `name`, and returns the log if that fails.
pub(super) fn build(
    server: &Server,
    dir: &Path,
    name: &str,
    dockerfile: &str,
    flags: &[&str],
) -> Result<(), String> {
    write(dir, &[("Dockerfile", dockerfile)]);
    let mut command = server.cli();
    command.arg("build").arg(dir).args(["--lazy", "--memory=256", "--name", name]).args(flags);
    let (succeeded, _, notes) = outcome(&mut command);
    if succeeded { Ok(()) } else { Err(notes) }
}

/// Runs `script` in the root of a template's disk, which no boot has touched.
pub(super) async fn on_disk(server: &Server, template: &str, script: &str) -> String {
    let options = json!({"drives": [{"template": template, "path": "/disk"}]});
    let viewer = server.create("tiny", options).await.unwrap();
    let output = viewer.sh(&format!("cd /disk; {script}")).await;
    viewer.kill().await.unwrap();
    output
}

async fn steps_see_and_keep_only_the_images_own_tree() {
    let (server, dir) = (Server::start().await, tempfile::tempdir().unwrap());
    server
        .pull_image(
            &Image::distribution().and(Layer::default().file("etc/hosts", 0o644, "own")),
            "booted",
        )
        .await
        .unwrap();
    let pack =
        "mkdir -p r/usr/lib r/bin r/dev r/proc r/etc; cp /bin/busybox r/bin; ln -s usr/lib r/lib
        echo own > r/etc/hosts; ln -s /run/absent/file r/etc/resolv.conf; echo hidden > r/dev/note
        touch r/bin/x; ln r/bin/x r/bin/y; chown 3:4 r/bin/x; chmod 555 r/proc; tar -C r -czf rootfs.tar.gz .; echo note > note";
    output_of(Command::new("sh").args(["-ec", pack]).current_dir(&dir));
    let build = |name, dockerfile| build(&server, dir.path(), name, dockerfile, &[]).unwrap();

    build("merged", "FROM scratch AS x\nCOPY note /opt/note\nFROM booted\nCOPY --from=x / /");
    let merged = sandbox(&server, "merged").await;
    assert_eq!(
        merged.sh("cat /opt/note /etc/passwd").await,
        "note\nroot:x:0:0:root:/root:/bin/bash"
    );

    build(
        "added",
        r#"FROM scratch
        ADD rootfs.tar.gz /
        SHELL ["/bin/busybox", "sh", "-ec"]
        RUN grep -q nameserver /etc/resolv.conf; grep -q localhost /etc/hosts; chown -R root:0 /usr/lib 2>&- || chown -R 0:0 /usr/lib
        RUN rm -rf /lib/modules; test ! -e /tmp -a -z "$USER$E2B_SANDBOX$AENV_PATH""#,
    );
    build("copied", "FROM scratch\nCOPY --from=added / /");
    let list = "echo $(find . -mindepth 1 ! -name lost+found ! -name sys | sort); cat etc/hosts dev/note; readlink lib; stat -c %u:%g bin/y";
    let tree = "./bin ./bin/busybox ./bin/x ./bin/y ./dev ./dev/note ./etc ./etc/hosts ./etc/resolv.conf ./lib ./proc ./usr ./usr/lib";
    for template in ["added", "copied"] {
        assert_eq!(
            on_disk(&server, template, list).await,
            format!("{tree}\nown\nhidden\nusr/lib\n3:4")
        );
    }

    // In a VM, the disk of `tiny` has been booted.
    build("unbooted", "FROM scratch\nCOPY --from=tiny / /from/");
    assert_eq!(on_disk(&server, "unbooted", "ls from").await, "bin");

    // `/etc` is aenv's own, and stays so when a file appears two levels below it.
    let used = server.sandbox().await;
    used.sh("touch /etc/profile.d/mine.sh").await;
    let options = serde_json::json!({"name": "used", "memory": false});
    used.request(aenv_client::Method::POST, "/snapshots", Some(&options)).await.unwrap();
    build("deeper", "FROM scratch\nCOPY --from=used / /from/");
    let kept = on_disk(&server, "deeper", "find from/etc -type f").await;
    assert_eq!(kept, "from/etc/profile.d/mine.sh");
}

#[tokio::test]
async fn steps_see_and_keep_only_the_images_own_tree_under_gvisor() {
    aenv_harness::needs_gvisor();
    steps_see_and_keep_only_the_images_own_tree().await;
}

#[tokio::test]
async fn steps_see_and_keep_only_the_images_own_tree_in_a_vm() {
    aenv_harness::needs_vm("it has a test of its own");
    steps_see_and_keep_only_the_images_own_tree().await;
}

#[tokio::test]
async fn links_in_a_destination_are_followed_and_options_choose_the_files() {
    let (server, dir) = (Server::start().await, tempfile::tempdir().unwrap());
    let names =
        ["libs/util/a.py", "libs/util/b.md", "libs/other/deep/c.py", "libs/none/d.md", "new"];
    write(dir.path(), &names.map(|name| (name, name)));
    std::fs::create_dir(dir.path().join("deps")).unwrap();
    symlink("../libs/util", dir.path().join("deps/util")).unwrap();
    symlink("../libs/util/a.py", dir.path().join("deps/alias")).unwrap();
    write(dir.path(), &[(".dockerignore", "libs/other\n!libs/other/deep")]);
    std::fs::set_permissions(dir.path().join("libs/other"), PermissionsExt::from_mode(0o711))
        .unwrap();
    let dockerfile = "FROM tiny AS first
        COPY deps /srv/deps
        COPY libs/util /srv/deps/util
        RUN ln -s made/here /work; echo old > /target; ln -s target /link
        WORKDIR /work
        COPY new /link
        COPY libs/util/a.py deps/alias /twice/
        COPY --parents libs/**/*.py libs/./none/d.md /out/parents/
        COPY --exclude=**/*.md --exclude=other libs /out/excluded/
        FROM first
        COPY --from=first --parents --exclude=**/a.py /out/./parents/**/*.py /out/again/";
    build(&server, dir.path(), "app", dockerfile, &[]).unwrap();

    let app = sandbox(&server, "app").await;
    assert_eq!(
        app.sh("pwd -P; ls /srv/libs/util; readlink /link; cat /target").await,
        "/made/here\na.py\nb.md\ntarget\nnew"
    );
    let taken = app.sh("cd /out; find . -type f -o -type d -empty | sort | cut -c3-").await;
    let expected = "again/parents/libs/other/deep/c.py excluded/none excluded/util/a.py \
        parents/libs/other/deep/c.py parents/libs/util/a.py parents/none/d.md";
    assert_eq!(taken.replace('\n', " "), expected);
    assert_eq!(
        app.sh("stat -c %a /out/again/parents/libs/other; stat -c %h /twice/alias").await,
        "711\n1"
    );
    for source in ["libs/absent", "--from=tiny /bin/absent"] {
        let refused = build(
            &server,
            dir.path(),
            "app",
            &format!("FROM tiny\nCOPY --parents {source} /"),
            &[],
        );
        assert!(refused.unwrap_err().contains("/absent"));
    }
}

#[tokio::test]
async fn a_stage_inherits_the_variables_the_shell_and_the_triggers_of_its_base() {
    let (server, dir) = (Server::start().await, tempfile::tempdir().unwrap());
    write(dir.path(), &[("note", "from the context\n")]);
    let parent = r#"FROM tiny AS first
        ENV V=old
        FROM first AS tools
        ARG V
        RUN echo $V > /seen
        FROM tiny AS middle
        ONBUILD COPY --from=tools /seen /seen
        FROM middle
        ENV V=kept
        SHELL ["/bin/env", "BY=shell", "/bin/sh", "-c"]
        ONBUILD COPY note /note
        ONBUILD RUN <<END
echo $BY $V >> /seen
END"#;
    build(&server, dir.path(), "parent", parent, &["--build-arg=V=new"]).unwrap();

    build(&server, dir.path(), "child", "FROM parent:latest\nRUN cat /note >> /seen", &[]).unwrap();
    build(&server, dir.path(), "grandchild", "FROM child", &[]).unwrap();

    assert_eq!(
        on_disk(&server, "grandchild", "cat seen").await,
        "new\nshell kept\nfrom the context"
    );
}

#[tokio::test]
async fn a_task_with_a_compose_file_is_refused_and_the_others_are_built() {
    let (server, dir) = (Server::start().await, tempfile::tempdir().unwrap());
    let files = [
        "plain/Dockerfile",
        "both/environment/Dockerfile",
        "both/environment/docker-compose.yaml",
        "alone/compose.yml",
    ];
    write(dir.path(), &files.map(|name| (name, "FROM tiny")));

    let (succeeded, printed, notes) =
        outcome(server.cli().args(["build", "--lazy", "-o", "table"]).arg(dir.path()));

    assert!(!succeeded && printed.contains("1 of 3"), "{printed}{notes}");
    assert_eq!(notes.matches("cannot be built from a Compose file").count(), 2, "{notes}");
}

#[tokio::test]
async fn add_downloads_what_a_step_could_reach_and_notices_when_it_changes() {
    let (internet, dir) = (Internet::start(), tempfile::tempdir().unwrap());
    // SAFETY: the test has a process of its own, which has started no thread yet.
    unsafe { std::env::set_var("SSL_CERT_FILE", internet.authority().as_ref()) };
    let server = Server::with(Seed::Tiny, &["--dns", Internet::RESOLVER]).await;
    let add = |arguments: &str| {
        build(&server, dir.path(), "app", &format!("FROM tiny\nADD {arguments}"), &[])
    };
    let read = async || on_disk(&server, "app", "stat -c '%n %a %Y' got/*; cat got/*").await;

    internet.publish("a file", "first");
    add("http://files.test/moved/a%20file /got/").unwrap();
    assert!(read().await.starts_with("got/a file 600 ") && read().await.ends_with("\nfirst"));
    internet.publish("a file", "second");
    add("http://files.test/moved/a%20file /got/").unwrap();
    assert!(read().await.ends_with("\nsecond"));

    let checked = format!(
        "--checksum=sha256:{} https://api.example.test/files/a%20file /got/b",
        hex::encode(Sha256::digest("second"))
    );
    add(&checked).unwrap();
    internet.publish("a file", "third");
    add(&checked).unwrap();
    assert!(read().await.ends_with("\nsecond"));
    for (arguments, cause) in [
        (&*checked.replace("/got/b", "/got/c"), "another checksum"),
        ("http://files.test/files/absent /", "answered 404"),
        ("https://other.test/files/a%20file /", "certificate"),
        ("http://broken.test/ /", "no IPv4 address of broken.test"),
        ("http://10.99.0.5/files/a%20file /", "cannot connect to 10.99.0.5:80"),
    ] {
        let refused = add(arguments).unwrap_err();
        assert!(refused.contains(cause), "{refused}");
    }
}
