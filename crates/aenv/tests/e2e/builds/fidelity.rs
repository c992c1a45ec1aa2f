//! What a sandbox has of its image.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use aenv_client::Command as Program;
use aenv_harness::{Image, Layer, Server, Shell, eventually, output_of};
use aenv_types::build::BuildRequest;

use super::{build, request, sandbox};

/// Makes a file of every kind, with every sort of metadata.
const FILL: &str = r#"
    mkdir -p t/sticky t/gone && cd t && chmod 1777 sticky && echo old > gone/file
    echo data > file && ln file hard && ln -s /nowhere dangling && chown -h 12:34 dangling
    cp file setid && chown 70000:80000 setid && chmod 6711 setid && setfattr -n user.a -v b file
    setfattr -n security.capability -v 0sAQAAAgAgAAAAAAAAAAAAAAAAAAA= setid
    mkfifo fifo && mknod null c 1 3 && truncate -s 1M sparse && touch "é $(printf %0150d 1)"
    touch -d @86400 file && chown 5:6 ."#;
const CHANGE: &str =
    "cd t && rm -r gone fifo && mkdir fifo && echo new >> hard && chmod 750 sticky";

/// Every file with its metadata and its contents, by the image's own programs.
const DESCRIBE: &str = r#"
    list() { find . -xdev ! -name . "$@"; }
    list ! -type d -exec stat -c '%n|%f %u:%g %Y %s %h %t,%T %N' {} +
    list -type d -exec stat -c '%n|%f %u:%g' {} +
    list -type d -path './t*' ! -name tmp -exec stat -c '%n|%Y' {} +
    list -type f -exec md5sum {} + | sed -E 's/^(\w+)  (.*)/\2|\1/'
    getfattr -hRPd -m - -e hex t | awk '/^#/ { f = $0 } /=/ { print f "|" $0 }'"#;

/// The list in `docs/reference/guest.md`, for an image that has none of them.
const PROVIDED: &str = "/dev /etc /etc/group /etc/hostname /etc/hosts /etc/mtab /etc/passwd /etc/profile.d \
    /etc/profile.d/00-aenv-path.sh /etc/resolv.conf /lib/modules /lost+found /proc /root /run /sys /tmp";

#[tokio::test]
async fn a_sandbox_has_what_umoci_unpacks_and_the_documented_files() {
    aenv_harness::needs_vm(
        "it shows neither the extended attributes nor the device nodes of an image",
    );
    let (server, dir) = (Server::start().await, tempfile::tempdir().unwrap());
    let tools = Layer::busybox().program("bin/getfattr", "/usr/bin/getfattr");
    let source = Image::of([tools]).write(&dir.path().join("layout"));
    let sh = |place: &str, script: &str| {
        output_of(Command::new("sh").args(["-ec", script]).current_dir(dir.path().join(place)))
    };
    sh("", "umoci unpack --image layout:latest work");
    for script in [FILL, CHANGE] {
        sh("work/rootfs", script);
        sh("", "umoci repack --refresh-bundle --image layout:latest work");
    }
    sh("", "umoci unpack --image layout:latest bundle");
    let mut chroot = Command::new("chroot");
    chroot.arg(dir.path().join("bundle/rootfs")).args(["/bin/sh", "-ec", DESCRIBE]);
    let expected = output_of(&mut chroot);
    assert!(expected.contains("security.capability") && expected.contains("70000:80000"));

    output_of(server.cli().args(["pull", &source, "--name=image", "--memory=256"]));
    let found = sandbox(&server, "image").await.sh(&format!("set -e; cd /; {DESCRIBE}")).await;
    let [expected, found] = [&expected, &found].map(|text| BTreeSet::from_iter(text.lines()));
    assert_eq!(Vec::from_iter(expected.difference(&found)), [&""; 0]);
    let added = found.difference(&expected).map(|line| &line[1..line.find('|').unwrap()]);
    let added: BTreeSet<_> = added.filter(|path| !path.starts_with("/lib/modules/")).collect();
    assert_eq!(added, PROVIDED.split(' ').collect());
}

#[tokio::test]
async fn an_image_with_musl_a_hundred_layers_and_no_shell_builds_and_starts() {
    let (server, dir) = (Server::start().await, tempfile::tempdir().unwrap());
    let source = r#"#include <dirent.h>
        #include <stdio.h>
        int main(int count, char **words) {
            DIR *dir = opendir("/layers");
            int entries = 0;
            while (readdir(dir)) entries++;
            return fprintf(count > 1 ? fopen(words[1], "w") : stdout, "%d", entries - 2) < 0;
        }"#;
    fs::write(dir.path().join("count.c"), source).unwrap();
    output_of(Command::new("musl-gcc").args(["count.c", "-o", "count"]).current_dir(&dir));
    let loader = "/lib/ld-musl-x86_64.so.1";
    let program = Layer::default()
        .file("count", 0o755, fs::read(dir.path().join("count")).unwrap())
        .file(loader, 0o755, fs::read(loader).unwrap());
    let image = (1..100).fold(Image::of([program]), |image, number| {
        image.and(Layer::default().file(&format!("layers/{number}"), 0o644, ""))
    });
    let dockerfile = format!(
        "FROM {} AS wanted\nRUN [\"/count\", \"/layers/100\"]\nCMD [\"/count\", \"/started\"]\n\
         FROM unwanted\n",
        image.write(&dir.path().join("layout"))
    );
    let wanted = BuildRequest { target: Some("wanted".into()), ..request("deep", &dockerfile) };
    build(&server, &wanted).await.0.unwrap();

    let sandbox = sandbox(&server, "deep").await;
    let count = sandbox.start(&Program::new("/count", [""; 0])).await.unwrap();
    assert_eq!(count.wait().await.unwrap().stdout, b"100");
    eventually("the start command has run", async || {
        sandbox.files(None).stat("/started").await.unwrap().is_some()
    })
    .await;
    assert!(sandbox.run("true").await.unwrap_err().message().contains("no shell"));
}
